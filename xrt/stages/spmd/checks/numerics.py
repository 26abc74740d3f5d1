"""Other dtypes, and the checks whose arithmetic rounds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from xrt.sharded.definition import Sharded
from xrt.stages.spmd.checks.fixture import WIDTH, Fixture, check, ring

X = P("x")
_EPS = float(np.finfo(np.float32).eps)
# A generous bound on a TPU's exp, in units in the last place.
_EXP_ULPS = 256


def _sum_and_moves(s: Fixture, x: np.ndarray, *, sums: bool = True) -> Sharded:
    def fn(x: Any) -> Any:
        moved = (
            lax.all_gather(x[0], "x"),
            lax.all_to_all(x, "x", 1, 0, tiled=True),
            lax.ppermute(x, "x", ring(s.n)),
        )
        return (*moved, lax.psum(x[0], "x") if sums else None)

    def reference(x: Any) -> Any:
        return x, x, np.roll(x, 1, 0), x.astype(np.float64).sum(0) if sums else None

    return Sharded(fn, [x], X, (P(), P(None, "x"), X, P()), reference)


def _summands(s: Fixture, dtype: Any, exact_up_to: int) -> np.ndarray:
    """On a large pod most are zero, so that no partial sum can round. Every device still adds some."""
    x, every = s.small(s.n, 2 * s.n, bound=3), -(-3 * s.n // exact_up_to)
    sparse: np.ndarray = np.where(np.indices(x.shape).sum(0) % every, 0, x).astype(dtype)
    return sparse


@check("dtype", per_device=True)
def bfloat16(s: Fixture) -> Sharded:
    """psum, all_gather, all_to_all and ppermute in bfloat16"""
    return _sum_and_moves(s, _summands(s, jnp.bfloat16, 2**8))


@check("dtype", per_device=True)
def float16(s: Fixture) -> Sharded:
    """psum, all_gather, all_to_all and ppermute in float16"""
    return _sum_and_moves(s, _summands(s, np.float16, 2**11))


@check("dtype", per_device=True)
def int8(s: Fixture) -> Sharded:
    """psum, all_gather, all_to_all and ppermute in int8"""
    return _sum_and_moves(s, _summands(s, np.int8, 126))


@check("dtype", per_device=True)
def int32(s: Fixture) -> Sharded:
    """psum, all_gather, all_to_all and ppermute of integers that need all their bits"""
    return _sum_and_moves(s, s.small(s.n, 2 * s.n, bound=(2**31 - 1) // s.n, dtype=np.int32))


@check("dtype", per_device=True)
def float8_e4m3(s: Fixture) -> Sharded:
    """all_gather, all_to_all and ppermute in float8_e4m3fn"""
    return _sum_and_moves(s, s.small(s.n, 2 * s.n, bound=16, dtype=jnp.float8_e4m3fn), sums=False)


@check("dtype", per_device=True)
def float8_e5m2(s: Fixture) -> Sharded:
    """all_gather, all_to_all and ppermute in float8_e5m2"""
    return _sum_and_moves(s, s.small(s.n, 2 * s.n, bound=8, dtype=jnp.float8_e5m2), sums=False)


@check("dtype", per_device=True)
def booleans(s: Fixture) -> Sharded:
    """all_gather, all_to_all and ppermute of booleans"""
    return _sum_and_moves(s, s.small(s.n, WIDTH * s.n) > 0, sums=False)


@check("dtype matmul")
def narrow_matmuls(s: Fixture) -> Sharded:
    """sharded contractions of bfloat16, float16, float8 and int8 accumulate in 32 bits"""
    dtypes = [jnp.bfloat16, np.float16, jnp.float8_e4m3fn, np.int8]
    left, right = ([s.small(*shape, dtype=at) for at in dtypes] for shape in [(3, 64 * s.n), (64 * s.n, 3)])

    def fn(left: Any, right: Any) -> Any:
        wide = [np.float32] * 3 + [np.int32]
        return [
            jnp.matmul(a, b, preferred_element_type=to) for a, b, to in zip(left, right, wide, strict=True)
        ]

    def reference(left: Any, right: Any) -> Any:
        return [a.astype(np.float64) @ b.astype(np.float64) for a, b in zip(left, right, strict=True)]

    return Sharded(fn, [left, right], (P(None, "x"), X), P(), reference)


@check("dtype", per_device=True)
def special_values(s: Fixture) -> Sharded:
    """an infinity or a NaN on one device reaches the sum, in its own element only"""
    x = s.small(s.n, WIDTH)
    x[-1, :3] = np.inf, -np.inf, np.nan
    return Sharded(lambda x: lax.psum(x[0], "x"), [x], X, P(), lambda x: x.sum(0))


def _sum_error(terms: int, sizes: np.ndarray) -> float:
    """The worst that rounding can do to a sum, in any order. `sizes` sum the terms' magnitudes."""
    return terms * _EPS * float(sizes.max())


@check("rounding", runs=5, per_device=True)
def repeatable_psum(s: Fixture) -> Sharded:
    """a sum that rounds has the same bits on every device, and in five runs"""
    x = s.reals(s.n, 512)
    atol = _sum_error(s.n, np.abs(x).sum(0))
    return Sharded(lambda x: lax.psum(x[0], "x"), [x], X, P(), lambda x: x.sum(0, np.float64), atol=atol)


@check("rounding matmul", runs=5)
def repeatable_matmul(s: Fixture) -> Sharded:
    """a sharded contraction that rounds has the same bits on every device, and in five runs"""
    a, b = s.reals(WIDTH, 2 * s.n), s.reals(2 * s.n, WIDTH)
    # A TPU forms each product from six of bfloat16.
    atol = _sum_error(6 * 2 * s.n, np.abs(a) @ np.abs(b))
    return Sharded(
        jnp.matmul, [a, b], (P(None, "x"), X), P(), lambda a, b: a.astype(np.float64) @ b, atol=atol
    )


@check("rounding")
def softmax(s: Fixture) -> Sharded:
    """a softmax along a sharded axis"""
    x = s.reals(2 * s.n, WIDTH)

    def reference(x: Any) -> Any:
        return np.exp(x, dtype=np.float64) / np.exp(x, dtype=np.float64).sum(0)

    atol = _sum_error(len(x) + 2 * _EXP_ULPS, reference(x))
    return Sharded(lambda x: jax.nn.softmax(x, 0), [x], X, X, reference, atol=atol)
