"""Repeats a collective inside its program, so that a sample shows the link and not Python."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from xrt.harness.audit import Intent
from xrt.harness.patterns import Pattern
from xrt.harness.stage import Planned
from xrt.results import fabrics

_MIB = 2**20
# The bytes that a sample aims to move, and the most repeats: some tens of milliseconds on each fabric.
_BUDGETS = {
    fabrics.CHIP: (4096 * _MIB, 2048),
    fabrics.ICI: (4096 * _MIB, 2048),
    fabrics.DCN: (256 * _MIB, 64),
    fabrics.RAM: (16 * _MIB, 128),
    fabrics.TCP: (2 * _MIB, 16),
}
# A loop ends with a copy of its result, which fewer repeats would not spread thinly enough.
_FEWEST = 8


def auto_repeats(size_bytes: int, fabric: str) -> int:
    budget, most = _BUDGETS[fabric]
    repeats = min(most, budget // size_bytes)
    return repeats if repeats >= _FEWEST else 1


def repeated(pattern: Pattern, collective: Callable[[jax.Array], jax.Array], intent: Intent) -> Planned:
    def step(_: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # The input seems to depend on the last result, so the compiler can neither hoist nor merge repeats.
        block, _ = lax.optimization_barrier(carried)
        return block, collective(block)

    def loop(block: jax.Array) -> jax.Array:
        blank = jnp.zeros(pattern.output_block.shape, pattern.output_block.dtype)
        result: jax.Array = lax.fori_loop(0, intent.repeats, step, (block, blank))[1]
        return result

    return Planned(
        pattern.on_each_block(loop if intent.repeats > 1 else collective, *pattern.input_specs), intent
    )
