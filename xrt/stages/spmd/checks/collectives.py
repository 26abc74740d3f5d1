"""Every collective: over a line, over some axes of a mesh, and over groups of indices."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from xrt.sharded.definition import Sharded
from xrt.stages.spmd.checks.fixture import WIDTH, Fixture, check, ring
from xrt.stages.spmd.checks.mesh_choices import CUBE, GRID, GROUPED
from xrt.topology.meshes import prime_factors

X, XY, XYZ = P("x"), P("x", "y"), P("x", "y", "z")


@check("collective smoke", per_device=True)
def psum(s: Fixture) -> Sharded:
    """every device gets the sum of all blocks"""
    return Sharded(lambda x: lax.psum(x[0], "x"), [s.small(s.n, 2, WIDTH)], X, P(), lambda x: x.sum(0))


@check("collective", per_device=True)
def pmax(s: Fixture) -> Sharded:
    """every device gets the largest of each element"""
    x = s.distinct(s.n, s.n) + s.n**2 * np.eye(s.n, dtype=np.float32)  # Every device wins somewhere.
    return Sharded(lambda x: lax.pmax(x[0], "x"), [x], X, P(), lambda x: x.max(0))


@check("collective", per_device=True)
def pmin(s: Fixture) -> Sharded:
    """every device gets the smallest of each element"""
    x = s.distinct(s.n, s.n) - (s.n**2 + 1) * np.eye(s.n, dtype=np.float32)
    return Sharded(lambda x: lax.pmin(x[0], "x"), [x], X, P(), lambda x: x.min(0))


@check("collective", per_device=True)
def pmean(s: Fixture) -> Sharded:
    """every device gets the mean of all blocks"""
    x = s.small(s.n, WIDTH)
    # The sum is exact. The division may be a multiplication by a rounded reciprocal.
    atol = 4 * float(np.finfo(np.float32).eps * np.abs(x).max())
    return Sharded(lambda x: lax.pmean(x[0], "x"), [x], X, P(), lambda x: x.mean(0, np.float64), atol=atol)


@check("collective smoke", per_device=True)
def all_gather(s: Fixture) -> Sharded:
    """every device gets all blocks, in mesh order"""
    x = s.distinct(2 * s.n, WIDTH)
    return Sharded(lambda x: lax.all_gather(x, "x", tiled=True), [x], X, P(), lambda x: x)


@check("collective", per_device=True)
def all_gather_stacked(s: Fixture) -> Sharded:
    """the blocks are stacked along a new last axis"""
    x = s.distinct(s.n, 3, WIDTH)
    return Sharded(lambda x: lax.all_gather(x[0], "x", axis=2), [x], X, P(), lambda x: x.transpose(1, 2, 0))


@check("collective", per_device=True)
def reduce_scatter(s: Fixture) -> Sharded:
    """each device gets its own part of the sum"""
    x = s.small(s.n, 2 * s.n)
    return Sharded(lambda x: lax.psum_scatter(x[0], "x", tiled=True), [x], X, X, lambda x: x.sum(0))


@check("collective smoke", per_device=True)
def all_to_all(s: Fixture) -> Sharded:
    """sharding by rows becomes sharding by columns"""
    x = s.distinct(2 * s.n, s.n)
    return Sharded(lambda x: lax.all_to_all(x, "x", 1, 0, tiled=True), [x], X, P(None, "x"), lambda x: x)


@check("collective smoke", per_device=True)
def ppermute(s: Fixture) -> Sharded:
    """each block moves one step round the ring"""
    x = s.distinct(2 * s.n, WIDTH)
    return Sharded(lambda x: lax.ppermute(x, "x", ring(s.n)), [x], X, X, lambda x: np.roll(x, 2, 0))


@check("collective", per_device=True)
def ppermute_open(s: Fixture) -> Sharded:
    """a device that nobody sends to gets zeros"""
    x, chain = s.distinct(s.n, WIDTH), [(rank + 1, rank) for rank in range(s.n - 1)]
    return Sharded(
        lambda x: lax.ppermute(x, "x", chain), [x], X, X, lambda x: np.pad(x[1:], [(0, 1), (0, 0)])
    )


@check("collective", per_device=True)
def pshuffle(s: Fixture) -> Sharded:
    """blocks follow a random permutation"""
    x, sources = s.distinct(s.n, WIDTH), s.random.permutation(s.n).tolist()
    return Sharded(lambda x: lax.pshuffle(x, "x", sources), [x], X, X, lambda x: x[sources])


@check("collective", per_device=True)
def broadcast(s: Fixture) -> Sharded:
    """every device gets the last one's block"""

    def fn(x: Any) -> Any:
        return lax.psum(jnp.where(lax.axis_index("x") == s.n - 1, x[0], 0), "x")

    return Sharded(fn, [s.distinct(s.n, WIDTH)], X, P(), lambda x: x[-1])


@check("collective smoke", per_device=True)
def axis_index(s: Fixture) -> Sharded:
    """each device knows its place on the mesh"""
    x, ranks = s.small(2 * s.n, WIDTH), np.arange(s.n).repeat(2)[:, None]
    return Sharded(lambda x: x + 100 * lax.axis_index("x"), [x], X, X, lambda x: x + 100 * ranks)


@check("collective mesh", GRID, per_device=True)
def axis_index_2d(s: Fixture) -> Sharded:
    """each device knows its row, its column, and its place along both"""
    (rows, columns), height = np.indices(s.sides), s.sides[0]

    def fn(x: Any) -> Any:
        return [x + lax.axis_index(axes) for axes in ("x", "y", ("y", "x"))]

    x = s.n * s.distinct(*s.sides).astype(np.int32)
    return Sharded(fn, [x], XY, XY, lambda x: [x + rows, x + columns, x + columns * height + rows])


