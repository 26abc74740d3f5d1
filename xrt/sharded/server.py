"""Tries a target in its sandbox, on as many CPU devices as the pod has."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from xrt.harness.agreement import PROGRAM
from xrt.harness.arrays import Block, all_of
from xrt.harness.provenance import Provenance, recording_reads
from xrt.runtime import unstable
from xrt.runtime.shardings import Index, Shape, slices
from xrt.sharded import target
from xrt.sharded.bound import HIGHEST, Bound, Input, probe_file
from xrt.sharded.inputs.generated import Span, generated
from xrt.sharded.launchers import versions
from xrt.sharded.lineage import Lineage, lineages
from xrt.sharded.noise import Noise
from xrt.sharded.other_mesh import OtherMesh
from xrt.sharded.provenance import paths_of, provenance_of
from xrt.sharded.reference import Computed, Reference
from xrt.sharded.specs import Array, axes_in
from xrt.topology.meshes import AXES


@dataclass(frozen=True)
class Description:
    """A target on one mesh."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    paths: Mapping[str, str]  # Of the inputs that are files.
    narrowings: Sequence[str]  # Says which inputs run in fewer bits than they were given.
    provenance: Provenance
    fingerprint: Mapping[str, str]
    rtol: float | None
    atol: float | None
    has_own_reference: bool
    is_timed_otherwise: bool  # At a lower precision than it is checked at.
    ranges: Mapping[int, Span]  # The length that each generated index spans, by the input's number.
    lineages: Sequence[Lineage]
    reference_bytes: Sequence[int]  # By the number of precisions whose noise is measured.


@dataclass(frozen=True)
class Order:
    """For a reference."""

    target: str
    mesh: Shape
    seed: int
    is_tpu: bool
    precisions: Sequence[str | None]  # To measure the noise at.
    ranges: Mapping[int, Span]
    files: Mapping[str, tuple[Shape, np.dtype[Any]]]  # By the input's name.


@dataclass(frozen=True)
class Outline:
    """Of a reference that is ready to be fetched. Each list has an entry for each output."""

    dtypes: Sequence[np.dtype[Any]]
    noise_dtypes: Sequence[np.dtype[Any]]
    noises: Mapping[str | None, Sequence[Noise]]
    fingerprint: Mapping[str, str]  # Of the inputs that it had.


def cpu_mesh(shape: Shape) -> Mesh:
    return Mesh(np.array(jax.devices()[: math.prod(shape)]).reshape(shape), tuple(AXES[: len(shape)]))


class TargetServer:
    """Its methods are the questions that it answers. It holds one reference at a time."""

    def __init__(self) -> None:
        self._built: dict[tuple[str, Shape], tuple[Bound, Reference]] = {}
        self._received: dict[str, np.ndarray] = {}
        self._held: tuple[Order, Computed, Outline] | None = None
        self._read: defaultdict[str, list[Path]] = defaultdict(list)  # By the target, as it is imported.
        self._read_on: defaultdict[tuple[str, Shape], list[Path]] = defaultdict(list)  # As it is built.

    def load(self, name: str) -> None:
        with recording_reads(self._read[name]):
            target.load(name)

    def describe(self, name: str, mesh: Shape, mode: str | None, fallback: str | None) -> Description:
        self.load(name)
        with recording_reads(read := self._read_on[name, mesh]):
            bound, reference = self._build(name, mesh)
            checked, timed = versions(bound, mode, fallback)
        are_sharded = [any(map(axes_in, item.array.spec.partitions)) for item in bound.inputs]
        return Description(
            [item.array for item in bound.inputs],
            bound.outputs,
            paths_of(bound),
            narrowings=[
                f"{item.array.name} is {item.given_dtype}, and ran as {item.array.dtype}"
                for item in bound.inputs
                if item.given_dtype.itemsize > item.array.dtype.itemsize
            ],
            provenance=provenance_of(name, bound, [*self._read[name], *read]),
            fingerprint={**bound.fingerprint, PROGRAM: checked.text},
            rtol=bound.sharded.rtol,
            atol=bound.sharded.atol,
            has_own_reference=bound.sharded.reference is not None,
            is_timed_otherwise=timed is not checked,
            ranges=reference.ranges,
            lineages=lineages(unstable.plain_jaxpr(bound.trace(HIGHEST)), are_sharded),
            # Most of the default reference's mistakes show here, without running it.
            reference_bytes=[reference.bytes_needed(noises) for noises in range(3)],
        )

    def other_mesh(self, name: str, mesh: Shape) -> Shape:
        return OtherMesh(name, self._build(name, mesh)[0], False, HIGHEST).sides

    def begin(self, order: Order) -> Outline | None:
        """None unless it holds that reference already. Then it waits for the files' blocks."""
        if self._held and self._held[0] == order:
            return self._held[2]
        self._held = None
        self._received = {name: np.empty(*layout) for name, layout in order.files.items()}
        return None

    def receive(self, name: str, block: Block) -> None:
        whole = self._received[name]
        if block.values.size:
            Block((0,) * whole.ndim, whole).fill(block)

    def compute(self, order: Order) -> Outline:
        bound, reference = self._build(order.target, order.mesh, order.files)
        inputs = [self._whole(order, number, item) for number, item in enumerate(bound.inputs)]
        computed = reference.compute(inputs, order.seed, order.is_tpu, order.precisions)
        dtypes = [values.dtype for values in computed.expected]
        noise_dtypes = [at.deviations.dtype for at in next(iter(computed.spreads.values()), ())]
        self._held = order, computed, Outline(dtypes, noise_dtypes, computed.noises, bound.fingerprint)
        return self._held[2]

    def expected(self, number: int, box: Index) -> np.ndarray:
        assert self._held is not None
        return np.asarray(self._held[1].expected[number][slices(box)])

    def deviations(self, precision: str | None, number: int, box: Index) -> np.ndarray:
        assert self._held is not None
        return np.asarray(self._held[1].spreads[precision][number].deviations[slices(box)])

    def _build(
        self, name: str, mesh: Shape, layouts: Mapping[str, tuple[Shape, np.dtype[Any]]] | None = None
    ) -> tuple[Bound, Reference]:
        """`layouts` stand in for the files, which only the driver need see."""
        if (name, mesh) not in self._built:
            probe = probe_file if layouts is None else lambda array, path: layouts[array]
            bound = Bound(target.build(name, cpu_mesh(mesh)), cpu_mesh(mesh), probe)
            self._built[name, mesh] = bound, Reference(name, bound)
        return self._built[name, mesh]

    def _whole(self, order: Order, number: int, item: Input) -> Any:
        shape, dtype = item.array.shape, item.array.dtype
        if item.path:
            return self._received.pop(item.array.name)
        if item.values is not None:
            return item.values.item() if item.is_weak else item.values.copy()
        return generated(shape, dtype, all_of(shape), order.seed, number, order.ranges.get(number))
