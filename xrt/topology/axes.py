"""The mesh that a user asks for: its axes' names, sizes and types, and which of them crosses slices."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jax.sharding import AxisType, Mesh

from xrt.config import values
from xrt.runtime.unstable import Device
from xrt.topology import meshes
from xrt.topology.group import Group, GroupSize
from xrt.wording import plural, unknown

ONE_AXIS, EXPLICIT = "-1", "explicit"
AXIS_NAME = re.compile(r"[^\W\d][\w-]*")
_axis_type = values.choice("axis type", ("auto", EXPLICIT))


def mesh_text(value: object) -> str | list[str]:
    """Such as 2x4, or data=-1,model=2 for a mapping. A list of sizes in a mapping gives several meshes."""
    if not _has_names(value):
        return meshes.mesh_text(value)
    axes = _pairs(value, "{data: -1, model: 2}")
    choices = [list(at) if isinstance(at, list | tuple) and at else [at] for at in axes.values()]
    texts = [_named_mesh(dict(zip(axes, sizes, strict=True))) for sizes in itertools.product(*choices)]
    return texts if len(texts) > 1 else texts[0]


def axis_types_text(value: object) -> str | None:
    """None for `auto`, `explicit` for every axis, or the types by axis, such as data=explicit."""
    if value is None or not _has_names(value):
        return EXPLICIT if value is not None and _axis_type(value) == EXPLICIT else None
    types = _pairs(value, "{data: explicit, model: auto}")
    return ",".join(f"{name}={_axis_type(kind)}" for name, kind in types.items())


def _sizes_of(mesh: str) -> dict[str, int]:
    if "=" in mesh:
        return {name: int(size) for name, size in (axis.split("=") for axis in mesh.split(","))}
    return dict(zip(meshes.AXES, values.sides_of(mesh), strict=False))


def _has_names(value: object) -> bool:
    return isinstance(value, Mapping) or "=" in str(value)


def _pairs(value: object, example: str) -> dict[str, object]:
    items = value.items() if isinstance(value, Mapping) else (at.split("=") for at in str(value).split(","))
    pairs = [tuple(item) for item in items]
    if not pairs or any(len(at) != 2 or not isinstance(at[0], str) for at in pairs):
        raise ValueError(f"expected a mapping such as {example}, found {value!r}")
    names = [name.strip() for name, _ in pairs]
    for name in names:
        if not AXIS_NAME.fullmatch(name):
            raise ValueError(f"expected an axis name such as data, found {name!r}")
        if names.count(name) > 1:
            raise ValueError(f"the axis {name} is named twice")
    return {name: given for name, (_, given) in zip(names, pairs, strict=True)}


def _named_mesh(given: Mapping[str, object]) -> str:
    sizes = {name: values.whole_number(size) for name, size in given.items()}
    for name, size in sizes.items():
        if not size or size < -1:
            raise ValueError(f"the axis {name} needs a size of 1 or more, or -1; found {given[name]!r}")
    if list(sizes.values()).count(-1) > 1:
        raise ValueError("only one size may be -1")
    return _written(sizes)


def _written(sizes: Mapping[str, int | None]) -> str:
    if list(sizes) == list(meshes.AXES[: len(sizes)]):
        return "x".join(map(str, sizes.values()))
    return ",".join(f"{name}={size}" for name, size in sizes.items())


@dataclass(frozen=True)
class MeshAxes:
    """A mesh without its devices."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]  # One may be -1, until it is `fitted`.
    explicit: tuple[str, ...] = ()
    across_slices: str | None = None

    @classmethod
    def of(cls, mesh: str, axis_types: str | None = None, across_slices: str | None = None) -> Self:
        """Takes the parsed parameters. Raises ValueError if they do not go together."""
        sizes = _sizes_of(mesh)
        types = _pairs(axis_types, "") if _has_names(axis_types) else dict.fromkeys(sizes, axis_types)
        for key, name in [*(("axis_types", at) for at in types), ("across_slices", across_slices)]:
            if name is not None and name not in sizes:
                raise ValueError(f"{key} names an {unknown('axis', name, sizes)}")
        explicit = tuple(name for name in sizes if types.get(name) == EXPLICIT)
        return cls(tuple(sizes), tuple(sizes.values()), explicit, across_slices)

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self.names, self.sizes, strict=True))

    @property
    def devices(self) -> int:
        return abs(math.prod(self.sizes))

    def fitted(self, size: GroupSize) -> Self:
        fitted = replace(self, sizes=meshes.fitted(self.sizes, size, str(self)))
        if self.across_slices and (length := fitted.shape[self.across_slices]) % size.slices:
            raise ValueError(
                f"the axis {self.across_slices} is to cross {plural(size.slices, 'slice')}, "
                f"which do not divide its size, {length}"
            )
        return fitted

    def over(self, devices: Sequence[Device]) -> Mesh:
        """Builds the mesh on as many of these devices as it needs, in their order."""
        types = tuple(AxisType.Explicit if name in self.explicit else AxisType.Auto for name in self.names)
        return Mesh(np.array(devices[: self.devices]).reshape(self.sizes), self.names, axis_types=types)

    def grid(self, group: Group) -> np.ndarray:
        """The group's devices, arranged so that each axis follows the physical links."""
        crossing = self.names.index(self.across_slices) if self.across_slices else None
        return meshes.by_topology(group, self.fitted(group.counts).sizes, crossing)

    def laid_out(self, group: Group) -> Mesh:
        return self.fitted(group.counts).over(list(self.grid(group).flat))

    def __str__(self) -> str:
        return _written(self.shape)
