"""Tries a target in its sandbox, on as many CPU devices as the pod has."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from xrt.harness.agreement import PROGRAM, digest
from xrt.harness.arrays import Block, all_of
from xrt.harness.provenance import Provenance, recording_reads
from xrt.runtime import unstable
from xrt.runtime.shardings import Index, Shape, slices
from xrt.runtime.unstable import Device
from xrt.sharded import target
from xrt.sharded.bits import raw
from xrt.sharded.bound import Bound, Input, probe_file
from xrt.sharded.call import HIGHEST
from xrt.sharded.communication.survey import Survey
from xrt.sharded.inputs.generated import Span, generated
from xrt.sharded.launchers import versions
from xrt.sharded.lineage import Lineage, lineages
from xrt.sharded.noise import Noise
from xrt.sharded.other_mesh import OtherMesh
from xrt.sharded.provenance import paths_of, provenance_of
from xrt.sharded.reference import Computed, Reference
from xrt.sharded.specs import Array, axes_in
from xrt.topology.axes import MeshAxes


@dataclass(frozen=True)
class Description:
    """A target on one mesh."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    axes: Mapping[str, int]  # Of the mesh that their specs are about.
    paths: Mapping[str, str]  # Of the inputs that are files.
    made: Sequence[str]  # The inputs that an `Init` makes.
    device_bytes: int  # Of its inputs and outputs.
    notes: Sequence[str]  # Of what runs otherwise than it was given.
    provenance: Provenance | None
    fingerprint: Mapping[str, str]
    rtol: float | None
    atol: float | None
    has_own_reference: bool
    is_timed_otherwise: bool  # At a lower precision than it is checked at.
    ranges: Mapping[int, Span]  # The length that each generated index spans, by the input's number.
    lineages: Sequence[Lineage]
    reference_bytes: Sequence[int]  # By the number of precisions whose noise is measured.
    platform: str  # Of the devices that the reference runs on.


@dataclass(frozen=True)
class Order:
    """For a reference."""

    target: str
    mesh: MeshAxes
    seed: int
    is_tpu: bool
    precisions: Sequence[str | None]  # To measure the noise at.
    ranges: Mapping[int, Span]
    sent: Mapping[str, tuple[Shape, np.dtype[Any]]]  # The inputs from files and `Init`s, by name.


@dataclass(frozen=True)
class Outline:
    """Of a reference that is ready to be fetched. Each list has an entry for each output."""

    dtypes: Sequence[np.dtype[Any]]
    noise_dtypes: Sequence[np.dtype[Any]]
    noises: Mapping[str | None, Sequence[Noise]]
    fingerprint: Mapping[str, str]  # Of the inputs that it had.
    unchanged: Sequence[bool]  # Whether it has the bits of an input that is state.


