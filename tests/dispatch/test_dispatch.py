"""The op table and its dispatcher, with static dispatch off and on."""

import sys

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from benches import counters, measure
from graphs import MATRIX
from jax import lax

import xrt
from xrt.config.load import load_config
from xrt.dispatch.dispatcher import Dispatcher
from xrt.dispatch.ops import TABLE, built_in_ops

CLIENT = xrt.get_client("pjrt")
POSITIVE = np.abs(MATRIX)
# The operands and parameters of each op, and what it must give.
CALLS = {
    **{
        name: ([POSITIVE], {}, getattr(lax, name))
        for name in ["neg", "abs", "exp", "log", "sqrt", "sin", "cos", "tanh", "square"]
    },
    **{
        name: ([MATRIX, POSITIVE], {}, getattr(lax, name))
        for name in ["add", "sub", "mul", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "divide": ([MATRIX, POSITIVE], {}, lax.div),
    "matmul": ([MATRIX, POSITIVE], {}, lax.dot),
    "relu": ([MATRIX], {}, jax.nn.relu),
    "mean": ([MATRIX], {"axes": (1,)}, lambda x, axes: x.mean(axes)),
    "reshape": ([MATRIX], {"new_sizes": (2, 8)}, lax.reshape),
    "transpose": ([MATRIX], {"permutation": (1, 0)}, lax.transpose),
    "squeeze": ([MATRIX[:1]], {"dimensions": [0]}, lax.squeeze),
    "concatenate": ([MATRIX, POSITIVE], {"dimension": 1}, lambda *both, dimension: np.hstack(both)),
    "stack": ([MATRIX, POSITIVE], {}, lambda *both: np.array(both)),
    "unstack": ([MATRIX], {"axis": 1}, lambda x, axis: tuple(x.T)),
    "reduce_max": ([MATRIX], {"axes": (0,)}, lax.reduce_max),
    "reduce_sum": (
        [np.full((300, 2), 1, jnp.bfloat16)],
        {"axes": (0,)},
        lambda x, axes: x[0] * x.dtype.type(300),
    ),
    "broadcast_in_dim": ([MATRIX[0]], {"shape": (4, 2), "broadcast_dimensions": (0,)}, lax.broadcast_in_dim),
    "iota": ([], {"shape": (2, 3), "dimension": 1}, lambda **_: np.int32([[0, 1, 2]] * 2)),
    "full": ([], {"shape": (2,), "value": 7}, lambda **_: np.float32([7, 7])),
    "zeros": ([], {"shape": (2,), "dtype": "int8"}, np.zeros),
}


@pytest.fixture(params=[[], ["host"], ["device"], ["host", "device"]], ids="+".join)
def dispatcher(request):
    made = Dispatcher(CLIENT, built_in_ops())
    made.static_backends = request.param
    return made


@pytest.fixture(params=[[], ["host", "device"]], ids="+".join)
def shared(request):
    """The process's own dispatcher, which graphs use."""
    dispatcher, before = xrt.get_dispatcher(), dict(TABLE.ops)
    dispatcher.static_backends = request.param
    yield dispatcher
    TABLE.ops = before
    dispatcher.static_backends = []


def put(array):
    return CLIENT.transfer_to_device(array, jax.devices()[1])


def fetched(result):
    assert all(type(leaf) is xrt.Data for leaf in jax.tree.leaves(result))
    return jax.tree.map(CLIENT.transfer_from_device, result)


def enters_the_dispatcher(call):
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return Dispatcher.dispatch.__code__ in entered


@pytest.mark.parametrize("name", TABLE.ops)
def test_each_op_on_each_backend(dispatcher, name):
    (operands, params, reference), op = CALLS[name], getattr(dispatcher.ops, name)
    expected = np.asarray(reference(*operands, **params))
    on_host = op(*operands, **params, **({} if operands else {"device": "host"}))
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(on_host))
    for found in map(np.asarray, (on_host, fetched(op(*map(put, operands), **params)))):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-5, atol=1e-6)


def test_a_static_call_never_enters_the_dispatcher(dispatcher):
    ops, handle = dispatcher.ops, put(MATRIX)
    for backend, x, device in [("host", MATRIX, "host"), ("device", handle, jax.devices()[0])]:
        calls = [
            lambda x=x: ops.add(x, x),
            lambda x=x: ops.stack(x, x, x),
            lambda x=x: ops.square(x),
            lambda device=device: ops.iota(shape=(2,), device=device),
            lambda backend=backend: ops.zeros(shape=(2,), device=backend),
        ]
        assert set(map(enters_the_dispatcher, calls)) == {backend not in dispatcher.static_backends}
    assert enters_the_dispatcher(lambda: ops.add(MATRIX, handle))
    assert enters_the_dispatcher(lambda: ops.stack(MATRIX, handle))


