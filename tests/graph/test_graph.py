"""`xrt.compile` against `jax.jit`, and `xrt.explain` against the client's counters."""

import functools
import itertools
import random

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import MATRIX, around_a_fallback, flipped, radius
from jax import lax
from jax.experimental import io_callback

import xrt

X = jnp.asarray(MATRIX)


def counted(call, client=None):
    metrics = xrt.get_client(client).metrics
    before = metrics.baseline()
    return call(), metrics.since(before)


def assert_equal(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=False)


def check(function, *args, runs=None, **options):
    """`runs` says how often each part that depends on the data runs, by how its name begins."""
    compiled = xrt.compile(function, **options)
    found, moved = counted(lambda: compiled(*args), options.get("client"))
    assert_equal(found, jax.jit(function)(*args))
    explained = compiled.explain(*args)
    predicted = {"host": explained.bytes_to_host, "device": explained.bytes_to_device}
    for at in explained.crossings:
        if at.per:
            predicted[at.to] += at.bytes * at.times * runs[at.per.partition(" of the")[0]]
    assert (moved["bytes_out"], moved["bytes_in"]) == (predicted["host"], predicted["device"])
    return explained, found, moved


def ops(nodes):
    return [node.op for node in nodes]


@pytest.fixture(params=[{"client": "pjrt"}, {"client": "ifrt"}, {"mode": "op_by_op"}], ids=str)
def run(request):
    return functools.partial(check, **request.param)


@pytest.mark.parametrize("client", ["pjrt", "ifrt"])
def test_multiply_fallback_multiply_is_two_executions_and_compiles_once(client):
    compiled = xrt.compile(around_a_fallback, target="tpu", client=client)
    compiled(X)
    found, moved = counted(lambda: compiled(X), client)
    assert_equal(found, MATRIX[::-1] * 6)
    assert [moved[name] for name in ("executions", "compiles", "cache_hits", "fallbacks")] == [2, 0, 0, 1]
    explained = xrt.explain(around_a_fallback, X, target="tpu")
    assert [at.ops for at in explained.partitions] == [["mul"], ["mul"]]
    assert (explained.bytes_to_host, explained.bytes_to_device, explained.unsupported) == (64, 64, [])


@pytest.mark.parametrize("x", [X, MATRIX])
def test_a_supported_function_is_one_partition_with_the_bits_of_jit(x):
    def function(x):
        looped = lax.scan(lambda state, row: (jnp.tanh(state @ x) + row, state), x, x)
        return looped, jax.grad(lambda at: jax.checkpoint(jax.nn.softmax)(at)[0, 0])(x), x, 3

    explained, found, moved = check(function, x, fallback="error")
    assert (len(explained.partitions), explained.fallbacks, explained.unsupported) == (1, [], [])
    assert (moved["executions"], moved["fallbacks"]) == (1, 0)
    assert jax.tree.all(jax.tree.map(np.array_equal, found, jax.jit(function)(x)))


@pytest.mark.parametrize("seed", range(18))
def test_random_graphs(seed):
    options = [{"client": "pjrt"}, {"client": "ifrt"}, {"mode": "op_by_op"}][seed % 3]
    second = MATRIX.T if seed % 2 else X.T
    check(
        graphs.random_function(seed), X, second, runs={"run of branch 0": 1, "run of branch 1": 0}, **options
    )


def fewest_partitions(parents, is_fallback):
    """Tries every grouping of the device nodes, for the smallest whose groups form no cycle."""
    fused = [node for node, flag in enumerate(is_fallback) if not flag]
    for count in range(len(fused) + 1):
        for groups in itertools.product(range(count), repeat=len(fused)):
            owner = {node: ("alone", node) for node in range(len(parents))} | dict(
                zip(fused, groups, strict=True)
            )
            waits = {(owner[at], owner[node]) for node, own in enumerate(parents) for at in own}
            waits = {(first, then) for first, then in waits if first != then}
            while ready := {first for first, _ in waits} - {then for _, then in waits}:
                waits = {wait for wait in waits if wait[0] not in ready}
            if not waits:
                return count


