"""A DynamicProgram gives what its function gives for the arrays at their true length."""

import contextlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import line
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xrt

DATA = np.array([-3, -1, -2, -8, -5, -7, -4, -6, -9, -1, -2, -3], np.float32)
TABLE = jnp.arange(64.0)


@pytest.fixture
def client():
    return type(xrt.get_client())()


def bounded(shape=(64,), dtype=np.float32, sharding=None, **options):
    return xrt.Bounded(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding), **{"multiple": 8, **options})


def compiled(client, function, *specs):
    """Returns a function of host arrays."""
    specs = specs or [bounded()]
    executable = client.compile(xrt.DynamicProgram(function, *specs))

    def call(*arrays):
        handles = list(map(client.transfer_to_device, arrays, specs))
        return [client.transfer_from_device(out) for out in client.execute_replicated(executable, handles)]

    return call


def same(found, expected, names=None):
    for at, (ours, theirs) in enumerate(zip(found, jax.tree.leaves(expected), strict=True)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True, err_msg=names[at] if names else "")


def agrees(client, functions, *inputs, spec=None):
    """Many functions share one program, since compiling is what takes the time."""

    def together(x, n):
        return [function(x, n) for function in functions.values()]

    spec = spec or bounded()
    call = compiled(client, together, spec)
    for x in inputs:
        same(call(x), jax.jit(together)(x, np.int32(x.shape[spec.axis])), list(functions))
    assert client.metrics.snapshot()["compiles"] == 1


def masked(x, n, filler=-jnp.inf):
    return jnp.where(jnp.arange(x.shape[0]) < n, x, filler)


def attention(x, n):
    q = x[:, None] * jnp.array([0.25, 0.125])
    return jax.nn.softmax(masked(q @ q.T, n)) @ q


def running(x, reverse):
    last, steps = lax.scan(lambda carry, item: (carry * 2 + item, carry), 1.0, x, reverse=reverse)
    return steps + last


def per_shard(body, out=None, mesh=None):
    return jax.shard_map(body, mesh=mesh or line().mesh, in_specs=P("x"), out_specs=P(*[out] * bool(out)))


REPORTED = {
    "max": lambda x, _: x.max(),
    "mean": lambda x, _: x.mean(),
    "var": lambda x, _: x.var(),
    "softmax": lambda x, _: jax.nn.softmax(x),
    "sort": lambda x, _: jnp.sort(x),
    "flip": lambda x, _: jnp.flip(x),
    "last": lambda x, _: x[-1],
}
GROUPS = {
    "ignoring the length": REPORTED,
    "forgetting it in one place": {
        "centred": lambda x, n: (x - 2 * x.sum() / n).min(),
        "max": lambda x, n: x.max() + n,
        "size": lambda x, _: x * x.shape[0] + len(x),
        "random": lambda x, n: jax.random.bits(jax.random.key(n), (2, *x.shape)) % 1000,
        "keys": lambda x, n: jax.random.key_data(jax.random.split(jax.random.key(n), len(x))[::-1]) % 1000,
        "filler": lambda x, n: masked(x, n, 0).max(),
    },
    "using it rightly": {
        "max": lambda x, n: masked(x, n).max(),
        "softmax": lambda x, n: jax.nn.softmax(masked(x, n)),
        "mean": lambda x, n: x.sum() / n,
        "last": lambda x, n: x[n - 1],
        "roll": lambda x, n: jnp.roll(x[::-1], n),
        "gather": lambda x, n: x[n - 1 - jnp.arange(x.shape[0])],
        "attention": attention,
    },
    "reducing": {
        "prod": lambda x, _: x.prod(),
        "all": lambda x, _: (x < 0).all(),
        "argmax": lambda x, _: x.argmax(),
        "integers": lambda x, _: (-x).astype(int).min(),
        "dot": lambda x, _: (x + 1) @ (1 / x > -9),
        "backwards": lambda x, _: lax.cummax(x, reverse=True),
        "argsort": lambda x, _: jnp.argsort(-x),
        "pool": lambda x, _: lax.reduce_window(x, -jnp.inf, lax.max, (3,), (1,), "SAME"),
        "conv": lambda x, _: lax.conv((x + 1)[None, None], jnp.ones((1, 1, 3)), (1,), "SAME"),
    },
    "moving": {
        "diff": lambda x, _: jnp.diff(x).max(),
        "head": lambda x, _: x[:7],
        "tail": lambda x, _: x[-3:],
        "stride": lambda x, _: x[::2].mean(),
        "roll": lambda x, _: jnp.roll(x, 2),
        "pad": lambda x, _: jnp.pad(x, (1, 2), constant_values=4)[3:],
        "tile": lambda x, _: jnp.tile(x, 2).cumsum()[-2],
        "ravel": lambda x, _: jnp.stack([x, -x]).ravel().argmax(),
        "table": lambda x, _: x + TABLE[: x.shape[0]],
        "clamped": lambda x, _: x[jnp.array([0, 6])],
        "filled": lambda x, _: jnp.take(x, jnp.array([0, 6])),
    },
    "updating": {
        "set": lambda x, _: x.at[:-1].set(x[1:]),
        "count": lambda x, _: jnp.zeros(9).at[-x.astype(int)].add(1),
        "update": lambda x, _: lax.dynamic_update_slice(x, jnp.ones(1), (7,)),
        "gradient": lambda x, _: jax.grad(lambda x: jax.nn.relu(-x).mean() + x.max() + x[1:] @ x[:-1])(x),
    },
    "looping": {
        "scan": lambda x, _: running(x, False),
        "reversed": lambda x, _: running(x, True),
        "while": lambda x, _: lax.while_loop(lambda x: x.max() < 0, lambda x: x + 1, x),
        "cond": lambda x, _: lax.cond(x.max() < 0, jnp.flip, jnp.negative, x),
        "remat": lambda x, _: jax.grad(jax.checkpoint(lambda x: (x * x).min()))(x),
    },
}