@check("collective mesh", GRID, per_device=True)
def psum_over_axes(s: Fixture) -> Sharded:
    """sums over each axis of a 2-D mesh, and over both"""

    def fn(x: Any) -> Any:
        return tuple(lax.psum(x, axes) for axes in ("x", "y", ("x", "y")))

    def reference(x: Any) -> Any:
        return [x.sum(axes, keepdims=True) for axes in (0, 1, (0, 1))]

    return Sharded(fn, [s.small(*s.sides, WIDTH)], XY, (P(None, "y"), X, P()), reference)


@check("collective mesh", CUBE, per_device=True)
def psum_over_axes_3d(s: Fixture) -> Sharded:
    """sums over every subset of a 3-D mesh's axes"""
    subsets = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
    specs = tuple(P(*(None if at in axes else "xyz"[at] for at in range(3))) for axes in subsets)

    def fn(x: Any) -> Any:
        return tuple(lax.psum(x, tuple("xyz"[at] for at in axes)) for axes in subsets)

    x = s.small(*s.sides, WIDTH)
    return Sharded(fn, [x], XYZ, specs, lambda x: [x.sum(axes, keepdims=True) for axes in subsets])


@check("collective mesh", GRID, per_device=True)
def all_gather_over_axes(s: Fixture) -> Sharded:
    """gathers over each axis, and over both against the mesh's order"""

    def fn(x: Any) -> Any:
        down, across = (lax.all_gather(x, name, axis=at, tiled=True) for at, name in enumerate("xy"))
        return down, across, lax.all_gather(x[0, 0], ("y", "x"))

    x, specs = s.distinct(*s.sides, WIDTH), (P(None, "y"), X, P())
    return Sharded(fn, [x], XY, specs, lambda x: (x, x, x.swapaxes(0, 1).reshape(s.n, WIDTH)))


@check("collective mesh", GRID, per_device=True)
def reduce_scatter_over_axis(s: Fixture) -> Sharded:
    """each row of the mesh reduce-scatters its own sum"""
    x = s.small(*s.sides, 2 * s.sides[1])
    return Sharded(
        lambda x: lax.psum_scatter(x[0], "y", scatter_dimension=1, tiled=True),
        [x],
        XY,
        XY,
        lambda x: x.sum(1),
    )


@check("collective mesh", GRID, per_device=True)
def all_to_all_over_axis(s: Fixture) -> Sharded:
    """each column of the mesh transposes its own blocks"""
    x, spec = s.distinct(*s.sides, 2 * s.sides[0]), P(None, "y", "x")
    return Sharded(lambda x: lax.all_to_all(x, "x", 2, 0, tiled=True), [x], XY, spec, lambda x: x)


@check("collective mesh", GRID, per_device=True)
def ppermute_over_axes(s: Fixture) -> Sharded:
    """blocks move down the mesh, then across it"""
    down, across = map(ring, s.sides)

    def fn(x: Any) -> Any:
        return lax.ppermute(lax.ppermute(x, "x", down), "y", across)

    return Sharded(fn, [s.distinct(*s.sides, WIDTH)], XY, XY, lambda x: np.roll(x, (1, 1), (0, 1)))


def _groups(s: Fixture) -> tuple[list[list[int]], np.ndarray]:
    """Interleaved groups of ranks, and for each rank the members of its own."""
    count = prime_factors(s.n)[0]
    groups = np.arange(s.n).reshape(-1, count).T
    return groups.tolist(), groups[np.arange(s.n) % count]


@check("collective groups", GROUPED, per_device=True)
def psum_in_groups(s: Fixture) -> Sharded:
    """interleaved groups of devices each get their own sum"""
    x, (groups, peers) = s.small(s.n, WIDTH), _groups(s)
    return Sharded(lambda x: lax.psum(x, "x", axis_index_groups=groups), [x], X, X, lambda x: x[peers].sum(1))


@check("collective groups", GROUPED, per_device=True)
def all_gather_in_groups(s: Fixture) -> Sharded:
    """each group gathers its own blocks"""
    x, (groups, peers) = s.distinct(s.n, 2), _groups(s)
    fn = functools.partial(lax.all_gather, axis_name="x", axis=1, axis_index_groups=groups)
    return Sharded(fn, [x], X, X, lambda x: x[peers])


@check("collective groups", GROUPED, per_device=True)
def reduce_scatter_in_groups(s: Fixture) -> Sharded:
    """each group reduce-scatters its own sum"""
    groups, peers = _groups(s)
    x, places = s.small(s.n, len(groups[0]), WIDTH), np.arange(s.n)[:, None] // len(groups)

    def fn(x: Any) -> Any:
        return lax.psum_scatter(x[0], "x", axis_index_groups=groups, tiled=True)

    return Sharded(fn, [x], X, X, lambda x: x[peers, places].sum(1))


@check("collective groups", GROUPED, per_device=True)
def all_to_all_in_groups(s: Fixture) -> Sharded:
    """each group transposes its own blocks"""
    groups, peers = _groups(s)
    x, places = s.distinct(s.n, len(groups[0])), np.arange(s.n)[:, None] // len(groups)

    def fn(x: Any) -> Any:
        return lax.all_to_all(x, "x", 1, 1, axis_index_groups=groups, tiled=True)

    return Sharded(fn, [x], X, X, lambda x: x[peers, places])
