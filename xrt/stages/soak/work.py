"""The work of a soak. An operation makes operands from its keys, and folds every result into its output.

Even operations use numbers so short that nothing depends on the order of a sum, so any sound processor gives
the same bits, and a CPU can be the reference. Odd ones use every bit and mixed exponents, so they round.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt.harness.patterns import mix, precision_for, random_bits
from xrt.harness.samples import Operation
from xrt.topology.group import AXIS

OPERATIONS = 30  # In a round.
# Exponents at which no product or sum overflows, or falls below the normal numbers, which a TPU flushes.
_LOWEST_SCALE, _HIGHEST_SCALE = -40, 20
_FLOAT_BIAS, _FLOAT_FRACTION_BITS = 127, 23
_WORD_BYTES = 4


class OperationKeys(NamedTuple):
    salt: Any
    turns: Any  # How often it does its work. Being data, this changes with no new compilation.
    exponent: Any  # With a float32's bias.
    rounds_off: Any


@dataclass(frozen=True)
class Work:
    kind: Literal["matmul", "vector", "memory", "ppermute", "all_reduce"]
    dtype: str | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.dtype}" if self.dtype else self.kind

    @property
    def is_collective(self) -> bool:
        return self.kind in ("ppermute", "all_reduce")

    def operation(self, side: int, turns: int) -> Operation:
        repeats = OPERATIONS * turns
        if self.kind == "matmul":
            return Operation(self.name, work=2.0 * side**3, work_unit="FLOP", repeats=repeats)
        return Operation(self.name, array_bytes(side), repeats=repeats, collective=self.is_collective)


# A lap is one round of each. They alternate, so that the chips' power draw keeps changing.
LAP = (
    Work("matmul", "bfloat16"),
    Work("vector", "float32"),
    Work("ppermute"),
    Work("matmul", "float32"),
    Work("memory"),
    Work("all_reduce"),
    Work("matmul", "int8"),
    Work("vector", "bfloat16"),
)


def work_of(round_number: int) -> Work:
    return LAP[round_number % len(LAP)]


def side_for(is_tpu: bool) -> int:
    """Of the square arrays. A TPU's must not fit in its VMEM."""
    return 8192 if is_tpu else 256


def array_bytes(side: int) -> int:
    return _WORD_BYTES * side**2


def is_exact(step: int, rounds_alike: bool) -> bool:
    """Step 0 of a round makes its inputs, and the rest are its operations."""
    return not (step % 2 and rounds_alike)


def keys_for(seed: int, round_number: int, turns: int, rounds_alike: bool) -> list[np.ndarray]:
    """Of each step. They are the same on every device."""
    random = np.random.default_rng([seed, round_number])
    salts = random.integers(2**32, size=1 + OPERATIONS)
    exponents = _FLOAT_BIAS + random.integers(_LOWEST_SCALE, _HIGHEST_SCALE, 1 + OPERATIONS, endpoint=True)
    return [
        np.array(OperationKeys(salt, turns, exponent, not is_exact(step, rounds_alike)), np.uint32)
        for step, (salt, exponent) in enumerate(zip(salts, exponents, strict=True))
    ]


def inputs(side: int, keys: jax.Array) -> jax.Array:
    return random_bits((side, side), OperationKeys(*keys).salt)


def digest(words: jax.Array) -> jax.Array:
    """Each word goes through a bijection, so no change to one word can leave the sum as it was."""
    odd = random_bits(words.shape, np.uint32(0)) | 1
    return mix(np.uint32(0), words * odd).sum(dtype=jnp.uint32)[None]


def computation(work: Work, *, is_reference: bool = False) -> Callable[..., jax.Array]:
    """A reference multiplies in float32, in which a CPU is quick, and exact operations give the same bits."""

    def compute(given: jax.Array, words: jax.Array) -> jax.Array:
        keys, dtype = OperationKeys(*given), str(work.dtype)
        if work.kind == "matmul":
            return _matmul(keys, words, dtype, is_reference)
        return _vector(keys, words, dtype) if work.kind == "vector" else _memory(keys, words)

    return compute