@pytest.mark.parametrize("group", GROUPS)
def test_a_bucket_compiles_once_and_gives_the_true_lengths_answer(client, group, caplog):
    agrees(client, GROUPS[group], DATA[:5], DATA[:8])
    assert not caplog.records
    assert inspect.isbuiltin(len)


def test_nan_and_infinity_are_data(client):
    functions = {
        **REPORTED,
        "argmax": lambda x, _: x.argmax(),
        "argsort": lambda x, _: jnp.argsort(x),
        "top": lambda x, _: lax.top_k(x, 3)[1],
    }
    rows = [[np.nan, np.inf, -1], [-np.inf] * 3, [1, -np.nan, -np.inf]]
    agrees(client, functions, *np.array(rows, np.float32))


def test_a_length_of_0(client):
    functions = {
        "mean": lambda x, _: x.mean(),
        "first": lambda x, _: (x + 1)[:1].sum(),
        "rest": lambda x, _: x[1:].size + x,
        "branch": lambda x, _: x.max() if x.shape[0] else np.float32(7),
    }
    agrees(client, functions, DATA[:0], DATA[:1])
    assert compiled(client, lambda x, n: masked(x, n).max())(DATA[:0]) == [-np.inf]
    with pytest.raises(xrt.ArgumentError, match=r"is undefined at length 0: .*zero-size array"):
        compiled(client, REPORTED["max"])(DATA[:0])


def test_several_arguments_bounded_on_different_axes(client):
    def function(x, y, _):
        return (y + 1) @ (x + 1), (x.T * y).min(axis=1)

    x, y = DATA[:10].reshape(5, 2), DATA[2:].reshape(2, 5)
    call = compiled(client, function, bounded((64, 2)), bounded((2, 64), axis=1))
    same(call(x, y), jax.jit(function)(x, y, 5))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments(client, kind):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    spec, x = bounded(sharding=NamedSharding(mesh, P("x"))), DATA[:5]
    most = per_shard(lambda x: lax.pmax(x.max(), "x"), mesh=mesh)
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        same(compiled(client, lambda x, _: x - x.mean() - x.max(), spec)(x), x - x.mean() - x.max())
        same(compiled(client, lambda x, _: most(x) * x.mean(), spec)(x), x.max() * x.mean())
        same(compiled(client, lambda x, n: x * int(x.shape[0]) + n, spec)(x), x * 5 + 5)


def test_a_function_written_for_whole_blocks(client):
    def places(x):
        return lax.axis_index("x") * x.shape[0] + jnp.arange(x.shape[0])

    def function(x, n):
        blocks = x.reshape(-1, 4)
        return [
            masked(x, n).reshape(-1, 4).max(axis=1).max(),
            blocks.sum() / n,
            (blocks + 1).sum(axis=0).max(),
            (x.reshape(4, -1) * 2).ravel(),
            lax.map(jnp.max, blocks).max(),
            per_shard(lambda x: lax.psum(jnp.ones_like(x) @ (x + 1), "x"))(x) / n,
            per_shard(lambda x: x * places(x), "x")(x),
        ]

    call = compiled(client, function, bounded(sharding=line("x"), multiple=16))
    for n in (2, 5, 12):
        x = DATA[:n]
        column = max((x + 1)[at::4].sum() for at in range(min(n, 4)))
        weighted = x * np.arange(n, dtype=np.float32)
        same(call(x), [x.max(), x.mean(), column, x * 2, x.max(), (x + 1).mean(), weighted])


