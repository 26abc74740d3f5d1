"""What the contract leaves out: the clients' insides, choosing one, and bad input on one host."""

import copy
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import VALUES, aligned, like, line
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xrt
from xrt.runtime import moves


@pytest.fixture(params=["pjrt", "ifrt"])
def client(request):
    return type(xrt.get_client(request.param))()


def test_choosing_a_client(monkeypatch):
    assert xrt.get_client() is xrt.get_client("pjrt")
    for value, name in [("1", "ifrt"), ("True", "ifrt"), ("0", "pjrt"), ("", "pjrt")]:
        monkeypatch.setenv("XLA_USE_IFRT", value)
        assert (xrt.get_client().name, xrt.get_client("ifrt").name) == (name, "ifrt")
    with pytest.raises(xrt.InputError, match=r"unknown client 'irft'. Did you mean 'ifrt'"):
        xrt.get_client("irft")
    monkeypatch.setenv("XLA_USE_IFRT", "ifrt")
    with pytest.raises(xrt.InputError, match="XLA_USE_IFRT: expected 1 or 0"):
        xrt.get_client()


def test_the_clients_really_differ():
    held = {}
    for name in ("pjrt", "ifrt"):
        client = xrt.get_client(name)
        x = client.transfer_to_device(VALUES, line("x"))
        executable = client.compile(xrt.Program.from_function(jnp.negative, x.spec))
        held[name] = client.execute_replicated(executable, [x])[0].storage, executable.loaded
    buffers, raw = held["pjrt"]
    assert [buffer.shape for buffer in xrt.get_client("pjrt")._split(buffers)] == [(2, 12)] * 4
    assert not isinstance(buffers, jax.Array)
    assert type(raw).__name__ == "LoadedExecutable"
    array, function = held["ifrt"]
    assert isinstance(function, jax.stages.Compiled)
    np.testing.assert_array_equal(function(array)[0], VALUES)


def test_plain_jax_would_alias_and_cache():
    """The traps are real on this JAX, so the contract has something to catch."""
    source = aligned(np.arange(2**18, dtype=np.int32))
    held = jax.device_put(source, jax.devices()[0])
    assert held.unsafe_buffer_pointer() == source.ctypes.data
    assert np.shares_memory(jax.device_get(held), jax.device_get(held))


def test_no_fetch_goes_through_an_array_that_could_have_cached_one(client, monkeypatch):
    """On a TPU no copy follows the fetch, so this is all that stands between it and the cache."""
    data = client.transfer_to_device(VALUES, jax.devices()[0])
    (buffer,), fetched = client._split(data.storage), []
    monkeypatch.setattr(np, "asarray", lambda x, real=np.asarray: fetched.append(x) or real(x))
    client.transfer_from_device(data)
    client.transfer_from_device(data)
    monkeypatch.undo()
    assert [type(array) for array in fetched] == [type(buffer)] * 2
    assert len(set(map(id, [*fetched, buffer]))) == 3


@pytest.mark.parametrize(
    ("array", "target", "message"),
    [
        (np.zeros(2), 0, "array is float64, which JAX would narrow to float32"),
        ([1, 2], 0, "array is int64"),
        (np.array(["a"]), 0, "array has dtype <U1"),
        (np.zeros(2, ">f4"), 0, "array has dtype >f4"),
        (np.zeros(2, "m8[s]"), 0, "array has dtype timedelta"),
        (np.zeros(2, jnp.int4), 0, "array is int4; dtypes of less than a byte"),
        (VALUES, line(order=(0, 0)), "lists a device twice"),
        (None, 0, "array has dtype object"),
        ([[1], [1, 2]], 0, "array is not an array"),
        (np.ma.masked_equal(VALUES, 1), 0, "array has a mask"),
        (VALUES, "cpu", "target must be a device or a NamedSharding, found str"),
        (VALUES[:6], line("x"), r"array has shape \[6, 12\], which does not divide evenly by P"),
        (VALUES[0], line(None, "x"), "too few dimensions"),
        (VALUES, NamedSharding(AbstractMesh((4,), ("x",)), P()), "target has an abstract mesh"),
        (VALUES, line(P.UNCONSTRAINED), "does not say what each device holds"),
    ],
)
def test_transfers_that_cannot_be_made(client, array, target, message):
    with pytest.raises(xrt.ArgumentError, match=message):
        client.transfer_to_device(array, jax.devices()[0] if target == 0 else target)


