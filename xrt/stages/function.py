"""The user's own function: run sharded, checked against its reference, and timed."""

from dataclasses import replace
from typing import Self

from xrt import param
from xrt.config import values
from xrt.graph.tracing import FALLBACKS, MODES
from xrt.harness.user_code import target_text
from xrt.sharded.stage import TargetStage, UsersTarget
from xrt.topology import axes


def _required_target(value: object) -> str:
    if value is None:
        raise ValueError("give the function to run, such as my_module:build")
    return target_text(value)


def _limit(value: object) -> int | None:
    return None if value is None else 0 if values.number(value) == 0 else values.size(value)


class Function(TargetStage):
    """Your own function, run sharded, checked against its reference, and timed"""

    target: str = param(
        None,
        parse=_required_target,
        label="always",
        about="MODULE:FUNCTION, which takes a mesh and returns xrt.Sharded",
    )
    mesh: str = param(
        axes.ONE_AXIS,
        parse=axes.mesh_text,
        takes_mapping=True,
        label="value",
        about="such as {data: -1, model: 2}, or 2x4 for the axes x and y",
    )
    axis_types: str | None = param(
        None,
        parse=axes.axis_types_text,
        takes_mapping=True,
        about="auto, explicit, or one of them for each axis",
    )
    across_slices: str | None = param(
        None, about="the mesh axis that spans slices; by default the first that they divide"
    )
    communication_limit: int | None = param(
        None,
        parse=_limit,
        unit="bytes",
        load="fixed",
        about="fail if one call's collectives move more than this",
    )
    reference_limit: int | None = param(
        None,
        unit="bytes",
        load="fixed",
        about="compute the reference on the pod if it needs more memory than this",
    )
    fallback: str | None = param(
        None, choices=FALLBACKS, about="host: run ops that a TPU lacks on the host; error: reject them"
    )
    mode: str | None = param(
        None, choices=MODES, label="value", about="fused: compile as usual; op_by_op: run each op separately"
    )
    ops = ("function",)

    @property
    def own(self) -> UsersTarget:
        mesh = axes.MeshAxes.of(self.mesh, self.axis_types, self.across_slices)
        return UsersTarget(
            self.target, mesh, self.reference_limit, self.mode, self.fallback, self.communication_limit
        )

    def settle(self) -> Self:
        axes.MeshAxes.of(self.mesh, self.axis_types, self.across_slices)
        return replace(
            self,
            fallback=None if self.fallback == "host" else self.fallback,
            mode=None if self.mode == "fused" else self.mode,
        )