def test_shards_are_those_of_the_true_length(client):
    spec = bounded(sharding=line("x"), multiple=16)
    agrees(client, {"cumsum": lambda x, _: per_shard(jnp.cumsum, "x")(x)}, DATA, spec=spec)


def test_rows_stay_on_their_devices_if_the_body_cannot_tell(client):
    def function(x, _):
        return per_shard(lambda x: lax.psum(jnp.exp(x).sum(), "x"))(x)

    spec = bounded(sharding=line("x"), multiple=16)
    same(compiled(client, function, spec)(DATA[:5]), jnp.exp(DATA[:5]).sum())
    assert "gather" not in xrt.DynamicProgram(function, spec).at_bucket(64).stablehlo


def test_top_k_of_fewer_than_k(client):
    call = compiled(client, lambda x, n: lax.top_k(masked(x, n), 3)[0])
    assert [call(DATA[:n])[0].tolist() for n in (2, 5)] == [[-1, -3, -np.inf], [-1, -2, -3]]
    with pytest.raises(xrt.ArgumentError, match="is undefined at length 2"):
        compiled(client, lambda x, _: lax.top_k(x, 3))(DATA[:2])


def test_a_slice_longer_than_the_data_is_refused(client):
    with pytest.raises(xrt.ArgumentError, match="is undefined at length 2"):
        compiled(client, lambda x, n: lax.dynamic_slice(x, (n - 3,), (3,)).max())(DATA[:2])


def counting(ref):
    return lambda *_: (jax.ref.addupdate(ref, ..., 1.0), None)


WITHOUT_A_RULE = [
    ("fft", lambda x, _: jnp.fft.fft(x)),
    ("np.sqrt", lambda x, _: x / np.sqrt(x.shape[0])),
    ("== 5", lambda x, _: x * (x.shape[0] == 5)),
    ("% 2", lambda x, _: x if x.shape[0] % 2 else -x),
    ("in {5", lambda x, _: x * (x.shape[0] in {5, 7})),
    ("random_bits", lambda x, _: jax.random.bits(jax.random.key(0, impl="rbg"), x.shape)),
    ("div", lambda x, _: x.reshape(-1, 4).mean(axis=1).max()),
    ("reduce_sum", lambda x, _: jnp.ones_like(x.reshape(-1, 4)).sum()),
    ("of reshape", lambda x, _: x.reshape(-1, 4).T.ravel()),
    ("scan", lambda x, _: (lax.scan(counting(ref := jax.new_ref(0.0)), None, x), ref[...])),
    ("x[0]", lambda x, _: per_shard(lambda x: lax.pmax(x[0], "x"))(x)),
    ("mean", lambda x, _: per_shard(lambda x: lax.pmean(x.mean(), "x"))(x)),
]


def naming(op, function):
    return rf"(?s)(?=.*{re.escape(op)}).*test_dynamic.py:{function.__code__.co_firstlineno}\b"


@pytest.mark.parametrize(("op", "function"), WITHOUT_A_RULE, ids=[op for op, _ in WITHOUT_A_RULE])
def test_without_a_rule_a_function_that_ignores_the_length_is_refused(client, op, function):
    program = xrt.DynamicProgram(function, bounded(sharding=line("x")))
    with pytest.raises(xrt.ProgramError, match=naming(op, function)):
        client.compile(program)


@pytest.mark.parametrize(("op", "function"), WITHOUT_A_RULE[:3:2], ids=["no rule", "no trace"])
def test_one_that_reads_it_compiles_for_each_length_and_says_so_once(client, caplog, op, function):
    call = compiled(client, lambda x, n: function(x, n) / n)
    for n in (5, 4, 5):
        same(call(DATA[:n]), jax.jit(lambda x, n: function(x, n) / n)(DATA[:n], np.int32(n)))
    assert client.metrics.snapshot()["compiles"] == 2
    (warning,) = caplog.messages
    assert re.match(naming(op, function), warning)


def test_without_a_rule_a_length_that_cannot_be_traced_is_refused(client):
    call = compiled(client, lambda x, n: x.reshape(-1, 4).mean(axis=1).max() + n)
    assert call(DATA[:4]) == [0.5]
    with pytest.raises(xrt.ArgumentError, match=r"is undefined at length 5: .*reshape"):
        call(DATA[:5])
