"""A row of the table."""

import numpy as np
from interleaved import ratio

from xrt.report.text import format_seconds


def print_row(measure: str, ours: str, theirs: str, found: tuple[float, str], target: float | None) -> None:
    """A target below zero is a floor."""
    aim = "" if target is None else f"at most {target:g}" if target > 0 else f"at least {-target:g}"
    is_missed = target is not None and (found[0] > target if target > 0 else found[0] < -target)
    print(
        f"| {measure} | {ours} | {theirs} | {found[1]} | {aim} | {'missed' if is_missed else ''} |",
        flush=True,
    )


def print_times(measure: str, ours: np.ndarray, theirs: np.ndarray, most: float | None) -> None:
    medians = (format_seconds(float(np.median(seconds))) for seconds in (ours, theirs))
    print_row(measure, *medians, ratio(np.asarray(ours), np.asarray(theirs)), most)


def plain(number: float) -> tuple[float, str]:
    return number, f"{number:.2f}"
