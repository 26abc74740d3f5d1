"""The user's own function: run sharded, checked against its reference, and timed."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xrt.config import values
from xrt.graph.tracing import FALLBACKS, MODES
from xrt.runtime.shardings import Shape
from xrt.stages import meshes
from xrt.stages.agreement import PROGRAM
from xrt.stages.arrays import GlobalArray, Layout, Supply
from xrt.stages.group import Group, GroupSize
from xrt.stages.kind import Footprint, Planned, Sampling, StageKind, param
from xrt.stages.loop import Bench
from xrt.stages.sharded import rehearsal, target
from xrt.stages.sharded.blocks import blocks_of
from xrt.stages.sharded.bound import Bound
from xrt.stages.sharded.dtypes import is_inexact, typical_size
from xrt.stages.sharded.files import read_blocks
from xrt.stages.sharded.launchers import versions
from xrt.stages.sharded.session import Brief, Session
from xrt.stages.sharded.specs import Array

ONE_AXIS = "-1"
REFERENCE_LIMIT = "256MiB"
_NOISE_MARGIN = 32


def _required_target(value: object) -> str:
    if value is None:
        raise ValueError("give the function to run, such as my_module:build")
    return target.target_text(value)


@dataclass(frozen=True)
class Function(Sampling):
    target: str = param(None, _required_target, "MODULE:FUNCTION, which takes a mesh and returns xrt.Sharded")
    mesh: str = param(ONE_AXIS, meshes.mesh_text, "such as 2x4 or 2x-1; its axes are x, y, z...")
    reference_limit: int = param(REFERENCE_LIMIT, values.size, "inputs and outputs above it get no reference")
    fallback: str | None = param(
        None,
        values.optional(values.choice("fallback", FALLBACKS)),
        "error refuses what would run on the host",
    )
    mode: str | None = param(None, values.optional(values.choice("mode", MODES)), "op_by_op fuses nothing")


def settle(params: Function) -> Function:
    rehearsal.current().load(params.target)
    return replace(
        params,
        fallback=None if params.fallback == "host" else params.fallback,
        mode=None if params.mode == "fused" else params.mode,
    )


def _mesh_shape(params: Function, size: GroupSize) -> Shape:
    return meshes.of_mesh(params.mesh, "", size).shape


def _described(params: Function, size: GroupSize) -> rehearsal.Description:
    return rehearsal.current().describe(
        params.target, _mesh_shape(params, size), params.reference_limit, params.mode, params.fallback
    )


def sources(params: Function, size: GroupSize) -> str:
    return _described(params, size).sources


def footprint(params: Function, size: GroupSize) -> Footprint:
    """What the function holds in between is not known."""
    described, sides = (
        _described(params, size),
        dict(zip(meshes.AXES, _mesh_shape(params, size), strict=False)),
    )

    def shard_bytes(array: Array) -> int:
        axes = [axis for part in array.spec.partitions if part for axis in np.atleast_1d(part)]
        return array.size_bytes // math.prod(sides[axis] for axis in axes)

    inputs, outputs = (sum(map(shard_bytes, arrays)) for arrays in (described.inputs, described.outputs))
    return Footprint(inputs + outputs, per_host=(2 * inputs + 4 * outputs) * size.devices_per_host)


def supply(params: Function, size: GroupSize, seed: int) -> Supply:
    described = _described(params, size)

    def whole(array: Array, blocks: Any, *arguments: object) -> GlobalArray:
        layout = Layout(array.shape, array.dtype, params.mesh, array.spec)
        return GlobalArray(layout, functools.partial(blocks, *arguments))

    arrays = {
        array.name: whole(array, read_blocks, path, array.dtype)
        for array in described.inputs
        if (path := described.paths.get(array.name))
    }
    tolerances, why, notes = {}, None, [*described.narrowings]
    if described.reference_bytes > params.reference_limit:
        needed, limit = map(values.format_size, (described.reference_bytes, params.reference_limit))
        why = f"not compared with a reference: its arrays take {needed}, above the reference_limit of {limit}"
    else:
        reference = rehearsal.current().reference(params.target, _mesh_shape(params, size), seed)
        for array, wanted, is_noise in zip(
            described.outputs, reference.outputs, reference.is_noise, strict=True
        ):
            arrays[array.name] = whole(replace(array, dtype=wanted.dtype), blocks_of, wanted)
            atol, rtol = _tolerance(described, wanted) if is_inexact(array.dtype) else (0, 0)
            if is_noise and described.atol is None:
                atol = _NOISE_MARGIN * float(np.nanmax(np.abs(wanted)))
                notes.append(f"{array.name} is only rounding noise, so it may miss by {atol:.3g}")
            if wanted.size and (wanted != wanted).all():
                notes.append(f"{array.name} is all NaN in the reference too, which shows little")
            tolerances[array.name] = atol, rtol
    values_seen = {what: text for what, text in described.fingerprint.items() if what != PROGRAM}
    brief = Brief([*described.inputs, *described.outputs], tolerances, why, notes, values_seen)
    return Supply(arrays, brief, described.fingerprint)


def _tolerance(described: rehearsal.Description, expected: np.ndarray) -> tuple[float, float]:
    rtol = described.default_rtol if described.rtol is None else described.rtol
    return rtol * typical_size(expected) if described.atol is None else described.atol, rtol


def programs(params: Function, group: Group, seed: int) -> list[Planned]:
    mesh = meshes.laid_out(params.mesh, group)
    with target.own_settings(params.target):
        bound = Bound(target.build(params.target, mesh), mesh)
        both = versions(bound, params.mode, params.fallback)[: 2 if params.runs else 1]
        return list(map(Planned, dict.fromkeys(program for at in both for program in at.programs)))


def run(params: Function, bench: Bench) -> None:
    with target.own_settings(params.target):
        session = Session(
            params.target, meshes.laid_out(params.mesh, bench.group), bench, params.mode, params.fallback
        )
        if session.check() and params.runs:
            session.time(params)


KIND = StageKind(
    "function",
    "Your own function, run sharded, checked against its reference, and timed",
    Function,
    footprint,
    run,
    programs,
    supply,
    settle,
    sources=sources,
)
