"""The catalogue of sharded programs, each with an independent NumPy reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt.stages.arrays import Spec
from xrt.stages.group import AXIS

ROWS: Spec = (AXIS, None)
COLUMNS: Spec = (None, AXIS)
WHOLE: Spec = (None, None)
_WIDTH = 8


@dataclass(frozen=True)
class Check:
    """Inputs are float32 holding small whole numbers, so results are exact on any platform."""

    about: str
    inputs: Callable[[int], list[tuple[tuple[int, int], Spec]]]  # Shapes and specs, for n devices.
    output: Spec
    program: Callable[..., Any]  # Takes n and the inputs.
    reference: Callable[..., np.ndarray]  # Takes n and the whole inputs.
    per_device: bool = True  # The program sees one device's blocks; otherwise the compiler partitions it.


def _two_rows_each(n: int) -> list[tuple[tuple[int, int], Spec]]:
    return [((2 * n, _WIDTH), ROWS)]


CHECKS = {
    "psum": Check(
        "every device gets the sum of all blocks",
        _two_rows_each,
        WHOLE,
        lambda n, x: lax.psum(x, AXIS),
        lambda n, x: x.reshape(n, 2, _WIDTH).sum(axis=0),
    ),
    "all_gather": Check(
        "every device gets all blocks, in mesh order",
        _two_rows_each,
        WHOLE,
        lambda n, x: lax.all_gather(x, AXIS, tiled=True),
        lambda n, x: x,
    ),
    "all_to_all": Check(
        "sharding by rows becomes sharding by columns",
        lambda n: [((2 * n, n), ROWS)],
        COLUMNS,
        lambda n, x: lax.all_to_all(x, AXIS, split_axis=1, concat_axis=0, tiled=True),
        lambda n, x: x,
    ),
    "ppermute": Check(
        "each block moves one step round the ring",
        _two_rows_each,
        ROWS,
        lambda n, x: lax.ppermute(x, AXIS, [(rank, (rank + 1) % n) for rank in range(n)]),
        lambda n, x: np.roll(x, 2, axis=0),
    ),
    "axis_index": Check(
        "each device knows its place on the mesh",
        _two_rows_each,
        ROWS,
        lambda n, x: x + 100 * lax.axis_index(AXIS),
        lambda n, x: x + 100 * np.repeat(np.arange(n, dtype=x.dtype), 2)[:, None],
    ),
    "matmul_contracted": Check(
        "a matmul sharded along its contraction",
        lambda n: [((_WIDTH, 4 * n), COLUMNS), ((4 * n, _WIDTH), ROWS)],
        WHOLE,
        # A TPU's default precision rounds float32 operands to bfloat16.
        lambda n, a, b: jnp.matmul(a, b, precision=lax.Precision.HIGHEST),
        lambda n, a, b: a @ b,
        per_device=False,
    ),
}