def exchange(work: Work, moves: list[tuple[int, int]], devices: int) -> Callable[..., jax.Array]:
    """For one device's block. It knows what it should receive, and counts the values that are not that."""
    wrong = functools.partial(_ppermute, moves) if work.kind == "ppermute" else _all_reduce

    def count(given: jax.Array, words: jax.Array) -> jax.Array:
        keys = OperationKeys(*given)

        def turn(number: jax.Array, ever: jax.Array) -> jax.Array:
            return ever | wrong(devices, keys, mix(keys.salt + number, words))

        ever = lax.fori_loop(np.uint32(0), keys.turns, turn, jnp.zeros(words.shape, bool))
        return jnp.asarray(ever.sum(dtype=jnp.uint32)[None])

    return count


def alarms(*steps: jax.Array) -> jax.Array:
    """Whether another device's inputs differ, whether its results do, and whether any result is not 0."""
    own = jnp.concatenate(steps)
    differs = (lax.all_gather(own, AXIS) != own).any(axis=0)
    return jnp.stack([differs[0], differs[1:].any(), own[1:].any()])


def _matmul(keys: OperationKeys, words: jax.Array, dtype: str, is_reference: bool) -> jax.Array:
    def product(turn: jax.Array) -> jax.Array:
        x = _numbers(keys, mix(keys.salt + turn, words), dtype).astype("float32" if is_reference else dtype)
        sums = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
        result = jnp.dot(x, x, precision=precision_for(x.dtype), preferred_element_type=sums)
        return _bits(result.astype(jnp.float32))

    return _folded(keys, words, product)


def _vector(keys: OperationKeys, words: jax.Array, dtype: str) -> jax.Array:
    def results(turn: jax.Array) -> jax.Array:
        x, y = (_numbers(keys, mix(keys.salt + 2 * turn + at, words), dtype) for at in (0, 1))
        share = x / (abs(x) + abs(y))
        # Processors differ in these, so they count only in the operations that round.
        special = jnp.exp(share) + jnp.tanh(4 * share) + lax.rsqrt(2 + share)
        parts = _bits(x * y), _bits(x + y), jnp.where(keys.rounds_off, _bits(special), 0)
        return functools.reduce(_fold, parts)

    return _folded(keys, words, results)


def _memory(keys: OperationKeys, words: jax.Array) -> jax.Array:
    return _folded(keys, words, lambda turn: words ^ mix(keys.salt, turn))


def _ppermute(moves: list[tuple[int, int]], devices: int, keys: OperationKeys, bits: jax.Array) -> jax.Array:
    """Each sender marks its data, so what comes from the wrong device is wrong too."""
    rank, senders = lax.axis_index(AXIS), np.arange(devices)
    for sender, receiver in moves:
        senders[receiver] = sender
    source = jnp.asarray(senders)[rank]
    received = lax.ppermute(bits ^ mix(keys.salt, rank), AXIS, moves)
    return jnp.asarray((source != rank) & (received != bits ^ mix(keys.salt, source)))


def _all_reduce(devices: int, keys: OperationKeys, bits: jax.Array) -> jax.Array:
    exact = _numbers(keys._replace(rounds_off=np.uint32(0)), bits, "float32")
    total = lax.psum(exact * (1 + lax.axis_index(AXIS) % 3), AXIS)
    return jnp.asarray(total != exact * sum(1 + rank % 3 for rank in range(devices)))


def _numbers(keys: OperationKeys, bits: jax.Array, dtype: str) -> jax.Array:
    """Whole numbers of 8 bits at one scale, or, to round, of 24 bits at 16 scales."""
    signed = lax.bitcast_convert_type(bits, jnp.int32)
    if dtype == "int8":
        return (signed >> 24).astype(dtype)
    whole = signed >> jnp.where(keys.rounds_off, 8, 24)
    exponent = keys.exponent - jnp.where(keys.rounds_off, bits & 15, 0)
    scale = lax.bitcast_convert_type(exponent << _FLOAT_FRACTION_BITS, jnp.float32)
    return (whole.astype(jnp.float32) * scale).astype(dtype)


def _bits(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}").astype(jnp.uint32)


def _fold(so_far: jax.Array, bits: jax.Array) -> jax.Array:
    """With a plain sum, the same wrong top bit would cancel at every other turn."""
    return ((so_far << 1) | (so_far >> 31)) + bits


def _folded(keys: OperationKeys, words: jax.Array, bits_of: Callable[[jax.Array], jax.Array]) -> jax.Array:
    return jnp.asarray(
        lax.fori_loop(np.uint32(0), keys.turns, lambda turn, so_far: _fold(so_far, bits_of(turn)), words)
    )
