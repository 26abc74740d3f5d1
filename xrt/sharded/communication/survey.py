"""Goes through a partitioned program for its collectives and its arithmetic."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xrt.runtime.sources import innermost
from xrt.sharded import primitives
from xrt.sharded.communication import facts
from xrt.sharded.communication.facts import Fact
from xrt.sharded.communication.hlo import Frame, HloComputation, Instruction, groups_of, numbers
from xrt.sharded.communication.partitioning import Partitioned

_OPS = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "ragged-all-to-all": "all_to_all",
    "collective-permute": "ppermute",
    "collective-broadcast": "broadcast",
}
_WARNING = re.compile(r"Involuntary full rematerialization\. (.*)")
_ON_ONE_DEVICE = re.compile(r"\{(maximal|single_device)\b")  # As JAX 0.10 and 0.12 write it.
_ARGUMENT = re.compile(r'op_name="(?:Arg_|arguments\[)(\d+)')
_MOVE = re.compile(r"from sharding (.*?) to (.*?) (?:efficiently|without).*? = (\w+\[[\d,]*\])")


@dataclass(frozen=True)
class Transfer:
    """One collective. All but `groups` are columns of the table `collectives`."""

    op: str
    axes: tuple[str, ...]
    bytes: int
    dtype: str
    count: int | None  # None if it depends on the data.
    at_most: int | None  # In a branch, the count if that is always taken.
    origin: str
    cause: str | None
    operand: str | None
    source: str | None
    groups: np.ndarray  # Positions in the flattened mesh. Those of a `ppermute` are its pairs.

    @property
    def pattern(self) -> Hashable:
        """Equal for those with the same groups."""
        return self.groups.shape, self.groups.tobytes()

    def row(self, fabric: str | None) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "groups"}
        return own | {"axes": list(self.axes), "group_size": self.groups.shape[1], "fabric": fabric}


@dataclass(frozen=True)
class Survey:
    """The collectives and FLOPs of one call, on one device."""

    transfers: Sequence[Transfer] = ()
    flops: float = 0  # Of the matrix products and convolutions that are sure to run.
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class _Caller:
    count: int | None = 1
    at_most: int | None = 1
    stack: Sequence[Frame] = ()
    scope: str = ""


def survey(partitioned: Partitioned, names: Sequence[str]) -> Survey:
    """`names` are those of the function's inputs."""
    walk, entry = _Walk(partitioned), partitioned.module.entry
    tokens = sum(at.opcode == "parameter" for at in entry.instructions) - len(names)
    flops = walk.through(entry, [*[facts.UNKNOWN] * tokens, *(Fact(name=at) for at in names)], _Caller())
    return Survey(walk.transfers, flops, _warnings(partitioned, names))


class _Walk:
    def __init__(self, partitioned: Partitioned) -> None:
        self._module, self._mesh = partitioned.module, partitioned.mesh
        self.transfers: list[Transfer] = []

    def through(self, computation: HloComputation, arguments: Sequence[Fact], caller: _Caller) -> float:
        """Returns the FLOPs."""
        known, flops = facts.facts_in(computation, arguments, self._mesh.size), 0.0
        for instruction in computation.instructions:
            if instruction.opcode in _OPS:
                self._add(instruction, computation, known, caller)
            elif instruction.opcode in ("dot", "ragged-dot", "convolution"):
                flops += _flops(instruction) * (caller.count or 0)
            elif callees := self._module.callees(instruction):
                flops += self._into(instruction, callees, [known[at] for at in instruction.operands], caller)
        return flops

    def _into(
        self, instruction: Instruction, callees: Sequence[HloComputation], given: list[Fact], caller: _Caller
    ) -> float:
        stack = [*self._module.stack(instruction.attributes), *caller.stack]
        inner = replace(caller, stack=stack, scope=caller.scope + instruction.attribute("op_name"))
        if instruction.opcode == "conditional":
            branches = zip(callees, given[1:], strict=True)
            return sum(self.through(branch, [own], replace(inner, count=None)) for branch, own in branches)
        if instruction.opcode != "while":
            return self.through(callees[0], given, inner)
        test, body = self._module.computations[instruction.attribute("condition")], callees[0]
        turns = facts.turns_of(test, body, given[0], self._mesh.size)
        count, at_most = (
            None if at is None or turns is None else at * turns for at in (caller.count, caller.at_most)
        )
        inner, state = replace(inner, count=count, at_most=at_most), [facts.unchanged_by(body, given[0])]
        return self.through(test, state, inner) + self.through(body, state, inner)

    def _add(
        self,
        instruction: Instruction,
        within: HloComputation,
        known: Mapping[Instruction, Fact],
        caller: _Caller,
    ) -> None:
        op, groups = _OPS[instruction.opcode], groups_of(instruction, self._mesh.size)
        if op == "ppermute":
            groups = groups[groups[:, 0] != groups[:, 1]]
        places = np.unravel_index(groups, self._mesh.devices.shape)
        axes = tuple(
            str(name) for name, at in zip(self._mesh.shape, places, strict=True) if (at.T[0] != at.T).any()
        )
        sent = instruction.operands[:1] if instruction.opcode.startswith("ragged") else instruction.operands
        size = instruction.size_bytes if op == "all_gather" else sum(at.size_bytes for at in sent)
        if not (axes and size and caller.at_most != 0):
            return
        readers, blamed = _readers(within), instruction
        if (
            _cause(instruction) in primitives.COLLECTIVES
            and "is_spmd_generated" not in instruction.attributes
        ):
            scope = caller.scope + instruction.attribute("op_name")
            origin = "autodiff" if "transpose(" in scope and "rematted_computation" not in scope else "user"
        else:
            origin = "compiler"
            if op == "all_reduce" and _is_scattered(instruction, groups, readers, known):
                op = "reduce_scatter"
            elif op not in ("all_reduce", "reduce_scatter"):
                blamed = _first_use(instruction, readers)
        source = innermost([*self._module.stack(blamed.attributes), *caller.stack])
        dtype = ", ".join(dict.fromkeys(array.dtype for array in instruction.arrays))
        facts_of_it = _cause(blamed) or None, known[sent[0]].name, source.place if source else None
        self.transfers.append(
            Transfer(op, axes, size, dtype, caller.count, caller.at_most, origin, *facts_of_it, groups)
        )