def test_shards_that_do_not_make_an_array(client):
    rows, pair, devices = line("x"), np.zeros(2, np.int32), jax.devices()
    shards = [client.transfer_to_device(pair, device) for device in devices]
    whole = client.transfer_to_device(np.zeros(8, np.int32), rows)
    for given, shape, message in [
        ([], (8,), "shards is empty"),
        ({}, (8,), "shards is empty"),
        (shards[:3], (8,), "expected shards for this host's devices 0, 1, 2, 3"),
        (shards, (16,), r"the shard for .* is int32\[2\], expected int32\[4\]"),
        ([*shards[:3], client.transfer_to_device(pair.astype("f4"), devices[3])], (8,), r"is float32\[2\]"),
        ([*shards, shards[0]], (8,), r"shards\[4\] must be alone on its own device"),
        (dict(zip(devices, shards[::-1], strict=True)), (8,), "must be alone on its own device"),
        ([whole], (8,), r"shards\[0\] must be alone"),
        (shards, 8, "needs a tuple as its shape"),
        (whole, (8,), "must be a list or a mapping"),
    ]:
        with pytest.raises(xrt.ArgumentError, match=message):
            client.wrap_shards(given, shape, rows)
    with pytest.raises(xrt.ArgumentError, match=r"is int32\[2\], expected int32\[4\]"):
        client.transfer_shards_to_device(dict.fromkeys(devices, pair), (16,), rows)
    with pytest.raises(xrt.ArgumentError, match=r"unknown semantics 'aliased'. Did you mean 'alias'"):
        client.reshard(whole, rows, "aliased")


def test_every_use_of_a_handle_checks_it(client):
    device = jax.devices()[0]
    deleted, foreign = (
        client.transfer_to_device(VALUES, device),
        xrt.get_client().transfer_to_device(VALUES, device),
    )
    client.delete(deleted)
    for use in (
        client.transfer_from_device,
        client.get_shards,
        client.wait,
        lambda data: client.wait([data]),
        lambda data: client.reshard(data, device),
        lambda data: client.wrap_shards([data], VALUES.shape, device),
        lambda data: client.transfer_to_device(data, device),
    ):
        for data in (deleted, foreign, client.placeholder((8, 12), np.float32, device)):
            with pytest.raises(xrt.HandleError):
                use(data)
    with pytest.raises(xrt.HandleError, match="belongs to"):
        client.delete(foreign)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(foreign)


def test_placeholders_that_do_not_fit_cost_no_donation(client):
    x = client.transfer_to_device(VALUES, line("x"))
    executable = client.compile(xrt.Program.from_function(lambda x: (x + 1, x + 2), x.spec, donate=0))
    fitting = client.placeholder((8, 12), np.float32, line("x"))
    for into, message in [
        ([fitting], "for each of 2 outputs"),
        ([fitting, fitting], r"into\[1\] must be a placeholder that nothing else fills"),
        ([x, None], r"into\[0\] must be a placeholder"),
        ([None, client.placeholder((8, 12), np.int32, line("x"))], r"into\[1\] is int32\[8, 12\], expected"),
        ([None, client.placeholder((8, 12), np.float32, line())], r"into\[1\] has P"),
        (
            [xrt.get_client().placeholder((8, 12), np.float32, line("x")), None],
            r"into\[0\] belongs to the pjrt",
        ),
    ]:
        with pytest.raises(xrt.ArgumentError, match=message):
            client.execute_replicated(executable, [x], into)
    assert (x.state, fitting.state) == ("live", "unfilled")


