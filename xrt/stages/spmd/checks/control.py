"""Control flow around collectives, and donated buffers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from xrt.sharded.definition import Sharded
from xrt.stages.spmd.checks.fixture import WIDTH, Fixture, check, ring

X = P("x")


@check("control", per_device=True)
def while_around_psum(s: Fixture) -> Sharded:
    """a loop goes on until a sum over all devices says stop"""
    x = np.abs(s.small(s.n, WIDTH))
    goal = 5 * float(x.sum())

    def fn(x: Any) -> Any:
        return lax.while_loop(
            lambda x: lax.psum(x.sum(), "x") < goal, lambda x: x + lax.ppermute(x, "x", ring(s.n)), x
        )

    def reference(x: Any) -> Any:
        while x.sum() < goal:
            x = x + np.roll(x, 1, 0)
        return x

    return Sharded(fn, [x], X, X, reference)


@check("control", per_device=True)
def cond_around_collectives(s: Fixture) -> Sharded:
    """all devices take the same branch, each of which has its own collective"""

    def fn(x: Any, choices: Any) -> Any:
        def branch(choice: Any) -> Any:
            return lax.cond(choice, lambda: lax.psum(x[0], "x"), lambda: lax.all_gather(x[0], "x")[-1])

        return lax.map(branch, choices)

    inputs = [s.small(s.n, WIDTH), np.array([True, False, True])]
    return Sharded(fn, inputs, (X, P()), P(), lambda x, choices: np.where(choices[:, None], x.sum(0), x[-1]))


@check("control", per_device=True)
def cond_by_device(s: Fixture) -> Sharded:
    """devices take different branches, and meet again in a collective"""

    def fn(x: Any) -> Any:
        return lax.psum(lax.cond(lax.axis_index("x") % 2, lambda: -x[0], lambda: 2 * x[0]), "x")

    return Sharded(fn, [s.small(s.n, WIDTH)], X, P(), lambda x: 2 * x[::2].sum(0) - x[1::2].sum(0))


@check("control")
def while_partitioned(s: Fixture) -> Sharded:
    """the compiler partitions a loop whose length is an input"""

    def reference(x: Any, steps: Any) -> Any:
        for _ in range(steps):
            x = np.roll(x, 1, 0) - x.max(0)
        return x

    def fn(x: Any, steps: Any) -> Any:
        return lax.fori_loop(0, steps, lambda _, x: jnp.roll(x, 1, 0) - x.max(0), x)

    return Sharded(fn, [s.small(2 * s.n, WIDTH), np.int32(3)], (X, P()), X, reference)


@check("donate", donate=(0,))
def donation(s: Fixture) -> Sharded:
    """the result overwrites a donated input that other devices still have to read"""
    inputs = [s.distinct(2 * s.n, WIDTH), s.small(2 * s.n, WIDTH)]
    return Sharded(
        lambda x, step: jnp.roll(x, 3, 0) + step, inputs, X, X, lambda x, step: np.roll(x, 3, 0) + step
    )


@check("donate", donate=(0, 1))
def donation_swapped(s: Fixture) -> Sharded:
    """two donated inputs each become the other's result"""
    inputs = [s.distinct(2 * s.n, WIDTH), -s.distinct(2 * s.n, WIDTH)]
    return Sharded(
        lambda a, b: (jnp.flip(b, 0), jnp.flip(a, 0)), inputs, X, X, lambda a, b: (b[::-1], a[::-1])
    )
