"""Collectives and offsets that can each be made wrong, in ways that one device would not show."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Mutation = tuple[str, str]  # A place in the program, and what is done there.


class Ops:
    """Each call names its place. `offered` collects the mutations that a trace came by."""

    def __init__(self, mutation: Mutation | None, axes: tuple[str, ...], is_stepwise: bool) -> None:
        self._mutation, self._axes, self._is_stepwise = mutation, axes, is_stepwise
        self.offered: dict[Mutation, None] = {}

    def _choose(self, place: str, right: Callable[[], Any], **wrong: Callable[[], Any]) -> Any:
        kinds = [kind for kind in wrong if kind != "wrong_axis" or len(self._axes) > 1]
        self.offered.update(dict.fromkeys((place, kind) for kind in kinds))
        return wrong[self._mutation[1]]() if self._mutation and self._mutation[0] == place else right()

    def _other(self, axis: str) -> str:
        return next(name for name in self._axes if name != axis)

    def _sum(self, x: Any, axis: str) -> Any:
        """On CPU, XLA sums bfloat16 in float32. The stepwise sum rounds at each step, as a ring may."""
        if not self._is_stepwise or x.dtype != jnp.bfloat16:
            return lax.psum(x, axis)
        rounded = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
        parts = lax.all_gather(x if lax.axis_size(axis) == 1 else rounded(x), axis)
        return functools.reduce(lambda total, part: rounded(total + part), parts)

    def psum(self, place: str, x: Any, axis: str = "x") -> Any:
        return self._choose(
            place,
            lambda: self._sum(x, axis),
            dropped=lambda: x,
            doubled=lambda: lax.psum(lax.psum(x, axis), axis),
            swapped=lambda: lax.pmean(x, axis),
            wrong_axis=lambda: lax.psum(x, self._other(axis)),
        )

    def pmean(self, place: str, x: Any, axis: str = "x") -> Any:
        return self._choose(
            place,
            lambda: self._sum(x, axis) / lax.axis_size(axis),
            dropped=lambda: x,
            swapped=lambda: lax.psum(x, axis),
            first_only=lambda: lax.all_gather(x, axis)[0],
            wrong_axis=lambda: lax.pmean(x, self._other(axis)),
        )

    def pmax(self, place: str, x: Any, axis: str = "x") -> Any:
        x = lax.stop_gradient(x)
        return self._choose(
            place,
            lambda: lax.pmax(x, axis),
            dropped=lambda: x,
            wrong_axis=lambda: lax.pmax(x, self._other(axis)),
        )

    def all_gather(self, place: str, x: Any, axis: str = "x") -> Any:
        def right() -> Any:
            return lax.all_gather(x, axis, tiled=True)

        return self._choose(
            place,
            right,
            dropped=lambda: jnp.concatenate([x] * lax.axis_size(axis)),
            shifted=lambda: jnp.roll(right(), len(x), 0),
        )

    def psum_scatter(self, place: str, x: Any, axis: str = "x") -> Any:
        count = lax.axis_size(axis)
        rows = len(x) // count
        return self._choose(
            place,
            lambda: lax.psum_scatter(x, axis, tiled=True),
            dropped=lambda: lax.dynamic_slice_in_dim(x, rows * lax.axis_index(axis), rows),
            doubled=lambda: lax.psum_scatter(lax.psum(x, axis), axis, tiled=True),
            shifted=lambda: lax.psum_scatter(jnp.roll(x, rows, 0), axis, tiled=True),
        )

    def all_to_all(self, place: str, x: Any, split: int, concat: int, axis: str = "x") -> Any:
        count = lax.axis_size(axis)

        def right(x: Any) -> Any:
            return lax.all_to_all(x, axis, split, concat, tiled=True)

        return self._choose(
            place,
            lambda: right(x),
            dropped=lambda: jnp.concatenate(jnp.split(x, count, split), concat),
            shifted=lambda: right(jnp.roll(x, x.shape[split] // count, split)),
        )

    def pass_on(self, place: str, x: Any, step: int = 1, axis: str = "x") -> Any:
        count = lax.axis_size(axis)

        def by(step: int) -> Any:
            return lax.ppermute(x, axis, [(at, (at + step) % count) for at in range(count)])

        backwards = {"swapped": lambda: by(-step)} if count != 2 else {}
        return self._choose(
            place, lambda: by(step), dropped=lambda: x, doubled=lambda: by(2 * step), **backwards
        )

    def offset(self, place: str, length: int, axis: str = "x") -> Any:
        """Where this device's shard begins."""
        index = lax.axis_index(axis)
        return self._choose(
            place,
            lambda: index * length,
            dropped=lambda: index * 0,
            off_by_one=lambda: index * length - (index > 0),
            shifted=lambda: (index + 1) % lax.axis_size(axis) * length,
        )

    def each(self, combine: Callable[[str, Any], Any], tree: dict[str, Any]) -> dict[str, Any]:
        """So that one leaf alone can be wrong."""
        return jax.tree.map_with_path(lambda path, leaf: combine(jax.tree_util.keystr(path), leaf), tree)
