"""Measures how far rounding moves each element of a function's outputs, from its perturbed runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from xrt.sharded.inputs.dtypes import epsilon, is_inexact

# The perturbation is this many times what rounding does, so that whatever could flip does.
AMPLITUDE = 4.0
CHUNK = 2**16  # Elements at a time, which keeps the work in the cache.
BANDS = 272
_BINADES_A_BAND = 8
_LEAST = 0.35  # In epsilons of the value. Any float may be one rounding away.
_MEAN_TO_DEVIATION = math.sqrt(math.pi / 2)
_JUMP_DEVIATIONS = 3
# A flip is a jump of an eighth of the value, and it is rare if it is 6 times the mean smooth movement.
_FLIP, _RARE = 1 / 8, 6
FEWEST_PAIRS = 4
_PAIRS_BY_WORK = ((2**26, 16), (2**28, 8), (math.inf, FEWEST_PAIRS))
# Takes the values of `perturbed.DIALS`, and gives some arrays.
Run = Callable[[np.uint32, np.float32, np.bool_], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Spread:
    """Of one array."""

    deviations: np.ndarray  # For each element. Infinite where every run gave NaN.
    totals: list[float]  # The whole array's movement in each pair of runs.
    rare_flips: int  # Elements that flipped in few of the pairs. They tell how many more flipped in none.
    largest_flip: float


@dataclass
class Noise:
    """What a whole output's deviations say together. Those of its parts add up."""

    totals: list[float]
    rare_flips: int
    largest_flip: float
    # Elements are judged with others of their size. These have an entry for each such band.
    counts: dict[str, int] = field(default_factory=dict)
    largest: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, expected: np.ndarray, spread: Spread) -> Self:
        noise = cls(spread.totals, spread.rare_flips, spread.largest_flip)
        counts, largest = np.zeros(BANDS, int), np.zeros(BANDS)
        for wanted, measured in chunks(expected, spread.deviations):
            sizes = abs(widened(wanted))
            is_known = np.isfinite(sizes) & np.isfinite(measured)
            sizes, measured = (sizes, measured) if is_known.all() else (sizes[is_known], measured[is_known])
            own = bands(sizes, expected.dtype)
            counts += np.bincount(own, minlength=BANDS)
            np.maximum.at(largest, own, floored(measured, sizes, expected.dtype))
        for band in np.flatnonzero(counts):
            noise.counts[str(band)], noise.largest[str(band)] = int(counts[band]), float(largest[band])
        return noise

    def __add__(self, other: "Noise") -> "Noise":
        both = self.counts.keys() | other.counts.keys()
        return Noise(
            np.add(self.totals, other.totals).tolist(),
            self.rare_flips + other.rare_flips,
            max(self.largest_flip, other.largest_flip),
            {band: self.counts.get(band, 0) + other.counts.get(band, 0) for band in both},
            {band: max(self.largest.get(band, 0), other.largest.get(band, 0)) for band in both},
        )

    @property
    def pairs(self) -> int:
        return len(self.totals)

    @property
    def independent(self) -> float:
        """How many elements move on their own. It is 1 where all move together, as under a noisy scale."""
        mean, variance = float(np.mean(self.totals)), float(np.var(self.totals, ddof=1))
        return max(1, (math.pi / 2 - 1) * mean**2 / variance) if variance else math.inf


def pairs_for(work: float) -> int:
    """A costly function gets fewer runs, and wider limits to make up for that."""
    return next(pairs for most, pairs in _PAIRS_BY_WORK if work <= most)


def measure(run: Run, is_narrowed: Sequence[bool], pairs: int, seed: int) -> list[Spread]:
    """`is_narrowed` has an entry for each array that `run` gives."""

    def of_some(casts_count: bool) -> Iterator[Spread]:
        def some(salt: Any, amplitude: float) -> list[np.ndarray]:
            arrays = run(np.uint32(salt), np.float32(amplitude), np.bool_(casts_count))
            return [array for array, own in zip(arrays, is_narrowed, strict=True) if own == casts_count]

        return iter(_spreads(some, np.random.SeedSequence(seed).generate_state(pairs)))

    spreads = {casts_count: of_some(casts_count) for casts_count in sorted(set(is_narrowed))}
    return [next(spreads[own]) for own in is_narrowed]


