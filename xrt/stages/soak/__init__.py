"""Keeps every device busy with the same work, to find one that is wrong now and then."""

from typing import Any

from xrt import Bench, Footprint, GroupSize, param
from xrt.harness.patterns import staging
from xrt.harness.spells import Logbook, LongStage, Premises
from xrt.harness.stage import Planned
from xrt.stages.soak import programs, work
from xrt.stages.soak.logbook import SoakLogbook
from xrt.stages.soak.rounds import Rounds, Spell
from xrt.topology.group import Group

_ARRAYS = 8  # The inputs, the results in flight, and one operation's operands and product.


class Soak(LongStage):
    """Long, identical work on every device, to find silent corruption"""

    duration: int = param(60, minimum=1, about="how long to run, in seconds")
    ops = tuple(at.name for at in work.LAP)

    def why_skip(self, size: GroupSize) -> str | None:
        return None if size.devices > 1 else "there is one device, and no other to compare it with"

    def footprint(self, size: GroupSize) -> Footprint:
        each = work.array_bytes(work.side_for(size.is_tpu))
        return Footprint(_ARRAYS * each, staging(each, size))

    def programs(self, group: Group, seed: int) -> list[Planned]:
        side = work.side_for(group.wiring.is_tpu)
        of_one = (Planned(program) for _, program in programs.local(group.mesh.devices.flat[0], side))
        return [*of_one, *(planned for _, planned in programs.shared(group, side))]

    def logbook(self, premises: Premises, saved: Any = None) -> Logbook:
        return SoakLogbook(self.duration, premises, saved)

    def run(self, bench: Bench) -> None:
        bench.answer = Rounds(bench, bench.brief or Spell()).run()
