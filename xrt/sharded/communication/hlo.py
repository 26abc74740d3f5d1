"""Reads XLA's text of a module that has been partitioned, and not yet optimised."""

import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ *(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.MULTILINE)
_REFERENCE = re.compile(r"%([\w.\-#]+)")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=]*)\]")
_CALLEES = re.compile(r"(?:to_apply|calls|body|\w+_computation)=%[\w.\-]+|branch_computations=\{[^}]*\}")
_CALLERS = ("call", "while", "conditional", "fusion", "async-start", "call-start")
_DTYPES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}
_FILE = re.compile(r'^(\d+) "(.*)"$', re.MULTILINE)
_LOCATION = re.compile(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", re.MULTILINE)
_FRAME = re.compile(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", re.MULTILINE)

Frame = tuple[str, int]  # A file and a line.


class HloType(NamedTuple):
    dtype: str  # As NumPy names it.
    shape: tuple[int, ...]
    size_bytes: int


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    type: str
    operands: list["Instruction"]
    literal: str = ""  # What stands in its brackets.
    attributes: str = ""

    @property
    def arrays(self) -> tuple[HloType, ...]:
        return arrays_in(self.type)

    @property
    def size_bytes(self) -> int:
        return sum(array.size_bytes for array in self.arrays)

    def attribute(self, name: str) -> str:
        """Of one that is a word, a quoted text or a flat list."""
        found = re.search(rf'\b{name}=(?:"([^"]*)"|\{{([^}}]*)\}}|%?([^\s,}}]+))', self.attributes)
        return "".join(found.groups("")) if found else ""


@dataclass(frozen=True, eq=False)
class HloComputation:
    instructions: list[Instruction]  # Each after its operands.
    root: Instruction


@functools.lru_cache(maxsize=4096)
def arrays_in(written: str) -> tuple[HloType, ...]:
    arrays = []
    for code, sides in _ARRAY.findall(written):
        shape, parts = tuple(numbers(sides)), re.fullmatch(r"([a-z]+)(\d+)(\w*)", code)
        if parts:
            dtype, bits = f"{_DTYPES[parts[1]]}{parts[2]}{parts[3] and '_'}{parts[3]}", int(parts[2])
        else:
            dtype, bits = ("bool", 8) if code == "pred" else (code, 0)
        arrays.append(HloType(dtype, shape, math.ceil(math.prod(shape) * bits / 8)))
    return tuple(arrays)


def numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"-?\d+", re.sub(r"/\*.*?\*/", "", text))))


class HloModule:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, HloComputation] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = _computation(body)
            if is_entry:
                self.entry = self.computations[name]
        head = text[: text.index("\n%") if "\n%" in text else None]
        # Bytes that are not ASCII are written as octal escapes.
        files = {
            number: name.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
            for number, name in _FILE.findall(head.partition("FunctionNames")[0])
        }
        places = {number: (files[file], int(line)) for number, file, line in _LOCATION.findall(head)}
        frames = [(int(number), places[place], int(parent)) for number, place, parent in _FRAME.findall(head)]
        # The first frame has no parent, so it shows what the printer adds to each parent's number.
        self._frames = {number: (place, parent - frames[0][2]) for number, place, parent in frames}

    def callees(self, instruction: Instruction) -> list[HloComputation]:
        """A loop's body, a conditional's branches, or what a call calls."""
        named = _CALLEES.findall(instruction.attributes) if instruction.opcode in _CALLERS else ()
        return [self.computations[name] for name in _REFERENCE.findall(" ".join(named))]

    def stack(self, metadata: str) -> list[Frame]:
        """The Python frames that made an instruction, the innermost first."""
        found, stack = re.search(r"stack_frame_id=(\d+)", metadata), []
        number = int(found[1]) if found else 0
        while number in self._frames:
            place, number = self._frames[number]
            stack.append(place)
        return stack


def _computation(body: str) -> HloComputation:
    named: dict[str, Instruction] = {}

    def operand(reference: str) -> Instruction:
        if reference not in named:  # Newer XLA writes an element of a tuple as %tuple#2.
            name, _, index = reference.rpartition("#")
            whole = operand(name)
            own = elements_of(whole.type)[int(index)]
            named[reference] = Instruction("get-tuple-element", own, [whole], "", f"index={index}")
        return named[reference]

    for is_root, name, written, opcode, inside, attributes in _INSTRUCTION.findall(body):
        operands = list(map(operand, _REFERENCE.findall(inside)))
        named[name] = Instruction(opcode, written, operands, inside, attributes)
        if is_root:
            root = named[name]
    return HloComputation(list(named.values()), root)


@functools.lru_cache(maxsize=256)
def elements_of(written: str) -> list[str]:
    """Of a tuple of types or of shardings."""
    elements, depth, start = [], 0, 1
    for mark in re.finditer(r"[][(){},]", written):
        depth += (mark[0] in "[({") - (mark[0] in "])}")
        if not depth or (depth, mark[0]) == (1, ","):
            elements.append(re.sub(r"/\*.*?\*/", "", written[start : mark.start()]).strip())
            start = mark.end()
        if not depth:
            break
    return elements


def groups_of(instruction: Instruction, partitions: int) -> np.ndarray:
    """A row of partitions for each group of a collective, or for each pair of a permutation."""
    pattern = r"(?:replica_groups|source_target_pairs)=(.*?)(?:, (?!device_ids)[a-z_]+=|$)"
    found = re.search(pattern, instruction.attributes)
    assert found
    if instruction.opcode == "collective-permute":
        return np.array(numbers(found[1]), int).reshape(-1, 2)
    return _groups(found[1], partitions)


@functools.lru_cache(maxsize=256)
def _groups(written: str, partitions: int) -> np.ndarray:
    if written.startswith("["):
        shape, _, order = written.partition("<=")
        return _iota(order).reshape(numbers(shape))
    if written.startswith("{"):
        listed = [numbers(group) for group in re.findall(r"\{([\d,]+)\}", written)]
        return np.array(listed or [list(range(partitions))])
    found = re.fullmatch(r"mesh\[(.*?)\](?:, device_ids=\((.*)\))? \{(.*)\}", written)
    if not found:
        raise ValueError(f"XLA writes a collective's groups as {written}, which xrt cannot read")
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", found[1])}
    order = found[2] or f"[{partitions}]"
    ids = _iota(order) if order.startswith("[") else np.array(numbers(order))
    places = dict(zip(sizes, np.unravel_index(np.arange(partitions), list(sizes.values())), strict=True))
    # A group runs over some axes, or over parts of them: 'x':(2)4 is the 4 that follow the first 2.
    ranks, members = np.zeros(partitions, int), 1
    for name, before, length in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", found[3]):
        size = int(length or sizes[name])
        stride = sizes[name] // int(before or 1) // size
        own = places[name] // stride % size
        ranks, members, places[name] = ranks * size + own, members * size, places[name] - own * stride
    return np.asarray(ids[np.lexsort([ranks, *reversed(places.values())])].reshape(-1, members))


def _iota(written: str) -> np.ndarray:
    """Such as [4,2]T(1,0)."""
    shape, _, order = written.partition("T")
    sides = numbers(shape)
    return (
        np.arange(math.prod(sides)).reshape(sides).transpose(numbers(order) or range(len(sides))).reshape(-1)
    )
