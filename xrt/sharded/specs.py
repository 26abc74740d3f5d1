"""Matches the user's PartitionSpecs to their arrays, and checks them against the mesh."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from xrt.harness.user_code import UserError
from xrt.runtime.data import written
from xrt.runtime.shardings import Shape


@dataclass(frozen=True)
class Array:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    spec: PartitionSpec

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def shard_bytes(self, sides: Mapping[str, int]) -> int:
        return self.size_bytes // math.prod(
            sides[at] for part in self.spec.partitions for at in axes_in(part)
        )

    def __str__(self) -> str:
        return f"{self.name}: {written(self.shape, self.dtype)} as {self.spec}"


def axes_in(part: Any) -> tuple[str, ...]:
    """Of one entry of a PartitionSpec."""
    return () if part is None else part if isinstance(part, tuple) else (part,)


def check_spec(array: Array, mesh: Mesh) -> None:
    shape, parts = list(array.shape), array.spec.partitions
    if len(parts) > len(shape):
        raise UserError(f"{array.name} has shape {shape}, too few dimensions for {array.spec}")
    axes = list(map(axes_in, parts))
    used = [axis for each in axes for axis in each]
    for axis in used:
        if axis not in mesh.shape:
            raise UserError(
                f"{array.name} has {array.spec}, but the mesh {dict(mesh.shape)} has no axis {axis!r}. "
                "The stage's `mesh`, such as 2x-1, gives it more."
            )
        if used.count(axis) > 1:
            raise UserError(f"{array.name} has {array.spec}, which uses the axis {axis!r} twice")
    for dimension, each in enumerate(axes):
        if shape[dimension] % (shards := math.prod(mesh.shape[axis] for axis in each)):
            raise UserError(
                f"{array.name} has shape {shape}, and {array.spec} on the mesh {dict(mesh.shape)} cuts "
                f"dimension {dimension} into {shards}, which does not divide {shape[dimension]}"
            )


def flat_specs(name: str, given: Any, tree: Any, of: str) -> list[PartitionSpec]:
    """One for each leaf. None stands for a replicated array."""

    def is_spec(item: object) -> bool:
        return item is None or isinstance(item, PartitionSpec)

    def as_spec(item: object) -> PartitionSpec:
        if not is_spec(item):
            raise UserError(f"{name} must hold PartitionSpecs, such as P('x'); found {item!r}")
        return item if isinstance(item, PartitionSpec) else PartitionSpec()

    prefix_tree: Any
    prefix, prefix_tree = jax.tree.flatten(as_tuple(given), is_leaf=is_spec)
    specs = list(map(as_spec, prefix))
    try:
        subtrees = prefix_tree.flatten_up_to(jax.tree.unflatten(tree, range(tree.num_leaves)))
    except ValueError:
        have, want = (jax.tree.unflatten(at, [...] * at.num_leaves) for at in (prefix_tree, tree))
        forms = f"{name} has the form {have}, but the {of} have the form {want}"
        raise UserError(forms.replace("Ellipsis", "*")) from None
    return [spec for spec, subtree in zip(specs, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def as_tuple(tree: Any) -> Any:
    return tuple(tree) if isinstance(tree, list) else tree
