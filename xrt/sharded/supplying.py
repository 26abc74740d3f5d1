"""Chooses where a target's reference is computed, and hands it to the hosts a block at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xrt.config.values import format_size
from xrt.harness.arrays import Block, GlobalArray, HostHelp, Layout, Supply, origin_of
from xrt.harness.sandbox import SandboxError, Sandboxes
from xrt.harness.user_code import UserError
from xrt.runtime.shardings import Index, Shape
from xrt.sharded.call import HIGHEST
from xrt.sharded.inputs.blocks import BLOCK_BYTES, boxes
from xrt.sharded.inputs.dtypes import is_inexact
from xrt.sharded.inputs.files import read_blocks
from xrt.sharded.noise import Noise
from xrt.sharded.server import Description, Order, Outline, TargetServer
from xrt.sharded.session import Brief, Preparation, noise_name
from xrt.sharded.specs import Array
from xrt.sharded.tally import Tolerance
from xrt.sharded.target import NoReferenceError
from xrt.topology.axes import MeshAxes

DRIVER_BYTES = 2**30  # The most that a reference may take beside the driver, whose node may be small.


class Supplier:
    def __init__(
        self, target: str, mesh: MeshAxes, described: Description, is_tpu: bool, is_timed: bool, seed: int
    ) -> None:
        self._described = described
        is_lower = is_tpu and is_timed and described.is_timed_otherwise
        self._judged: list[str | None] = [HIGHEST, None] if is_lower else [HIGHEST]
        has_tolerance = described.rtol is not None or described.atol is not None
        noisy, names = self._judged[has_tolerance:], {*described.paths, *described.made}
        sent = {at.name: (at.shape, at.dtype) for at in described.inputs if at.name in names}
        self._order = Order(target, mesh, seed, is_tpu, noisy, described.ranges, sent)
        self._files = {
            at.name: self._global(at, functools.partial(read_blocks, described.paths[at.name], at.dtype))
            for at in described.inputs
            if at.name in described.paths
        }

    def supply(self, sandboxes: Sandboxes, host: HostHelp, limit: int | None) -> Supply:
        """`limit` caps the memory of a reference on one machine."""
        described, order = self._described, self._order
        needed = described.reference_bytes[len(order.precisions)]
        room = host.free_bytes if limit is None else min(limit, host.free_bytes)
        try:
            if needed <= min(DRIVER_BYTES, math.inf if limit is None else limit):
                return self._computed(self._asking(sandboxes.ask), host, "")
            if needed <= room:
                return self._computed(self._asking(host.ask), host, f" on host {host.number}")
            has = "reference_limit is" if room == limit else f"host {host.number} has"
            shortage = f"takes {format_size(needed)}, and {has} {format_size(max(room, 0))}"
            return self._on_other_mesh(self._asking(sandboxes.ask), shortage, host.pod_bytes / needed)
        except (NoReferenceError, SandboxError) as error:
            unread = {name: replace(array, blocks=list) for name, array in self._files.items()}
            return Supply(unread, self._brief(why_no_reference=str(error)), described.fingerprint)

    def _asking(self, ask: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(ask, TargetServer, self._order.target, self._order.mesh.devices)

    def _computed(self, ask: Callable[..., Any], host: HostHelp, where: str) -> Supply:
        described, order, arrays = self._described, self._order, dict(self._files)
        outline: Outline | None = ask("begin", order)
        if outline is None:
            for name in order.sent:
                for block in self._files[name].blocks() if name in self._files else host.kept(name):
                    ask("receive", name, block)
            outline = ask("compute", order)

        def fetched(array: Array, dtype: np.dtype[Any], *question: object) -> GlobalArray:
            return self._global(
                replace(array, dtype=dtype),
                functools.partial(_blocks, array.shape, dtype, functools.partial(ask, *question)),
            )

        for number, (array, dtype) in enumerate(zip(described.outputs, outline.dtypes, strict=True)):
            arrays[array.name] = fetched(array, dtype, "expected", number)
            for precision in order.precisions:
                arrays[noise_name(array.name, precision)] = fetched(
                    array, outline.noise_dtypes[number], "deviations", precision, number
                )
        what = (
            "your reference"
            if described.has_own_reference
            else f"the target on one {described.platform} device"
        )
        tolerances = {at: self._tolerances(outline.noises.get(at)) for at in self._judged}
        idle = [
            array.name
            for array, lineage, is_unchanged in zip(
                described.outputs, described.lineages, outline.unchanged, strict=True
            )
            if is_unchanged and lineage.has_batch and is_inexact(array.dtype) and array.size > 1
        ]
        brief = self._brief(
            reference=f"{what}{where}", tolerances=tolerances, fingerprint=outline.fingerprint, idle=idle
        )
        return Supply(arrays, brief, described.fingerprint)

    def _on_other_mesh(self, ask: Callable[..., Any], shortage: str, fits: float) -> Supply:
        """`fits` is the memory of all hosts together, as a multiple of what the reference needs."""
        described, order = self._described, self._order
        if described.has_own_reference:
            raise NoReferenceError(
                f"your reference {shortage}; check a smaller size, "
                "or leave `reference` out, since the pod can compute the default one"
            )
        shortage = f"the target on one device {shortage}"
        if order.mesh.devices == 1:
            raise NoReferenceError(f"{shortage}; check a smaller size")
        try:
            sides = ask("other_mesh", order.target, order.mesh)
        except UserError as error:
            raise NoReferenceError(
                f"{shortage}, and cannot be partitioned; check a smaller size. {error}"
            ) from None
        # A TPU's compiler refuses what its devices cannot hold. CPU devices draw on the hosts' memory.
        if fits < (1 if order.is_tpu else order.mesh.devices / math.prod(sides)):
            raise NoReferenceError(
                f"{shortage}, and all hosts together have too little memory; check a smaller size"
            )
        what = (
            f"the target for one device, partitioned by the compiler on the mesh {'x'.join(map(str, sides))}"
        )
        tolerances = {at: self._tolerances(None) for at in self._judged}
        brief = self._brief(reference=what, tolerances=tolerances, is_on_other_mesh=True)
        note = f"{shortage}, so the reference was {what}"
        return Supply(self._files, replace(brief, notes=[*brief.notes, note]), described.fingerprint)

    def _tolerances(self, noises: Sequence[Noise] | None) -> list[Tolerance]:
        """The user's `atol` and `rtol` apply only to floats."""
        described = self._described
        own = described.atol or 0, described.rtol or 0
        return [
            Tolerance(*(own if is_inexact(array.dtype) else (0, 0)), noises[number] if noises else None)
            for number, array in enumerate(described.outputs)
        ]

    def _brief(self, **fields: Any) -> Brief:
        described = self._described
        spans = [
            f"{described.inputs[number].name} is an index, so it was generated {span}"
            for number, span in described.ranges.items()
        ]
        known = preparation_of(described), described.ranges, described.lineages, [*described.notes, *spans]
        return Brief(*known, noisy=self._order.precisions, **fields)

    def _global(self, array: Array, blocks: Callable[[], Any]) -> GlobalArray:
        return GlobalArray(
            Layout(array.shape, array.dtype, self._order.mesh, array.spec, self._described.axes), blocks
        )


def preparation_of(described: Description) -> Preparation:
    return Preparation([*described.inputs, *described.outputs], list(described.paths))


def _blocks(shape: Shape, dtype: np.dtype[Any], fetch: Callable[[Index], np.ndarray]) -> Iterator[Block]:
    for box in boxes(shape, BLOCK_BYTES // dtype.itemsize):
        yield Block(origin_of(box), fetch(box))
