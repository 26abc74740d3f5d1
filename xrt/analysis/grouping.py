"""Groups a table's rows, for statistics that Arrow does not compute exactly."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa


def grouped(table: pa.Table, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Each combination of the keys, in the order first seen, with the positions of its rows."""
    numbered = table.select(keys).append_column("row", pa.array(np.arange(table.num_rows)))
    groups = numbered.group_by(keys, use_threads=False).aggregate([("row", "list"), ("row", "min")])
    groups = groups.sort_by("row_min")
    for key, rows in zip(groups.select(keys).to_pylist(), groups["row_list"], strict=True):
        yield key, rows.values.to_numpy()