def _spreads(run: Callable[[Any, float], Sequence[np.ndarray]], salts: np.ndarray) -> list[Spread]:
    tracks = [_Track(still) for still in run(0, 0)]
    for salt in salts:
        for track, forth, back in zip(tracks, run(salt, AMPLITUDE), run(salt, -AMPLITUDE), strict=True):
            track.add(forth, back)
    return [track.spread() for track in tracks]


class _Track:
    """Splits the movement in a mirrored pair of runs.

    What is opposite in the two is smooth, and shrinks with the amplitude. What they share is a jump, such as
    a flipped sign, or their own rounding, and does not.
    """

    def __init__(self, still: np.ndarray) -> None:
        self._still, self._totals = still, list[float]()
        # The smooth and the shared movements, the largest shared one, and how many pairs gave a number.
        self._sums = [np.zeros(still.shape, at) for at in (*[noise_dtype(still.dtype)] * 3, np.uint8)]

    def add(self, forth: np.ndarray, back: np.ndarray) -> None:
        total = 0.0
        for *runs, smooth, shared, jump, pairs in chunks(self._still, forth, back, *self._sums):
            with np.errstate(all="ignore"):
                still, ahead, behind = (widened(at, smooth.dtype) for at in runs)
                ahead, behind = ahead - still, behind - still
                has_ahead, has_behind = np.isfinite(ahead), np.isfinite(behind)
                if not (has_ahead & has_behind).all():  # A run left the domain of a root or a logarithm.
                    ahead = np.where(has_ahead, ahead, np.where(has_behind, -behind, 0))
                    behind = np.where(has_behind, behind, -ahead)
                opposite, common = abs(ahead - behind) / 2, abs(ahead + behind) / 2
                pairs += has_ahead | has_behind
                smooth += opposite
                shared += common
                np.maximum(jump, common, out=jump)
                total += float(opposite.sum(dtype=np.float64))
        self._totals.append(min(total, 1e150))

    def spread(self) -> Spread:
        rare_flips, largest_flip = 0, 0.0
        for still, smooth, shared, jump, pairs in chunks(self._still, *self._sums):
            with np.errstate(all="ignore"):
                shrunk = smooth * (_MEAN_TO_DEVIATION / AMPLITUDE) / pairs
                least = _FLIP * abs(widened(still, smooth.dtype)) if is_inexact(still.dtype) else 0
                flips = jump[(jump > least) & (jump > _RARE * shrunk)]
                # A zero may be a tie, as in `sign(0)`, from which both runs jump. That shrinks less.
                mean = np.maximum(np.where(still == 0, 2 * shrunk, shrunk), shared / pairs)
            smooth[...] = np.where(pairs > 0, np.maximum(mean, jump / _JUMP_DEVIATIONS), np.inf)
            rare_flips, largest_flip = (
                rare_flips + flips.size,
                max(largest_flip, 2 * float(flips.max(initial=0))),
            )
        return Spread(self._sums[0], self._totals, rare_flips, largest_flip)


def noise_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    is_single = is_inexact(dtype) and epsilon(dtype) >= epsilon(np.dtype(np.float32))
    return np.dtype(np.float32 if is_single else np.float64)


def widened(values: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    wide = np.result_type(dtype, np.complex64) if values.dtype.kind == "c" else dtype
    return values.astype(wide, copy=False)


def chunks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Flat pieces, which are views where the array is contiguous."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, CHUNK):
        yield [array[start : start + CHUNK] for array in flat]


def bands(sizes: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Zeros have a band of their own, and integers share it."""
    if not is_inexact(dtype):
        return np.zeros(sizes.shape, np.intp)
    exponents = np.frexp(sizes)[1] // _BINADES_A_BAND + BANDS // 2 + 1
    return np.where(sizes > 0, exponents, 0).astype(np.intp)


def floored(deviations: np.ndarray, sizes: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    if not is_inexact(dtype):
        return deviations
    # Below its least normal number, a float's steps are of one size.
    steps = epsilon(dtype) * np.maximum(sizes, float(jnp.finfo(dtype).tiny))
    return np.asarray(np.maximum(deviations, _LEAST * steps))
