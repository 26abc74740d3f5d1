"""A collective over some axes of a mesh."""

import functools
from dataclasses import dataclass, replace

import jax.numpy as jnp

from xrt.config import values
from xrt.runtime.data import Data
from xrt.stages import meshes
from xrt.stages.audit import Intent
from xrt.stages.collective_ops import OPS, REDUCERS, Setting
from xrt.stages.group import Group, GroupSize
from xrt.stages.kind import Footprint, Load, Planned, Sampling, StageKind, When, param
from xrt.stages.loop import Bench, Operation
from xrt.stages.patterns import EXACT_UP_TO, LANES, Role, Verifier, staging, widening
from xrt.stages.repeating import auto_repeats, parse_repeats, repeated

_DEFAULT_BYTES = 16 * 2**20
_optional_size = values.optional(values.size)
_TILE = 8 * LANES
# In multiples of S, as the compiler plans them for 7x, which needs the most.
_SCRATCH = {"all_reduce": 1.5, "broadcast": 2.5}
_OTHER_NAMES = {"psum": "all_reduce", "psum_scatter": "reduce_scatter", "collective_permute": "ppermute"}
_ONE_OF = {
    "across_hosts": "one host",
    "across_slices": "one slice",
    "within_host": "one device on each host",
}


@dataclass(frozen=True)
class Collective(Sampling):
    op: str = param("all_reduce", values.choice("op", OPS, _OTHER_NAMES), ", ".join(OPS))
    reduce: str | None = param(
        "sum",
        values.choice("reduction", REDUCERS),
        "of all_reduce: sum, max, min",
        When("to the op all_reduce", lambda params: params.op == "all_reduce"),
    )
    size: int | None = param(
        None, _optional_size, "bytes in the larger of a device's input and output; 16MiB if neither is given"
    )
    part_size: int | None = param(None, _optional_size, "instead: bytes for each rank, where it has parts")
    dtype: str = param("float32", values.dtype(EXACT_UP_TO), ", ".join(EXACT_UP_TO))
    scope: str | None = param(
        "pod",
        values.choice("scope", meshes.SCOPES),
        ", ".join(meshes.SCOPES),
        When("where there is no mesh", lambda params: params.mesh is None or params.scope != "pod"),
    )
    mesh: str | None = param(
        None, values.optional(meshes.mesh_text), "instead of a scope: such as 2x4 or 2x-1"
    )
    axes: str | None = param(None, values.optional(meshes.axes_text, "all"), "of the mesh: x, y, xy...; all")
    repeats: int | None = param("auto", parse_repeats, "inside the program, in each sample")


def settle(params: Collective) -> Collective:
    params = params if params.op == "all_reduce" else replace(params, reduce=None)
    if params.part_size is None:
        params = replace(params, size=params.size or _DEFAULT_BYTES)
    elif params.size is not None:
        raise ValueError("size is the whole and part_size one rank's. Give one, and set the other to null")
    if params.mesh is None:
        if params.axes not in (None, "x"):
            raise ValueError(f"axes is {params.axes}, which needs a `mesh` such as 2x-1")
        return replace(params, axes=None)
    if params.scope != "pod":
        raise ValueError(f"give either a mesh or a scope, found {params.mesh} and {params.scope}")
    present = meshes.axes_of(params.mesh)
    if not set(params.axes or "") <= set(present):
        raise ValueError(f"axes is {params.axes}, but the mesh {params.mesh} has only {', '.join(present)}")
    return replace(params, scope=None, axes=params.axes or present)


def _arrangement(params: Collective, size: GroupSize) -> meshes.Arrangement:
    if params.mesh is None:
        return meshes.of_scope(str(params.scope), size)
    return meshes.of_mesh(params.mesh, str(params.axes), size)


def why_skip(params: Collective, size: GroupSize) -> str | None:
    if _arrangement(params, size).members > 1:
        return None
    return f"nothing would move: there is {_ONE_OF.get(str(params.scope), 'one device in each group')}"


def _true_bytes(params: Collective, members: int) -> int:
    itemsize, parts = jnp.dtype(params.dtype).itemsize, members if OPS[params.op].has_parts else 1
    elements = max(1, (params.part_size or (params.size or 0) // parts) // itemsize)
    if parts > 1 and elements >= _TILE:
        # With a part that ends within a row, the TPU compiler turns an all-gather into an all-reduce.
        elements -= elements % LANES
    return elements * itemsize * parts


class Layout:
    """A case's groups and programs."""

    def __init__(self, params: Collective, group: Group) -> None:
        arrangement, op = _arrangement(params, group.counts), OPS[params.op]
        mesh, members = arrangement.mesh(group), arrangement.members
        if params.op == "ppermute" and params.scope:
            mesh = arrangement.in_rings(mesh, group)
        self.groups = arrangement.groups(mesh)
        fabric = group.wiring.widest_fabric([[group.ordinals[at] for at in each] for each in self.groups])
        size = _true_bytes(params, members)
        repeats = params.repeats or auto_repeats(size, fabric)
        self.operation = Operation(params.op, size, repeats=repeats, group_size=members, fabric=fabric)

        elements = size // jnp.dtype(params.dtype).itemsize // (members if op.has_parts else 1)
        setting = Setting(arrangement.axes, members, elements, params.dtype, params.reduce or "sum")
        self.pattern = op.pattern(mesh, setting)
        self.timed = repeated(self.pattern, functools.partial(op.call, setting), Intent(op.opcode, repeats))


def programs(params: Collective, group: Group, seed: int) -> list[Planned]:
    layout = Layout(params, group)
    return [*layout.pattern.planned, layout.timed]


def run(params: Collective, bench: Bench) -> None:
    layout, group = Layout(params, bench.group), bench.group
    roles, operations = {}, {}
    for number, members in enumerate(layout.groups):
        for rank, device in enumerate(members):
            roles[device] = Role(number, rank, source=(rank - 1) % len(members))
            operations[device] = layout.operation
            if params.op == "ppermute":
                peer, own = group.ordinals[members[rank - 1]], group.ordinals[device]
                fabric, hops = group.wiring.fabric(peer, own), group.wiring.hops(peer, own)
                operations[device] = replace(layout.operation, peer=peer, fabric=fabric, hops=hops)
    verifier = Verifier(bench, layout.pattern)
    executable = bench.compile(layout.timed.program, layout.timed.intent)

    def timed(inputs: list[Data]) -> Data:
        return bench.time_steps(operations, lambda: bench.client.execute_replicated(executable, inputs)[0])

    verifier.measure(params, params.op, roles, timed)


def footprint(params: Collective, size: GroupSize) -> Footprint:
    """The input, the output, and what the compiler adds."""
    members = _arrangement(params, size).members
    whole = _true_bytes(params, members)
    other = whole // members if params.op in ("all_gather", "reduce_scatter") else whole
    scratch = max(_SCRATCH.get(params.op, 1), 1 if size.is_tpu and size.slices == 1 else 2)
    per_device = (whole + other + round(scratch * whole)) * widening(params.dtype, size)
    return Footprint(per_device, per_host=staging(whole, size))


KIND = StageKind(
    "collective",
    "A collective within hosts, across hosts or slices, or over any axes of a mesh",
    Collective,
    footprint,
    run,
    programs,
    settle=settle,
    why_skip=why_skip,
    load=Load(("size", "part_size")),
)
