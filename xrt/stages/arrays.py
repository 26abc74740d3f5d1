"""Global arrays that the driver makes and the hosts receive in parts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from xrt.runtime.shardings import Index

Spec = tuple[str | None, ...]  # A PartitionSpec on the mesh of `Bench`.


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    spec: Spec


@dataclass(frozen=True)
class GlobalArray:
    values: np.ndarray
    spec: Spec

    @property
    def layout(self) -> Layout:
        return Layout(self.values.shape, self.spec)


@dataclass(frozen=True)
class LocalParts:
    """One host's parts of a global array. A part that several of its devices hold is here once."""

    layout: Layout
    parts: Mapping[Index, np.ndarray]
