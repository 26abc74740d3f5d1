"""Input files, read a block at a time."""

import io
import tracemalloc
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from xrt.harness.user_code import UserError
from xrt.runtime.shardings import slices
from xrt.sharded.inputs import files, tables
from xrt.sharded.inputs.generated import generated

MATRIX = np.arange(60, dtype=np.float32).reshape(10, 6)
COLUMNS = pa.table({f"c{at}": MATRIX[:, at].copy() for at in range(6)})


def npy(values, **options):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, values, **options)
    return buffer.getvalue()


def parquet(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(table, form=pa.ipc.new_file, **options):
    sink = pa.BufferOutputStream()
    with form(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=3)
    return sink.getvalue().to_pybytes()


def lone(column):
    return pa.table({"a": column})


def read(tmp_path, contents, dtype=None):
    """A mapping is a folder of parts."""
    path = tmp_path / "data"
    for name, part in contents.items() if isinstance(contents, dict) else [("", contents)]:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(part)
    file = files.open_array(str(path))
    whole = np.empty(file.shape, dtype or file.dtype)
    for block in files.read_blocks(str(path), whole.dtype):
        whole[slices(block.index)] = block.values
    return whole


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (files, tables):
        monkeypatch.setattr(module, "BLOCK_BYTES", 16)


READABLE = {
    "npy": (npy(MATRIX), MATRIX),
    "fortran": (npy(np.asfortranarray(MATRIX.reshape(5, 4, 3))), MATRIX.reshape(5, 4, 3)),
    "big-endian": (npy(MATRIX.astype(">f4")), MATRIX),
    "version 3": (npy(MATRIX, version=(3, 0)), MATRIX),
    "scalar": (npy(np.array(3)), np.array(3)),
    "no elements": (npy(MATRIX[:0]), MATRIX[:0]),
    "parquet": (parquet(COLUMNS, row_group_size=4), MATRIX),
    "arrow": (arrow(COLUMNS), MATRIX),
    "compressed": (arrow(COLUMNS, compression="zstd"), MATRIX),
    "stream": (arrow(COLUMNS, pa.ipc.new_stream), MATRIX),
    "one column": (parquet(lone([True, False])), np.array([True, False])),
    "lists": (parquet(lone(MATRIX.reshape(10, 2, 3).tolist())), MATRIX.reshape(10, 2, 3)),
    "tensors": (
        arrow(lone(pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX.reshape(10, 2, 3).swapaxes(1, 2)))),
        MATRIX.reshape(10, 2, 3).swapaxes(1, 2),
    ),
    "dictionary": (arrow(lone(pa.array([7, 5, 7, 7]).dictionary_encode())), np.array([7, 5, 7, 7])),
    "pandas index": (
        parquet(pa.table({"a": [4, 5], "i": [9, 8]}, metadata={"pandas": '{"index_columns": ["i"]}'})),
        np.array([4, 5]),
    ),
    "an index whose metadata another tool dropped": (
        parquet(pa.table({"a": [4, 5], "__index_level_0__": [9, 8], "__index_level_1__": ["x", "y"]})),
        np.array([4, 5]),
    ),
    "unsigned beside signed": (
        parquet(pa.table({"a": pa.array([2**60 + 1], pa.uint64()), "b": [-(2**24) - 1]})),
        np.array([[2**60 + 1, -(2**24) - 1]]),
    ),
    "decimals": (parquet(lone([Decimal("0.07"), Decimal("-1234.35")])), np.array([0.07, -1234.35])),
    "whole decimals": (parquet(lone([Decimal(2**60 + 1)])), np.array([2**60 + 1])),
    "NaN from pandas": (parquet(lone([[0.5, None], [None, 2]])), np.array([[0.5, np.nan], [np.nan, 2]])),
    "parts": (
        {
            "part-10.parquet": parquet(COLUMNS[7:].select([5, 4, 3, 2, 1, 0])),
            "part-2.parquet": parquet(COLUMNS[:7]),
            "part-1.parquet": parquet(COLUMNS[:0]),
            "_SUCCESS": b"",
            "_metadata": parquet(COLUMNS),
            ".part-2.parquet.crc": b"crc",
        },
        MATRIX,
    ),
    "parts of other types": (
        {"0": parquet(lone([1, 2])), "1": parquet(lone([None, 0.5]))},
        np.array([1, 2, np.nan, 0.5]),
    ),
    "npy parts": ({"a.npy": npy(np.asfortranarray(MATRIX[:3])), "b.npy": npy(MATRIX[3:])}, MATRIX),
}
UNREADABLE = {
    "column 'a' has integers that would round": parquet(pa.table({"a": [2**60 + 1], "b": [0.5]})),
    "column 'a' holds 9223372036854775808, which does not fit int64": parquet(
        pa.table({"a": pa.array([2**63], pa.uint64()), "b": [-1]})
    ),
    "column 'a' holds a whole number that does not fit int64": parquet(lone([Decimal(2**70)])),
    "column 'a' has a null among rows 1 to 1": parquet(lone([[0.5, 1], None])),
    "holds no file with rows": {"_SUCCESS": b"", "0": parquet(COLUMNS[:0])},
    "its part 1 has the columns b, and 0 has a": {
        "0": parquet(lone([1])),
        "1": parquet(pa.table({"b": [1]})),
    },
    r"its part 1 has rows of the shape \[3\]": {"0": npy(MATRIX), "1": npy(MATRIX[:, :3])},
    "its part 0: it has integers that would round": {
        "0": parquet(lone([2**24 + 1])),
        "1": parquet(lone([0.5])),
    },
    "its part notes.txt: it is not a .npy": {"0": npy(MATRIX), "notes.txt": b"from the cluster"},
    "holds the folder year=2026": {"0": npy(MATRIX), "year=2026/0": npy(MATRIX)},
    "holds the folder _delta_log": {"0": parquet(COLUMNS), "_delta_log/0.json": b"{}"},
    "integers that would round": parquet(pa.table({"a": [2**24 + 1], "b": [0.5]})),
    "it is empty": b"",
    "not a .npy, Arrow or Parquet file": b"1,2\n3,4\n",
    "each array of an .npz": b"PK\x03\x04 and so on",
    "236 bytes of data, but its header declares 240": npy(MATRIX)[:-4],
    "header is damaged": npy(MATRIX).replace(b"(10, 6)", b"(10, 6 "),
    "holds object, not plain numbers": npy(np.array([None])),
    "does not record bfloat16": npy(np.zeros(2, "V2")),
    "footer": parquet(COLUMNS)[:-9],
    "no rows": parquet(COLUMNS[:0]),
    "column 'a' holds string": parquet(lone(["x"])),
    "column 'a' has a null among rows 8 to 9": parquet(lone([*range(9), None])),
    r"row 1 has the shape \[1\], and the first row has \[2\]": parquet(lone([[1, 2], [3]])),
    "must be the only column": parquet(pa.table({"a": [[1]], "b": [2]})),
}


