"""Traces a function of flat arrays, and takes it as far as its marks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Sharding

from xrt.dispatch.table import DEVICE
from xrt.graph import crossing
from xrt.graph.collector import collect
from xrt.graph.importing import import_jaxpr
from xrt.graph.markers import op_name
from xrt.graph.nodes import Node, Value
from xrt.graph.plan import Region, StepPlanner
from xrt.graph.support import Support
from xrt.runtime import unstable
from xrt.runtime.errors import ProgramError

MODES = ("fused", "op_by_op")
FALLBACKS = ("host", "error")
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
HOST_OP_HINT = "Code that needs real values, like NumPy's or an `if` on an array, can go in an xrt.host_op."


@dataclass(frozen=True)
class Operand:
    name: str
    spec: jax.ShapeDtypeStruct
    side: str = DEVICE  # Where it is as the call begins.
    is_resident: bool = False  # A host array that is not is uploaded, and counts as a device value.


class Traced:
    """`out_shardings`, if given, has one for each output."""

    def __init__(
        self,
        function: Callable[..., Any],
        operands: Sequence[Operand],
        home: Sharding,
        support: Support,
        out_shardings: Sequence[Sharding] = (),
    ) -> None:
        traced = jax.jit(function).trace(*(operand.spec for operand in operands))
        self.target, self.out_tree, self.jaxpr = support.target, traced.out_tree, unstable.plain_jaxpr(traced)
        inputs = [Value(aval, name=at.name) for aval, at in zip(self.jaxpr.in_avals, operands, strict=True)]
        support.try_whole(traced, self.jaxpr)
        self.graph = import_jaxpr(self.jaxpr, inputs, support.opens)
        resident = [value for value, operand in zip(inputs, operands, strict=True) if operand.is_resident]
        self.marks = collect(self.graph, support, resident)
        self.places = crossing.Places(home, dict(zip(self.graph.outputs, out_shardings, strict=False)))
        self._excludes = support.excludes
        self._sides = [operand.side for operand in operands]

    def plan(self, mode: str, exposes: bool = False) -> Region:
        return StepPlanner(self.marks, mode == "fused", exposes).plan(self.graph, self._sides, self.jaxpr)

    def runs_on_devices(self, node: Node) -> bool:
        """Whether it could, wherever it does."""
        is_excluded = any(self._excludes(value.aval) for value in (*node.inputs, *node.outputs))
        return not is_excluded and not self.marks.of[node].is_forced

    def refuse_fallbacks(self) -> None:
        forced = [
            f"\n  {op_name(node.eqn)} at {node.source.place}: {mark.reason}"
            for node, mark in self.marks.of.items()
            if mark.is_forced
        ]
        if forced:
            raise ProgramError(f"fallback is 'error', and these would run on the host:{''.join(forced)}")