def test_the_count_of_partitions_is_the_brute_force_minimum():
    counts = set()
    for rolls in map(random.Random, range(150)):
        reads = [(rolls.randrange(-1, at), rolls.randrange(max(-1, at - 2), at)) for at in range(8)]
        kinds = rolls.choices(["device", "fallback", "ordered"], [5, 3, 1], k=8)

        def function(x, reads=reads, kinds=kinds):
            values = {-1: x}
            for at, (kind, own) in enumerate(zip(kinds, reads, strict=True)):
                add = lax.add if kind == "device" else xrt.host_op(np.add, ordered=kind == "ordered")
                values[at] = add(*map(values.get, own))
            return values

        parents = [{at for at in own if at >= 0} for own in reads]
        for first, then in itertools.pairwise(at for at, kind in enumerate(kinds) if kind == "ordered"):
            parents[then].add(first)
        fewest = fewest_partitions(parents, [kind != "device" for kind in kinds])
        assert len(xrt.explain(function, X).partitions) == fewest
        counts.add(fewest)
    assert counts >= {1, 2, 3}


def test_a_device_array_indexed_by_host_indices(run):
    explained, found, moved = run(lambda x, rows: jnp.sin(x[rows] * 2), X, np.array([3, -1, 0]))
    sides = {node.op: node.runs_on for node in explained.unsupported}
    assert (sides["lt"], sides["gather"], sides["mul"], "sin" in sides) == ("host", "device", "device", False)
    assert explained.unsupported[0].reason == "argument 1 (rows) is a host array"
    assert (explained.fallbacks, moved["fallbacks"], isinstance(found, jax.Array)) == ([], 0, True)


def test_a_stack_of_host_arrays_deep_in_a_container(run):
    given = {"rows": [MATRIX[0], (MATRIX[1], MATRIX[2])]}
    explained, _, _ = run(lambda x, given: jnp.stack(jax.tree.leaves(given)) @ x, X, given)
    assert [(at.op, at.runs_on) for at in explained.unsupported] == [
        ("stack", "host"),
        ("dot_general", "device"),
    ]
    assert explained.unsupported[0].reason == "argument 1 (given['rows'][0]) is a host array"


def test_a_returned_host_value(run):
    explained, found, moved = run(lambda x, h: (xrt.to_host(x * 2) + 1, h, x), X, MATRIX)
    assert [type(at) is np.ndarray for at in found] == [True, True, False]
    assert (ops(explained.unsupported), moved["bytes_out"]) == (["to_host", "add"], 64)
    assert not np.shares_memory(found[1], MATRIX)


def test_static_arguments_are_compiled_in():
    def function(x, count, how, scale=None, *, offset):
        return getattr(jnp, how)(flipped(x)[:count] * (scale or 1), 0) + offset

    compiled = xrt.compile(function, static_argnums=(1, 2, 3))
    for args in [(2, "sum"), (3, "sum"), (3, "max", 0.5), (3, "max", 2)]:
        expected = jax.jit(function, static_argnums=(1, 2, 3))(X, *args, offset=np.float32(1))
        assert_equal(compiled(X, *args, offset=np.float32(1)), expected)
    assert counted(lambda: compiled(X, 2, "sum", offset=np.float32(7)))[1]["compiles"] == 0
    assert [xrt.compile(jnp.add)(jnp.arange(2), at).dtype for at in (1, 1.0)] == ["int32", "float32"]


def test_a_host_constructor_moves_to_the_devices_unless_the_host_needs_it():
    def function(x, returns):
        rows = xrt.to_host(jnp.arange(1, 4))
        return x[rows], rows * 2 if returns else None

    moved, _, _ = check(functools.partial(function, returns=False), X)
    assert (len(moved.partitions), moved.unsupported, moved.crossings) == (1, [], [])
    kept, found, _ = check(functools.partial(function, returns=True), X)
    assert (kept.unsupported[0].op, kept.unsupported[0].runs_on, kept.bytes_to_host) == ("iota", "host", 0)
    assert type(found[1]) is np.ndarray


def test_a_dtype_that_the_target_excludes_is_unsupported_and_no_fallback(run):
    def function(x):
        return jnp.cos((jnp.sin(x).astype(np.float64) + 1e-12).cumsum(0).astype(np.float32) * 2)

    with jax.enable_x64(True):
        explained, _, moved = run(function, X)
        assert [at.runs_on for at in explained.unsupported] == ["host"] * 4 + ["device"]
        assert explained.unsupported[0].reason == "its result is float64, which tpu excludes"
        assert (explained.fallbacks, moved["fallbacks"]) == ([], 0)
        assert xrt.explain(function, X, target="cpu").unsupported == []


@pytest.mark.parametrize("reverse", [False, True])
def test_eig_inside_scan(run, reverse):
    explained, _, moved = run(functools.partial(graphs.in_scan, reverse=reverse), X)
    assert (ops(explained.fallbacks), moved["fallbacks"]) == (["eig"], 3)
    assert explained.fallbacks[0].within.startswith("step of the scan at tests/graphs.py:")