@pytest.mark.parametrize("name", READABLE)
def test_a_file_is_known_by_its_contents(tmp_path, small_blocks, name):
    contents, expected = READABLE[name]
    found = read(tmp_path, contents)
    assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_bad_file_is_named_with_the_cause(tmp_path, small_blocks, cause):
    with pytest.raises(UserError, match=f"cannot read {tmp_path}/data: .*{cause}"):
        read(tmp_path, UNREADABLE[cause])


@pytest.mark.parametrize(("value", "dtype"), [(2**40, "int32"), (1e300, "float32")])
def test_a_value_that_narrowing_would_change_is_refused(tmp_path, value, dtype):
    with pytest.raises(UserError, match=f"which does not fit {dtype}"):
        read(tmp_path, npy(np.array([1, value])), dtype)


def test_a_value_that_would_flush_to_zero_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds 1e-40, which would flush to zero in float32"):
        read(tmp_path, npy(np.array([0, 1e-37, 1e-40])), "float32")


@pytest.mark.parametrize("write", [npy, lambda values: parquet(lone(values), row_group_size=len(values))])
def test_a_large_file_is_never_held_whole(tmp_path, monkeypatch, write):
    for module in (files, tables):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**20)
    values = np.random.default_rng(0).integers(0, 2**31, 2**23, np.int32)
    (path := tmp_path / "data").write_bytes(write(values))
    total, peak, before = 0, 0, pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        for block in files.read_blocks(str(path), values.dtype):
            total += int(block.values.sum(dtype=np.int64))
            peak = max(peak, tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before)
    finally:
        tracemalloc.stop()
    assert total == values.sum(dtype=np.int64)
    assert peak < values.nbytes / 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool", "complex64"])
def test_generated_values_follow_the_seed_and_the_global_index(dtype):
    def make(part=((0, 300), (0, 400)), seed=0, number=0):
        return generated((300, 400), np.dtype(dtype), part, seed, number)

    whole = make()
    assert (whole.dtype, make(((100, 290), (7, 9))).tolist()) == (dtype, whole[100:290, 7:9].tolist())
    assert len({row.tobytes() for each in (whole, make(seed=1), make(number=1)) for row in each}) == 900
