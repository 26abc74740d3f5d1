"""Says what a wrong output looks like, where its error has a shape that points to a kind of bug."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.harness.arrays import all_of, origin_of, shape_of
from xrt.runtime.shardings import Index, Shape, slices
from xrt.sharded import noise
from xrt.sharded.inputs.blocks import boxes
from xrt.sharded.inputs.generated import random_bytes
from xrt.sharded.lineage import Lineage

_PROJECTIONS = 8  # One for each bit of a random byte.
_UNEXPLAINED = 0.02  # A shape may leave this share of the squared error.
_NEAR = 0.03
_BFLOAT16_ERRORS = 2.0**-11, 2.0**-7


@dataclass(frozen=True)
class Mismatch:
    """Of one wrong copy of one part. It travels as JSON."""

    start: Sequence[int]  # Where the part begins.
    first: str  # Its first wrong element.
    count: int
    not_finite: int
    # Sums over the other wrong elements, with f found and e expected: f * f, f * e, e * e and f - e.
    moments: Sequence[float]
    # For each way to cut the output into shards: how deep inside one the errors reach, and which they are in.
    edges: Mapping[str, tuple[float, Sequence[int]]]
    found: Sequence[float]  # Fingerprints that ignore where the part lies.
    expected: Sequence[float]


def fingerprint(values: np.ndarray, origin: Sequence[int]) -> np.ndarray:
    """Sums of the values under fixed random signs. Those of an array's parts add up to its own."""
    sums = np.zeros(_PROJECTIONS)
    for box in boxes(values.shape, noise.CHUNK) if values.size else ():
        block = noise.widened(np.asarray(values[slices(box)]))
        block = np.where(np.isfinite(block), block, 0)
        block = block.real + block.imag if block.dtype.kind == "c" else block
        signs = [
            _signs(axis, corner + start, corner + stop)
            for axis, (corner, (start, stop)) in enumerate(zip(origin, box, strict=True))
        ]
        projected = block @ signs.pop() if signs else block
        for own in reversed(signs):
            projected = (projected * own).sum(axis=-2)
        sums += projected
    return sums


def _signs(axis: int, start: int, stop: int) -> np.ndarray:
    signs: np.ndarray = 2.0 * np.unpackbits(random_bytes(start, stop, axis)[:, None], axis=1) - 1
    return signs


def evidence(
    found: np.ndarray,
    expected: np.ndarray,
    is_wrong: np.ndarray,
    part: Index,
    shape: Shape,
    sizes: Sequence[int],
) -> Mismatch:
    """`sizes` are those of the mesh's axes."""
    moments, not_finite = np.zeros(4), 0
    for own, wanted, marks in noise.chunks(found, expected, is_wrong):
        with np.errstate(all="ignore"):
            ours, theirs = noise.widened(own[marks]), noise.widened(wanted[marks])
            is_finite = np.isfinite(ours) & np.isfinite(theirs)
            not_finite += int((~np.isfinite(ours)).sum())
            ours, theirs = ours[is_finite], theirs[is_finite]
            moments += np.real(
                [np.vdot(ours, ours), np.vdot(theirs, ours), np.vdot(theirs, theirs), (ours - theirs).sum()]
            )
    at = np.unravel_index(int(is_wrong.argmax()), found.shape)
    index = [int(corner + step) for corner, step in zip(origin_of(part), at, strict=True)]
    nowhere = (0,) * found.ndim
    return Mismatch(
        origin_of(part),
        f"{f'at {index} ' if index else ''}expected {expected[at]!s}, found {found[at]!s}",
        int(is_wrong.sum()),
        not_finite,
        moments.tolist(),
        dict(_edges(is_wrong, part, shape, sizes)),
        fingerprint(found, nowhere).tolist(),
        fingerprint(expected, nowhere).tolist(),
    )


