"""Decides whose results were wrong in a round that raised an alarm."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from xrt.stages.soak.programs import INPUTS
from xrt.stages.soak.rounds import Testimony
from xrt.stages.soak.work import OPERATIONS, Work

COMPARISON = "comparison"  # The collective that gathers the digests.


class WrongStep(NamedTuple):
    step: int
    work: str
    device: int | None  # None if the devices differ, and nothing shows which is right.
    sender: int | None = None


def wrong_steps(
    work: Work,
    runs: Sequence[Sequence[Testimony]],
    reference: Mapping[int, int],
    convicted: Collection[int],
) -> list[list[WrongStep]]:
    """For the round, and for its replay if `runs` has that too. `reference` has a CPU's digests by step."""
    found: list[list[WrongStep]] = [[] for _ in runs]
    # What follows from wrong inputs is no second fault.
    sound, convicted = [list(run) for run in runs], set(convicted)
    voted = range(1 if work.is_collective else 1 + OPERATIONS)
    for step in sorted(voted, key=lambda at: (at > 0, at not in reference)):
        name = work.name if step else INPUTS
        right = _right([at for run in sound for at in run], step, reference.get(step), convicted)
        for wrong, run in zip(found, sound, strict=True):
            if right is None:
                wrong += [WrongStep(step, name, None)] * (len({at.steps[step] for at in run}) > 1)
                odd = list(run)
            else:
                odd = [at for at in run if at.steps[step] != right]
                wrong += [WrongStep(step, name, at.device) for at in odd]
                convicted.update(at.device for at in odd if right == reference.get(step))
            if odd and not step:
                run[:] = [] if work.is_collective else [at for at in run if at not in odd]
    for wrong, run, whole in zip(found, sound, runs, strict=True):
        wrong += _wrong_deliveries(work, run) if work.is_collective else []
        if not wrong:
            wrong += [WrongStep(0, COMPARISON, at.device) for at in whole if at.is_alarmed]
    return found


def _right(
    witnesses: Sequence[Testimony], step: int, reference: int | None, convicted: Collection[int]
) -> int | None:
    """The reference's, or else the commonest, or else that of the devices with a clean record."""
    digests = Counter(at.steps[step] for at in witnesses)
    if reference in digests:
        return reference
    counts = [count for _, count in digests.most_common(2)]
    if len(counts) == 1 or (counts and counts[0] > counts[1]):
        return digests.most_common(1)[0][0]
    trusted = {at.steps[step] for at in witnesses if at.device not in convicted}
    return trusted.pop() if len(trusted) == 1 else None


def _wrong_deliveries(work: Work, run: Sequence[Testimony]) -> Iterator[WrongStep]:
    for own in run:
        for step, (count, sender) in enumerate(zip(own.steps, own.senders, strict=True)):
            if step and count:
                yield WrongStep(step, work.name, own.device, sender)