def test_eig_inside_while(run):
    steps = int(graphs.in_while(X)[0])
    assert steps > 2
    assert run(graphs.in_while, X, runs={"test": steps + 1, "step": steps})[2]["fallbacks"] == 2 * steps + 1


@pytest.mark.parametrize("index", range(3))
def test_eig_inside_cond(run, index):
    runs = {f"run of branch {at}": at == index for at in range(3)}
    assert run(graphs.in_cond, X, jnp.int32(index), runs=runs)[2]["fallbacks"] == bool(index)


def swapping(x):
    return lax.scan(lambda state, _: ((state[1], flipped(state[0]), 1.0), 2), (x, x + 1, 0.0), length=3)


def with_keys(x):
    first, second = jax.random.split(jax.random.key(0))
    _, drawn = lax.scan(
        lambda key, row: (jax.random.fold_in(key, 1), flipped(jax.random.normal(key, (4,)))), first, x
    )
    return drawn + jax.random.uniform(second, (4,))


@xrt.host_op
def reusing_its_buffer(row, buffer=MATRIX[0] * 0):
    buffer[:] = row * 2
    return buffer


def with_four_bits(x):
    narrow = (x * 7).astype(jnp.int4)
    return lax.select(flipped(narrow.astype(np.float32)) > 0, narrow, narrow * 0).astype(np.int8)


@pytest.mark.parametrize(
    "function",
    [
        graphs.nested,
        swapping,
        with_keys,
        with_four_bits,
        jax.jit(jax.checkpoint(lambda x: jax.jit(radius)(x) * x)),
        jax.grad(lambda x: graphs.with_own_gradient(x * 2).sum()),
        jax.grad(lambda x: graphs.in_scan(x, radius=graphs.smooth_radius)[0].sum()),
        lambda x: jax.vmap(graphs.in_while)(jnp.stack([x, x * 4])),
        lambda x: jax.vmap(around_a_fallback)(x),
        lambda x: lax.scan(lambda state, row: (flipped(state), row), x, x[:0]),
        lambda x: jax.scipy.linalg.sqrtm(x @ x.T + jnp.eye(4)).real,
        lambda x: xrt.host_op(np.ones, result=jax.ShapeDtypeStruct((4,), np.float32))(4) + x,
        lambda x: flipped((x * 7).astype(jnp.int4)).astype(np.int8),
        lambda x: lax.map(reusing_its_buffer, x),
        lambda x: lax.scan(lambda total, at: (total + flipped(at * 2), total), x[0], jnp.tile(x, (33, 1))),
        lambda x: jax.nn.softmax(xrt.to_host(x[0, :0])),
        lambda x: xrt.to_host(jnp.full((2**22, 2), 0.1) + 0 * x[0, 0]).mean(0),
        lambda x: lax.custom_root(lambda at: at - x, x, lambda _, at: flipped(flipped(at)), lambda _, at: at),
        lambda x: xrt.host_op(np.divmod, result=lambda a, b: (a, a))(x, 0.3),
    ],
)
@pytest.mark.parametrize("mode", ["fused", "op_by_op"])
def test_it_sees_into_every_construct(function, mode):
    compiled = xrt.compile(function, mode=mode)
    assert_equal(compiled(X), jax.jit(function)(X))
    assert not {"jit", "scan", "while", "cond", "custom_vjp_call"} & {*ops(compiled.explain(X).fallbacks)}


def test_effects_keep_their_order_and_run_without_a_reader(run, capsys):
    def function(x):
        slow = flipped(flipped(x * 2) * 2).sum()
        io_callback(lambda at: print(f"first {at:.2f}"), None, slow, ordered=True)
        jax.debug.print("second {:.2f}", x[0, 0], ordered=True)
        lax.scan(lambda _, at: (jax.debug.callback(print, at, ordered=True), None), None, jnp.arange(2))
        xrt.host_op(lambda: print("last"), result=(), ordered=True)()
        flipped(x)
        return x + 1

    _, _, moved = run(function, X)
    jax.effects_barrier()
    printed = capsys.readouterr().out.splitlines()
    assert printed[:5] == [f"first {MATRIX.sum() * 4:.2f}", f"second {MATRIX[0, 0]:.2f}", "0", "1", "last"]
    assert sorted(printed[5:]) == sorted(printed[:5]), "jit orders only effects of one kind"
    assert moved["fallbacks"] == 8


