"""The base of the stage kinds that describe, supply, check and time a target of the user's."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

from xrt.harness.arrays import HostHelp, Supply
from xrt.harness.bench import Bench
from xrt.harness.sandbox import Sandboxes
from xrt.harness.stage import Assessment, Footprint, Planned, Stage
from xrt.harness.user_code import own_settings
from xrt.runtime.shardings import Shape
from xrt.sharded import target
from xrt.sharded.bound import Bound
from xrt.sharded.launchers import versions
from xrt.sharded.server import Description, TargetServer
from xrt.sharded.session import Session
from xrt.sharded.supplying import Supplier
from xrt.topology import meshes
from xrt.topology.group import Group, GroupSize

ONE_AXIS = "-1"


@dataclass(frozen=True)
class UsersTarget:
    name: str
    mesh: str
    reference_limit: int | None = None
    mode: str | None = None
    fallback: str | None = None

    def described(self, size: GroupSize, sandboxes: Sandboxes) -> tuple[Shape, Description]:
        """The sides of its mesh on that group, and what its sandbox finds there."""
        sides = meshes.of_mesh(self.mesh, "", size).shape
        question = "describe", self.name, sides, self.mode, self.fallback
        return sides, sandboxes.recall(TargetServer, self.name, math.prod(sides), *question)


class TargetStage(Stage):
    @property
    @abstractmethod
    def own(self) -> UsersTarget | None:
        """For a case that has none, the kind gives its own `programs` and `run`."""

    def import_users_code(self, sandboxes: Sandboxes) -> None:
        if own := self.own:
            sandboxes.recall(TargetServer, own.name, 1, "load", own.name)

    def assess(self, size: GroupSize, sandboxes: Sandboxes) -> Assessment:
        """What the function holds in between is not known."""
        if not (own := self.own):
            return super().assess(size, sandboxes)
        sides, described = own.described(size, sandboxes)
        axes = dict(zip(meshes.AXES, sides, strict=False))
        inputs, outputs = (
            sum(array.shard_bytes(axes) for array in side) for side in (described.inputs, described.outputs)
        )
        footprint = Footprint(inputs + outputs, (2 * inputs + 5 * outputs) * size.devices_per_host)
        traits = self.traits() | {"target": own.name, "shows_ran": True}
        return Assessment(None, footprint, traits, described.provenance)

    def supply(self, size: GroupSize, seed: int, sandboxes: Sandboxes, host: HostHelp) -> Supply:
        if not (own := self.own):
            return Supply()
        sides, described = own.described(size, sandboxes)
        supplier = Supplier(own.name, own.mesh, sides, described, size.is_tpu, bool(self.runs), seed)
        shapes = [array.shape for array in described.inputs]
        return replace(supplier.supply(sandboxes, host, own.reference_limit), input_shapes=shapes)

    def programs(self, group: Group, seed: int) -> list[Planned]:
        own = self.own
        assert own
        mesh = meshes.laid_out(own.mesh, group)
        with own_settings(own.name):
            bound = Bound(target.build(own.name, mesh), mesh)
            both = versions(bound, own.mode, own.fallback)[: 2 if self.runs else 1]
            return list(map(Planned, dict.fromkeys(program for at in both for program in at.programs)))

    def run(self, bench: Bench) -> None:
        own = self.own
        assert own
        with own_settings(own.name):
            session = Session(own.name, meshes.laid_out(own.mesh, bench.group), bench, own.mode, own.fallback)
            if session.check() and self.runs:
                session.time()
