"""Judges one part of an output against its reference, by its bulk and by each element."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from xrt.sharded import noise
from xrt.sharded.inputs.dtypes import is_inexact
from xrt.sharded.noise import BANDS, Noise

_CHANCE = 1e-3  # A bound on how often luck fails a case, were the noise fully as large as measured.
_BULK_MARGIN, _ELEMENT_MARGIN, _BAND_MARGIN = 3, 2, 1.25  # For what the model of rounding leaves out.
_DEVIATIONS_IN_A_TOLERANCE = 4


@dataclass(frozen=True)
class Tolerance:
    """Of one output. An error beyond the user's `atol` and `rtol` must be within the noise, if any."""

    atol: float = 0
    rtol: float = 0
    noise: Noise | None = None


@dataclass
class Sums:
    """Over some elements."""

    count: int = 0
    error: float = 0  # These two are sums of squares.
    noise: float = 0

    def add(self, errors: np.ndarray, noises: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            self.count += errors.size
            self.error += float(np.square(errors).sum())
            self.noise += float(np.square(noises[np.isfinite(noises)]).sum())


@dataclass
class Tally:
    """Those of an output's parts add up."""

    every: Sums = field(default_factory=Sums)
    differing: Sums = field(default_factory=Sums)
    rounding: float = 0  # The sum of the squares of what rounding alone may move the elements by.
    not_numbers: int = 0  # NaN on both sides.
    finite: int = 0
    unmeasured: int = 0
    nonzero: int = 0
    # Of the elements that are noisy or not zero: their count, and their sizes squared in units of noise.
    telling: int = 0
    signal: float = 0
    visible: int = 0  # Those that would be wrong by themselves if they were doubled.


@dataclass(frozen=True)
class _Chunk:
    sizes: np.ndarray  # 0 where the reference is not finite.
    errors: np.ndarray  # Infinite where the two are not both finite, and not the same.
    excess: np.ndarray  # Beyond the user's tolerance.
    deviations: np.ndarray
    limits: np.ndarray
    bands: np.ndarray
    is_noisy: np.ndarray


def _student(chance: float, freedom: Any) -> Any:
    """A bound that Student's t exceeds with less than that chance."""
    freedom = np.minimum(freedom, 1e6)
    return np.sqrt(freedom * np.expm1(-2 * math.log(chance) / freedom))


class Comparison:
    """`elements` counts the whole output's, and `parts` the case's, since more tries need wider limits."""

    def __init__(
        self,
        found: np.ndarray,
        expected: np.ndarray,
        deviations: np.ndarray | None,
        tolerance: Tolerance,
        elements: int,
        parts: int,
    ) -> None:
        self.found, self.expected, self.tally, self.max_error = found, expected, Tally(), 0.0
        self._deviations = np.broadcast_to(0.0, found.shape) if deviations is None else deviations
        self._tolerance, self._noise = tolerance, tolerance.noise
        self._share, self._chance = found.size / max(1, elements), _CHANCE / parts
        self._wrong_bands, self._flips_pass, self.is_right = np.zeros(BANDS, bool), False, True
        with np.errstate(over="ignore", invalid="ignore"):
            self._judge()

    def wrong_elements(self) -> tuple[np.ndarray, Sums]:
        marks, sums = [], Sums()
        for chunk in self._chunks():
            is_wrong = chunk.excess > chunk.limits
            if self._flips_pass:
                is_wrong &= chunk.excess > self._flip_limit
            if self._wrong_bands.any():
                is_wrong |= self._wrong_bands[chunk.bands] & (chunk.excess > _BULK_MARGIN * chunk.deviations)
            is_wrong |= np.isinf(chunk.errors)
            sums.add(chunk.errors[is_wrong], self._allowed(chunk)[is_wrong])
            marks.append(is_wrong)
        return np.concatenate(marks).reshape(self.found.shape), sums

    def _judge(self) -> None:
        counts, squares, beyond, too_far = np.zeros(BANDS), np.zeros(BANDS), 0, 0
        # One wild element must not fail the bulk, so each counts for at most this.
        most = 1.5 * max(2 * _BULK_MARGIN, _student(self._chance, self._noise.pairs)) if self._noise else 0
        for chunk in self._chunks():
            self._count(chunk)
            is_beyond = (chunk.excess > chunk.limits) | np.isinf(chunk.errors)
            beyond += int(is_beyond.sum())
            too_far += int((chunk.excess[is_beyond] > self._flip_limit).sum())
            if self._noise:
                is_measured = (chunk.deviations > 0) & (chunk.deviations < np.inf)
                counted = is_measured & (chunk.is_noisy | (chunk.excess > 0))
                own, scores = chunk.bands[counted], chunk.excess[counted] / chunk.deviations[counted]
                counts += np.bincount(own, minlength=BANDS)
                squares += np.bincount(own, np.minimum(scores, most) ** 2, BANDS)
        if self._noise:
            self._wrong_bands = squares > counts * self._bulk_limits(np.maximum(counts, 1)) ** 2
            self._flips_pass = self._could_flip(beyond - too_far)
        self.is_right = not (self._wrong_bands.any() or (too_far if self._flips_pass else beyond))

    def _count(self, chunk: _Chunk) -> None:
        tally, allowed, differs = self.tally, self._allowed(chunk), chunk.errors > 0
        tally.every.add(chunk.errors, allowed)
        tally.differing.add(chunk.errors[differs], allowed[differs])
        # A tolerance is a bound, which a standard deviation stays well below.
        usual = chunk.deviations + (allowed - chunk.deviations) / _DEVIATIONS_IN_A_TOLERANCE
        tally.rounding += float(np.square(usual[np.isfinite(usual)]).sum())
        self.max_error = max(self.max_error, float(chunk.errors.max()))
        tally.nonzero += int(np.count_nonzero(chunk.sizes))
        tally.visible += int((chunk.sizes > chunk.limits).sum())
        telling = (chunk.deviations > 0) & (chunk.is_noisy | (chunk.sizes > 0))
        tally.telling += int(telling.sum())
        tally.signal += float(
            np.square(np.minimum(chunk.sizes[telling] / chunk.deviations[telling], 9)).sum()
        )

    def _allowed(self, chunk: _Chunk) -> np.ndarray:
        if not (self._tolerance.atol or self._tolerance.rtol):
            return chunk.deviations
        return np.asarray(chunk.deviations + self._tolerance.atol + self._tolerance.rtol * chunk.sizes)

    @property
    def _flip_limit(self) -> float:
        return _ELEMENT_MARGIN * self._noise.largest_flip if self._noise else 0

    def _could_flip(self, count: int) -> bool:
        """Whether luck explains that many flips that no perturbed run made. Each pair halves them."""
        assert self._noise is not None
        mean = math.ldexp(self._noise.rare_flips * self._share, -self._noise.pairs)
        if count <= mean or not mean:
            return count <= mean
        return count * math.log(mean) - mean - math.lgamma(count + 1) > math.log(self._chance)

    def _bulk_limits(self, counts: np.ndarray) -> np.ndarray:
        """For the root mean square of so many errors, in units of noise."""
        assert self._noise is not None
        free = np.minimum(counts, self._noise.independent)
        by_luck = np.sqrt(1 + (_student(self._chance, self._noise.pairs * free) ** 2 - 1) / np.sqrt(free))
        # A few elements that happen to be near zero get the margin that single ones do.
        by_luck *= 1 + (_ELEMENT_MARGIN - 1) * np.maximum(0, 1 - counts / max(1, self.found.size)) / np.sqrt(
            counts
        )
        limits: np.ndarray = np.maximum(_BULK_MARGIN, by_luck)
        return limits

    @cached_property
    def _element_limits(self) -> tuple[float, np.ndarray]:
        """In units of an element's own noise, and for each band in the output's units. Both must hold.

        A few runs say little of one element, but much of the noisiest of its size.
        """
        assert self._noise is not None
        chance, caps = self._chance / max(1, self.found.size), np.full(BANDS, np.inf)
        # From the fewest runs, the largest noise is so overstated that it needs no margin.
        margin = _BAND_MARGIN if self._noise.pairs > noise.FEWEST_PAIRS else 1
        for band, count in self._noise.counts.items():
            freedom = self._noise.pairs * min(count, self._noise.independent)
            caps[int(band)] = margin * _student(chance, freedom) * self._noise.largest[band]
        return _ELEMENT_MARGIN * float(_student(chance, self._noise.pairs)), caps

    def _chunks(self) -> Iterator[_Chunk]:
        dtype, tolerance, is_first_pass = self.found.dtype, self._tolerance, not self.tally.every.count
        for found, expected, measured in noise.chunks(self.found, self.expected, self._deviations):
            with np.errstate(all="ignore"):
                ours, theirs = noise.widened(found), noise.widened(expected)
                sizes, errors = abs(theirs), abs(ours - theirs)
                if not is_inexact(dtype):  # Two 64-bit integers can round to the same float.
                    errors = np.maximum(errors, found != expected)
                is_finite, both_nan = np.isfinite(sizes), np.isnan(ours) & np.isnan(theirs)
                if not np.isfinite(errors).all():
                    errors = np.where(
                        both_nan | (ours == theirs), 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
                    )
                    sizes, measured = np.where(is_finite, sizes, 0), np.where(is_finite, measured, 0)
            if is_first_pass:
                self.tally.not_numbers += int(both_nan.sum())
                self.tally.finite += int(is_finite.sum())
                self.tally.unmeasured += int(np.isinf(measured).sum())
            excess = errors
            if tolerance.atol or tolerance.rtol:
                excess = np.maximum(errors - (tolerance.atol + tolerance.rtol * sizes), 0)
            if not self._noise:
                yield _Chunk(sizes, errors, excess, measured, measured, measured, measured > 0)
                continue
            excess = np.where(excess < _flushed(dtype), 0, excess)
            own, caps = self._element_limits
            deviations, bands = noise.floored(measured, sizes, self.expected.dtype), noise.bands(sizes, dtype)
            limits = np.where(np.isinf(measured), np.inf, np.minimum(own * deviations, caps[bands]))
            yield _Chunk(sizes, errors, excess, deviations, limits, bands, measured > 0)


def _flushed(dtype: np.dtype[Any]) -> float:
    """XLA flushes what is smaller than this to zero, and NumPy does not."""
    return float(jnp.finfo(noise.noise_dtype(dtype)).tiny)


def is_drowned(tally: Tally) -> bool:
    """Whether twice the reference would pass too."""
    return (
        bool(tally.telling) and not tally.visible and tally.signal <= tally.telling * (2 * _BULK_MARGIN) ** 2
    )
