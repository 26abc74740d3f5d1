"""What the two sides computed differently: output leaves, checks, tests, collectives and known faults."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from xrt.analysis.comparison.sides import CaseRows, RepeatedCase
from xrt.config.values import format_size
from xrt.wording import plural

Row = dict[str, Any]
_NOISES = 4  # Eight sums under random signs give a norm only roughly.
_SUMMING_ERROR = 1e-12  # The fingerprint's own sums are rounded too, in an order that depends on the mesh.
_NO_FINGERPRINT = "one side has no fingerprint of it"
_VERSION = re.compile(r"JAX \S+ ")


def change(what: str, name: str, how: str, detail: str | None = None, excuse: str | None = None) -> Row:
    """`how` is changed, new, gone, fixed or not compared. An `excuse` says why it was to be expected."""
    return {"what": what, "name": name, "change": how, "detail": detail, "excuse": excuse}


def is_regression(row: Row) -> bool:
    return (row["what"], row["change"]) == ("output", "changed") and not row["excuse"]


def changes(base: RepeatedCase, new: RepeatedCase) -> tuple[list[Row], int]:
    """Sets each trial of the new side against the latest of the base. Also counts the leaves compared."""
    before, after = (case.with_status("passed", "failed") for case in (base, new))
    if not before or not after:
        return [], 0
    found = {
        (row["what"], row["name"], row["change"]): row
        for at in after
        for row in (*_outputs(before[-1], at), *_checks(before[-1], at), *_collectives(before[-1], at))
    }
    leaves = {row["leaf"] for row in before[-1].outputs} & {row["leaf"] for row in after[-1].outputs}
    compared = sum(("output", leaf, "not compared") not in found for leaf in leaves)
    return list(found.values()), compared


def _outputs(base: CaseRows, new: CaseRows) -> Iterator[Row]:
    before, after = ({row["leaf"]: row for row in side.outputs} for side in (base, new))
    if not before or not after:
        # A case may have failed before it had any, which is reported. Older runs stored none.
        if base.status == new.status == "passed" and base.row["kind"] == new.row["kind"]:
            yield from (change("output", at, "not compared", _NO_FINGERPRINT) for at in before | after)
        return
    yield from _new_and_gone("output", before, after)
    for leaf in (leaf for leaf in after if leaf in before):
        prints = [side[leaf]["fingerprint"] for side in (before, after)]
        noises = [side[leaf]["fingerprint_noise"] for side in (before, after)]
        if None in prints or not all(math.isfinite(at) for own in prints for at in own):
            yield change("output", leaf, "not compared", _NO_FINGERPRINT)
        elif None in noises and prints[0] != prints[1]:
            yield change("output", leaf, "not compared", "one side did not store its rounding noise")
        elif prints[0] != prints[1]:
            size, moved = max(map(_norm, prints)), _norm([b - a for a, b in zip(*prints, strict=True)])
            noise = math.hypot(*noises, _SUMMING_ERROR * size)
            if moved > _NOISES * noise:
                detail = (
                    f"by about {moved / size:.2g} of its size, where rounding explains {noise / size:.2g}"
                )
                yield change("output", leaf, "changed", detail, _excuse(base, new))


def _norm(sums: Sequence[float]) -> float:
    """Of the array that they are sums of. Under random signs, the square of each is that on average."""
    return math.hypot(*sums) / math.sqrt(len(sums))


def _excuse(base: CaseRows, new: CaseRows) -> str | None:
    if base.row["traits"].get("target") != new.row["traits"].get("target"):
        return "the sides run different functions"
    if base.seed != new.seed:
        return "the seeds differ"
    if base.row["input_shapes"] != new.row["input_shapes"]:
        return "the inputs have other shapes"
    return None


def _checks(base: CaseRows, new: CaseRows) -> Iterator[Row]:
    before, after = ({*at.passed_checks, *at.failed_checks, *at.skipped_checks} for at in (base, new))
    fixed = (base.failed_checks.keys() - new.failed_checks.keys()) & new.passed_checks
    # A case of xrt's own stops at its first failure, so what it lacks then is no news.
    is_whole = base.tests or new.tests or base.status == new.status == "passed"
    for how, names in (("new", after - before), ("gone", before - after), ("fixed", fixed)):
        for name in sorted(names) if is_whole or how == "fixed" else ():
            yield change("test" if name in base.tests | new.tests else "check", name, how)


def _collectives(base: CaseRows, new: CaseRows) -> Iterator[Row]:
    """Their lines are left out of the match, since any edit above moves them."""
    if any(
        at["kind"] == "communication" and not side.collectives for side in (base, new) for at in side.findings
    ):
        return  # What that side communicates is not known.
    before, after = (_traffic(side.collectives) for side in (base, new))
    for row in _new_and_gone("collective", before, after):
        rows = after.get(row["name"]) or before[row["name"]]
        places = ", ".join(dict.fromkeys(at["source"] for at in rows if at["source"]))
        yield row | {"detail": _volume(rows) + f", at {places}" * bool(places)}
    for name in (name for name in after if name in before):
        if (was := _volume(before[name])) != (now := _volume(after[name])):
            yield change("collective", name, "changed", f"from {was} to {now}")


def _traffic(collectives: Iterable[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in collectives:
        found[f"{row['op']} of {row['dtype']} over {', '.join(row['axes'])}"].append(row)
    return dict(found)


def _volume(rows: Sequence[Row]) -> str:
    """One whose count is not known is taken once."""
    counts = [row["count"] or 1 for row in rows]
    total = sum(row["bytes"] * count for row, count in zip(rows, counts, strict=True))
    return f"{format_size(total)} in {plural(sum(counts), 'call')}"


def known_faults(base: Iterable[RepeatedCase], new: Iterable[RepeatedCase]) -> Iterator[Row]:
    """Over all the cases together, since only the first to meet a fault reports it."""
    before, after = (
        {
            _VERSION.sub("JAX ", finding["message"].partition("\n")[0], count=1): None
            for case in side
            for execution in case.executions
            for finding in execution.findings
            if finding["kind"] == "known_fault"
        }
        for side in (base, new)
    )
    return _new_and_gone("known fault", before, after)


def _new_and_gone(what: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[Row]:
    yield from (change(what, name, "new") for name in after if name not in before)
    yield from (change(what, name, "gone") for name in before if name not in after)
