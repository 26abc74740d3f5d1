"""Says what became of each case: whether it newly fails, newly passes, or could not be judged."""

from collections.abc import Iterator

from xrt.analysis.comparison.sides import BROKEN, RepeatedCase

LISTS = (
    *("newly_failing", "unjudged", "still_failing", "newly_passing"),
    *("run_by_neither", "only_in_base", "only_in_new", "run_once"),
)


def changes(
    base: RepeatedCase | None, new: RepeatedCase | None, names: list[str]
) -> Iterator[tuple[str, str]]:
    """Those of `LISTS` that the case belongs in, each with why. `names` are those of the two sides."""
    if new and new.status in BROKEN:
        yield _failure(base, new)
    elif base is None or new is None:
        alone = base or new
        assert alone
        yield "only_in_base" if base else "only_in_new", alone.status
    elif new.status != "passed":
        was_run = base.status in ("passed", *BROKEN)
        why = (
            f"{names[1]} skipped it: {new.reason}"
            if new.status == "skipped"
            else f"{names[1]} has not run it"
        )
        yield ("unjudged", why) if was_run else ("run_by_neither", f"{base.status}, then {new.status}")
    elif base.status == "pending":
        yield "unjudged", f"{names[0]} has not run it"
    elif base.with_status("passed"):
        yield from (("unjudged", f"{names[1]} skipped {what}") for what in dict.fromkeys(_skipped(base, new)))
        if base.status in BROKEN:
            yield "newly_passing", f"{base.status} now and then in {names[0]}"
    elif base.status == "error" and any(at.measurements or at.outputs for at in new.executions):
        # It may have been the pod's doing, and it leaves nothing to hold the new side to.
        yield "unjudged", f"{names[0]} ended in an error: {base.reason}"
    else:
        yield "newly_passing", ": ".join(filter(None, [f"{base.status} in {names[0]}", base.reason]))


def _skipped(base: RepeatedCase, new: RepeatedCase) -> Iterator[str]:
    """In any trial of the new side, of what the base passed."""
    latest = base.with_status("passed")[-1]
    for execution in new.executions:
        if execution.status == "skipped":
            yield f"it: {execution.row['reason']}"
        for check in sorted(
            (latest.passed_checks - latest.skipped_checks.keys()) & execution.skipped_checks.keys()
        ):
            yield f"the check {check}: {execution.skipped_checks[check]}"


def _failure(base: RepeatedCase | None, new: RepeatedCase) -> tuple[str, str]:
    """A failure is old only if the base had it in every trial. One that it had now and then excuses none."""
    before = base.with_status("passed", *BROKEN) if base else []
    trials = {execution.trial for execution in before}

    def is_old(check: str) -> bool:
        return bool(trials) and trials == {at.trial for at in before if check in at.failed_checks}

    failed = {check: why for at in reversed(new.executions) for check, why in at.failed_checks.items()}
    if fresh := [check for check in failed if not is_old(check)]:
        others = f"; so do {', '.join(fresh[1:])}" if fresh[1:] else ""
        return "newly_failing", f"{fresh[0]} fails {failed[fresh[0]]}{others}"
    why = ": ".join(filter(None, [new.status, new.reason]))
    # An error in place of a wrong result, or the reverse, is a failure that the base did not have.
    was_so = bool(trials) and trials == {at.trial for at in before if at.status == new.status}
    return "still_failing" if was_so else "newly_failing", why
