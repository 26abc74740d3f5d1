"""Unusual meshes, resharding, and copies between hosts."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from xrt.runtime.shardings import on_device
from xrt.sharded.definition import Sharded
from xrt.sharded.trials import Journey, place_process_local
from xrt.stages.spmd.checks import mesh_choices
from xrt.stages.spmd.checks.fixture import WIDTH, Fixture, check, ring
from xrt.stages.spmd.checks.mesh_choices import CUBE, GRID, line_of

X = P("x")
_MOST_SHARDS = 16


def _tour(s: Fixture) -> Sharded:
    """A sum, a gather and a shift. The last two go wrong if any device mistakes its place."""

    def fn(x: Any) -> Any:
        return lax.psum(x[0], "x"), lax.all_gather(x[0], "x"), lax.ppermute(x, "x", ring(s.n))

    return Sharded(
        fn, [s.small(s.n, WIDTH, bound=999)], X, (P(), P(), X), lambda x: (x.sum(0), x, np.roll(x, 1, 0))
    )


@check("mesh", mesh_choices.SHUFFLED, per_device=True)
def permuted_mesh(s: Fixture) -> Sharded:
    """collectives on a mesh whose devices are out of order"""
    return _tour(s)


@check("mesh", mesh_choices.INTERLEAVED, per_device=True)
def interleaved_mesh(s: Fixture) -> Sharded:
    """collectives on a mesh in which no host's devices are next to each other"""
    return _tour(s)


@check("mesh", mesh_choices.GAPPED, per_device=True)
def mesh_with_gaps(s: Fixture) -> Sharded:
    """collectives on every second device"""
    return _tour(s)


@check("mesh hosts", mesh_choices.SOME_HOSTS, per_device=True)
def subset_of_hosts(s: Fixture) -> Sharded:
    """collectives on some hosts, while the others are idle"""
    return _tour(s)


@check("mesh", GRID)
def partly_replicated(s: Fixture) -> Sharded:
    """an array that is replicated along rows meets one that is replicated along columns"""
    column, row = s.small(2 * s.sides[0], 1), s.small(1, 2 * s.sides[1])

    def fn(column: Any, row: Any) -> Any:
        return column * row, (column * row + row).sum(1)

    return Sharded(fn, [column, row], (X, P(None, "y")), (P("x", "y"), X), fn)


@check("mesh reshard", CUBE)
def transpose_3d(s: Fixture) -> Sharded:
    """a transpose moves every axis of an array to another axis of a 3-D mesh"""
    x, spec = s.distinct(*[np.lcm.reduce(s.sides)] * 3), P("x", "y", "z")
    return Sharded(lambda x: jnp.transpose(x, (1, 2, 0)), [x], spec, spec, lambda x: x.transpose(1, 2, 0))


@check("mesh reshard", mesh_choices.EXPLICIT)
def explicit_axes(s: Fixture) -> Sharded:
    """a matmul and a reshard where shardings are part of the types"""
    a, b = s.small(s.n, s.n), s.small(s.n, s.n)

    def fn(a: Any, b: Any) -> Any:
        return jax.reshard(jnp.matmul(a, b, out_sharding=X), P("y", "x"))

    return Sharded(fn, [a, b], (P("x", "y"), P("y")), P("y", "x"), np.matmul)


def _between_every_pair(s: Fixture, layouts: list[P]) -> Sharded:
    names = {str(spec): spec for spec in layouts}
    pairs = {f"{have} to {want}": (have, want) for have, want in itertools.permutations(names, 2)}

    def copies(arrays: Any) -> Any:
        return {pair: arrays[have] for pair, (have, _) in pairs.items()}

    arrays = {name: s.distinct(s.n, s.n) for name in names}
    return Sharded(
        copies, [arrays], (names,), {pair: names[want] for pair, (_, want) in pairs.items()}, copies
    )


@check("reshard")
def reshard_1d(s: Fixture) -> Sharded:
    """resharding between every pair of a matrix's 3 layouts on a 1-D mesh"""
    return _between_every_pair(s, [P(), X, P(None, "x")])


@check("reshard", mesh_choices.NESTED_GRID)
def reshard_2d(s: Fixture) -> Sharded:
    """resharding between every pair of a matrix's layouts on a 2-D mesh"""
    short, long = s.mesh.axis_sizes
    # Otherwise a cut along both axes is the fuzzer's known fault `reshard`, which would end the gang.
    cuts = ["x", "y", ("x", "y"), ("y", "x")] if long % short == 0 else ["x", "y"]
    return _between_every_pair(
        s, [P(), *map(P, cuts), *(P(None, cut) for cut in cuts), P("x", "y"), P("y", "x")]
    )


@check("reshard")
def reshard_uneven(s: Fixture) -> Sharded:
    """an intermediate is sharded along sizes that do not divide"""

    def fn(x: Any) -> Any:
        return s.pin(s.pin(x, "x").cumsum(1), None, "x").cumsum(0)

    return Sharded(fn, [s.small(s.n + 1, s.n + 3, bound=1)], P(), P(), lambda x: x.cumsum(1).cumsum(0))


@check("reshard")
def reshape(s: Fixture) -> Sharded:
    """a reshape cuts across the shards"""
    x, spec = s.distinct(3, 2 * s.n), P(None, "x")
    return Sharded(lambda x: jnp.reshape(x, (s.n, 6)), [x], spec, X, lambda x: x.reshape(s.n, 6))


@check("hosts", place=place_process_local)
def process_local(s: Fixture) -> Sharded:
    """each host's own rows become a global array, and rows of the result come back to each host"""
    return Sharded(lambda x: jnp.flip(x, 0), [s.distinct(2 * s.n, WIDTH)], X, X, lambda x: x[::-1])


def _in_few_shards(s: Fixture) -> NamedSharding:
    """One device sends or receives one shard a step, so a shard for each of 1,024 makes a huge program."""
    shards = max(count for count in range(1, _MOST_SHARDS + 1) if s.n % count == 0)
    if shards in (1, s.n):
        return s.on("x")
    return NamedSharding(Mesh(s.mesh.devices.reshape(shards, -1), ("x", "replicas")), X)


@check("hosts copy", mesh_choices.HOSTS)
def copy_from_one_device(s: Fixture) -> Journey:
    """the client spreads an array from one device over all hosts, and replicates it"""
    return Journey(s.distinct(s.n, WIDTH), [on_device(s.mesh.devices[-1]), _in_few_shards(s), s.on()])


@check("hosts copy", mesh_choices.HOSTS)
def copy_to_one_device(s: Fixture) -> Journey:
    """the client collects an array from all hosts on one device"""
    return Journey(s.distinct(s.n, WIDTH), [_in_few_shards(s), on_device(s.mesh.devices[-1])])


@check("hosts copy", mesh_choices.HOSTS)
def copy_to_other_order(s: Fixture) -> Journey:
    """the client moves an array to the same devices in reverse"""
    return Journey(
        s.distinct(s.n, WIDTH), [s.on("x"), s.on("x").update(mesh=line_of([*s.mesh.devices[::-1]]))]
    )


@check("hosts copy", mesh_choices.WHOLE_POD)
def copy_between_hosts(s: Fixture) -> Journey:
    """the client copies an array from the first host to the last, and back to another device"""
    devices = s.mesh.devices
    return Journey(s.distinct(3, WIDTH), [on_device(devices[at]) for at in (0, -1, 1)])
