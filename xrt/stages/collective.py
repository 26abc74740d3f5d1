"""A collective over some axes of a mesh."""

import functools
from dataclasses import replace
from typing import Self

import jax.numpy as jnp

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.config import values
from xrt.harness.audit import Intent
from xrt.harness.collectives import OPS, REDUCERS, Operands, auto_repeats, repeated
from xrt.harness.parameters import When
from xrt.harness.patterns import EXACT_UP_TO, LANES, Role, Verifier, staging, widening
from xrt.harness.samples import Operation
from xrt.harness.stage import Planned
from xrt.results import fabrics
from xrt.topology import meshes
from xrt.topology.group import Group

_DEFAULT_BYTES = 16 * 2**20
_TILE = 8 * LANES
# In multiples of S, as the compiler plans them for 7x, which needs the most.
_SCRATCH = {"all_reduce": 1.5, "broadcast": 2.5}
_OTHER_NAMES = {"psum": "all_reduce", "psum_scatter": "reduce_scatter", "collective_permute": "ppermute"}
_ONE_OF = {"across_hosts": "one host", "across_slices": "one slice", "within_host": "one device on each host"}


class Collective(Stage):
    """A collective within hosts, across hosts or slices, or over any axes of a mesh"""

    op: str = param("all_reduce", choices=OPS, parse=values.choice("op", OPS, _OTHER_NAMES), label="heading")
    reduce: str | None = param(
        "sum",
        parse=values.choice("reduction", REDUCERS),
        label="value",
        about="the reduction of all_reduce: sum, max or min",
        when=When("to the op all_reduce", lambda stage: stage.op == "all_reduce"),
    )
    size: int | None = param(
        None,
        unit="bytes",
        about="bytes in the larger of a device's input and output; the default is 16MiB",
    )
    part_size: int | None = param(None, unit="bytes", about="bytes of each rank's part, in place of size")
    dtype: str = param("float32", choices=EXACT_UP_TO, label="value")
    scope: str | None = param(
        "pod",
        choices=meshes.SCOPES,
        label="value",
        when=When("where there is no mesh", lambda stage: stage.mesh is None or stage.scope != "pod"),
    )
    mesh: str | None = param(
        None, parse=values.optional(meshes.mesh_text), about="such as 2x4 or 2x-1, in place of scope"
    )
    axes: str | None = param(
        None, parse=values.optional(meshes.axes_text, "all"), about="mesh axes to run over, such as x or xy"
    )
    repeats: int | None = param("auto", minimum=1, about="collectives in each sample, in one loop")
    ops = tuple(OPS)
    checks_on_devices = True

    def settle(self) -> Self:
        if self.part_size and self.size:
            raise ValueError(
                "size is the whole array and part_size a rank's part. Give one, and set the other to null"
            )
        size = None if self.part_size else self.size or _DEFAULT_BYTES
        settled = replace(self, size=size, reduce=self.reduce if self.op == "all_reduce" else None)
        if self.mesh is None:
            if self.axes not in (None, "x"):
                raise ValueError(f"axes is {self.axes}, which needs a `mesh` such as 2x-1")
            return replace(settled, axes=None)
        if self.scope != "pod":
            raise ValueError(f"give either a mesh or a scope, found {self.mesh} and {self.scope}")
        present = meshes.axes_of(self.mesh)
        if not set(self.axes or "") <= set(present):
            raise ValueError(f"axes is {self.axes}, but the mesh {self.mesh} has only {', '.join(present)}")
        return replace(settled, scope=None, axes=self.axes or present)

    def why_skip(self, size: GroupSize) -> str | None:
        if self.arrangement(size).members > 1:
            return None
        return f"nothing would move: there is {_ONE_OF.get(str(self.scope), 'one device in each group')}"

    def programs(self, group: Group, seed: int) -> list[Planned]:
        programs = CollectivePrograms(self, group)
        return [*programs.pattern.planned, programs.timed]

    def run(self, bench: Bench) -> None:
        programs, group = CollectivePrograms(self, bench.group), bench.group
        roles, operations = {}, {}
        for number, members in enumerate(programs.groups):
            for rank, device in enumerate(members):
                roles[device] = Role(number, rank, source=(rank - 1) % len(members))
                operations[device] = programs.operation
                if self.op == "ppermute":
                    peer, own = group.ordinals[members[rank - 1]], group.ordinals[device]
                    fabric, hops = group.wiring.fabric(peer, own), group.wiring.hops(peer, own)
                    operations[device] = replace(programs.operation, peer=peer, fabric=fabric, hops=hops)
        verifier = Verifier(bench, programs.pattern)
        executable = bench.compile(programs.timed.program, programs.timed.intent)

        verifier.measure(self.op, roles, functools.partial(bench.time_program, operations, executable))

    def footprint(self, size: GroupSize) -> Footprint:
        """The input, the output, and what the compiler adds."""
        members = self.arrangement(size).members
        whole = self.true_bytes(members)
        other = whole // members if self.op in ("all_gather", "reduce_scatter") else whole
        scratch = max(_SCRATCH.get(self.op, 1), 1 if size.is_tpu and size.slices == 1 else 2)
        per_device = (whole + other + round(scratch * whole)) * widening(self.dtype, size)
        return Footprint(per_device, per_host=staging(whole, size))

    def arrangement(self, size: GroupSize) -> meshes.Arrangement:
        if self.mesh is None:
            return meshes.of_scope(str(self.scope), size)
        return meshes.of_mesh(self.mesh, str(self.axes), size)

    def true_bytes(self, members: int) -> int:
        itemsize, parts = jnp.dtype(self.dtype).itemsize, members if OPS[self.op].has_parts else 1
        elements = max(1, (self.part_size or (self.size or 0) // parts) // itemsize)
        if parts > 1 and elements >= _TILE:
            # With a part that ends within a row, the TPU compiler turns an all-gather into an all-reduce.
            elements -= elements % LANES
        return elements * itemsize * parts


class CollectivePrograms:
    """A case's groups and programs."""

    def __init__(self, params: Collective, group: Group) -> None:
        arrangement, op = params.arrangement(group.counts), OPS[params.op]
        mesh, members = arrangement.mesh(group), arrangement.members
        if params.op == "ppermute" and params.scope:
            mesh = arrangement.in_rings(mesh, group)
        self.groups = arrangement.groups(mesh)
        fabric = group.wiring.widest_fabric([[group.ordinals[at] for at in each] for each in self.groups])
        size = params.true_bytes(members)
        repeats = params.repeats or auto_repeats(size, fabric)
        # A mesh's groups are all laid over their slices alike, but need not reach every slice.
        dcn_factor = (
            op.dcn_factor([group.site(at).slice for at in self.groups[0]]) if fabric == fabrics.DCN else None
        )
        moved = Operation(params.op, size, repeats=repeats, group_size=members, fabric=fabric)
        self.operation = replace(
            moved, collective=True, bus_factor=op.bus_factor(members), dcn_factor=dcn_factor
        )

        elements = size // jnp.dtype(params.dtype).itemsize // (members if op.has_parts else 1)
        setting = Operands(arrangement.axes, members, elements, params.dtype, params.reduce or "sum")
        self.pattern = op.pattern(mesh, setting)
        self.timed = repeated(self.pattern, functools.partial(op.call, setting), Intent(op.opcode, repeats))