def test_lengths_that_do_not_fit_a_dynamic_program(client):
    rows = xrt.Bounded(like(VALUES, line()), axis=-1, multiple=1)
    assert rows.buckets == [1, 2, 4, 8, 12]
    executable = client.compile(xrt.DynamicProgram(lambda x, y, length: x + y, rows, rows))
    x, wider = (
        client.transfer_to_device(VALUES[:, :5], rows),
        xrt.Bounded(like(np.zeros((8, 99), "f4"), line()), 1),
    )
    for y, message in [
        (client.transfer_to_device(VALUES[:, :6], rows), r"has length 6, but argument 0 \(x\) has 5"),
        (client.transfer_to_device(np.zeros((8, 13), "f4"), wider), "has length 13, past its bound of 12"),
        (client.transfer_to_device(VALUES[:, :5], line()), "is not padded for this program"),
        (client.transfer_to_device(VALUES[:4], line()), r"is float32\[4, 12\], expected float32\[8, <=12\]"),
        (client.reshard(x, line("x")), "has P"),
    ]:
        with pytest.raises(xrt.ArgumentError, match=rf"argument 1 \(y\) {message}"):
            client.execute_replicated(executable, [x, y])
    for function in (
        lambda x, _: x.reshape(-1),
        lambda x, _: x.T @ x,
        lambda x, _: x[:, 1:],
        lambda x, _: x[:, :3],
    ):
        with pytest.raises(xrt.ArgumentError, match=r"output 0 is .* to be cut back"):
            xrt.DynamicProgram(function, rows)
    with pytest.raises(xrt.ArgumentError, match="cannot be traced at length 1; a larger `multiple`"):
        xrt.DynamicProgram(lambda x, _: jax.lax.top_k(x, 5), rows)
    with pytest.raises(xrt.ArgumentError, match="they share one length"):
        xrt.DynamicProgram(lambda x, y, _: x, rows, wider)
    with pytest.raises(xrt.ArgumentError, match=r"a bucket of spec has shape .* does not divide"):
        xrt.Bounded(like(VALUES, line("x")), multiple=1)


@pytest.mark.parametrize("bound", [1, 100, 128, 129, 10**6])
def test_any_bound_has_at_most_8_buckets(bound):
    buckets = xrt.Bounded(jax.ShapeDtypeStruct((bound,), np.int32)).buckets
    assert (len(buckets) <= 8, buckets[-1]) == (True, bound)


def test_the_cache_forgets_the_least_recently_used(client, monkeypatch):
    monkeypatch.setattr("xrt.runtime.compilation.CACHED_PROGRAMS", 2)
    first, second, third = (xrt.Program.from_function(f, like(VALUES)) for f in (jnp.sin, jnp.cos, jnp.exp))
    for program in (first, second, first, third, first, second):
        client.compile(program)
    assert [client.metrics.snapshot()[name] for name in ("compiles", "cache_hits")] == [4, 2]


def test_counters_lose_nothing_between_threads(client):
    program = xrt.Program.from_function(jnp.negative, like(VALUES))

    def work():
        for _ in range(500):
            client.execute(client.compile(program), [client.transfer_to_device(VALUES, jax.devices()[0])])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    counted = client.metrics.snapshot()
    assert [counted[name] for name in ("executions", "transfers_in", "compiles", "live_handles")] == [
        2000,
        2000,
        1,
        0,
    ]


def test_a_kept_error_is_no_live_handle(client):
    x = client.transfer_to_device(VALUES, line())
    executable = client.compile(xrt.Program.from_function(jnp.add, x.spec, x.spec, donate=0))
    errors = []
    for mistake in (lambda: client.wait([x, None]), lambda: client.execute_replicated(executable, [x, x])):
        with pytest.raises(xrt.ArgumentError) as caught:
            mistake()
        errors.append(caught.value)
    assert client.metrics.snapshot()["live_handles"] == 1


def test_a_broadcast_takes_few_rounds():
    """Each round needs a buffer, so one for each device would not fit on a pod."""
    source = xrt.get_client().transfer_to_device(VALUES, jax.devices()[0]).type
    plan = moves.exchange(source, source._replace(sharding=line()), tuple(jax.devices()))
    assert plan.program.stablehlo.count("collective_permute") == 1 + 2


@pytest.mark.parametrize("order", [("pjrt", "ifrt"), ("ifrt", "pjrt")])
def test_a_program_is_compiled_once_for_both_clients(order):
    found, scale = [], 41 + order.index("pjrt")
    for client in map(xrt.get_client, order):
        before, program = (
            client.metrics.baseline(),
            xrt.Program.from_function(lambda x: scale * x, like(VALUES)),
        )
        (result,) = client.execute(
            client.compile(program), [client.transfer_to_device(VALUES, jax.devices()[0])]
        )
        np.testing.assert_array_equal(client.transfer_from_device(result), scale * VALUES)
        found.append([client.metrics.since(before)[name] for name in ("compiles", "cache_hits")])
    assert found == [[1, 0], [0, 1]]
