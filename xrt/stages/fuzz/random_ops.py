"""The operations of random programs, each in JAX and in NumPy. All are exact on small whole numbers."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.runtime.data import resized
from xrt.runtime.shardings import Shape

LARGEST = 30  # With at most 2**14 terms, a sum of products then stays below 2**24.


@dataclass(frozen=True)
class Step:
    """Both functions take the latest value, then the others."""

    text: str
    in_jax: Callable[..., Any]
    in_numpy: Callable[..., Any]
    others: Sequence[Shape] = ()


@dataclass(frozen=True)
class Dice:
    random: random.Random
    mesh: Mesh

    def spec(self, rank: int, shape: Shape | None = None) -> PartitionSpec:
        """With a shape, one that divides it."""
        parts: list[tuple[str, ...]] = [()] * rank
        for name in self.random.sample(self.mesh.axis_names, len(self.mesh.axis_names)):
            at = self.random.randrange(rank)
            fits = shape is None or shape[at] % self.shards((*parts[at], name)) == 0
            if fits and self.random.random() < 0.85:
                parts[at] += (name,)
        return PartitionSpec(*(part or None for part in parts))

    def shards(self, part: Any) -> int:
        return math.prod(self.mesh.shape[name] for name in ([part] if isinstance(part, str) else part or ()))

    def size(self) -> int:
        """Mostly one that some mesh axes divide."""
        names = [name for name in self.mesh.axis_names if self.random.random() < 0.6]
        return self.random.randint(1, 3) * self.shards(names) + (self.random.random() < 0.15)

    def axis(self, shape: Shape) -> int:
        return self.random.randrange(len(shape))


def _both(text: str, function: Callable[..., Any], *others: Shape) -> Step:
    """For what the two libraries spell alike. The function takes the library first."""
    return Step(text, lambda *arrays: function(jnp, *arrays), lambda *arrays: function(np, *arrays), others)


def elementwise(dice: Dice, shape: Shape) -> Step:
    name = dice.random.choice(["add", "subtract", "multiply", "maximum", "minimum"])
    other = resized(shape, dice.axis(shape), 1) if dice.random.random() < 0.3 else shape
    return _both(name, lambda xp, x, y: getattr(xp, name)(x, y), other)


def where(dice: Dice, shape: Shape) -> Step:
    return _both("where", lambda xp, x, y: xp.where(y > 0, x, y - x), shape)


def transpose(dice: Dice, shape: Shape) -> Step:
    order = dice.random.sample(range(len(shape)), len(shape))
    return _both(f"transpose{order}", lambda xp, x: xp.transpose(x, order))


def reshape(dice: Dice, shape: Shape) -> Step:
    size = math.prod(shape)
    rows = dice.random.choice([rows for rows in range(1, math.isqrt(size) + 1) if size % rows == 0])
    new = dice.random.sample([rows, size // rows], 2)
    return _both(f"reshape{new}", lambda xp, x: xp.reshape(x, new))


def along_axis(dice: Dice, shape: Shape) -> Step:
    name, axis = dice.random.choice(["flip", "cumsum", "sort"]), dice.axis(shape)
    return _both(f"{name}(axis={axis})", lambda xp, x: getattr(xp, name)(x, axis=axis))


def reduce(dice: Dice, shape: Shape) -> Step:
    name, axis = dice.random.choice(["sum", "max", "min"]), dice.axis(shape)
    return _both(f"x - {name}(axis={axis})", lambda xp, x: x - getattr(xp, name)(x, axis=axis, keepdims=True))


def roll(dice: Dice, shape: Shape) -> Step:
    axis = dice.axis(shape)
    shift = dice.random.randint(-shape[axis], shape[axis])
    return _both(f"roll({shift}, axis={axis})", lambda xp, x: xp.roll(x, shift, axis))


def cut(dice: Dice, shape: Shape) -> Step:
    axis = dice.axis(shape)
    start = dice.random.randrange(-(-shape[axis] // 2))
    span = slice(start, dice.random.randint(shape[axis] // 2 + 1, shape[axis]), dice.random.randint(1, 3))
    index = (slice(None),) * axis + (span,)
    return _both(f"slice({span.start}:{span.stop}:{span.step}, axis={axis})", lambda xp, x: x[index])


def pad(dice: Dice, shape: Shape) -> Step:
    widths = [(dice.random.randint(0, 3), dice.random.randint(0, 3)) for _ in shape]
    return _both(f"pad{widths}", lambda xp, x: xp.pad(x, widths, constant_values=1))


def concatenate(dice: Dice, shape: Shape) -> Step:
    axis = dice.axis(shape)
    other = resized(shape, axis, dice.size())
    return _both(f"concatenate(axis={axis})", lambda xp, x, y: xp.concatenate([x, y], axis), other)


def matmul(dice: Dice, shape: Shape) -> Step:
    return _both("matmul", lambda xp, x, y: xp.matmul(x, y), (shape[-1], dice.size()))


def gather(dice: Dice, shape: Shape) -> Step:
    axis = dice.axis(shape)

    def take(xp: Any, x: Any, at: Any) -> Any:
        return xp.take(x, at.astype(np.int32) * 37 % shape[axis], axis)

    return _both(f"take(axis={axis})", take, (dice.size(),))


def scatter_add(dice: Dice, shape: Shape) -> Step:
    def rows(at: Any) -> Any:
        return at.astype(np.int32) * 37 % shape[0]

    def in_numpy(x: Any, at: Any, new: Any) -> Any:
        total = x.copy()
        np.add.at(total, rows(at), new)
        return total

    count = dice.size()
    others = [(count,), resized(shape, 0, count)]
    return Step("scatter_add", lambda x, at, new: x.at[rows(at)].add(new), in_numpy, others)


def constrain(dice: Dice, shape: Shape) -> Step:
    """Its layout need not divide."""
    sharding = NamedSharding(dice.mesh, dice.spec(len(shape)))
    return Step(
        f"constrain({sharding.spec})", lambda x: lax.with_sharding_constraint(x, sharding), np.asarray
    )


def collective(dice: Dice, shape: Shape) -> Step:
    """Within shard_map, over one axis of the mesh."""
    name, axis = dice.random.choice(dice.mesh.axis_names), dice.axis(shape)
    count = dice.mesh.shape[name]
    if shape[axis] % count:
        return constrain(dice, shape)
    shift = dice.random.randrange(count)
    ring = [(rank, (rank + shift) % count) for rank in range(count)]
    forms: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "psum": (lambda x: x + lax.psum(x, name), lambda blocks: blocks + blocks.sum(0)),
        "pmax": (lambda x: x - lax.pmax(x, name), lambda blocks: blocks - blocks.max(0)),
        "ppermute": (lambda x: lax.ppermute(x, name, ring), lambda blocks: np.roll(blocks, shift, 0)),
        "all_gather": (lambda x: x - lax.all_gather(x, name)[shift], lambda blocks: blocks - blocks[shift]),
    }
    op, spec = dice.random.choice(list(forms)), PartitionSpec(*[None] * axis, name)
    body, on_blocks = forms[op]
    return Step(
        f"{op}({name}, axis={axis})",
        jax.shard_map(body, mesh=dice.mesh, in_specs=spec, out_specs=spec, check_vma=False),
        lambda x: np.concatenate(on_blocks(np.stack(np.split(x, count, axis))), axis),
    )


def _wrap(xp: Any, x: Any) -> Any:
    return (x.astype(np.int32) % (2 * LARGEST + 1) - LARGEST).astype(x.dtype)


WRAP = _both("wrap", _wrap)
OPS = [
    *(elementwise, where, transpose, reshape, along_axis, along_axis, reduce, roll, cut, pad, concatenate),
    *(matmul, gather, scatter_add, constrain, constrain, collective, collective),
]
