"""Matmuls under each partitioning, and the gradients of layers built from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from xrt.sharded.definition import Sharded
from xrt.stages.spmd.checks.fixture import WIDTH, Fixture, check, ring
from xrt.stages.spmd.checks.mesh_choices import CUBE, GRID

X, COLUMNS, XY = P("x"), P(None, "x"), P("x", "y")


def _matmul(s: Fixture, rows: int, inner: int, columns: int, specs: tuple[P, P], out: P) -> Sharded:
    return Sharded(jnp.matmul, [s.small(rows, inner), s.small(inner, columns)], specs, out, np.matmul)


@check("matmul")
def matmul_rows(s: Fixture) -> Sharded:
    """a matmul sharded along its left operand's rows"""
    return _matmul(s, 2 * s.n, WIDTH, WIDTH, (X, P()), X)


@check("matmul")
def matmul_columns(s: Fixture) -> Sharded:
    """a matmul sharded along its right operand's columns"""
    return _matmul(s, WIDTH, WIDTH, 2 * s.n, (P(), COLUMNS), COLUMNS)


@check("matmul smoke")
def matmul_contracted(s: Fixture) -> Sharded:
    """a matmul sharded along its contraction"""
    return _matmul(s, WIDTH, 4 * s.n, WIDTH, (COLUMNS, X), P())


@check("matmul")
def matmul_scattered(s: Fixture) -> Sharded:
    """a matmul sharded along its contraction, with a sharded result"""
    return _matmul(s, s.n, s.n, WIDTH, (COLUMNS, X), X)


@check("matmul")
def matmul_gathered(s: Fixture) -> Sharded:
    """a matmul whose operands want one mesh axis for different dimensions"""
    return _matmul(s, s.n, WIDTH, s.n, (X, COLUMNS), X)


@check("matmul mesh", GRID)
def matmul_2d(s: Fixture) -> Sharded:
    """a matmul with both operands and the result in tiles"""
    return _matmul(s, s.n, s.n, s.n, (XY, XY), XY)


@check("matmul mesh", CUBE)
def matmul_3d(s: Fixture) -> Sharded:
    """a matmul with a mesh axis for each of its three dimensions"""
    rows, inner, columns = (2 * side for side in s.sides)
    return _matmul(s, rows, inner, columns, (XY, P("y", "z")), P("x", "z"))


@check("matmul")
def matmul_batched(s: Fixture) -> Sharded:
    """a stack of matmuls sharded along the stack"""
    return Sharded(jnp.matmul, [s.small(s.n, 3, WIDTH), s.small(s.n, WIDTH, 2)], X, X, np.matmul)


@check("matmul control", per_device=True)
def matmul_ring(s: Fixture) -> Sharded:
    """blocks of one operand pass round a ring, as in a collective matmul"""

    def fn(a: Any, b: Any) -> Any:
        def step(turn: Any, carried: Any) -> Any:
            total, block = carried
            own = lax.dynamic_slice_in_dim(a, (lax.axis_index("x") + turn) % s.n, 1, 1)
            return total + own @ block, lax.ppermute(block, "x", ring(s.n, -1))

        return lax.fori_loop(0, s.n, step, (jnp.zeros((1, WIDTH)), b))[0]

    return Sharded(fn, [s.small(s.n, s.n), s.small(s.n, WIDTH)], X, X, np.matmul)


def _loss(up: Any, down: Any, x: Any, signal: Any) -> Any:
    """Linear in the output, which keeps every gradient a small whole number."""
    return jnp.sum(jax.nn.relu(x @ up) @ down * signal)


def _gradients_by_hand(up: Any, down: Any, x: Any, signal: Any) -> Any:
    hidden = np.maximum(x @ up, 0)
    return x.T @ (signal @ down.T * (hidden > 0)), hidden.T @ signal


def _gradients(s: Fixture, weights: tuple[P, P], batch: P, loss: Callable[..., Any] = _loss) -> Sharded:
    shapes = [(WIDTH, s.n), (s.n, WIDTH), (2 * s.n, WIDTH), (2 * s.n, WIDTH)]
    inputs = [s.small(*shape, bound=2) for shape in shapes]
    return Sharded(jax.grad(loss, (0, 1)), inputs, (*weights, batch, batch), weights, _gradients_by_hand)


@check("gradient")
def data_parallel_gradients(s: Fixture) -> Sharded:
    """two layers with replicated weights and a sharded batch"""
    return _gradients(s, (P(), P()), X)


@check("gradient")
def fsdp_gradients(s: Fixture) -> Sharded:
    """two layers whose sharded weights are gathered for use, and whose gradients are scattered"""

    def loss(up: Any, down: Any, x: Any, signal: Any) -> Any:
        return _loss(s.pin(up), s.pin(down), x, signal)

    return _gradients(s, (COLUMNS, X), X, loss)


@check("gradient")
def tensor_parallel_gradients(s: Fixture) -> Sharded:
    """two layers whose hidden units are sharded"""
    return _gradients(s, (COLUMNS, X), P())


@check("gradient mesh", GRID)
def mixed_parallel_gradients(s: Fixture) -> Sharded:
    """the batch on one mesh axis and the hidden units on the other, recomputed in the backward pass"""
    return _gradients(s, (P(None, "y"), P("y")), X, jax.checkpoint(_loss))


@check("gradient collective")
def shard_map_gradients(s: Fixture) -> Sharded:
    """FSDP written with all_gather and psum, which JAX must transpose"""

    def own(up: Any, down: Any, x: Any, signal: Any) -> Any:
        whole = lax.all_gather(up, "x", axis=1, tiled=True), lax.all_gather(down, "x", tiled=True)
        return lax.psum(_loss(*whole, x, signal), "x")

    return _gradients(
        s, (COLUMNS, X), X, jax.shard_map(own, mesh=s.mesh, in_specs=(COLUMNS, X, X, X), out_specs=P())
    )