def test_one_handle_however_deep_takes_the_call_to_the_devices(dispatcher):
    dispatcher.table.register("total(tree)", device=lambda tree: sum(jax.tree.leaves(tree)))
    handle, before = put(MATRIX), CLIENT.metrics.snapshot()
    result = dispatcher.ops.total([MATRIX, {"deep": (handle, 2)}])
    moved = CLIENT.metrics.since(before)
    assert (result.sharding, moved["bytes_in"], moved["fallbacks"]) == (handle.sharding, 64 + 4, 0)
    np.testing.assert_array_equal(fetched(result), MATRIX + MATRIX + 2)
    np.testing.assert_array_equal(dispatcher.ops.total([MATRIX, {"deep": MATRIX}]), MATRIX * 2, strict=True)


def test_a_factory_goes_by_its_device(dispatcher):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    assert dispatcher.ops.zeros(shape=(4,), device=rows).sharding == rows
    assert dispatcher.ops.iota(shape=(4,), device=jax.devices()[3]).sharding.device_set == {jax.devices()[3]}
    with pytest.raises(xrt.ArgumentError, match="device must be 'host', 'device', a device or a sharding"):
        dispatcher.ops.iota(shape=(4,), device="cpu")


def test_a_composite_with_nothing_to_go_by_calls_its_kernel(dispatcher):
    dispatcher.table.register("pair(*, of=1)", composite=lambda ops, of: (of, of))
    assert dispatcher.ops.pair(of=3) == (3, 3)
    assert enters_the_dispatcher(dispatcher.ops.pair) == (not dispatcher.static_backends)


def test_an_op_without_a_device_kernel_falls_back_and_is_counted(dispatcher):
    dispatcher.table.register("sort(x, *, axis=0)", host=np.sort)
    handle, before = put(MATRIX), CLIENT.metrics.snapshot()
    dispatcher.ops.sort(MATRIX)
    result = dispatcher.ops.sort(handle, axis=1)
    moved = CLIENT.metrics.since(before)
    assert [moved[name] for name in ("fallbacks", "bytes_out", "bytes_in", "executions")] == [1, 64, 64, 0]
    np.testing.assert_array_equal(fetched(result), np.sort(MATRIX, 1))
    with pytest.raises(xrt.ArgumentError, match=r"use xrt\.host_op"):
        jax.jit(dispatcher.ops.sort)(MATRIX)


def test_an_op_that_is_in_no_table_still_runs(dispatcher):
    assert dispatcher.call(jnp.reshape, MATRIX, (2, 8)).shape == (2, 8)
    for function, params in [(jnp.cumsum, {"axis": 1}), (lax.cumsum_p, {"axis": 1, "reverse": False})]:
        on_host = dispatcher.call(function, MATRIX, **params)
        for found in (on_host, fetched(dispatcher.call(function, put(MATRIX), **params))):
            np.testing.assert_allclose(found, MATRIX.cumsum(1), atol=1e-6, strict=True)


def test_ops_can_be_traced(dispatcher):
    assert jax.grad(lambda x: dispatcher.ops.mean(dispatcher.ops.square(x), axes=(0,)))(np.ones(2)).sum() == 2


def test_a_mean_of_integers_does_not_wrap(dispatcher):
    assert dispatcher.ops.mean(np.int8([100, 100]), axes=(0,)) == 100


def test_what_is_compiled_in_is_told_apart(dispatcher):
    ones = put(np.ones(1, np.int32))
    found = [fetched(dispatcher.ops.mul(ones, at)) for at in (0, 0.0, -0.0)]
    assert [(at.dtype, np.signbit(at[0])) for at in found] == [("int32", 0), ("float32", 0), ("float32", 1)]


def test_a_late_registration_reaches_a_function_that_was_kept(dispatcher):
    register = dispatcher.table.register
    register("twice(x)", device=lambda x: x * 2)
    twice, square = dispatcher.ops.twice, dispatcher.ops.square
    assert (twice(np.int32([3])), square(np.int32([3]))) == (6, 9)
    register("twice", host=lambda x: x * 20)
    register("mul", host=np.add, device=jnp.subtract)
    assert (twice(np.int32([3])), square(np.int32([3])), fetched(square(put(np.int32([3]))))) == (60, 6, 0)
    assert enters_the_dispatcher(lambda: twice(MATRIX)) == ("host" not in dispatcher.static_backends)


def test_the_generated_source_changes_only_where_there_is_a_kernel():
    dispatcher = Dispatcher(CLIENT, built_in_ops())
    dispatcher.table.register("sort(x)", host=np.sort)
    dynamic = dispatcher.source
    assert (dispatcher.static_backends, "_type(" in dynamic, dynamic.count("return")) == (
        (),
        False,
        len(CALLS) + 1,
    )
    dispatcher.static_backends = ["device"]
    assert (
        "if _type(x) is _Data and _type(y) is _Data:\n        return _add_device(x, y)" in dispatcher.source
    )
    assert dispatcher.source.split("def sort")[1] == dynamic.split("def sort")[1]
    dispatcher.static_backends = []
    assert dispatcher.source == dynamic


