"""The user's function as one program, or in partitions if it has parts that a TPU cannot run.

The target is always the TPU, so that CPU hosts try the cuts that a pod would make.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from xrt.dispatch.dispatcher import Dispatcher
from xrt.graph import equations, kernels
from xrt.graph.collector import FUSED
from xrt.graph.executor import Executor
from xrt.graph.explanation import explanation_of
from xrt.graph.plan import Partition
from xrt.graph.support import Support
from xrt.graph.tracing import Traced
from xrt.harness.agreement import digest, program_text
from xrt.harness.bench import Bench
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.sharded.bits import raw
from xrt.sharded.bound import Bound
from xrt.sharded.call import HIGHEST, as_target_errors

Launch = Callable[[Sequence[Data]], list[Data]]


@dataclass(frozen=True)
class WholeFunction:
    program: Program

    @property
    def programs(self) -> list[Program]:
        return [self.program]

    @property
    def text(self) -> str:
        return program_text(self.program)

    def launcher(self, bench: Bench) -> Launch:
        return functools.partial(bench.client.execute_replicated, bench.compile(self.program))


class PartitionedFunction:
    def __init__(self, traced: Traced, bound: Bound, mode: str) -> None:
        self._traced, self._mode, self._plan = traced, mode, traced.plan(mode)
        self._inputs = [bound.sharding(item.array) for item in bound.inputs]
        self._outputs = list(map(bound.sharding, bound.outputs))

    @cached_property
    def programs(self) -> list[Program]:
        """As if all that passes between them were replicated. In a run, the compiler chooses."""
        places, given = self._traced.places, dict(zip(self._traced.graph.inputs, self._inputs, strict=True))
        with as_target_errors():
            return [
                kernels.partition_program(
                    step, [given.get(at) or places.of(at) for at in step.inputs], places
                )
                for step, _ in self._plan.walk()
                if isinstance(step, Partition)
            ]

    @cached_property
    def text(self) -> str:
        """Its steps, the types and constants of what runs alone, and its partitions."""
        lines = [explanation_of(self._traced, self._mode).code]
        for node, mark in self._traced.marks.of.items():
            if mark.kind != FUSED or self._mode != "fused":
                inputs = [
                    digest(raw(kernels.on_host(at))) if at.is_constant else str(at) for at in node.inputs
                ]
                precision = node.eqn.params.get("precision") or ""
                lines.append(f"{node.op}({', '.join(inputs)}) {precision}")
        return "\n".join([*lines, *map(program_text, self.programs)])

    def launcher(self, bench: Bench) -> Launch:
        """Its first launch compiles."""
        bench.ran(f"ran as {explanation_of(self._traced, self._mode).summary}; `xrt explain` lists them")
        dispatcher = Dispatcher(bench.client, compile=bench.compile)
        executor = Executor(self._traced, self._plan, dispatcher, direct=self._mode == "fused")

        def launch(inputs: Sequence[Data]) -> list[Data]:
            outputs = [
                dispatcher.devices.placed(output, sharding)
                if isinstance(output, Data)
                else bench.client.transfer_to_device(output, sharding, compare=False)
                for output, sharding in zip(executor(*inputs), self._outputs, strict=True)
            ]
            bench.client.wait(outputs[1:])  # The loop waits for the first alone.
            return outputs

        return launch


def traced_for(bound: Bound, support: Support, precision: str | None, may_call_back: bool = True) -> Traced:
    """A callback inside a `shard_map` cannot be cut out of its program, and one that only prints need not."""
    jaxpr = bound.call.trace(precision).jaxpr
    callbacks = equations.callbacks_in(jaxpr)
    maps = (
        inner for eqn in jaxpr.eqns for inner in equations.nested(eqn) if inner.primitive.name == "shard_map"
    )
    stay = any(equations.callbacks_in(eqn.params["jaxpr"]) for eqn in maps) or all(
        eqn.primitive.name in equations.DEBUGGING
        and "ordered" not in str(list(map(str, eqn.effects))).lower()
        for eqn in callbacks
    )
    if (
        callbacks
        and stay
        and may_call_back
        and _is_whole(traced := bound.traced(support.calling_back(), precision))
    ):
        return traced
    return bound.traced(support, precision)


def _is_whole(traced: Traced) -> bool:
    return all(mark.kind == FUSED for mark in traced.marks.of.values())


def versions(
    bound: Bound, mode: str | None, fallback: str | None
) -> tuple[WholeFunction | PartitionedFunction, WholeFunction | PartitionedFunction]:
    """The one to check, at the highest precision, and the one to time. They are one object if equal."""
    traced = traced_for(bound, Support("tpu"), HIGHEST, mode is None and fallback is None)
    if fallback == "error":
        with as_target_errors():
            traced.refuse_fallbacks()
    checked: WholeFunction | PartitionedFunction
    as_written: WholeFunction | PartitionedFunction
    if mode is None and _is_whole(traced):
        checked, as_written = WholeFunction(bound.program), WholeFunction(bound.as_written)
    else:
        checked, as_written = (
            PartitionedFunction(at, bound, mode or "fused") for at in (traced, bound.traced(Support("tpu")))
        )
    return checked, checked if as_written.text == checked.text else as_written
