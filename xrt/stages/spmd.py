"""Runs one check of the catalogue, or one of the user's own."""

from dataclasses import dataclass, replace

from xrt.config import values
from xrt.stages import function, meshes
from xrt.stages.arrays import Supply
from xrt.stages.checks import CHECKS, TAGS
from xrt.stages.group import Group, GroupSize
from xrt.stages.kind import Footprint, Planned, StageKind, When, param
from xrt.stages.loop import Bench
from xrt.stages.sharded.exam import Exam
from xrt.stages.sharded.target import target_text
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


@dataclass(frozen=True)
class Spmd:
    check: str = param("all", _checks, "a name, a tag, or MODULE:FUNCTION; each check is a case")
    mesh: str | None = param(
        None,
        values.optional(meshes.mesh_text),
        "for your own checks, such as 2x-1",
        When("to your own checks", lambda params: params.own),
    )

    @property
    def own(self) -> function.Function | None:
        """The user's check is their function with no timed runs."""
        if self.check in CHECKS:
            return None
        return function.Function(0, 0, self.check, self.mesh or function.ONE_AXIS, None, None, None)


def settle(params: Spmd) -> Spmd:
    if params.own:
        function.settle(params.own)
        return params
    return replace(params, mesh=None)


def why_skip(params: Spmd, size: GroupSize) -> str | None:
    return None if params.own else CHECKS[params.check].ground.why_not(size)


def footprint(params: Spmd, size: GroupSize) -> Footprint:
    """A bound for every built-in check."""
    if params.own:
        return function.footprint(params.own, size)
    most = max(_LEAST_BYTES, _MATRICES_BYTES * size.devices**2)
    return Footprint(most, per_host=most * (size.devices_per_host + 1))


def programs(params: Spmd, group: Group, seed: int) -> list[Planned]:
    if params.own:
        return function.programs(params.own, group, seed)
    return list(map(Planned, CHECKS[params.check].trial(group, seed).programs))


def run(params: Spmd, bench: Bench) -> None:
    if params.own:
        function.run(params.own, bench)
    else:
        CHECKS[params.check].trial(bench.group, bench.seed).run(bench, Exam(bench, params.check))


KIND = StageKind(
    "spmd",
    "Sharded programs, checked against NumPy",
    Spmd,
    footprint,
    run,
    programs,
    supply=lambda params, *rest: function.supply(params.own, *rest) if params.own else Supply(),
    settle=settle,
    why_skip=why_skip,
    sources=lambda params, size: function.sources(params.own, size) if params.own else None,
    refuse_changes=lambda params, size: function.refuse_changes(params.own, size) if params.own else None,
    target=lambda params: params.check if params.own else None,
)