def _cause(instruction: Instruction) -> str:
    """The JAX primitive that it came from."""
    name = instruction.attribute("op_name").partition(";")[0].rpartition("/")[2].removesuffix("_start")
    return name if re.fullmatch(r"[a-z][\w-]*", name) else ""


@functools.lru_cache(maxsize=1)
def _readers(computation: HloComputation) -> Mapping[Instruction, Sequence[Instruction]]:
    readers = defaultdict(list)
    for instruction in computation.instructions:
        for operand in dict.fromkeys(instruction.operands):
            readers[operand].append(instruction)
    return readers


def _first_use(moved: Instruction, readers: Mapping[Instruction, Sequence[Instruction]]) -> Instruction:
    """XLA labels a reshard with the op that made the array, but the cause is the op that reads it."""
    reader = moved
    while readers[reader]:
        reader = readers[reader][0]
        is_other = reader.attribute("stack_frame_id") not in ("", moved.attribute("stack_frame_id"))
        if is_other or reader.opcode not in (*facts.REARRANGING, *_OPS, "slice", "dynamic-slice"):
            break
    is_use = reader.attribute("stack_frame_id") and reader.opcode != "tuple"
    return reader if is_use else moved


def _is_scattered(
    summed: Instruction,
    groups: np.ndarray,
    readers: Mapping[Instruction, Sequence[Instruction]],
    known: Mapping[Instruction, Fact],
) -> bool:
    """Whether each device slices its own piece from the sum. A TPU fuses that into a reduce-scatter."""
    reader = summed
    while len(readers[reader]) == 1 and (reader is summed or reader.opcode in facts.REARRANGING):
        reader = readers[reader][0]
    if reader.opcode != "dynamic-slice":
        return False
    offsets = [known[at].number for at in reader.operands[1:]]
    varying = [at[groups] for at in offsets if at is not None and at.size > 1]
    return bool(varying) and all(
        len(np.unique(own, axis=0)) == len(own) for own in np.stack(varying, axis=-1)
    )


def _flops(instruction: Instruction) -> float:
    left, right = (at.arrays[0].shape for at in instruction.operands[:2])
    if instruction.opcode != "convolution":
        summed, ragged = (
            numbers(instruction.attribute(f"lhs_{at}_dims")) for at in ("contracting", "ragged")
        )
        # Where the summed dimension is the ragged one, the groups share its terms out.
        groups = instruction.operands[2].arrays[0].shape[-1] if set(ragged) & set(summed) else 1
        terms = math.prod(left[at] for at in summed) / groups
    else:
        kernel = instruction.attribute("dim_labels").partition("_")[2]
        gaps = re.search(r"lhs_dilate=([\dx]+)", instruction.attributes)  # Their zeros take no work.
        terms = (
            math.prod(right) / max(1, right[kernel.index("o")]) / math.prod(numbers(gaps[1]) if gaps else [])
        )
    return 2 * terms * math.prod(instruction.arrays[0].shape)


def _warnings(partitioned: Partitioned, names: Sequence[str]) -> list[str]:
    said, details = Counter[str](), {}
    # A callback runs on one device, and no constraint can change that.
    for warning in (at for at in _WARNING.findall(partitioned.log) if not _ON_ONE_DEVICE.search(at)):
        move, source = _MOVE.search(warning), innermost(partitioned.module.stack(warning))
        shards, where = f" of {move[3]}" if move else "", f" at {source.place}" if source else ""
        array = names[int(argument[1])] if (argument := _ARGUMENT.search(warning)) else "an array"
        headline = f"to reshard {array}{where}, XLA gathers all its shards{shards} on every device"
        said[headline] += 1
        details[headline] = f"from {move[1]} to {move[2]}" if move else warning
    return [
        f"{headline}{f', in {count} places' * (count > 1)}\n"
        f"This is an involuntary full rematerialization, {details[headline]}. "
        "A sharding constraint to an intermediate layout may avoid it."
        for headline, count in said.items()
    ]
