"""Writes a plan out as one Python function, with a line for each step."""

import re
from collections.abc import Iterable, Iterator, Sequence

from xrt.dispatch.table import DEVICE, HOST
from xrt.graph.nodes import Node, Value
from xrt.graph.plan import Call, Control, Partition, Region, Slot, Step
from xrt.runtime import unstable

_VARIABLE = re.compile(r"\b[dh]\d+\b")


class Code:
    """`d3` is value 3 on the devices, and `h3` its copy on the host.

    With `watches` on, each step then passes itself, its operands and its results to `watch`.
    """

    def __init__(self, plan: Region, watches: bool = False) -> None:
        self._watches = watches
        self._numbers: dict[Value, int] = {}
        self.named: dict[str, Step | Value] = {}  # What the function needs to find in its scope.
        self._partitions = 0
        first = f"def run({self._names(plan.inputs)}):"
        statements = [list(self._step(step)) for step in plan.steps]
        statements.append([f"return [{self._names(plan.outputs)}]"])
        self.source = "\n".join([first, *_indented(_freeing(statements, self._names(plan.inputs)))]) + "\n"

    def _name(self, slot: Slot) -> str:
        number = self._numbers.setdefault(slot.value, len(self._numbers))
        if slot.side == DEVICE:
            return f"d{number}"
        if slot.value.is_constant:
            self.named[f"constant{number}"] = slot.value
            return f"constant{number}"
        return f"h{number}"

    def _names(self, slots: Iterable[Slot]) -> str:
        return ", ".join(map(self._name, slots))

    def _assign(self, targets: Sequence[Slot], sources: Sequence[Slot]) -> list[str]:
        return [f"{self._names(targets)} = {self._names(sources)}"] if targets else []

    def _steps(self, block: Region) -> Iterator[str]:
        for step in block.steps:
            yield from self._step(step)

    def _step(self, step: Step) -> Iterator[str]:
        if isinstance(step, Control):
            yield from {"scan": self._scan, "while": self._while, "cond": self._cond}[step.node.op](step)
        elif isinstance(step, Slot):
            source, target = (
                self._name(Slot(step.value, HOST if step.side == DEVICE else DEVICE)),
                self._name(step),
            )
            name = f"upload{target[1:]}" if step.side == DEVICE else "download"
            self.named[name] = step
            yield f"{target} = {name}({source})"
        else:
            yield from self._call(step)

    def _call(self, step: Partition | Call) -> Iterator[str]:
        work: Partition | Node
        if isinstance(step, Partition):
            self._partitions += 1
            name, side, work, gives_list = f"partition{self._partitions}", DEVICE, step, True
        else:
            name = f"{re.sub(r'[^A-Za-z0-9]', '_', step.node.op)}_{step.side}{len(self.named)}"
            side, work, gives_list = step.side, step.node, step.node.eqn.primitive.multiple_results
        operands, results = (
            self._names(Slot(at, side) for at in each) for each in (work.inputs, work.outputs)
        )
        self.named[name] = step
        yield f"{f'[{results}]' if gives_list else results} = {name}({operands})"
        if self._watches:
            yield f"watch({name!r}, [{operands}], [{results}])"

    def _cond(self, control: Control) -> Iterator[str]:
        index, last = self._name(control.inputs[0]), len(control.blocks) - 1
        for number, block in enumerate(control.blocks):
            yield "else:" if 0 < number == last else f"{'elif' if number else 'if'} {index} == {number}:"
            yield from _indented([*self._steps(block), *self._assign(control.outputs, block.outputs)])

    def _while(self, control: Control) -> Iterator[str]:
        test, body = control.blocks
        yield from self._assign(body.inputs, control.inputs)
        yield "while True:"
        yield from _indented([*self._steps(test), f"if not {self._names(test.outputs)}:", "    break"])
        yield from _indented(
            [*self._steps(body), *self._assign(body.inputs, body.outputs)], may_be_empty=True
        )
        yield from self._assign(control.outputs, body.inputs)

    def _scan(self, control: Control) -> Iterator[str]:
        (body,), params = control.blocks, control.node.eqn.params
        _, carried = unstable.scan_counts(params)
        order = "[::-1]" if params["reverse"] else ""
        rows = [f"rows_of({self._name(slot)}, {params['reverse']})" for slot in control.inputs[carried:]]
        lists = {slot: f"rows{self._name(slot)[1:]}" for slot in control.outputs[carried:]}
        yield from self._assign(body.inputs[:carried], control.inputs[:carried])
        yield from (f"{name} = []" for name in lists.values())
        if rows:
            yield f"for [{self._names(body.inputs[carried:])}] in zip({', '.join(rows)}):"
        else:
            yield f"for _ in range({params['length']}):"
        kept = zip(lists.values(), body.outputs[carried:], strict=True)
        yield from _indented(
            [
                *self._steps(body),
                *(f"{name}.append({self._name(slot)})" for name, slot in kept),
                *self._assign(body.inputs[:carried], body.outputs[:carried]),
            ]
        )
        yield from self._assign(control.outputs[:carried], body.inputs[:carried])
        yield from (
            f"{self._name(slot)} = stacked({name}{order}); del {name}" for slot, name in lists.items()
        )


def _indented(lines: Iterable[str], may_be_empty: bool = False) -> list[str]:
    return [f"    {line}" for line in list(lines) or ([] if may_be_empty else ["pass"])]


def _freeing(statements: Sequence[list[str]], arguments: str) -> Iterator[str]:
    """Drops each array after its last use. A loop or a branch may not have set all of its own."""
    later = set(_VARIABLE.findall(arguments))
    done = []
    for lines in reversed(statements):
        names = dict.fromkeys(_VARIABLE.findall(" ".join(lines)))
        done.append([name for name in names if name not in later])
        later.update(names)
    for lines, dropped in zip(statements[:-1], done[:0:-1], strict=True):
        yield from lines
        if dropped:
            yield f"{' = '.join(dropped)} = None"
    yield from statements[-1]
