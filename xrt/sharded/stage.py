"""The base of the stage kinds that describe, supply, check and time a target of the user's."""

from abc import abstractmethod
from dataclasses import dataclass, replace

from xrt.harness.arrays import HostHelp, Supply
from xrt.harness.bench import Bench
from xrt.harness.sandbox import Sandboxes
from xrt.harness.stage import Assessment, Footprint, Planned, Stage
from xrt.harness.user_code import UserError, own_settings
from xrt.results.tables import Finding
from xrt.sharded import target
from xrt.sharded.bound import Bound
from xrt.sharded.communication.survey import Survey
from xrt.sharded.communication.traffic import why_beyond
from xrt.sharded.launchers import versions
from xrt.sharded.server import Description, TargetServer
from xrt.sharded.session import Preparation, Session, prepare
from xrt.sharded.supplying import Supplier, preparation_of
from xrt.topology.axes import MeshAxes
from xrt.topology.group import Group, GroupSize


@dataclass(frozen=True)
class UsersTarget:
    name: str
    mesh: MeshAxes
    reference_limit: int | None = None
    mode: str | None = None
    fallback: str | None = None
    communication_limit: int | None = None

    def described(self, size: GroupSize, sandboxes: Sandboxes) -> tuple[MeshAxes, Description]:
        """Its mesh on that group, and what its sandbox finds there."""
        mesh = self.mesh.fitted(size)
        question = "describe", self.name, mesh, self.mode, self.fallback
        return mesh, sandboxes.recall(TargetServer, self.name, mesh.devices, *question)

    def surveyed(self, mesh: MeshAxes, sandboxes: Sandboxes) -> tuple[Survey, list[Finding], list[Finding]]:
        """With the findings that fail the case, and those that do not."""
        limit = self.communication_limit
        try:
            found: Survey = sandboxes.recall(TargetServer, self.name, mesh.devices, "survey", self.name, mesh)
        except UserError as error:
            unknown = [Finding("communication", f"what {self.name} communicates is not known: {error}")]
            return Survey(), unknown * (limit is not None), unknown * (limit is None)
        excess = None if limit is None else why_beyond(found.transfers, limit)
        warnings = [Finding("rematerialization", warning) for warning in found.warnings]
        return found, [Finding("communication", f"{self.name} {excess}")] if excess else [], warnings


class TargetStage(Stage):
    @property
    @abstractmethod
    def own(self) -> UsersTarget | None:
        """For a case that has none, the kind gives its own `programs` and `run`."""

    def users_target(self) -> str | None:
        return self.own.name if self.own else None

    def import_users_code(self, sandboxes: Sandboxes) -> None:
        if own := self.own:
            sandboxes.recall(TargetServer, own.name, 1, "load", own.name)

    def assess(self, size: GroupSize, sandboxes: Sandboxes) -> Assessment:
        """What the function holds in between is not known."""
        if not (own := self.own):
            return super().assess(size, sandboxes)
        described = own.described(size, sandboxes)[1]
        inputs, outputs = (
            sum(array.shard_bytes(described.axes) for array in side)
            for side in (described.inputs, described.outputs)
        )
        footprint = Footprint(described.device_bytes, (2 * inputs + 5 * outputs) * size.devices_per_host)
        traits = self.traits() | {"target": own.name, "shows_ran": True}
        preparation = preparation_of(described) if described.made else None
        return Assessment(None, footprint, traits, described.provenance, preparation)

    def supply(self, size: GroupSize, seed: int, sandboxes: Sandboxes, host: HostHelp) -> Supply:
        if not (own := self.own):
            return Supply()
        mesh, described = own.described(size, sandboxes)
        # First, since the partitioner can abort the process, which would lose the reference.
        found, findings, warnings = own.surveyed(mesh, sandboxes)
        supplier = Supplier(own.name, mesh, described, size.is_tpu, bool(self.runs), seed)
        supply = supplier.supply(sandboxes, host, own.reference_limit)
        brief, shapes = (
            replace(supply.brief, transfers=found.transfers),
            [at.shape for at in described.inputs],
        )
        return replace(supply, brief=brief, input_shapes=shapes, findings=findings, warnings=warnings)

    def programs(self, group: Group, seed: int) -> list[Planned]:
        own = self.own
        assert own
        mesh = own.mesh.laid_out(group)
        with own_settings(own.name):
            bound = Bound(target.build(own.name, mesh), mesh)
            both = versions(bound, own.mode, own.fallback)[: 2 if self.runs else 1]
            programs = [
                *(program for program, _ in bound.initialisers),
                *(p for at in both for p in at.programs),
            ]
            return list(map(Planned, dict.fromkeys(programs)))

    def run(self, bench: Bench) -> None:
        own = self.own
        assert own
        mesh = own.mesh.laid_out(bench.group)
        with own_settings(own.name):
            if isinstance(bench.brief, Preparation):
                prepare(own.name, mesh, bench)
                return
            session = Session(own.name, mesh, bench, own.mode, own.fallback)
            if session.check() and self.runs:
                session.time()
