"""Matches the user's specs and shardings to their arrays, and checks them against the mesh."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from xrt.harness.user_code import UserError
from xrt.runtime.data import written
from xrt.runtime.shardings import Shape

Place = PartitionSpec | NamedSharding | None


@dataclass(frozen=True)
class Array:
    """As a handle holds it."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    spec: PartitionSpec
    memory_kind: str | None = None  # Unless it is in the devices' own memory.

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

    def on(self, mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, self.spec, memory_kind=self.memory_kind)

    def __str__(self) -> str:
        memory = f" in {self.memory_kind} memory" if self.memory_kind else ""
        return f"{self.name}: {written(self.shape, self.dtype)} as {self.spec}{memory}"


def leaf_name(role: str, path: Sequence[Any]) -> str:
    return f"{role} {jax.tree_util.keystr(tuple(path), simple=True, separator='.')}".strip()


def named_leaves(role: str, tree: Any, is_leaf: Any = None) -> dict[str, tuple[Any, Any]]:
    """Each path and leaf. Where two would have one short name, as a.b and a["b"] do, they get long ones."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    counts = Counter(names := [leaf_name(role, path) for path, _ in leaves])
    return {
        name if counts[name] == 1 else f"{role} {jax.tree_util.keystr(path)}": (path, leaf)
        for name, (path, leaf) in zip(names, leaves, strict=True)
    }


def axes_in(part: Any) -> tuple[str, ...]:
    """Of one entry of a PartitionSpec."""
    return () if part is None else part if isinstance(part, tuple) else (part,)


def only_partitions(spec: PartitionSpec) -> PartitionSpec:
    return PartitionSpec(*spec.partitions)


def checked(name: str, shape: Shape, place: Place, mesh: Mesh) -> NamedSharding:
    """On `mesh`, which must be like the sharding's own. No place stands for a replicated array."""
    spec = place.spec if isinstance(place, NamedSharding) else PartitionSpec() if place is None else place
    if len(spec.partitions) > len(shape):
        raise UserError(f"{name} has shape {list(shape)}, too few dimensions for {spec}")
    if PartitionSpec.UNCONSTRAINED in spec.partitions:
        raise UserError(f"{name} has {spec}, which does not say what each device holds")
    axes = list(map(axes_in, spec.partitions))
    used = [*(axis for each in axes for axis in each), *spec.unreduced, *spec.reduced]
    for axis in used:
        if axis not in mesh.shape:
            raise UserError(
                f"{name} has {spec}, but the mesh {dict(mesh.shape)} has no axis {axis!r}. "
                f"Name the axes, as in `mesh: {{{axis}: -1}}`, or `--mesh {axis}=4` for xrt explain."
            )
        if used.count(axis) > 1:
            raise UserError(f"{name} has {spec}, which uses the axis {axis!r} twice")
    for dimension, each in enumerate(axes):
        if shape[dimension] % (shards := math.prod(mesh.shape[axis] for axis in each)):
            raise UserError(
                f"{name} has shape {list(shape)}, and {spec} on the mesh {dict(mesh.shape)} cuts "
                f"dimension {dimension} into {shards}, which does not divide {shape[dimension]}"
            )
    if not {*spec.unreduced, *spec.reduced} <= set(explicit_axes(mesh)):
        raise UserError(
            f"{name} has {spec}, which needs explicit axes; give the stage `axis_types: explicit`"
        )
    return NamedSharding(mesh, spec, memory_kind=memory_kind_of(place))


def memory_kind_of(place: Place) -> str | None:
    return place.memory_kind if isinstance(place, NamedSharding) and place.memory_kind != "device" else None


def explicit_axes(mesh: Mesh) -> list[str]:
    return [name for name, kind in zip(mesh.shape, mesh.axis_types, strict=True) if kind == AxisType.Explicit]


def mesh_of(places: Iterable[Any], given: Mesh) -> Mesh:
    """That of the user's shardings, who may have given the stage's devices other axes."""
    meshes: dict[Mesh, None] = {}
    for own in dict.fromkeys(place.mesh for place in places if isinstance(place, NamedSharding)):
        is_abstract = isinstance(own, AbstractMesh) and own.size == given.size
        if not is_abstract and not (isinstance(own, Mesh) and [*own.devices.flat] == [*given.devices.flat]):
            raise UserError(
                f"a sharding is on a mesh {dict(own.shape)} with other devices than the target was given, or "
                "in another order. Use that mesh, or one made of `mesh.devices.reshape(...)`"
            )
        meshes[Mesh(given.devices.reshape(own.axis_sizes), own.axis_names, axis_types=own.axis_types)] = None
    if len(meshes) > 1:
        raise UserError(f"the shardings are on {' and on '.join(map(str, meshes))}; give them one mesh")
    return next(iter(meshes), given)


def flat_places(name: str, given: Any, tree: Any, of: str) -> list[Place]:
    """One for each leaf. Only names are matched: an `Init` makes new static fields each time, and NNX gives
    the specs of a module as a `State`.
    """
    prefix, whole = as_tuple(given), jax.tree.unflatten(tree, range(tree.num_leaves))

    def matched(own: Any, node: Any, path: tuple[Any, ...] = ()) -> Iterator[Place]:
        if isinstance(own, Place):
            yield from [own] * len(jax.tree.leaves(node))
            return
        if jax.tree_util.all_leaves([own]):
            raise UserError(
                f"{name} must hold PartitionSpecs, such as P('x'), or NamedShardings; found {own!r}"
            )
        ours, theirs = _children(own), _children(node)
        filled = {key: child for key, child in theirs.items() if jax.tree.leaves(child)}
        if filled.keys() - ours.keys() or any(
            jax.tree.leaves(ours[key]) for key in ours.keys() - theirs.keys()
        ):
            raise UserError(_unlike(name, of, path, own, node))
        for key, child in filled.items():
            yield from matched(ours[key], child, (*path, key))

    return list(matched(prefix, as_tuple(whole)))


def _unlike(name: str, of: str, path: Sequence[Any], own: Any, node: Any) -> str:
    def form(tree: Any) -> str:
        keys = list(_children(tree))
        if keys == [""]:
            return "*"
        if type(tree) is tuple:
            return str((...,) * len(keys)).replace("Ellipsis", "*")
        return f"{type(tree).__name__}({', '.join(keys)})"

    where = f" at {'.'.join(path)}" if path else ""
    return f"{name} has the form {form(own)}{where}, but the {of} have the form {form(node)}"


def _children(node: Any) -> dict[str, Any]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda at: at is not node)
    return {leaf_name("", path): child for path, child in children}


def as_tuple(tree: Any) -> Any:
    return tuple(tree) if isinstance(tree, list) else tree
