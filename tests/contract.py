"""What both clients promise, in one process and on each host of a job. Either has four devices.

Each `shows_*` function asserts on this host's share, and returns arrays that the clients must agree on.
"""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xrt

VALUES = np.arange(96, dtype=np.float32).reshape(8, 12)
NOISE = np.random.default_rng(0).normal(size=(8, 12)).astype(np.float32)


def line(*spec, order=(0, 1, 2, 3)):
    return NamedSharding(Mesh(np.array(jax.devices())[list(order)], ("x",)), P(*spec))


def grid(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b")), P(*spec))


def like(array, sharding=None):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def holds(client, data, expected, **tolerance):
    """Checks each of this host's shards where JAX says it belongs, and returns them."""
    assert (data.shape, data.dtype) == (expected.shape, expected.dtype)
    shards = client.get_shards(data)
    assert set(shards) == data.sharding.addressable_devices
    fetched = []
    for device, shard in shards.items():
        fetched.append(client.transfer_from_device(shard))
        part = expected[data.sharding.devices_indices_map(expected.shape)[device]]
        if tolerance:
            np.testing.assert_allclose(fetched[-1], part, **tolerance)
        else:
            np.testing.assert_array_equal(fetched[-1], part, strict=True)
    return fetched


def pointers(client, data):
    return {device: buffer.unsafe_buffer_pointer() for device, buffer in client._buffers(data).items()}


@contextlib.contextmanager
def counting(client):
    moved, before = {}, client.metrics.baseline()
    yield moved
    moved.update(client.metrics.since(before))


def aligned(array, offset=0):
    """A copy that starts `offset` bytes after a 64-byte boundary."""
    raw = np.zeros(array.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    placed = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


def run(client, program, *arrays):
    executable = client.compile(program)
    specs = executable.inputs
    handles = [client.transfer_to_device(x, spec.sharding) for x, spec in zip(arrays, specs, strict=True)]
    return client.execute_replicated(executable, handles)


def shows_transfers_to_every_kind_of_target(client):
    targets = [line("x"), line(None, "x"), line(), line("x", order=(2, 0, 3, 1)), grid("b"), grid("b", "a")]
    for target in [*targets, *jax.devices()]:
        holds(client, client.transfer_to_device(VALUES, target), VALUES)
    for target in (line(), grid("b"), jax.local_devices()[1]):  # Every host has all of these.
        fetched = client.transfer_from_device(client.transfer_to_device(VALUES, target))
        np.testing.assert_array_equal(fetched, VALUES)
    for odd in (VALUES[::-1], VALUES.T, np.broadcast_to(VALUES[0], (4, 12)), VALUES[:0]):
        holds(client, client.transfer_to_device(odd, line("x")), odd)
    holds(client, client.transfer_to_device(np.int32(7), line()), np.array(7, np.int32))


def shows_many_transfers_at_once_copy_and_are_counted(client):
    sources, target = [aligned(VALUES), aligned(NOISE[:4])], grid("b")
    with counting(client) as moved:
        handles = client.transfer_many_to_device(sources, target)
        for source in sources:
            source[...] = 0
        fetched = client.transfer_many_from_device(handles)
    np.testing.assert_array_equal(np.vstack(fetched), np.vstack([VALUES, NOISE[:4]]))
    local = len(target.addressable_devices)
    assert (moved["transfers_in"], moved["bytes_in"]) == (2 * local, 288 * local)
    assert (moved["transfers_out"], moved["bytes_out"]) == (4, 576)
    assert client.transfer_many_to_device([], target) == client.transfer_many_from_device([]) == []
    with pytest.raises(xrt.ArgumentError, match="arrays must be a list"):
        client.transfer_many_to_device(VALUES, target)
    client.delete(handles[1])
    with pytest.raises(xrt.HandleError, match=r"handles\[1\] was deleted"):
        client.transfer_many_from_device(handles)
    return fetched


def shows_every_dtype_arrives_and_moves(client):
    for dtype in (bool, np.uint8, np.int32, jnp.bfloat16, np.float16, jnp.float8_e4m3fn, np.complex64):
        values = (VALUES % 7).astype(dtype)
        data = client.transfer_to_device(values, line("x"))
        holds(client, client.reshard(data, line("x", order=(3, 2, 1, 0))), values)


def shows_moves_keeping_the_bits_of_a_nan(client):
    bits = np.array([0x7F81, 0xFFFF, 0x0001, 0x8000], np.uint16)
    data = client.transfer_to_device(bits.view(jnp.bfloat16), line("x"))
    for target in (line(), line(order=(3, 2, 1, 0))):
        assert client.transfer_from_device(client.reshard(data, target)).tobytes() == bits.tobytes()


def shows_shards_go_in_and_come_apart_without_copies(client):
    rows = line("x", order=(3, 1, 2, 0))
    parts = {at: VALUES[index] for at, index in rows.addressable_devices_indices_map(VALUES.shape).items()}
    data = client.transfer_shards_to_device(dict(reversed(parts.items())), VALUES.shape, rows)
    with counting(client) as moved:
        shards = client.get_shards(data)
        wrapped = client.wrap_shards(list(shards.values())[::-1], VALUES.shape, rows)
    assert moved["copies"] == moved["bytes_in"] == moved["bytes_out"] == 0
    assert pointers(client, wrapped) == pointers(client, data)
    client.delete(data)
    holds(client, wrapped, VALUES)
    program = xrt.Program.from_function(lambda x: x[::-1], wrapped.spec, out_shardings=rows)
    return holds(client, client.execute_replicated(client.compile(program), [wrapped])[0], VALUES[::-1])


def shows_each_replica_getting_what_it_was_given(client):
    """Replicas that differ are the caller's mistake, and hiding it would leave nothing to detect."""
    for sharding in (line(), grid("a")):
        shape = sharding.shard_shape((2,))
        given = {device: np.full(shape, device.id, np.int32) for device in sharding.addressable_devices}
        for device, shard in client.get_shards(
            client.transfer_shards_to_device(given, (2,), sharding)
        ).items():
            np.testing.assert_array_equal(client.transfer_from_device(shard), given[device])


def shows_copy_alias_and_donate_from_the_host(client):
    device, values = jax.local_devices()[0], np.arange(2**18, dtype=np.int32)
    for offset, target in itertools.product((0, 16), (device, line("x"))):
        source = aligned(values, offset)
        copied = client.transfer_to_device(source, target)
        source[:] = 0
        holds(client, copied, values)

    for semantics in ("alias", "donate"):
        source = aligned(values)
        with counting(client) as moved:
            shared = client.transfer_to_device(source, device, semantics)
        assert (pointers(client, shared), moved["bytes_in"]) == ({device: source.ctypes.data}, 0)
        assert source.flags.writeable == (semantics == "alias")
        # The device may read the host's memory, but never write to it.
        program = xrt.Program.from_function(lambda x: x + 1, shared.spec, donate=0)
        holds(client, client.execute(client.compile(program), [shared])[0], values + 1)
        np.testing.assert_array_equal(source, values)

    with counting(client) as moved:
        unaligned = client.transfer_to_device(aligned(values, 4), device, "alias")
    assert moved["bytes_in"] == values.nbytes
    holds(client, unaligned, values)


def shows_every_fetch_is_a_new_copy(client):
    data = client.transfer_to_device(VALUES, line())
    with counting(client) as moved:
        fetches = [client.transfer_from_device(data) for _ in range(2)]
    addresses = [*(fetch.ctypes.data for fetch in fetches), *pointers(client, data).values()]
    assert len(set(addresses)) == len(addresses)
    assert (moved["bytes_out"], moved["transfers_out"]) == (2 * VALUES.nbytes, 2)


def shows_copy_alias_and_donate_between_shardings(client):
    data = client.transfer_to_device(VALUES, line("x"))
    original, same = pointers(client, data), grid(("a", "b"))
    with counting(client) as moved:
        copied = client.reshard(data, same)
    assert not set(pointers(client, copied).values()) & set(original.values())
    assert (moved["copies"], moved["bytes_copied"]) == (len(original), len(original) * VALUES.nbytes // 4)

    with counting(client) as moved:
        aliased = client.reshard(data, same, "alias")
        assert (data.state, pointers(client, aliased)) == ("live", original)
        donated = client.reshard(aliased, line("x", None), "donate")
    assert (pointers(client, donated), moved["copies"], moved["compiles"]) == (original, 0, 0)
    assert (data.state, aliased.state, copied.state) == ("donated", "donated", "live")

    with counting(client) as moved:
        swapped = client.reshard(donated, line("x", order=(0, 1, 3, 2)), "alias")
    kept = {device.id for device, pointer in pointers(client, swapped).items() if pointer == original[device]}
    assert kept == {device.id for device in jax.devices()[:2] if device in original}
    assert moved["copies"] == len(original) - len(kept)
    return holds(client, swapped, VALUES) + holds(client, copied, VALUES)


def shows_resharding_between_every_pair_of_layouts(client):
    layouts = [line("x"), line(None, "x"), line(), grid("b", "a"), grid("a"), line("x", order=(2, 0, 3, 1))]
    for source, target in itertools.permutations(layouts, 2):
        moved = client.reshard(client.transfer_to_device(VALUES, source), target)
        assert moved.sharding == target
        holds(client, moved, VALUES)


def shows_copies_between_devices_and_hosts(client):
    first, _, third, last = jax.devices()
    tour = [
        *(first, jax.devices()[1], last, line("x"), third, line("x", order=(0, 1))),
        *(line("x", order=(3, 2)), line(None, "x", order=(1, 0, 2)), line(order=(1, 3)), grid("a", "b")),
    ]
    data = client.transfer_to_device(VALUES, tour[0])
    for target in tour[1:]:
        data = client.reshard(data, target, "donate")
        holds(client, data, VALUES)
    for odd in (np.array(5, np.int32), VALUES[:0]):
        holds(client, client.reshard(client.transfer_to_device(odd, last), line()), odd)


def shows_a_result_of_one_host_reaching_another(client):
    first, last = jax.devices()[0], jax.devices()[-1]
    if first in jax.local_devices():
        x = client.transfer_to_device(VALUES, first)
        (y,) = client.execute(client.compile(xrt.Program.from_function(jnp.negative, x.spec)), [x])
    else:
        y = client.placeholder(VALUES.shape, VALUES.dtype, first)
    return holds(client, client.reshard(y, last), -VALUES)


def shows_host_memory_as_a_target(client):
    pinned = line("x").with_memory_kind("pinned_host")
    data = client.reshard(client.transfer_to_device(VALUES, pinned), pinned.update(spec=P(None, "x")))
    assert {shard.sharding.memory_kind for shard in client.get_shards(data).values()} == {"pinned_host"}
    holds(client, data, VALUES)
    (same,) = client.execute_replicated(
        client.compile(xrt.Program.from_function(lambda x: x, data.spec)), [data]
    )
    assert same.sharding.memory_kind == "pinned_host"
    holds(client, same, VALUES)
    with pytest.raises(xrt.ArgumentError, match="in pinned_host memory, expected"):
        program = xrt.Program.from_function(jnp.negative, like(VALUES, line(None, "x")))
        client.execute_replicated(client.compile(program), [data])


def shows_one_device_executing_alone(client):
    """Hosts run different programs, different numbers of times, so any barrier between them would hang."""
    device, times = jax.local_devices()[-1], 1 + 2 * jax.process_index()
    data = client.transfer_to_device(VALUES, device)
    executable = client.compile(xrt.Program.from_function(lambda x: x + times, data.spec))
    for _ in range(times):
        (data,) = client.execute(executable, [data])
    return holds(client, data, VALUES + times * times)


def layer(weights, x, unused):
    return {"y": jnp.tanh(x @ weights["w"].T) + weights["b"], "total": x.sum()}


def shows_a_function_of_pytrees_across_the_mesh(client):
    weights = {"b": like(NOISE[0, :8]), "w": like(NOISE, grid(None, "b"))}
    program = xrt.Program.from_function(layer, weights, like(NOISE, grid("a", "b")), like(VALUES))
    total, y = run(client, program, NOISE[0, :8], NOISE, NOISE, VALUES)
    assert (total.sharding, y.sharding.mesh) == (grid(), grid().mesh)
    expected = np.tanh(NOISE @ NOISE.T) + NOISE[0, :8]
    return holds(client, y, expected, atol=1e-5) + holds(client, total, np.array(NOISE.sum()), atol=1e-5)


def shows_meshes_of_explicit_axes(client):
    rows = NamedSharding(jax.make_mesh((4,), ("x",)), P("x"))
    executable = client.compile(xrt.Program.from_function(lambda x: x * 2, like(VALUES, rows)))
    with jax.set_mesh(rows.mesh):
        data = client.reshard(client.transfer_to_device(VALUES, rows.update(spec=P(None, "x"))), line("x"))
        for _ in range(2):
            (data,) = client.execute_replicated(executable, [data])
    return holds(client, client.reshard(data, grid("b")), VALUES * 4)


def shows_large_constants_and_outputs_that_are_inputs(client):
    table = np.arange(4096, dtype=np.float32)
    x = client.transfer_to_device(table, line("x"))
    program = xrt.Program.from_function(lambda x: (x + table, x, x, 1.5), x.spec)
    total, same, again, constant = client.execute_replicated(client.compile(program), [x])
    addresses = [pointer for data in (x, same, again) for pointer in pointers(client, data).values()]
    assert len(set(addresses)) == len(addresses)
    doubling = client.compile(xrt.Program.from_function(lambda x: x * 2, constant.spec))
    holds(client, client.execute_replicated(doubling, [constant])[0], np.array(3, np.float32))
    (made,) = run(client, xrt.Program.from_function(lambda: jnp.asarray(table), out_shardings=line("x")))
    return holds(client, total, 2 * table) + holds(client, made, table)


def centred():
    def block(x):
        return jnp.sin(x - jax.lax.pmean(x, "x"))

    function = jax.jit(jax.shard_map(block, mesh=line().mesh, in_specs=P("x"), out_specs=P("x")))
    return function, np.sin(NOISE - np.tile(NOISE.reshape(4, 2, 12).mean(axis=0), (4, 1)))


def shows_every_source_of_a_program_gives_the_same_bits(client):
    (function, expected), spec = centred(), like(NOISE, line("x"))
    exported = jax.export.export(function)(spec)
    programs = [
        xrt.Program.from_function(function, spec),
        xrt.Program.from_export(exported),
        xrt.Program.from_export(bytes(exported.serialize()), spec),
        xrt.Program.from_stablehlo(function.lower(spec).as_text()),
        xrt.Program.from_stablehlo(exported.mlir_module_serialized, spec),
    ]
    results = []
    for program in programs:
        assert client.compile(program).inputs[0].sharding.is_equivalent_to(line("x"), 2)
        results.append(holds(client, run(client, program, NOISE)[0], expected, atol=1e-6))
        np.testing.assert_array_equal(results[-1], results[0])
    return results[0]


def shows_an_export_with_symbolic_shapes(client):
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 12"), np.float32)
    exported = jax.export.export(jax.jit(lambda x, unused: x * x.shape[0]), platforms=["tpu", "cpu"])
    program = xrt.Program.from_export(exported(symbolic, like(NOISE)), like(VALUES, line("x")), like(NOISE))
    return holds(client, run(client, program, VALUES, NOISE)[0], VALUES * 8)


GSPMD = """
func.func @main(%x: tensor<8x12xf32> {mhlo.sharding = "{devices=[4,1]0,3,1,2}", tf.aliasing_output = 0 : i32},
                %y: tensor<8x12xf32> {mhlo.sharding = "{replicated}"})
    -> (tensor<8x12xf32> {mhlo.sharding = "{devices=[4,1]0,3,1,2}"}) {
  %0 = stablehlo.add %x, %y {mhlo.sharding = "{replicated}"} : tensor<8x12xf32>
  %1 = stablehlo.custom_call @Sharding(%0) {mhlo.sharding = "{devices=[1,4]0,3,1,2}"}
    : (tensor<8x12xf32>) -> tensor<8x12xf32>
  return %1 : tensor<8x12xf32>
}
"""


def shows_a_module_with_hlo_shardings(client):
    executable = client.compile(xrt.Program.from_stablehlo(GSPMD))
    permuted = line("x", order=(0, 3, 1, 2))
    x, y = client.transfer_to_device(VALUES, permuted), client.transfer_to_device(VALUES, line())
    (total,) = client.execute_replicated(executable, [x, y])
    assert (x.state, y.state) == ("donated", "live")
    assert total.sharding.is_equivalent_to(permuted, 2)
    return holds(client, total, 2 * VALUES)


def shows_the_compile_cache(client):
    def program(scale, sharding=None):
        constant = np.full(4096, scale + ord(client.name[0]), np.float32)  # The clients share their cache.
        return xrt.Program.from_function(
            lambda x: x + constant[: x.size], like(constant, sharding or line("x"))
        )

    with counting(client) as moved:
        first = client.compile(program(11))
        assert client.compile(program(11)) is first
        assert client.compile(program(12)) is not first
        assert client.compile(program(11, line("x", order=(1, 0, 2, 3)))) is not first
    assert (moved["compiles"], moved["cache_hits"]) == (3, 1)


def shows_an_executable_surviving_serialization(client):
    function, expected = centred()
    executable = client.compile(xrt.Program.from_function(function, like(NOISE, line("x")), donate=0))
    with counting(client) as moved:
        loaded = client.deserialize(client.serialize(executable))
    assert (moved["compiles"], loaded.inputs, loaded.outputs) == (0, executable.inputs, executable.outputs)
    x = client.transfer_to_device(NOISE, line("x"))
    (y,) = client.execute_replicated(loaded, [x])
    assert x.state == "donated"
    return holds(client, y, expected, atol=1e-6)


def shows_placeholders_filled_by_an_execution(client):
    x = client.transfer_to_device(VALUES, line("x"))
    program = xrt.Program.from_function(lambda x: (x + 1, x + 2), x.spec, out_shardings=line("x"))
    executable = client.compile(program)
    later = client.placeholder(VALUES.shape, VALUES.dtype, grid(("a", "b")))
    assert (later.state, later.sharding) == ("unfilled", grid(("a", "b")))
    _, filled = client.execute_replicated(executable, [x], into=[None, later])
    assert filled is later
    return holds(client, client.execute_replicated(executable, [later])[0], VALUES + 3)


def shows_donation_ending_exactly_the_handles_that_share_memory(client):
    x = client.transfer_to_device(VALUES, line("x"))
    before, shards = pointers(client, x), list(client.get_shards(x).values())
    step = client.compile(xrt.Program.from_function(lambda x: x + 1, x.spec, donate=[0]))
    (y,) = client.execute_replicated(step, [x])
    assert pointers(client, y) == before
    assert {data.state for data in (x, *shards)} == {"donated"}

    first, second, *_ = client.get_shards(y).values()
    client.execute(client.compile(xrt.Program.from_function(lambda x: x * 0, first.spec, donate=0)), [first])
    assert (y.state, first.state, second.state) == ("donated", "donated", "live")
    assert client.transfer_from_device(second).all()


def shows_training_in_steady_state_making_no_copy_and_no_compile(client):
    def step(w, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(x @ w.T) ** 2))(w)
        return w - 0.1 * gradient, loss

    w, x = client.transfer_to_device(NOISE / 8, line()), client.transfer_to_device(NOISE, line("x"))
    program = xrt.Program.from_function(step, w.spec, x.spec, out_shardings=[line(), None], donate=0)
    executable = client.compile(program)
    w, first = client.execute_replicated(executable, [w, x])
    with counting(client) as moved:
        for _ in range(5):
            w, loss = client.execute_replicated(executable, [w, x])
        client.wait([w, loss])
    assert {name: amount for name, amount in moved.items() if amount and "seconds" not in name} == {
        "executions": 5,
        "live_handles": 1,
    }
    assert moved["launch_seconds"] > 0 < moved["wait_seconds"]
    assert client.transfer_from_device(loss) < client.transfer_from_device(first)
    return [client.transfer_from_device(w)]


def shows_100_lengths_in_at_most_8_compiles(client):
    rows = xrt.Bounded(jax.ShapeDtypeStruct((5000, 3), np.int32, sharding=line("x")))
    own = ord(client.name[0])  # The clients share their cache.
    program = xrt.DynamicProgram(
        lambda x, shift, length: ((x + shift + own).T, x.sum(axis=0), length),
        rows,
        jax.ShapeDtypeStruct((), np.int32),
        out_shardings=line(),
    )
    lengths = [0, *range(1, 70), *range(70, 5000, 175), 5000]
    assert len(set(lengths)) == 100
    with counting(client) as moved:
        executable, shift = client.compile(program), client.transfer_to_device(np.int32(9), line())
        for length in lengths:
            values = np.arange(3 * length, dtype=np.int32).reshape(length, 3)
            outputs = client.execute_replicated(executable, [client.transfer_to_device(values, rows), shift])
            assert outputs[0].shape == (3, length)
            wanted = (values + 9 + own).T, values.sum(axis=0), length
            for output, expected in zip(outputs, wanted, strict=True):
                np.testing.assert_array_equal(client.transfer_from_device(output), expected)
    assert moved["compiles"] == 8


def shows_padding_never_leaking_into_the_next_program(client):
    rows = xrt.Bounded(jax.ShapeDtypeStruct((16,), np.float32, sharding=line("x")))
    invert = client.compile(xrt.DynamicProgram(lambda x, _: 1 / x, rows, out_shardings=line("x"), donate=0))
    mean = client.compile(xrt.DynamicProgram(lambda x, length: x.sum() / length, rows))
    x = client.transfer_to_device(np.full(5, 0.5, np.float32), rows)
    (y,) = client.execute_replicated(invert, [x])
    assert x.state == "donated"
    gathered = client.transfer_from_device(client.reshard(y, line()))
    np.testing.assert_array_equal(gathered, np.full(5, 2, np.float32))
    return holds(client, client.execute_replicated(mean, [y])[0], np.array(2, np.float32))


def shows_padding_staying_out_of_the_answer(client):
    rows = xrt.Bounded(jax.ShapeDtypeStruct((64,), np.float32, sharding=line("x")))
    program = xrt.DynamicProgram(lambda x, _: (x.max(), x[-1], jnp.sort(x)), rows, out_shardings=line())
    x = client.transfer_to_device(np.array([-3, -1, -2, -8, -5], np.float32), rows)
    outputs = list(map(client.transfer_from_device, client.execute_replicated(client.compile(program), [x])))
    assert [output.tolist() for output in outputs] == [-1, -5, [-8, -5, -3, -2, -1]]
    return outputs


def shows_memory_and_handles_coming_back(client):
    device, size = jax.local_devices()[0], 2**22
    client.wait()
    handles, idle = client.metrics.baseline()["live_handles"], client.memory_info(device).in_use

    def growth():
        megabytes = round((client.memory_info(device).in_use - idle) / 2**20)
        return megabytes, client.metrics.snapshot()["live_handles"] - handles

    data = client.transfer_to_device(np.zeros(size, np.int32), line("x"))
    shard = client.get_shards(data)[device]
    assert growth() == (4, 2)
    memory = client.compile(xrt.Program.from_function(jnp.negative, data.spec, donate=0)).memory
    assert (memory.arguments, memory.outputs, memory.reused) == (size, size, size)
    client.delete(data)
    client.delete(data)
    assert growth() == (4, 1)
    del shard
    assert growth() == (0, 0)


def shows_bad_arguments_named_and_nothing_lost(client):
    other = xrt.get_client({"pjrt": "ifrt", "ifrt": "pjrt"}[client.name])
    rows, put = line("x"), client.transfer_to_device
    spec = like(VALUES, rows)
    executable = client.compile(
        xrt.Program.from_function(lambda x, w: x + w["k"], spec, {"k": spec}, donate=0)
    )
    x, deleted, donated = (put(VALUES, rows) for _ in range(3))
    client.delete(deleted)
    client.execute_replicated(executable, [donated, x])
    bounded = xrt.Bounded(spec)
    for second, error, message in [
        (put(VALUES[:4], rows), xrt.ArgumentError, r"is float32\[4, 12\], expected float32\[8, 12\]"),
        (put(VALUES.astype(np.int32), rows), xrt.ArgumentError, r"is int32\[8, 12\], expected float32"),
        (put(VALUES, line(None, "x")), xrt.ArgumentError, "has P.* expected P.*; reshard it first"),
        (put(VALUES, line("x", order=(1, 0, 2, 3))), xrt.ArgumentError, r"has P.* of devices \[1, 0, "),
        (put(VALUES, jax.local_devices()[0]), xrt.ArgumentError, "has device"),
        (put(VALUES[:5], bounded), xrt.ArgumentError, "has a bounded dimension"),
        (VALUES, xrt.ArgumentError, "is a ndarray, not a handle"),
        (deleted, xrt.HandleError, "was deleted"),
        (donated, xrt.HandleError, "was donated"),
        (client.placeholder((8, 12), np.float32, rows), xrt.HandleError, "is a placeholder that no"),
        (other.transfer_to_device(VALUES, rows), xrt.HandleError, f"belongs to the {other.name} client"),
    ]:
        with pytest.raises(error, match=rf"argument 1 \(w\['k'\]\) {message}"):
            client.execute_replicated(executable, [x, second])
    for twin in (x, client.reshard(x, rows, "alias"), client.reshard(x, grid(("a", "b")), "alias")):
        with pytest.raises(xrt.HandleError, match=r"argument 0 \(x\) is donated, but shares .* argument 1"):
            client.execute_replicated(executable, [x, twin])
    for arguments in ([], [x], [x, x, x]):
        with pytest.raises(xrt.ArgumentError, match=f"takes 2 arguments, found {len(arguments)}"):
            client.execute_replicated(executable, arguments)
    with pytest.raises(xrt.HandleError, match=f"executable belongs to the {client.name} client"):
        other.execute_replicated(executable, [x, x])
    with pytest.raises(xrt.ArgumentError, match="is for 4 devices; use execute_replicated"):
        client.execute(executable, [x, put(VALUES, rows)])
    with pytest.raises(xrt.ArgumentError, match="array has length 9, past its bound of 8"):
        put(np.zeros((9, 12), np.float32), bounded)
    return holds(client, client.execute_replicated(executable, [x, put(VALUES, rows)])[0], 2 * VALUES)


def shows_hosts_agreeing_though_their_code_is_in_different_folders(client):
    def programs(folder):
        function = jax.jit(eval(compile("lambda x: x.sum(axis=0) - 7", f"/{folder}/model.py", "eval")))
        spec = like(VALUES, line("x"))
        return [
            xrt.Program.from_function(function, spec),
            xrt.Program.from_export(jax.export.export(function)(spec)),
            xrt.Program.from_stablehlo(function.lower(spec).as_text(debug_info=True)),
        ]

    fetched = []
    for program, other in zip(programs(f"host{jax.process_index()}"), programs("other"), strict=True):
        assert program.bytecode() == other.bytecode()  # Otherwise the next line would hang, not fail.
        fetched += holds(client, run(client, program, VALUES)[0], VALUES.sum(axis=0) - 7)
    return fetched


def shows_what_a_host_cannot_do_alone(client):
    rows, remote = client.transfer_to_device(VALUES, line("x")), set(jax.devices()) - set(jax.local_devices())
    if not remote:
        np.testing.assert_array_equal(client.transfer_from_device(rows), VALUES)
    for device in remote:
        with pytest.raises(xrt.ArgumentError, match="part of it is on other hosts only"):
            client.transfer_from_device(rows)
        with pytest.raises(xrt.ArgumentError, match="runs on other hosts' devices only"):
            client.compile(
                xrt.Program.from_function(jnp.negative, client.transfer_to_device(VALUES, device).spec)
            )
        with pytest.raises(xrt.ArgumentError, match="device must be one of this host's"):
            client.memory_info(device)


PROMISES = [name.removeprefix("shows_") for name in list(globals()) if name.startswith("shows_")]


def on_both_clients(promise):
    results = [globals()[f"shows_{promise}"](xrt.get_client(name)) or [] for name in ("pjrt", "ifrt")]
    as_bits = [[(array.dtype, array.shape, array.tobytes()) for array in arrays] for arrays in results]
    assert as_bits[0] == as_bits[1]
    return jax.process_count()
