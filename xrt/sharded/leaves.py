"""Reads the inputs of a `Sharded` as flat leaves, each with its type and the source of its values."""

import numbers
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.graph import crossing
from xrt.harness.user_code import UserError, takes_one_argument, users_code
from xrt.runtime.shardings import Shape
from xrt.sharded.call import SEED, UsersCall
from xrt.sharded.definition import Generated, Init
from xrt.sharded.inputs.dtypes import as_input, narrowed
from xrt.sharded.inputs.generated import ValueRange, bounds_for
from xrt.sharded.specs import leaf_name, named_leaves

# Gives the shape and dtype of a file, from the input's name and the path.
Probe = Callable[[str, str], tuple[Shape, np.dtype[Any]]]
_INDICES = [np.dtype(code) for code in np.typecodes["AllInteger"]]


@dataclass(frozen=True, eq=False)
class Made:
    """One of the arrays that an `Init` makes."""

    by: UsersCall
    position: int
    type: Any


@dataclass(frozen=True, eq=False)
class Leaf:
    """One with no values, path or maker is generated."""

    name: str
    type: jax.ShapeDtypeStruct  # As the function sees it. It is weak for a Python number.
    sharding: Any = None  # Its own.
    narrowed_from: np.dtype[Any] | None = None
    values: np.ndarray | None = None  # As a handle holds them.
    path: str | None = None
    made: Made | None = None
    bounds: ValueRange | None = None

    @property
    def may_be_an_index(self) -> bool:
        """Then xrt chooses its range."""
        has_source = self.values is not None or self.path or self.made or self.bounds
        return not has_source and self.type.dtype in _INDICES


def flattened(inputs: Sequence[Any], mesh: Mesh) -> tuple[list[tuple[str, Any]], Any]:
    """The named leaves and their tree, in which each `Init` has given way to what it makes."""

    def opened(path: Any, leaf: Any) -> Any:
        return _made_by(leaf_name("input", path), leaf, mesh) if isinstance(leaf, Init) else leaf

    whole = jax.tree.map_with_path(opened, tuple(inputs), is_leaf=_is_list_of_numbers)
    named = [(name, leaf) for name, (_, leaf) in named_leaves("input", whole, _is_list_of_numbers).items()]
    return named, jax.tree.structure(whole, _is_list_of_numbers)


def leaf_of(name: str, given: Any, probe: Probe) -> Leaf:
    if isinstance(given, Made):
        own = given.type
        return Leaf(name, jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type), made=given)
    if isinstance(given, str | os.PathLike):
        return _leaf(name, *probe(name, path := os.fspath(given)), path=path)
    if isinstance(given, jax.ShapeDtypeStruct | Generated):
        return _generated(name, given)
    if isinstance(given, np.ndarray | np.generic | numbers.Number | jax.Array):
        return _of_values(name, given)
    raise UserError(
        f"{name} must be a NumPy array, a jax.ShapeDtypeStruct, an xrt.Generated, an xrt.Init or a file's "
        f"path, found {type(given).__name__}"
    )


def _made_by(name: str, init: Init, mesh: Mesh) -> Any:
    if not takes_one_argument(init.fn):
        raise UserError(f"{name}: xrt.Init takes a function of one argument, the key")
    seed = SEED.update(sharding=NamedSharding(mesh, PartitionSpec()))
    tree, what = jax.tree.structure((seed,)), f"the xrt.Init of {name}"
    call = UsersCall(lambda seed: init.fn(jax.random.key(seed)), tree, [seed], mesh, what=what)
    made = jax.tree.structure(call.trace(None).out_info[0])
    return jax.tree.unflatten(made, [Made(call, *numbered) for numbered in enumerate(call.output_types)])


def _leaf(name: str, shape: Shape, dtype: Any, is_weak: bool = False, **source: Any) -> Leaf:
    runs_as = narrowed(dtype)
    was = dtype if not is_weak and dtype.itemsize > runs_as.itemsize else None
    return Leaf(name, jax.ShapeDtypeStruct(shape, runs_as, weak_type=is_weak), narrowed_from=was, **source)


def _generated(name: str, given: jax.ShapeDtypeStruct | Generated) -> Leaf:
    try:
        shape = tuple(map(operator.index, np.atleast_1d(np.asarray(given.shape, object))))
        dtype = jax.ShapeDtypeStruct(shape, given.dtype).dtype
        low, high = (given.low, given.high) if isinstance(given, Generated) else (None, None)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape {list(shape)} has a negative size")
        bounds = bounds_for(narrowed(dtype), low, high)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} cannot be generated: {error}") from None
    is_weak = getattr(given, "weak_type", False)
    return _leaf(name, shape, dtype, is_weak, sharding=_own_sharding(name, given), bounds=bounds)


def _own_sharding(name: str, given: Any) -> NamedSharding | PartitionSpec | None:
    """That of an array on one device says nothing of the mesh."""
    own = getattr(given, "sharding", None)
    if not (own is None or isinstance(own, Sharding | PartitionSpec)):
        raise UserError(f"the sharding of {name} must be a NamedSharding or a PartitionSpec, found {own!r}")
    return own if isinstance(own, NamedSharding | PartitionSpec) else None


def _of_values(name: str, given: Any) -> Leaf:
    with users_code(f"reading {name}"):
        whole = given if isinstance(given, jax.Array) else np.asarray(given)
        held = crossing.packed(whole) if crossing.is_packed(whole.dtype) else whole
        if isinstance(held, jax.Array) and not held.is_fully_addressable:
            held = multihost_utils.process_allgather(held, tiled=True)
        values = np.asarray(held)
    is_weak = type(given) in (int, float, complex) or getattr(given, "weak_type", False)
    values = as_input(name, values, narrowed(values.dtype))
    return _leaf(name, whole.shape, whole.dtype, is_weak, sharding=_own_sharding(name, given), values=values)


def _is_list_of_numbers(item: object) -> bool:
    """As a pytree it would be many scalars, which is hardly what was meant."""
    return isinstance(item, list) and bool(item) and all(isinstance(each, int | float) for each in item)