def test_the_setting_follows_the_environment(monkeypatch):
    monkeypatch.setenv("XRT_STATIC_DISPATCH_BACKENDS", "device, host")
    assert Dispatcher(CLIENT).static_backends == ("device", "host")
    assert load_config("smoke").runtime.static_dispatch_backends == ["device", "host"]
    assert (
        load_config("smoke", ["runtime.static_dispatch_backends=[]"]).runtime.static_dispatch_backends == []
    )
    with pytest.raises(xrt.InputError, match=r"runtime\.static_dispatch_backends: unknown backend 'tpu'"):
        load_config("smoke", ["runtime.static_dispatch_backends=[tpu]"])


@pytest.mark.parametrize(
    ("schema", "kernels", "expected"),
    [
        ("ad", {"host": abs}, "Did you mean 'add'?"),
        ("add(x)", {"host": abs}, "already declared"),
        ("new(x", {"host": abs}, "expected a schema"),
        ("new(x, *, x)", {"host": abs}, "expected a schema"),
        ("new(x, *, at=len)", {"host": abs}, "literal defaults"),
        ("new(x, **rest)", {"host": abs}, r"cannot have .* \*\*kwargs"),
        ("new(*, size)", {"host": abs}, "needs a `device` parameter"),
        ("new(x, *, device)", {"host": abs}, "its operands choose the backend"),
        ("new(x)", {}, "needs a function"),
    ],
)
def test_a_bad_registration_changes_nothing(schema, kernels, expected):
    before = dict(TABLE.ops)
    with pytest.raises(xrt.ArgumentError, match=expected):
        xrt.register_op(schema, **kernels)
    assert before == TABLE.ops


def test_op_by_op_goes_through_the_dispatcher_and_a_fused_graph_does_not(shared):
    def function(x, host):
        return jnp.sin(x), host * host

    for mode, enters in [("fused", False), ("op_by_op", not shared.static_backends)]:
        compiled = xrt.compile(function, mode=mode)
        assert enters_the_dispatcher(lambda at=compiled: at(jnp.asarray(MATRIX), MATRIX)) == enters


@pytest.mark.parametrize("mode", ["fused", "op_by_op"])
def test_a_late_registration_reaches_a_compiled_graph(shared, mode):
    compiled = xrt.compile(lambda x: jnp.sign(xrt.to_host(x)) * 2, mode=mode)
    assert compiled(np.float32([5])) == 2
    xrt.register_op("sign(x)", host=np.negative)
    assert compiled(np.float32([5])) == -10


def test_a_primitive_with_no_lowering_runs_on_its_host_kernel(shared):
    primitive = jax.extend.core.Primitive("median_of_rows")
    primitive.def_abstract_eval(lambda x: x.update(shape=x.shape[:1]))
    with pytest.raises(xrt.ArgumentError, match=r"give it a host kernel with xrt\.register_op"):
        xrt.compile(primitive.bind)(MATRIX)
    xrt.register_op("median_of_rows(x)", host=lambda x: np.median(x, 1))
    compiled = xrt.compile(lambda x: primitive.bind(x * 2) + 1)
    np.testing.assert_allclose(compiled(MATRIX), np.median(MATRIX * 2, 1) + 1)
    assert [at.op for at in compiled.explain(MATRIX).fallbacks] == ["median_of_rows"]


def test_the_first_op_that_differs_is_named(shared):
    compiled = xrt.compile(lambda x: jnp.exp(graphs.in_scan(x)[0]))
    assert [compiled.first_difference(MATRIX, against=at) for at in ("fused", "backends")] == [None, None]
    xrt.register_op("exp", host=np.expm1)
    xrt.register_op("tanh", host=lambda x: np.tanh(x) + (np.arange(16) == 6).reshape(4, 4))
    assert compiled.first_difference(MATRIX) is None
    found = compiled.first_difference(MATRIX, against="backends")
    assert (found.op, found.index, found.source.partition(":")[0]) == ("tanh", (1, 2), "tests/graphs.py")
    assert found.values["on the host"] - found.values["on the device"] == pytest.approx(1)
    xrt.register_op("tanh", device=jnp.sin)
    assert str(compiled.first_difference(MATRIX)).startswith("tanh at tests/graphs.py:")


@pytest.mark.parametrize("kernel", ["empty", "host", "device"])
@pytest.mark.parametrize("op", ["dynamic", "static"])
def test_the_runtime_stage_times_each_dispatch(monkeypatch, op, kernel):
    entered, dispatch = [], Dispatcher.dispatch
    monkeypatch.setattr(Dispatcher, "dispatch", lambda *call: entered.append(1) or dispatch(*call))
    measured = measure("runtime", op=op, kernel=kernel, calls=5, runs=2, warmup=1)
    assert [(row["op"], row["repeats"]) for row in measured.timings] == [(op, 5)] * 2
    assert [row["passed"] for row in measured.checks] == [True]
    assert len(entered) == (15 + (kernel == "device") if op == "dynamic" else 0)
    assert counters(measured)["timed_executions"] == 10 * (kernel == "device")
