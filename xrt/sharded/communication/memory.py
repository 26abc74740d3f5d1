"""Estimates what a partitioned program holds on a device between its inputs and its outputs.

A cheap op counts as fused into its readers, unless storing its result would take less than what it reads.
"""

from collections.abc import Iterator

from xrt.sharded.communication.facts import carried_at
from xrt.sharded.communication.hlo import HloComputation, HloModule, Instruction

_PRODUCTS = ("dot", "convolution", "ragged-dot", "while", "call", "conditional")
_STORED = (
    *_PRODUCTS,
    *("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"),
    *("reduce", "reduce-window", "sort", "scatter", "custom-call", "fft", "rng-bit-generator"),
)
_IN_PLACE = ("parameter", "tuple", "get-tuple-element", "opt-barrier", "copy")


def temporary_bytes(module: HloModule) -> int:
    return _peak(module, module.entry)


def _peak(module: HloModule, computation: HloComputation) -> int:
    order = list(_schedule(computation))
    results = {computation.root, *computation.root.operands}  # The caller has room for these.
    sizes: dict[Instruction, int] = {}
    needs: dict[Instruction, frozenset[Instruction]] = {}
    last_read: dict[Instruction, int] = {}
    for position, instruction in enumerate(order):
        read = _read(instruction, needs)
        last_read.update(dict.fromkeys(read, position))
        size = _own_bytes(module, instruction)
        if instruction in results or instruction.opcode == "dynamic-update-slice":
            needs[instruction] = needs[instruction.operands[0]] if instruction not in results else frozenset()
        elif instruction.opcode in _STORED or (
            instruction.opcode not in _IN_PLACE and size < sum(sizes[at] for at in read)
        ):
            sizes[instruction], needs[instruction] = size, frozenset([instruction])
        else:
            needs[instruction] = read
    freed = [0] * len(order)
    for instruction, position in last_read.items():
        freed[position] += sizes[instruction]
    held = peak = 0
    for instruction, ending in zip(order, freed, strict=True):
        held += sizes.get(instruction, 0) if instruction in last_read else 0
        peak = max(peak, held + max((_peak(module, at) for at in module.callees(instruction)), default=0))
        held -= ending
    return peak


def _read(
    instruction: Instruction, needs: dict[Instruction, frozenset[Instruction]]
) -> frozenset[Instruction]:
    operands = instruction.operands
    if instruction.opcode == "get-tuple-element":  # Past a barrier, it is the one array that went in.
        whole = operands[0].operands[0] if operands[0].opcode == "opt-barrier" else operands[0]
        operands = (
            [whole.operands[int(instruction.attribute("index"))]] if whole.opcode == "tuple" else operands
        )
    return frozenset[Instruction]().union(*(needs[at] for at in operands))


def _own_bytes(module: HloModule, instruction: Instruction) -> int:
    if instruction.opcode != "while":
        return instruction.size_bytes
    ends = module.callees(instruction)[0].root.operands
    return sum(end.size_bytes for at, end in enumerate(ends) if carried_at(end) != at)


def _schedule(computation: HloComputation) -> Iterator[Instruction]:
    """What follows from a product runs as soon as it can, and the rest, such as a weight's cast, as late."""
    depths: dict[Instruction, int] = {}
    for instruction in computation.instructions:
        depth = max((depths[at] for at in instruction.operands), default=0)
        depths[instruction] = depth + bool(depth or instruction.opcode in _PRODUCTS)
    done, waiting = (
        set(),
        [computation.root, *sorted(filter(depths.get, depths), key=depths.__getitem__)[::-1]],
    )
    while waiting:
        if missing := [at for at in waiting[-1].operands if at not in done]:
            waiting += missing[::-1]
        elif (instruction := waiting.pop()) not in done:
            done.add(instruction)
            yield instruction
