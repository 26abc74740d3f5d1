"""The user's function on one host."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from xrt.runtime import shardings
from xrt.runtime.data import Data
from xrt.runtime.shardings import Shape
from xrt.stages.agreement import PROGRAM, MistakeError, agree, together
from xrt.stages.arrays import LocalParts
from xrt.stages.compare import Verdict
from xrt.stages.kind import Sampling
from xrt.stages.loop import Bench, Operation
from xrt.stages.sharded import target
from xrt.stages.sharded.bound import Bound, Input
from xrt.stages.sharded.exam import Exam, Parts, Result, parts_of
from xrt.stages.sharded.generated import generated
from xrt.stages.sharded.launchers import versions
from xrt.stages.sharded.specs import Array
from xrt.stages.sharded.target import TargetError

# The check of what has no reference: no NaN, equal replicas, and the same bits in every run.
CONSISTENCY = "consistency"
_ALL_WRONG = "Every device is wrong, so look first at the function, its reference and its tolerance."
_DEFAULT_REFERENCE = "The default reference is the target on one device: fn must not use the mesh's size."


@dataclass(frozen=True)
class Brief:
    """What the driver found out, for the hosts."""

    arrays: Sequence[Array]
    tolerances: Mapping[str, tuple[float, float]]  # The atol and rtol of each output that has a reference.
    why_no_reference: str | None
    notes: Sequence[str]
    fingerprint: Mapping[str, str]  # Of the inputs that the reference had.


def _bind(name: str, mesh: Mesh, received: Mapping[str, LocalParts]) -> Bound:
    def probe(array: str, path: str) -> tuple[Shape, np.dtype[Any]]:
        if array not in received:
            raise TargetError(f"{array} is the file {path} here, but is no file on the driver")
        return received[array].layout.shape, received[array].layout.dtype

    return Bound(target.build(name, mesh), mesh, probe)


def _check_like_the_drivers(bound: Bound, brief: Brief) -> None:
    own = [*(item.array for item in bound.inputs), *bound.outputs]
    if own != list(brief.arrays):
        here, there = ("; ".join(map(str, arrays)) for arrays in (own, brief.arrays))
        raise TargetError(f"the target has {here}, but on the driver it has {there}")


def _input_parts(bound: Bound, bench: Bench, number: int, item: Input) -> Parts:
    array, sharding = item.array, bound.sharding(item.array)
    if item.path:
        return bench.inputs[array.name].parts
    if item.values is not None:
        return parts_of(item.values, sharding)
    held = list(set(shardings.local_placement(array.shape, sharding).values()))
    make = functools.partial(generated, array.shape, array.dtype, seed=bench.seed, number=number)
    return dict(zip(held, bench.at_once(make, held), strict=True))


class Session:
    """Making one calls the target, compares it with the other hosts', and places its inputs."""

    def __init__(self, name: str, mesh: Mesh, bench: Bench, mode: str | None, fallback: str | None) -> None:
        self._name, self._bench, self._brief = name, bench, bench.brief
        group = bench.group
        self._bound = bound = together(group, lambda: _bind(name, mesh, bench.inputs), TargetError)
        self._checked, self._timed = together(group, lambda: versions(bound, mode, fallback), TargetError)
        agree(group, bound.fingerprint)
        # A host that differs from the others is named before all are blamed.
        agree(group, {PROGRAM: self._checked.text})
        together(group, lambda: _check_like_the_drivers(bound, self._brief), TargetError)
        self._exam = Exam(bench, CONSISTENCY if self._brief.why_no_reference else name)
        self._inputs = []
        for number, item in enumerate(bound.inputs):
            array, parts = item.array, _input_parts(bound, bench, number, item)
            data = self._exam.place(parts, array.shape, bound.sharding(array))
            self._inputs.append(Result(array.name, data, parts))
        for note in self._brief.notes:
            bench.ran(note)

    def check(self) -> bool:
        """Returns whether the function could be launched."""
        bench, brief = self._bench, self._brief
        self._launcher = self._checked.launcher(bench)
        if not self._exam.inputs_hold(self._inputs):
            return False
        for device in bench.devices if brief.why_no_reference else ():
            bench.judge(self._name, device, Verdict(None, detail=brief.why_no_reference))
        is_any_right = self._exam.verify(self._with_reference(self._launch()))
        is_all_wrong = not bench.group.confer(is_any_right, any) and bool(brief.tolerances)
        # Not refused beforehand, since NumPy's last bits can differ between the head's CPU and the hosts'.
        for what, text in self._bound.fingerprint.items():
            if text != brief.fingerprint.get(what):
                differs = f"the driver differs in {what}"
                if is_all_wrong:
                    raise MistakeError(f"{differs}, and so does the reference; seed your random numbers")
                bench.ran(differs)
        if is_all_wrong:
            bench.ran(_ALL_WRONG if self._bound.sharded.reference else f"{_ALL_WRONG} {_DEFAULT_REFERENCE}")
        return True

    def time(self, sampling: Sampling) -> None:
        bench, exam, outputs = self._bench, self._exam, list[Data]()
        if self._timed is not self._checked:  # At its own precision, its bits may rightly be others.
            self._launcher = self._timed.launcher(bench)
            results = self._with_reference(self._launch())
            if bench.group.wiring.is_tpu:  # No tolerance is known for its rounding to bfloat16.
                exam, results = Exam(bench, CONSISTENCY), [replace(at, only_nan=True) for at in results]
            exam.verify(results)

        def launch() -> Data:
            outputs.extend(self._launch())
            return outputs[0]  # A device has all its outputs at once.

        operation = Operation("function", None, *self._work())
        for run, _ in enumerate(bench.rounds(sampling.runs, sampling.warmup), start=2):
            bench.time_steps(operation, launch)
            exam.verify_repeat(self._results(outputs), run)
            outputs.clear()

    def _with_reference(self, outputs: Sequence[Data]) -> list[Result]:
        return [
            replace(result, expected=self._bench.inputs[result.name].parts, atol=limits[0], rtol=limits[1])
            if (limits := self._brief.tolerances.get(result.name))
            else result
            for result in self._results(outputs)
        ]

    def _work(self) -> tuple[float, str]:
        sharded, inputs = self._bound.sharded, self._bound.inputs
        if sharded.work is not None:
            return float(sharded.work), sharded.work_unit
        elements = math.prod(inputs[0].array.shape) if inputs else 0
        return (elements, "elements") if elements else (1, "calls")

    def _launch(self) -> list[Data]:
        return self._launcher([given.data for given in self._inputs])

    def _results(self, outputs: Sequence[Data]) -> list[Result]:
        return [
            Result(array.name, data, None) for array, data in zip(self._bound.outputs, outputs, strict=True)
        ]