def test_what_a_loop_only_reads_crosses_once():
    def function(x):
        return lax.scan(lambda state, row: (xrt.host_op(np.add)(state, x), flipped(row)), x, x)

    explained, _, moved = check(function, X)
    assert ({at.times for at in explained.crossings}, moved["bytes_out"], moved["executions"]) == ({1}, 64, 0)


@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arguments(run, axes):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axes,))
    rows = jax.NamedSharding(mesh, jax.P("x"))

    def function(x, scale):
        summed = jax.shard_map(
            lambda at: lax.psum(at, "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()
        )
        whole = jax.device_put(x * jnp.ones_like(x), jax.NamedSharding(mesh, jax.P()))
        return x / radius(whole) + summed(x) * scale

    with jax.set_mesh(mesh):
        _, found, _ = run(function, jax.device_put(MATRIX, rows), np.float32(2))
    assert found.sharding.is_equivalent_to(rows, 2)


@pytest.mark.parametrize("client", ["pjrt", "ifrt"])
def test_handles_go_in_and_come_out(client):
    owner = xrt.get_client(client)
    x = owner.transfer_to_device(MATRIX, jax.devices()[2])
    result, moved = counted(lambda: xrt.compile(around_a_fallback)(x), client)
    assert (result.sharding, moved["live_handles"]) == (x.sharding, 1)
    assert_equal(owner.transfer_from_device(result), MATRIX[::-1] * 6)


def test_explicit_axes_meet_what_was_traced_with_no_mesh(run):
    mesh = jax.make_mesh((4,), ("x",))
    columns = jax.device_put(MATRIX, jax.NamedSharding(mesh, jax.P(None, "x")))
    run(lambda x, host: jnp.concatenate([jnp.where(x > 0, x, flipped(x)), host]), columns, MATRIX)


def test_keys_go_in_and_come_out():
    def function(key):
        return flipped(jax.random.normal(key, (3,))), jax.random.fold_in(key, 1)

    found, expected = (at(function)(jax.random.key(5)) for at in (xrt.compile, jax.jit))
    assert_equal(found[0], expected[0])
    assert found[1] == expected[1]


def test_results_are_typed_and_placed_as_by_jit():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))

    def labels(function, *args):
        found, expected = (at(function)(*args) for at in (xrt.compile, jax.jit))
        ours, theirs = ((at.weak_type, at.committed, at.sharding.device_set) for at in (found, expected))
        assert ours == theirs
        return ours

    assert labels(lambda at: at * 2, jnp.asarray(2.0))[:2] == (True, False)
    assert labels(around_a_fallback, jax.device_put(X, jax.devices()[1]))[1:] == (True, {jax.devices()[1]})
    assert labels(lambda x: lax.with_sharding_constraint(x / radius(x), rows), X)[2] == rows.device_set
    with jax.default_device(jax.devices()[2]):
        assert labels(around_a_fallback, MATRIX)[2] == {jax.devices()[2]}


def test_no_result_shares_memory_with_an_argument_or_another():
    results = xrt.compile(lambda x: (x, *[flipped(x)] * 2))(X)
    assert len({at.unsafe_buffer_pointer() for at in (X, *results)}) == 4


def test_a_method_can_be_compiled():
    class Model:
        step = xrt.compile(lambda self, x: around_a_fallback(x), static_argnums=0)

    assert_equal(Model().step(X), MATRIX[::-1] * 6)


def test_each_node_has_the_users_own_line():
    def function(x):
        first = jnp.linalg.eigvals(x)
        return first + jnp.linalg.eigvals(x.T)

    found = xrt.explain(function, jax.ShapeDtypeStruct((4, 4), np.float32)).fallbacks
    line = function.__code__.co_firstlineno
    assert [at.source for at in found] == [f"tests/graph/test_graph.py:{line + at}" for at in (1, 2)]
    assert (found[0].code, found[0].reason) == ("first = jnp.linalg.eigvals(x)", "it has no lowering for tpu")
    assert xrt.explain(function, X, target="cpu").fallbacks == []


def test_fallback_error_lists_every_offending_node():
    with pytest.raises(xrt.ProgramError) as caught:
        xrt.compile(lambda x: graphs.in_cond(x, 1) * graphs.in_scan(x)[0], fallback="error")(X)
    listed = [line.split()[0] for line in str(caught.value).splitlines()[1:]]
    assert listed == ["eig", "host_op", "eig"]


