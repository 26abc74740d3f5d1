"""Runs one check of the catalogue, or one of the user's own."""

from dataclasses import replace
from typing import Self

from xrt import Bench, Footprint, GroupSize, param
from xrt.config import values
from xrt.harness.parameters import When
from xrt.harness.stage import Planned
from xrt.harness.user_code import target_text
from xrt.sharded.checker import Checker
from xrt.sharded.stage import TargetStage, UsersTarget
from xrt.stages.spmd.checks import CHECKS, TAGS
from xrt.topology import axes
from xrt.topology.group import Group
from xrt.wording import unknown

_GROUPS = {"all": list(CHECKS), **TAGS}
# The largest check has 121 float32 matrices with a row and a column for each device.
_MATRICES_BYTES = 121 * 4
_LEAST_BYTES = 2**16
_SPELLINGS = {"allreduce": "psum", "psumscatter": "reduce_scatter"} | {
    values.folded(name): name for name in (*CHECKS, *_GROUPS)
}


def _checks(value: object) -> str | list[str]:
    if ":" in str(value):
        return target_text(value)
    name = _SPELLINGS.get(values.folded(value))
    if name is None:
        guess = unknown("check", value, [*CHECKS, *_GROUPS]).partition(" Choose from")[0]
        raise ValueError(
            f"{guess} Give a name from `xrt list`, MODULE:FUNCTION, or a tag: {', '.join(_GROUPS)}."
        )
    return _GROUPS.get(name, name)


class Spmd(TargetStage):
    """Sharded programs, checked against NumPy"""

    check: str = param(
        "all", parse=_checks, label="always", about="a name, a tag, or MODULE:FUNCTION; each check is a case"
    )
    mesh: str | None = param(
        None,
        parse=values.optional(axes.mesh_text),
        takes_mapping=True,
        about="for your own checks, such as 2x-1",
        when=When("to your own checks", lambda stage: stage.own),
    )
    is_timed = False

    @property
    def own(self) -> UsersTarget | None:
        return (
            None
            if self.check in CHECKS
            else UsersTarget(self.check, axes.MeshAxes.of(self.mesh or axes.ONE_AXIS))
        )

    @classmethod
    def appendix(cls) -> list[list[str]]:
        rows = [[name, " ".join(check.tags), check.about] for name, check in CHECKS.items()]
        return [["spmd check", "tags", "what it shows"], *rows]

    def settle(self) -> Self:
        return self if self.own else replace(self, mesh=None)

    def why_skip(self, size: GroupSize) -> str | None:
        return CHECKS[self.check].mesh_choice.why_not(size)

    def footprint(self, size: GroupSize) -> Footprint:
        """A bound for every built-in check."""
        most = max(_LEAST_BYTES, _MATRICES_BYTES * size.devices**2)
        return Footprint(most, per_host=most * (size.devices_per_host + 1))

    def programs(self, group: Group, seed: int) -> list[Planned]:
        if self.own:
            return super().programs(group, seed)
        return list(map(Planned, CHECKS[self.check].trial(group, seed).programs))

    def run(self, bench: Bench) -> None:
        if self.own:
            super().run(bench)
        else:
            CHECKS[self.check].trial(bench.group, bench.seed).run(bench, Checker(bench, self.check))
