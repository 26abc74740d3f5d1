"""Operations along a sharded axis, which the compiler must turn into exchanges."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from xrt.sharded.definition import Sharded
from xrt.stages.spmd.checks.fixture import WIDTH, Fixture, check

X = P("x")


@check("indexing")
def concatenate(s: Fixture) -> Sharded:
    """two arrays are joined along their sharded axis"""
    a, b = s.distinct(s.n, WIDTH), -s.distinct(2 * s.n, WIDTH)
    return Sharded(lambda *both: jnp.concatenate(both), [a, b], X, X, lambda *both: np.concatenate(both))


@check("indexing")
def strided_slice(s: Fixture) -> Sharded:
    """a slice with an offset and a step"""
    x, stop = s.distinct(5 * s.n, WIDTH), 3 * s.n + 1
    return Sharded(lambda x: lax.slice_in_dim(x, 2, stop, 3), [x], X, X, lambda x: x[2:stop:3])


@check("indexing")
def dynamic_slice(s: Fixture) -> Sharded:
    """a slice whose start is known only at run time"""
    inputs = [s.distinct(3 * s.n, WIDTH), np.int32(s.n + 1)]
    fn = functools.partial(lax.dynamic_slice_in_dim, slice_size=s.n)
    return Sharded(fn, inputs, (X, P()), X, lambda x, at: x[at : at + s.n])


@check("indexing")
def dynamic_update(s: Fixture) -> Sharded:
    """an update at a run-time offset that spans shards"""
    inputs = [s.distinct(3 * s.n, WIDTH), -s.distinct(s.n, WIDTH), np.int32(2)]

    def reference(x: Any, new: Any, at: Any) -> Any:
        return np.concatenate([x[:at], new, x[at + s.n :]])

    return Sharded(
        functools.partial(lax.dynamic_update_slice_in_dim, axis=0), inputs, (X, X, P()), X, reference
    )


@check("indexing")
def pad(s: Fixture) -> Sharded:
    """padding at both ends moves every row to another place"""
    x, widths = s.distinct(2 * s.n, WIDTH), [(s.n + 1, s.n - 1), (0, 1)]
    return Sharded(
        lambda x: jnp.pad(x, widths, constant_values=-1),
        [x],
        X,
        X,
        lambda x: np.pad(x, widths, constant_values=-1),
    )


@check("indexing")
def roll(s: Fixture) -> Sharded:
    """a rotation by more than a shard"""
    return Sharded(
        lambda x: jnp.roll(x, 4, 0), [s.distinct(3 * s.n, WIDTH)], X, X, lambda x: np.roll(x, 4, 0)
    )


@check("indexing")
def cumsum(s: Fixture) -> Sharded:
    """a running sum carries from shard to shard"""
    return Sharded(lambda x: jnp.cumsum(x, 0), [s.small(3 * s.n, WIDTH)], X, X, lambda x: x.cumsum(0))


@check("indexing")
def convolution(s: Fixture) -> Sharded:
    """a window needs a halo from both neighbours"""
    inputs = [s.small(5 * s.n), s.small(5)]
    jax_fn, numpy_fn = (functools.partial(module.convolve, mode="same") for module in (jnp, np))
    return Sharded(jax_fn, inputs, (X, P()), X, numpy_fn)


@check("indexing")
def sort(s: Fixture) -> Sharded:
    """values and their indices are sorted across shards"""
    x = s.distinct(4 * s.n)
    return Sharded(lambda x: (jnp.sort(x), jnp.argsort(x)), [x], X, X, lambda x: (np.sort(x), np.argsort(x)))


@check("indexing")
def top_k(s: Fixture) -> Sharded:
    """the three largest of each row, and where they are"""

    def reference(x: Any) -> Any:
        return -np.sort(-x)[:, :3], np.argsort(-x)[:, :3]

    return Sharded(lambda x: lax.top_k(x, 3), [s.distinct(WIDTH, 4 * s.n)], P(None, "x"), P(), reference)


@check("indexing")
def argmax(s: Fixture) -> Sharded:
    """among equal maxima on several shards, the first wins"""
    x = s.small(2 * s.n, 4 * WIDTH, bound=2)
    return Sharded(lambda x: jnp.argmax(x, 0), [x], X, P(), lambda x: x.argmax(0))


@check("indexing")
def gather(s: Fixture) -> Sharded:
    """rows are fetched from any shard, as in an embedding"""
    inputs = [s.distinct(2 * s.n, WIDTH), s.indices(4 * s.n, 2 * s.n)]
    return Sharded(lambda x, at: jnp.take(x, at, 0), inputs, X, X, lambda x, at: x[at])


@check("indexing")
def scatter(s: Fixture) -> Sharded:
    """rows are written to any shard"""
    places = s.random.permutation(3 * s.n)[: 2 * s.n].astype(np.int32)

    def reference(x: Any, at: Any, new: Any) -> Any:
        written = x.copy()
        written[at] = new
        return written

    inputs = [s.distinct(3 * s.n, WIDTH), places, -s.distinct(2 * s.n, WIDTH)]
    return Sharded(lambda x, at, new: x.at[at].set(new), inputs, X, X, reference)


def _added(x: np.ndarray, at: np.ndarray, new: np.ndarray) -> np.ndarray:
    total = x.copy()
    np.add.at(total, at, new)
    return total


@check("indexing")
def scatter_add(s: Fixture) -> Sharded:
    """updates from several shards land on one row"""
    inputs = [s.small(s.n, WIDTH), s.indices(4 * s.n, s.n), s.small(4 * s.n, WIDTH)]
    return Sharded(lambda x, at, new: x.at[at].add(new), inputs, X, X, _added)


@check("indexing control")
def scatter_add_in_scan(s: Fixture) -> Sharded:
    """a sharded table is carried through steps that each add to it"""
    steps = P(None, "x")
    inputs = [s.small(2 * s.n, WIDTH), s.indices(6 * s.n, 2 * s.n).reshape(3, -1), s.small(3, 2 * s.n, WIDTH)]

    def fn(x: Any, at: Any, new: Any) -> Any:
        return lax.scan(lambda table, step: (table.at[step[0]].add(step[1]), None), x, (at, new))[0]

    return Sharded(fn, inputs, (X, steps, steps), X, _added)