def in_shard_map(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    return jax.shard_map(flipped, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


def across_a_ref(x):
    ref = jax.new_ref(x)
    ref[...] += flipped(ref[...])
    return ref[...]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            lambda: xrt.compile(lambda x: np.sort(x))(X),
            r"traced, at tests/graph/test_graph.py:\d+. Tracer.*\n.*xrt.host_op",
        ),
        (
            lambda: xrt.explain(lambda x: x if x.any() else -x, X),
            "TracerBoolConversionError.*\n.*xrt.host_op",
        ),
        (
            lambda: xrt.compile(xrt.host_op(np.sum))(X),
            r"host_op sum .* returned float32\[\], expected float32\[4, 4",
        ),
        (
            lambda: xrt.compile(in_shard_map)(X),
            "shard_map at .* holds the host_op flipped.* Move the part that needs the host out",
        ),
        (lambda: xrt.compile(across_a_ref)(X), "cannot pass between partitions"),
        (lambda: xrt.compile(jnp.sin, target="tup"), "Did you mean 'tpu'"),
        (lambda: xrt.compile(jnp.sin, mode="eager"), "unknown mode 'eager'"),
        (lambda: xrt.compile(jnp.sin, fallback="cpu"), "unknown fallback 'cpu'"),
        (lambda: xrt.compile(jnp.sin, target="cpu", compiler="v6e"), "applies only to the target tpu"),
        (lambda: xrt.compile(3), "must be callable"),
        (lambda: jax.grad(xrt.compile(jnp.sum))(X), "outermost"),
        (lambda: jax.grad(lambda x: xrt.compile(lambda: x.sum())())(X), "outermost"),
        (lambda: xrt.compile(jnp.sin)(jax.ShapeDtypeStruct((), np.float32)), "only xrt.explain accepts"),
        (lambda: xrt.compile(jnp.sin)(np.array(["a"])), "argument 0 .* has dtype <U1"),
        (lambda: xrt.compile(lambda x, names: x)(X, {"a"}), r"\(names\) is a set, .* Make it hashable"),
    ],
)
def test_bad_input_is_named(call, expected):
    with pytest.raises(xrt.InputError, match=expected):
        call()


def test_an_error_in_a_host_op_is_the_users_own():
    with pytest.raises(ZeroDivisionError):
        xrt.compile(xrt.host_op(lambda x: 1 / 0))(X)


@pytest.mark.parametrize("mode", ["fused", "op_by_op"])
def test_a_host_op_runs_in_order_and_without_a_reader(mode):
    saved = []
    save = xrt.host_op(lambda x, name: saved.append(name) or x)

    def function(x):
        late = save(flipped(x * 2) * 2, "first")
        lax.scan(lambda _, row: (None, save(row, "row")), None, x[:2])
        xrt.host_op(lambda x: 1 / 0, ordered=False)(x)
        return late + save(x, "last")

    assert_equal(xrt.compile(function, mode=mode)(X), MATRIX[::-1] * 4 + MATRIX)
    assert saved == ["first", "row", "row", "last"]


def test_a_host_op_with_no_result_runs_under_jit_too():
    saved = []
    jax.jit(xrt.host_op(lambda x: saved.append(x.shape), result=()))(X)
    jax.effects_barrier()
    assert saved == [(4, 4)]


@pytest.mark.parametrize(
    ("function", "result", "expected"),
    [
        (
            lambda x: (x - 1, x + 1),
            lambda x: {"low": x, "high": x},
            r"returned .*\(\*, \*\).*expected .*'high'",
        ),
        (lambda x: x.astype(np.int64) << 40, None, "has 1099511627776, which int32 cannot hold"),
        (lambda x: np.ma.masked_equal(x, 1), None, "has a mask"),
    ],
)
def test_a_host_ops_result_is_not_bent_to_fit(function, result, expected):
    with pytest.raises(xrt.ArgumentError, match=expected):
        xrt.compile(xrt.host_op(function, result=result))(np.int32([1]))


def test_the_host_gives_each_zero_the_sign_that_the_devices_do():
    def function(x, y):
        both = jnp.stack([x, y])
        return lax.max(x, y), lax.min(x, y), both.max(0), lax.max(x[0], y[0])

    zeros = np.float32([[0.0, -0.0, 0.0, -0.0, 1], [-0.0, 0.0, 0.0, -0.0, -1]])
    found = xrt.compile(lambda *given: function(*xrt.to_host(given)))(*zeros)
    assert [at.tobytes() for at in found] == [np.asarray(at).tobytes() for at in jax.jit(function)(*zeros)]
