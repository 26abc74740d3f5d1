"""The user's own function: run sharded, checked against its reference, and timed."""

from dataclasses import replace
from typing import Self

from xrt import param
from xrt.graph.tracing import FALLBACKS, MODES
from xrt.harness.user_code import target_text
from xrt.sharded.stage import ONE_AXIS, TargetStage, UsersTarget
from xrt.topology import meshes


def _required_target(value: object) -> str:
    if value is None:
        raise ValueError("give the function to run, such as my_module:build")
    return target_text(value)


class Function(TargetStage):
    """Your own function, run sharded, checked against its reference, and timed"""

    target: str = param(
        None,
        parse=_required_target,
        label="always",
        about="MODULE:FUNCTION, which takes a mesh and returns xrt.Sharded",
    )
    mesh: str = param(ONE_AXIS, parse=meshes.mesh_text, about="such as 2x4 or 2x-1; its axes are x, y, z...")
    reference_limit: int | None = param(
        None, unit="bytes", load="fixed", about="a reference that takes more memory is computed on the pod"
    )
    fallback: str | None = param(None, choices=FALLBACKS, about="error refuses what would run on the host")
    mode: str | None = param(None, choices=MODES, label="value", about="op_by_op fuses nothing")
    ops = ("function",)

    @property
    def own(self) -> UsersTarget:
        return UsersTarget(self.target, self.mesh, self.reference_limit, self.mode, self.fallback)

    def settle(self) -> Self:
        return replace(
            self,
            fallback=None if self.fallback == "host" else self.fallback,
            mode=None if self.mode == "fused" else self.mode,
        )
