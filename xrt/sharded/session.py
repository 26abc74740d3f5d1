"""The user's function on one host."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from xrt.harness.agreement import PROGRAM, MistakeError, RefusalError, agree, together
from xrt.harness.bench import Bench
from xrt.harness.samples import Operation
from xrt.harness.user_code import UserError
from xrt.runtime import shardings
from xrt.runtime.data import Data
from xrt.runtime.shardings import Shape
from xrt.sharded import target
from xrt.sharded.bound import Bound, Input
from xrt.sharded.call import HIGHEST
from xrt.sharded.checker import Checker, Parts, Result, parts_of
from xrt.sharded.communication.survey import Transfer
from xrt.sharded.communication.traffic import rows_of
from xrt.sharded.inputs.generated import Span, generated
from xrt.sharded.launchers import versions
from xrt.sharded.lineage import Lineage
from xrt.sharded.other_mesh import OtherMesh
from xrt.sharded.outputs import Expectation, Outputs
from xrt.sharded.specs import Array
from xrt.sharded.state import make_state
from xrt.sharded.tally import Tolerance
from xrt.topology.group import Group

_MESH_SIZE = "If the result is meant to depend on the mesh's size, give Sharded a `reference`."
_RANDOM = (
    "Each shard draws its own random numbers, so one device draws others. "
    "Give Sharded a `reference` that draws them shard by shard."
)


@dataclass(frozen=True)
class Preparation:
    """All that a host needs from the driver to bind the target."""

    arrays: Sequence[Array]
    files: Sequence[str]


@dataclass(frozen=True)
class Brief:
    """What the driver found out, for the hosts."""

    preparation: Preparation
    ranges: Mapping[int, Span]  # Of the generated inputs that index something.
    lineages: Sequence[Lineage]
    notes: Sequence[str]
    reference: str | None = None  # Says what the outputs are compared with.
    why_no_reference: str | None = None
    is_on_other_mesh: bool = False  # Then the hosts compute the reference, and measure the noise.
    # For each output, by the precision that is judged: the highest, and on a TPU also the user's own.
    tolerances: Mapping[str | None, Sequence[Tolerance]] = field(default_factory=dict)
    noisy: Sequence[str | None] = ()  # The precisions whose noise counts.
    fingerprint: Mapping[str, str] = field(default_factory=dict)  # Of the inputs that the reference had.
    idle: Sequence[str] = ()  # The outputs that the batch feeds, and that equal the state all the same.
    transfers: Sequence[Transfer] = ()


def noise_name(output: str, precision: str | None) -> str:
    return f"the noise of {output}{'' if precision == HIGHEST else ' as timed'}"


def prepare(name: str, mesh: Mesh, bench: Bench) -> None:
    make_state(bench, _bind(name, mesh, bench.group, bench.brief), Checker(bench, name))


def _bind(name: str, mesh: Mesh, group: Group, drivers: Preparation) -> Bound:
    files = {at.name: (at.shape, at.dtype) for at in drivers.arrays if at.name in drivers.files}

    def probe(array: str, path: str) -> tuple[Shape, np.dtype[Any]]:
        if array not in files:
            raise UserError(f"{array} is the file {path} here, but is no file on the driver")
        return files[array]

    bound = together(
        group, lambda: Bound(target.build(name, mesh), mesh, probe, (), drivers.arrays), UserError
    )
    agree(group, bound.fingerprint)
    return bound


def _check_like_the_drivers(bound: Bound, drivers: Preparation) -> None:
    own = [*(item.array for item in bound.inputs), *bound.outputs]
    if own != list(drivers.arrays):
        here, there = ("; ".join(map(str, arrays)) for arrays in (own, drivers.arrays))
        raise UserError(f"the target has {here}, but on the driver it has {there}")


def _input_parts(bound: Bound, bench: Bench, number: int, item: Input) -> Parts:
    array, leaf, sharding = item.array, item.leaf, bound.sharding(item.array)
    if leaf.path:
        return bench.inputs[array.name].parts
    if leaf.made:
        return dict(bench.kept.pop(array.name))
    if leaf.values is not None:
        return parts_of(leaf.values, sharding)
    held = list(set(shardings.local_placement(array.shape, sharding).values()))
    span = leaf.bounds or bench.brief.ranges.get(number)
    make = functools.partial(generated, array.shape, array.dtype, seed=bench.seed, number=number, span=span)
    return dict(zip(held, bench.at_once(make, held), strict=True))


class Session:
    """Making one calls the target, and compares it with the other hosts'."""

    def __init__(self, name: str, mesh: Mesh, bench: Bench, mode: str | None, fallback: str | None) -> None:
        self._name, self._bench, group = name, bench, bench.group
        self._brief: Brief = bench.brief
        self._bound = bound = _bind(name, mesh, group, self._brief.preparation)
        self._checked, self._timed = together(group, lambda: versions(bound, mode, fallback), UserError)
        # A host that differs from the others is named before all are blamed.
        agree(group, {PROGRAM: self._checked.text})
        together(group, lambda: _check_like_the_drivers(bound, self._brief.preparation), UserError)
        self._checker = Checker(bench, name)
        self._outputs = Outputs(
            bench, self._checker, bound, self._brief.lineages, self._brief.reference, self._brief.idle
        )
        self._inputs: list[Result] = []
        self._standards: list[Expectation] = []
        for note in self._brief.notes:
            bench.ran(note)
        if bench.is_first_host:
            numbers = np.array([group.ordinals[device] for device in mesh.devices.flat])
            bench.collectives[:] = rows_of(self._brief.transfers, numbers, group.wiring)

    def check(self) -> bool:
        """Returns whether the function was launched."""
        bench, bound = self._bench, self._bound
        if self._brief.why_no_reference:
            self._outputs.refuse(self._brief.why_no_reference)
            return False
        for number, item in enumerate(bound.inputs):
            array, parts = item.array, _input_parts(bound, bench, number, item)
            self._inputs.append(
                Result(array.name, self._checker.place(parts, array.shape, bound.sharding(array)), parts)
            )
        self._launcher = self._checked.launcher(bench)
        if not self._checker.inputs_hold(self._inputs) or not self._find_standards(HIGHEST):
            return False
        self._outputs.judge(self._results(self._launch()), self._standards)
        self._suspect_the_reference()
        return True

    def time(self) -> None:
        bench, outputs = self._bench, list[Data]()
        if self._timed is not self._checked:  # At its own precision, its bits may rightly be others.
            self._launcher = self._timed.launcher(bench)
            if None in self._brief.tolerances and not self._find_standards(None):
                return
            self._outputs.judge(self._results(self._launch()), self._standards, is_timed=True)

        def launch(inputs: Sequence[Data]) -> Data:
            outputs.extend(self._launcher(inputs))
            return outputs[0]  # A device has all its outputs at once.

        work, unit = self._bound.sharded.work, self._bound.sharded.work_unit
        operation = Operation("function", None, work and float(work), unit if work else None, collective=True)
        for run, _ in enumerate(bench.rounds(), start=2):
            bench.time_steps(operation, functools.partial(launch, self._fresh_inputs()))
            self._checker.verify_repeat(self._results(outputs), run)
            outputs.clear()

    def _find_standards(self, precision: str | None) -> bool:
        """Returns whether they could be had."""
        bench, brief, bound = self._bench, self._brief, self._bound
        tolerances, has_noise = brief.tolerances[precision], precision in brief.noisy
        if not brief.is_on_other_mesh:
            self._standards = [
                Expectation(
                    bench.inputs[array.name].parts,
                    bench.inputs[noise_name(array.name, precision)].parts if has_noise else None,
                    tolerance,
                )
                for array, tolerance in zip(bound.outputs, tolerances, strict=True)
            ]
            return True
        build = functools.partial(OtherMesh, self._name, bound, bench.group.wiring.is_tpu, precision)
        other, inputs = together(bench.group, build, UserError), self._fresh_inputs()
        try:
            self._standards = other.standards(bench, inputs, tolerances, has_noise, self._standards)
        except RefusalError as error:
            self._outputs.refuse(f"{brief.reference} does not compile; check a smaller size. {error.message}")
            return False
        return True

    def _suspect_the_reference(self) -> None:
        bench, rows = self._bench, self._outputs.rows.values()
        wrong = [row for row in rows if row["passed"] is False and row["share"]]
        is_all_wrong = len({device for row in wrong for device in row["devices"]}) == bench.group.size
        # Not refused beforehand, since NumPy's last bits can differ between the head's CPU and the hosts'.
        for what, text in self._bound.fingerprint.items():
            if text != self._brief.fingerprint.get(what, text):
                differs = f"the reference differs in {what}"
                if is_all_wrong:
                    raise MistakeError(f"{differs}, and so in its result; seed your random numbers")
                bench.ran(differs)
        if self._bound.sharded.reference:
            return
        lineages = dict(zip((array.name for array in self._bound.outputs), self._brief.lineages, strict=True))
        if any(lineages[row["leaf"]].draws_by_shard for row in wrong):
            bench.ran(_RANDOM)
        elif is_all_wrong and not any(row["sources"] for row in wrong):
            bench.ran(_MESH_SIZE)

    def _launch(self) -> list[Data]:
        return self._launcher(self._fresh_inputs())

    def _fresh_inputs(self) -> list[Data]:
        """What was donated is uploaded again, so the devices never hold the state twice."""
        for number, given in enumerate(self._inputs):
            if given.data.state != "live" and given.expected is not None:
                again = self._checker.place(given.expected, given.data.shape, given.data.sharding)
                self._inputs[number] = replace(given, data=again)
        inputs = [given.data for given in self._inputs]
        self._bench.client.wait(inputs)
        return inputs

    def _results(self, outputs: Sequence[Data]) -> list[Result]:
        return [
            Result(array.name, data, None) for array, data in zip(self._bound.outputs, outputs, strict=True)
        ]
