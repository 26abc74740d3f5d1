"""What is known of a partitioned program's values before it runs: offsets, loop counts and inputs' names."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.sharded.communication.hlo import HloComputation, Instruction, numbers

# These give the same array, or a piece of it, in another form.
REARRANGING = ("copy", "reshape", "bitcast", "transpose", "convert")
_KEEP_THE_NAME = (*REARRANGING, "slice", "dynamic-slice", "all-gather", "all-to-all", "collective-permute")
_PAST_THE_END = {"LT": 0, "LE": 1, "GT": 0, "GE": -1}
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda left, right: np.trunc(left / np.where(right, right, 1)).astype(int),
    "remainder": lambda left, right: np.fmod(left, np.where(right, right, 1)),
    "minimum": np.minimum,
    "maximum": np.maximum,
}


@dataclass(frozen=True)
class Fact:
    number: np.ndarray | None = None  # Of an integer scalar: one for all partitions, or one for each.
    name: str | None = None  # Of the input that it is, or is a piece of.
    elements: Sequence["Fact"] = ()  # Of a tuple.

    def element(self, index: int) -> "Fact":
        return self.elements[index] if self.elements else UNKNOWN


UNKNOWN = Fact()


def facts_in(
    computation: HloComputation, arguments: Sequence[Fact], partitions: int
) -> dict[Instruction, Fact]:
    facts: dict[Instruction, Fact] = {}
    for instruction in computation.instructions:
        given = [facts[operand] for operand in instruction.operands]
        facts[instruction] = _fact(instruction, given, arguments, partitions)
    return facts


def _fact(
    instruction: Instruction, given: Sequence[Fact], arguments: Sequence[Fact], partitions: int
) -> Fact:
    opcode = instruction.opcode
    if opcode == "parameter":
        return arguments[int(instruction.literal)]
    if opcode == "tuple":
        return Fact(elements=given)
    if opcode == "get-tuple-element":
        return given[0].element(int(instruction.attribute("index")))
    if opcode == "opt-barrier":
        return given[0]
    name = given[0].name if opcode in _KEEP_THE_NAME else None
    is_index = instruction.type[0] in "su" and math.prod(instruction.arrays[0].shape) == 1
    number = _number(instruction, [at.number for at in given], partitions) if is_index else None
    return UNKNOWN if name is None and number is None else Fact(number, name)


def _number(
    instruction: Instruction, given: Sequence[np.ndarray | None], partitions: int
) -> np.ndarray | None:
    opcode = instruction.opcode
    if opcode == "constant":
        return np.array(numbers(instruction.literal))
    if opcode == "partition-id":
        return np.arange(partitions)
    if opcode == "dynamic-slice" and len(given) == 2 and given[1] is not None:
        table = instruction.operands[0]
        if table.opcode == "constant":
            return np.take(numbers(table.literal), given[1], mode="clip")
        return given[1] if table.opcode == "iota" else None
    if any(at is None for at in given):
        return None
    return (
        given[0] if opcode in REARRANGING else _ARITHMETIC[opcode](*given) if opcode in _ARITHMETIC else None
    )


def carried_at(instruction: Instruction) -> int | None:
    """Its place in the state of a loop, if it is a part of that as the turn began."""
    while instruction.opcode == "copy":
        instruction = instruction.operands[0]
    is_part = instruction.opcode == "get-tuple-element" and instruction.operands[0].opcode == "parameter"
    return int(instruction.attribute("index")) if is_part else None


def unchanged_by(body: HloComputation, start: Fact) -> Fact:
    """What holds of a loop's state in every turn."""
    ends = body.root.operands if body.root.opcode == "tuple" else ()
    return Fact(
        elements=[start.element(at) if carried_at(end) == at else UNKNOWN for at, end in enumerate(ends)]
    )


def turns_of(test: HloComputation, body: HloComputation, start: Fact, partitions: int) -> int | None:
    """Of a loop that counts by a constant until it reaches another. None for any other."""
    compare, state = test.root, [unchanged_by(body, start)]
    while compare.opcode == "copy":
        compare = compare.operands[0]
    direction = compare.attribute("direction")
    if direction not in _PAST_THE_END or (place := carried_at(compare.operands[0])) is None:
        return None
    after = body.root.operands[place] if body.root.opcode == "tuple" else body.root
    if after.opcode not in ("add", "subtract") or carried_at(after.operands[0]) != place:
        return None
    known = (
        start.element(place).number,
        facts_in(test, state, partitions)[compare.operands[1]].number,
        facts_in(body, state, partitions)[after.operands[1]].number,
    )
    if len(scalars := [int(at[0]) for at in known if at is not None and at.size == 1]) < len(known):
        return None
    first, end, step = scalars
    step *= 1 if after.opcode == "add" else -1
    ends = step > 0 if direction in ("LT", "LE") else step < 0
    return len(range(first, end + _PAST_THE_END[direction], step)) if ends else None
