"""Finds the one trace that serves every length, and makes a function of padded arrays from it."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xrt.runtime.padding import interpreter
from xrt.runtime.padding.blocks import array_of
from xrt.runtime.padding.sizes import NoRule, Sizes, Symbolic, Window, fitted, value_of
from xrt.runtime.padding.tracing import BoundedFunction, as_typed, described, placed
from xrt.runtime.shardings import Shape
from xrt.runtime.sources import source_of


@dataclass(frozen=True)
class Padder:
    function: BoundedFunction
    symbolic: Symbolic
    jaxpr: Any
    smallest_bucket: int
    windows: set[Window] = field(default_factory=set)

    @property
    def least(self) -> int:
        return self.symbolic.least

    def stands_in(self, length: int) -> bool:
        """Whether the trace serves a length below its least, at which the function cannot be traced.

        What is missing then counts for nothing, but a slice would show it. One element is let through, since
        a function has to index an empty array before it can choose another value.
        """
        short = [item for item in self.windows if item.part > max(self.symbolic.whole(item.size, length), 1)]
        if self.function.reads_length(self.smallest_bucket):
            return all(item.has_identity for item in short)
        return not short and length > self.least - self.symbolic.multiple

    def output_shapes(self, length: int) -> list[Shape]:
        def size(dimension: Any) -> int:
            whole = self.symbolic.whole(dimension, length)
            return int(value_of(dimension, -(-length // self.symbolic.multiple)) if whole is None else whole)

        return [tuple(map(size, aval.shape)) for aval in self.jaxpr.out_avals]

    def at(self, bucket: int) -> Callable[..., list[Any]]:
        wanted = self.function.traced(bucket).out_avals

        def padded(*arguments: Any) -> list[Any]:
            sizes = Sizes(self.symbolic, bucket, arguments[-1], self.windows)
            operands = list(arguments)
            for at, axis in self.function.axes.items():
                # The padding of another program's output holds whatever that program computed there.
                shape = self.jaxpr.in_avals[at].shape
                operands[at] = sizes.filled(fitted(operands[at], sizes.shape(shape)), shape, [axis], 0)
            outputs = map(array_of, interpreter.evaluate(sizes, self.jaxpr, operands))
            return [fitted(output, aval.shape) for output, aval in zip(outputs, wanted, strict=True)]

        run = as_typed(padded, wanted, *self.jaxpr.in_avals)
        # The trace takes the length to be at least 1, and sometimes 2. Shorter ones have their own branch.
        for length in range(min(self.least, 2)) if bucket == self.smallest_bucket else ():
            if not self.function.error_at(length) and _ranks(self.function.traced(length)) == _ranks(
                self.jaxpr
            ):
                run = _branched(length, self.function.cut_to(length, bucket), run, wanted)
        return run


def _ranks(jaxpr: Any) -> list[int]:
    return [aval.ndim for aval in jaxpr.out_avals]


def _types(avals: Sequence[Any]) -> list[tuple[Any, int]]:
    return [(aval.dtype, aval.ndim) for aval in avals]


def _branched(
    length: int, own: Callable[..., Any], others: Callable[..., Any], wanted: Sequence[Any]
) -> Callable[..., list[Any]]:
    def converted(*arguments: Any) -> list[Any]:
        return [jnp.asarray(output, aval.dtype) for output, aval in zip(own(*arguments), wanted, strict=True)]

    return lambda *arguments: list(lax.cond(arguments[-1] == length, converted, others, *arguments))


def find(function: BoundedFunction, buckets: Sequence[int], bound: int) -> Padder | str:
    """Or says what stands in the way."""
    top = buckets[-1]
    for multiple, least in _assumptions(function, buckets):
        try:
            padder = Padder(function, *function.symbolic(multiple, least, bound), buckets[0])
        except Exception as error:  # The function is the user's, so it may raise anything.
            obstacle = f"it cannot be traced without knowing the length: {described(error)}"
            continue
        if _types(padder.jaxpr.out_avals) != _types(function.traced(top).out_avals):
            return "the types of its outputs depend on the length"
        try:
            jax.eval_shape(padder.at(top), *function.specs(top))
        except NoRule as missing:
            return (
                f"the padding cannot be kept out of {missing.op} {placed(source_of(missing.site))}{missing}"
            )
        return padder
    return obstacle


def _assumptions(function: BoundedFunction, buckets: Sequence[int]) -> Iterator[tuple[int, int]]:
    """What the length may be taken to be a multiple of, and to be at least, from the weakest on."""

    def shortest(multiple: int) -> int:
        lengths = range(multiple, buckets[0] + 1, multiple)
        return lengths[bisect.bisect_left(lengths[:-1], True, key=lambda at: not function.error_at(at))]

    yield 1, 1
    yield 1, max(shortest(1), 2)
    if function.error_at(buckets[-1] - 1):
        common = math.gcd(*buckets)
        for multiple in range(2, common + 1):
            if common % multiple == 0 and not function.error_at(buckets[-1] - multiple or multiple):
                yield multiple, shortest(multiple)
                return  # A larger one would hide what the function does at lengths that it accepts.
