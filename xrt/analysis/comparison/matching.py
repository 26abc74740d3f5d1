"""Decides which case of one side is set against which case of the other."""

import json
from collections import defaultdict
from collections.abc import Sequence

from xrt.analysis.comparison.sides import RepeatedCase

Pair = tuple[RepeatedCase | None, RepeatedCase | None]


def alike(base: Sequence[RepeatedCase], new: Sequence[RepeatedCase]) -> list[Pair]:
    """By kind, parameters and host count, so that a case is still found after its code was edited.

    Where several stages have such a case, by the stage's name too, and then in order.
    """
    in_base = defaultdict(list)
    for case in base:
        in_base[case.identity].append(case)
    namesakes = {case: at for case in new for at in in_base[case.identity] if at.stage == case.stage}
    taken, pairs = set(namesakes.values()), list[Pair]()
    for case in new:
        other = namesakes.get(case) or min(in_base[case.identity], key=taken.__contains__, default=None)
        taken |= {other} if other else set()
        pairs.append((other, case))
    return pairs + [(case, None) for case in base if case not in taken]


def by_stage(a: Sequence[RepeatedCase], b: Sequence[RepeatedCase]) -> list[Pair]:
    """For the sides of `xrt ab`, whose parameters may differ on purpose."""
    pairs = list[Pair]()
    for stage in dict.fromkeys(case.stage for case in (*b, *a)):
        ours, theirs = ([case for case in side if case.stage == stage] for side in (a, b))
        our_places, their_places = _places(ours, theirs)
        rivals = defaultdict(list)
        for case, place in zip(ours, our_places, strict=True):
            rivals[place].append(case)
        for case, place in zip(theirs, their_places, strict=True):
            pairs += [(rival, case) for rival in rivals[place]] or [(None, case)]
        taken = set(their_places)
        pairs += [(case, None) for place in rivals if place not in taken for case in rivals[place]]
    return pairs


def _places(*sides: Sequence[RepeatedCase]) -> list[list[str]]:
    """Where each case stands in its side's sweep, in terms that both sides share."""
    settings = [
        [{name: json.dumps(at) for name, at in case.settings.items()} for case in side] for side in sides
    ]
    places = [[""] * len(side) for side in sides]
    for name in {name for side in settings for case in side for name in case}:
        ours, theirs = swept = [list(dict.fromkeys(case.get(name) for case in side)) for side in settings]
        if min(map(len, swept)) == 1 and set(ours) != set(theirs):
            continue  # One value stands against each of the other side's.
        is_by_position = len(ours) == len(theirs) and set(ours) != set(theirs)
        for side, values, own in zip(settings, swept, places, strict=True):
            for at, case in enumerate(side):
                own[at] += f" {values.index(case.get(name)) if is_by_position else case.get(name)}"
    return places
