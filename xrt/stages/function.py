"""The user's own function: run sharded, checked against its reference, and timed."""

from dataclasses import dataclass, replace

from xrt.config import values
from xrt.graph.tracing import FALLBACKS, MODES
from xrt.runtime.shardings import Shape
from xrt.stages import meshes
from xrt.stages.arrays import HostHelp, Supply
from xrt.stages.group import Group, GroupSize
from xrt.stages.kind import Footprint, Planned, Sampling, StageKind, param
from xrt.stages.loop import Bench
from xrt.stages.sharded import rehearsal, target
from xrt.stages.sharded.bound import Bound
from xrt.stages.sharded.launchers import versions
from xrt.stages.sharded.session import Session
from xrt.stages.sharded.supplying import Supplier

ONE_AXIS = "-1"


def _required_target(value: object) -> str:
    if value is None:
        raise ValueError("give the function to run, such as my_module:build")
    return target.target_text(value)


@dataclass(frozen=True)
class Function(Sampling):
    target: str = param(None, _required_target, "MODULE:FUNCTION, which takes a mesh and returns xrt.Sharded")
    mesh: str = param(ONE_AXIS, meshes.mesh_text, "such as 2x4 or 2x-1; its axes are x, y, z...")
    reference_limit: int | None = param(
        None, values.optional(values.size), "a reference that takes more memory is computed on the pod"
    )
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
        params.target, _mesh_shape(params, size), params.mode, params.fallback
    )


def sources(params: Function, size: GroupSize) -> str:
    return _described(params, size).provenance.digest


def refuse_changes(params: Function, size: GroupSize) -> None:
    _described(params, size).provenance.refuse_changes()


def footprint(params: Function, size: GroupSize) -> Footprint:
    """What the function holds in between is not known."""
    described = _described(params, size)
    sides = dict(zip(meshes.AXES, _mesh_shape(params, size), strict=False))
    inputs, outputs = (
        sum(array.shard_bytes(sides) for array in arrays) for arrays in (described.inputs, described.outputs)
    )
    return Footprint(inputs + outputs, per_host=(2 * inputs + 5 * outputs) * size.devices_per_host)


def supply(params: Function, size: GroupSize, seed: int, host: HostHelp) -> Supply:
    described, sides = _described(params, size), _mesh_shape(params, size)
    supplier = Supplier(params.target, params.mesh, sides, described, size.is_tpu, bool(params.runs), seed)
    shapes = [array.shape for array in described.inputs]
    return replace(supplier.supply(host, params.reference_limit), input_shapes=shapes)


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
    refuse_changes=refuse_changes,
    target=lambda params: params.target,
)
