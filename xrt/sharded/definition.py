"""`xrt.Sharded`, and the inputs that xrt makes for it."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from xrt.runtime.sources import innermost


def _callers_line() -> str | None:
    frames = ((frame.f_code, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    source = innermost((code.co_filename, line) for code, line in frames if code.co_name != "__init__")
    return source.place if source else None


@dataclass(frozen=True, eq=False)
class Sharded:
    """A JAX function of global arrays, jitted or not, with its inputs and their places on a mesh.

    An input is a small array, a `jax.ShapeDtypeStruct`, a `Generated`, an `Init`, the path of a file, or a
    pytree of those. The specs are `PartitionSpec`s or `NamedSharding`s, and one may stand for a whole pytree.
    An input with no spec keeps its own sharding, and the compiler chooses that of such an output.
    """

    fn: Callable[..., Any]
    inputs: Sequence[Any]
    in_specs: Any = None
    out_specs: Any = None
    reference: Callable[..., Any] | None = None  # Takes the inputs as whole NumPy arrays.
    rtol: float | None = None
    atol: float | None = None
    work: float | None = None  # What one call does, in `work_unit`s.
    work_unit: str = "items"
    _line: str | None = field(init=False, repr=False, default_factory=_callers_line)


@dataclass(frozen=True, eq=False)
class Generated:
    """An input whose values are uniform from `low` up to but not including `high`."""

    shape: Sequence[int]
    dtype: Any
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    sharding: Any = None


@dataclass(frozen=True, eq=False)
class Init:
    """An input that `fn(key)` makes on the devices, already sharded. It may be any pytree of arrays."""

    fn: Callable[[Any], Any]
