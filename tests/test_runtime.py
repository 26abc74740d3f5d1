import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.runtime.pjrt import PjrtClient
from xrt.runtime.program import ArgumentError, Program


@pytest.fixture
def client():
    return PjrtClient()


def sharding(order, *spec):
    return NamedSharding(Mesh(np.array(jax.devices())[order], ("x",)), PartitionSpec(*spec))


def put(client, array, onto):
    shards = {device: array[index] for device, index in onto.devices_indices_map(array.shape).items()}
    return client.transfer_shards_to_device(shards, array.shape, onto)


def at_offset(offset):
    """Words that start `offset` bytes after a 64-byte boundary."""
    raw = np.zeros(2**20 + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    words = raw[start : start + 2**20].view(np.uint32)
    words[:] = np.arange(words.size)
    return words


def test_plain_jax_would_alias_and_cache():
    """The traps are real on this JAX, so the tests below have something to catch."""
    source = at_offset(0)
    held = jax.device_put(source, jax.devices()[0])
    assert held.unsafe_buffer_pointer() == source.ctypes.data
    assert np.shares_memory(jax.device_get(held), jax.device_get(held))


@pytest.mark.parametrize("offset", [0, 16])
def test_a_transfer_to_a_device_is_a_finished_copy(client, offset):
    source = at_offset(offset)
    data = client.transfer_to_device(source, jax.devices()[1])
    source[:] = 0
    assert data.storage[0].unsafe_buffer_pointer() != source.ctypes.data
    np.testing.assert_array_equal(client.transfer_from_device(data), np.arange(source.size))


def test_every_fetch_is_a_new_copy(client):
    data = client.transfer_to_device(at_offset(0), jax.devices()[0])
    first, second = client.transfer_from_device(data), client.transfer_from_device(data)
    assert len({first.ctypes.data, second.ctypes.data, data.storage[0].unsafe_buffer_pointer()}) == 3
    assert client.metrics.snapshot()["bytes_out"] == 2 * 2**20


def test_no_fetch_goes_through_an_array_that_could_have_cached_one(client, monkeypatch):
    """On a TPU no copy follows the fetch, so this is all that stands between it and the cache."""
    data = client.transfer_to_device(at_offset(0), jax.devices()[0])
    fetched, array_type = [], type(data.storage[0])
    monkeypatch.setattr(np, "asarray", lambda x, real=np.asarray: fetched.append(x) or real(x))
    client.transfer_from_device(data)
    client.transfer_from_device(data)
    monkeypatch.undo()
    assert [type(array) for array in fetched] == [array_type] * 2
    assert len(set(map(id, [*fetched, data.storage[0]]))) == 3


def test_execution_follows_the_mesh_and_keeps_unused_arguments(client):
    rows = sharding([2, 0, 3, 1], "x")
    spec = jax.ShapeDtypeStruct((8,), np.int32, sharding=rows)
    program = Program.from_function(lambda unused, x: x[::-1] * 2, spec, spec, out_sharding=rows)
    x = np.arange(8, dtype=np.int32)
    (y,) = client.execute_replicated(
        client.compile(program), [put(client, 0 * x, rows), put(client, x, rows)]
    )
    found = {
        device.id: client.transfer_from_device(at).tolist() for device, at in client.get_shards(y).items()
    }
    assert found == {2: [14, 12], 0: [10, 8], 3: [6, 4], 1: [2, 0]}


def test_arguments_that_raw_execution_would_misread(client):
    rows = sharding([0, 1, 2, 3], "x")
    spec = jax.ShapeDtypeStruct((8,), np.int32, sharding=rows)
    executable = client.compile(Program.from_function(lambda x: x + 1, spec, out_sharding=rows))
    x = np.arange(8, dtype=np.int32)
    for arguments, expected in [
        ([], "takes 1 arguments, found 0"),
        ([put(client, x.astype(np.float32), rows)], r"argument 0 is float32\[8\], expected int32\[8\]"),
        ([put(client, x[:4], rows)], r"argument 0 is int32\[4\]"),
        ([put(client, x, sharding([0, 1, 2, 3]))], "argument 0 has NamedSharding"),
        ([put(client, x, sharding([1, 0, 2, 3], "x"))], "argument 0 has NamedSharding"),
    ]:
        with pytest.raises(ArgumentError, match=expected):
            client.execute_replicated(executable, arguments)


def test_transfers_that_cannot_be_made(client):
    rows, pair = sharding([0, 1, 2, 3], "x"), np.zeros(2, np.int32)
    with pytest.raises(ArgumentError, match="narrow float64"):
        client.transfer_to_device(np.zeros(2), jax.devices()[0])
    with pytest.raises(ArgumentError, match="expected shards for"):
        client.transfer_shards_to_device({jax.devices()[0]: pair}, (8,), rows)
    with pytest.raises(ArgumentError, match=r"is int32\[2\], expected int32\[4\]"):
        client.transfer_shards_to_device(dict.fromkeys(jax.devices(), pair), (16,), rows)
    with pytest.raises(ArgumentError, match="fetch its shards"):
        client.transfer_from_device(put(client, np.zeros(8, np.int32), rows))