class TargetServer:
    """Its methods are the questions that it answers. It holds one reference at a time.

    In the user's own process it is given `devices`, and no case has an id that would need a provenance.
    """

    def __init__(self, devices: Sequence[Device] = ()) -> None:
        self._devices = devices
        self._built: dict[tuple[str, MeshAxes], tuple[Bound, Reference]] = {}
        self._received: dict[str, np.ndarray] = {}
        self._held: tuple[Order, Computed, Outline] | None = None
        self._read: defaultdict[str, list[Path]] = defaultdict(list)  # By the target, as it is imported.
        self._read_on: defaultdict[tuple[str, MeshAxes], list[Path]] = defaultdict(list)  # As it is built.

    def load(self, name: str) -> None:
        with self._recording(self._read[name]):
            target.load(name)

    def describe(self, name: str, mesh: MeshAxes, mode: str | None, fallback: str | None) -> Description:
        self.load(name)
        with self._recording(read := self._read_on[name, mesh]):
            bound, reference = self._build(name, mesh)
            with target.naming_the_line(bound.sharded):
                checked, timed = versions(bound, mode, fallback)
        with target.naming_the_line(bound.sharded):
            # Most of the default reference's mistakes show here, without running it.
            ranges, needs = reference.ranges, [reference.bytes_needed(noises) for noises in range(3)]
        are_sharded = [any(map(axes_in, item.array.spec.partitions)) for item in bound.inputs]
        inputs, outputs = bound.device_bytes(as_held=True)
        return Description(
            [item.array for item in bound.inputs],
            bound.outputs,
            dict(bound.mesh.shape),
            paths_of(bound),
            made=[leaf.name for leaf in bound.leaves if leaf.made],
            device_bytes=sum(inputs) + outputs,
            notes=list(_notes(bound)),
            provenance=None if self._devices else provenance_of(name, bound, [*self._read[name], *read]),
            fingerprint={**bound.fingerprint, PROGRAM: checked.text},
            rtol=bound.sharded.rtol,
            atol=bound.sharded.atol,
            has_own_reference=bound.sharded.reference is not None,
            is_timed_otherwise=timed is not checked,
            ranges=ranges,
            lineages=lineages(unstable.plain_jaxpr(bound.trace(HIGHEST)), are_sharded, _are_state(bound)),
            reference_bytes=needs,
            platform=bound.mesh.devices.flat[0].platform.upper(),
        )

    def survey(self, name: str, mesh: MeshAxes) -> Survey:
        return self._build(name, mesh)[0].surveyed()[0] if mesh.devices > 1 else Survey()

    def other_mesh(self, name: str, mesh: MeshAxes) -> Shape:
        return OtherMesh(name, self._build(name, mesh)[0], False, HIGHEST).sides

    def begin(self, order: Order) -> Outline | None:
        """None unless it holds that reference already. Then it waits for the blocks that are sent."""
        if self._held and self._held[0] == order:
            return self._held[2]
        self._held = None
        self._received = {name: np.empty(*layout) for name, layout in order.sent.items()}
        return None

    def receive(self, name: str, block: Block) -> None:
        whole = self._received[name]
        if block.values.size:
            Block((0,) * whole.ndim, whole).fill(block)

    def compute(self, order: Order) -> Outline:
        bound, reference = self._build(order.target, order.mesh, order.sent)
        inputs = [self._whole(order, number, item) for number, item in enumerate(bound.inputs)]
        state = {_bits(np.asarray(at)) for at in itertools.compress(inputs, _are_state(bound))}
        computed = reference.compute(inputs, order.seed, order.is_tpu, order.precisions)
        unchanged = [bool(state) and _bits(values) in state for values in computed.expected]
        dtypes = [values.dtype for values in computed.expected]
        noise_dtypes = [at.deviations.dtype for at in next(iter(computed.spreads.values()), ())]
        self._held = (
            order,
            computed,
            Outline(dtypes, noise_dtypes, computed.noises, bound.fingerprint, unchanged),
        )
        return self._held[2]

    def expected(self, number: int, box: Index) -> np.ndarray:
        assert self._held is not None
        return np.asarray(self._held[1].expected[number][slices(box)])

    def deviations(self, precision: str | None, number: int, box: Index) -> np.ndarray:
        assert self._held is not None
        return np.asarray(self._held[1].spreads[precision][number].deviations[slices(box)])

    def _recording(self, read: list[Path]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._devices else recording_reads(read)

    def _build(
        self, name: str, axes: MeshAxes, layouts: Mapping[str, tuple[Shape, np.dtype[Any]]] | None = None
    ) -> tuple[Bound, Reference]:
        """`layouts` stand in for the files, which only the driver need see."""
        if (name, axes) not in self._built:
            probe = probe_file if layouts is None else lambda array, path: layouts[array]
            sharded = target.build(name, mesh := axes.over(self._devices or jax.devices()))
            with target.naming_the_line(sharded):
                bound = Bound(sharded, mesh, probe)
            self._built[name, axes] = bound, Reference(name, bound)
        return self._built[name, axes]

    def _whole(self, order: Order, number: int, item: Input) -> Any:
        array, leaf = item.array, item.leaf
        if leaf.values is None and array.name not in order.sent:
            span = leaf.bounds or order.ranges.get(number)
            return generated(array.shape, array.dtype, all_of(array.shape), order.seed, number, span)
        values = self._received.pop(array.name) if leaf.values is None else leaf.values.copy()
        return values.item() if leaf.type.weak_type and not values.ndim else values


def _are_state(bound: Bound) -> list[bool]:
    return [bool(leaf.made) or at in bound.donated for at, leaf in enumerate(bound.leaves)]


def _bits(values: np.ndarray) -> tuple[Shape, str]:
    return values.shape, digest(raw(values))


def _notes(bound: Bound) -> Iterator[str]:
    calls = dict.fromkeys([bound.call, *(leaf.made.by for leaf in bound.leaves if leaf.made)])
    yield from (
        f"{at.what} was traced with no mesh set, since with one it raised {at.why_no_mesh}"
        for at in calls
        if at.why_no_mesh
    )
    for leaf in bound.leaves:
        if leaf.narrowed_from:
            yield f"{leaf.name} is {leaf.narrowed_from}, and ran as {leaf.type.dtype}"
    for name, own in zip(bound.call.output_names, bound.call.output_types, strict=True):
        if axes := sorted(own.sharding.spec.unreduced):
            yield f"{name} is unreduced, so it was checked and timed with its sum over {', '.join(axes)}"
