"""Random numbers, against Threefry-2x32 written in NumPy (Salmon et al., 2011)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from xrt.sharded.definition import Sharded
from xrt.stages.spmd.checks.fixture import WIDTH, Fixture, check
from xrt.stages.spmd.checks.mesh_choices import GRID

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Both words of the cipher, stacked, for counters whose high word is 0."""
    keys = np.array([key[0], key[1], key[0] ^ key[1] ^ _PARITY], np.uint32)
    low = counters.astype(np.uint32) + keys[1]
    high = np.full_like(low, keys[0])
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            high = high + low
            low = (low << bits | low >> (32 - bits)) ^ high
        high, low = high + keys[turn % 3], low + keys[(turn + 1) % 3] + np.uint32(turn)
    return np.stack([high, low])


def _bits(key: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    high, low = threefry(key, np.arange(math.prod(shape)).reshape(shape))
    bits: np.ndarray = high ^ low
    return bits


def _drawing(
    s: Fixture, draw: Callable[[Any], Any], out_specs: Any, reference: Callable[..., Any]
) -> Sharded:
    def fn(words: Any) -> Any:
        with jax.threefry_partitionable(True):
            return draw(jax.random.wrap_key_data(words, impl="threefry2x32"))

    return Sharded(fn, [s.random.integers(0, 2**32, 2, np.uint32)], P(), out_specs, reference)


@check("random")
def random_bits(s: Fixture) -> Sharded:
    """the same bits by rows, by columns and replicated"""
    shape, specs = (s.n, s.n), (P("x"), P(None, "x"), P())

    def draw(key: Any) -> Any:
        return tuple(s.pin(jax.random.bits(key, shape, np.uint32), *spec) for spec in specs)

    return _drawing(s, draw, specs, lambda key: [_bits(key, shape)] * 3)


@check("random mesh", GRID)
def random_uniform(s: Fixture) -> Sharded:
    """uniform floats in tiles are those of one device"""
    shape = (3 * s.sides[0], 5 * s.sides[1])
    draw = functools.partial(jax.random.uniform, shape=shape, dtype=np.float32)
    return _drawing(s, draw, P("x", "y"), lambda key: (_bits(key, shape) >> 9) / 2**23)


@check("random", per_device=True)
def random_by_device(s: Fixture) -> Sharded:
    """each device folds its place into the key, and so draws its own numbers"""

    def draw(key: Any) -> Any:
        return jax.random.bits(jax.random.fold_in(key, lax.axis_index("x")), (1, WIDTH), np.uint32)

    def reference(key: Any) -> Any:
        return np.stack([_bits(own, (WIDTH,)) for own in threefry(key, np.arange(s.n)).T])

    return _drawing(s, draw, P("x"), reference)