def _edges(
    is_wrong: np.ndarray, part: Index, shape: Shape, sizes: Sequence[int]
) -> Iterator[tuple[str, tuple[float, list[int]]]]:
    """A replicated output may have been gathered from shards, along any of its dimensions."""
    for axis, (whole, own) in enumerate(zip(shape, shape_of(part), strict=True)):
        counts = {*sizes, math.prod(sizes)} if part == all_of(shape) else {whole // own}
        places = part[axis][0] + np.flatnonzero(
            is_wrong.any(tuple(at for at in range(len(shape)) if at != axis))
        )
        for count in (count for count in counts if count > 1 and not whole % count):
            length = whole // count
            depth = 1 + np.minimum(places % length, length - 1 - places % length).max()
            yield f"{axis} {count}", (float(depth / length), np.unique(places // length).tolist())


def symptoms(
    copies: Sequence[Mismatch], starts: Sequence[Sequence[int]], axes: Mapping[str, int], lineage: Lineage
) -> list[str]:
    """`starts` are those of all the output's parts, in order."""
    with np.errstate(all="ignore"):  # The squares of a float64 can overflow, and then show no shape.
        said = _values(copies, axes, lineage) or _misplaced(copies)
    return [at for at in (said, _at_edges(copies) or _shards(copies, starts)) if at]


def _values(copies: Sequence[Mismatch], axes: Mapping[str, int], lineage: Lineage) -> str | None:
    count = sum(copy.count for copy in copies)
    if sum(copy.not_finite for copy in copies) == count:
        return "NaN or infinite"
    found, both, expected, difference = map(sum, zip(*(copy.moments for copy in copies), strict=True))
    if not (found or expected) or not np.isfinite([found, both * both, expected]).all():
        return None
    if not found:
        return "zero"
    is_several = max(copy.count for copy in copies) > 2
    # Rounding in these sums hides a difference that is tiny beside them.
    slack = _UNEXPLAINED * (error := found - 2 * both + expected) - 1e-14 * found
    if expected and found - both**2 / expected <= min(slack, _UNEXPLAINED * found):
        factor = both / expected
        # The axes of the user's own collectives are the likelier. Adam's second moment has the square.
        own = {axis: size for axis, size in axes.items() if axis in lineage.axes}
        if named := _named(factor, own) or _named(factor, own, power=2) or _named(factor, axes):
            return named
        if is_several:
            return (
                f"{factor:.{3 + max(0, -math.floor(math.log10(abs(factor - 1))) - 1)}g} times the reference"
            )
    if is_several and error - difference**2 / count <= slack:
        return f"the reference {'plus' if difference > 0 else 'minus'} {abs(difference / count):.3g}"
    if (
        lineage.has_bfloat16
        and _BFLOAT16_ERRORS[0] ** 2 * expected < error < _BFLOAT16_ERRORS[1] ** 2 * expected
    ):
        return "about as large as a rounding to bfloat16"
    return None


def _named(factor: float, axes: Mapping[str, int], power: int = 1) -> str | None:
    if abs(factor + 1) < _NEAR:
        return "opposite in sign"
    sized = [axis for axis in axes if axes[axis] > 1]
    what = "the size" if power == 1 else "the squared size"
    for count in range(1, len(sized) + 1):
        groups = [
            (math.prod(axes[axis] for axis in group) ** power, group)
            for group in itertools.combinations(sized, count)
        ]
        for size, _ in groups:
            names = " or ".join(" times ".join(group) for other, group in groups if other == size)
            if abs(factor / size - 1) < _NEAR:
                return f"{size} times the reference, {what} of axis {names}"
            if abs(factor * size - 1) < _NEAR:
                return f"1/{size} of the reference, one over {what} of axis {names}"
    return None


def _misplaced(copies: Sequence[Mismatch]) -> str | None:
    wanted, first = np.array([copy.expected for copy in copies]), copies[0]
    for copy in copies[::-1]:
        distances = np.linalg.norm(wanted - copy.found, axis=1)
        if not distances.min() < _NEAR * np.linalg.norm(np.subtract(copy.expected, copy.found)):
            return None
    other = copies[int(distances.argmin())]
    return f"shards in the wrong places: the one at {list(first.start)} holds the one at {list(other.start)}"


def _at_edges(copies: Sequence[Mismatch]) -> str | None:
    for cut in copies[0].edges:
        axis, count = map(int, cut.split())
        hit = {shard for copy in copies for shard in copy.edges[cut][1]}
        is_shallow = all(copy.edges[cut][0] <= 1 / 4 for copy in copies)
        if is_shallow and len(hit) >= count - 1 and (len(hit) > 1 or copies[0].count > 1):
            return f"wrong at the shards' edges along dimension {axis}"
    return None


def _shards(copies: Sequence[Mismatch], starts: Sequence[Sequence[int]]) -> str | None:
    wrong = {tuple(copy.start) for copy in copies}
    right = [start for start in map(tuple, starts) if start not in wrong]
    for verdict, chosen in (("right", right), ("wrong", list(wrong))):
        for name, start in (("first", starts[0]), ("last", starts[-1])):
            if right and chosen == [tuple(start)]:
                return f"{verdict} on the {name} shard only"
    return None
