"""`xrt.Sharded`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Sharded:
    """A JAX function of global arrays, with its inputs and their places on a mesh.

    An input is a small NumPy array, a `jax.ShapeDtypeStruct`, the path of a file, or a pytree of those.
    The specs are `PartitionSpec`s, and one may stand for a whole pytree.
    """

    fn: Callable[..., Any]
    inputs: Sequence[Any]
    in_specs: Any
    out_specs: Any
    reference: Callable[..., Any] | None = None  # Takes the inputs as whole NumPy arrays.
    rtol: float | None = None
    atol: float | None = None
    work: float | None = None  # What one call does, in `work_unit`s.
    work_unit: str = "items"
