"""A function's graph as a JAX function in which every inexact op is moved as its rounding might move it.

The directions follow from a salt and each element's position. So two runs with one salt and opposite
amplitudes are mirror images, wherever the function is smooth.
"""

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt.graph import equations
from xrt.graph.nodes import Graph, Node, Value
from xrt.runtime import unstable
from xrt.runtime.shardings import Shape
from xrt.sharded import flow
from xrt.sharded.inputs.dtypes import epsilon, is_inexact
from xrt.sharded.primitives import BOUNDED, PRODUCTS
from xrt.sharded.rounding import Model, Rounding

# What a perturbed function takes before its inputs: the salt, the amplitude, and whether casts count.
DIALS = tuple(jax.ShapeDtypeStruct((), dtype) for dtype in (np.uint32, np.float32, np.bool_))
_ODD = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)
_WORD = 32
_MASK_STEP = 8  # A value whose neighbours are this far away absorbs a logit, as a mask of -1e9 does.
_PERTURBED_TURNS = 1024  # A loop that waits to converge might otherwise never end.
Local = Callable[..., Sequence[Any]]  # The body of a `shard_map`, which takes the dials first.
Values = MutableMapping[Value, Any]


class Meshes:
    """Runs a graph on the meshes that it was traced for."""

    def bind(self, eqn: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        return equations.bind(eqn.replace(params=params), operands)

    def shard_map(
        self, local: Local, params: dict[str, Any], dials: Sequence[Any], operands: Sequence[Any]
    ) -> Sequence[Any]:
        mapped: Local = jax.shard_map(
            local,
            mesh=params["mesh"],
            in_specs=(*[jax.P()] * len(dials), *params["in_specs"]),
            out_specs=params["out_specs"],
            axis_names=unstable.manual_axes(params),
            check_vma=params["check_vma"],
        )
        return mapped(*dials, *operands)


def perturbed(graph: Graph, model: Model, meshes: Meshes) -> Callable[..., list[Any]]:
    def function(salt: Any, amplitude: Any, casts_count: Any, *inputs: Any) -> list[Any]:
        interpreter = _Interpreter(model, meshes, itertools.count(1), _hashed(salt), amplitude, casts_count)
        return interpreter.run(graph, inputs, {}, salt)

    return function


def _hashed(word: Any) -> Any:
    """MurmurHash3's finaliser."""
    for shift, odd in ((16, _ODD[1]), (13, _ODD[2])):
        word = lax.mul(lax.bitwise_xor(word, lax.shift_right_logical(word, np.uint32(shift))), np.uint32(odd))
    return lax.bitwise_xor(word, lax.shift_right_logical(word, np.uint32(16)))


class _Coins:
    """One word for each element serves 32 ops of its shape, which keeps the program short."""

    def __init__(self, salt: Any, numbers: Iterator[int]) -> None:
        self._salt, self._numbers = salt, numbers
        self._words: dict[Shape, tuple[Any, int]] = {}

    def salt(self) -> Any:
        return lax.add(self._salt, np.uint32(next(self._numbers) * _ODD[2] % 2**_WORD))

    def toss(self, shape: Shape) -> tuple[Any, Any]:
        """Words, and the bit of them to look at."""
        words, used = self._words.get(shape, (None, _WORD))
        if used == _WORD:
            words, used = self.salt(), 0
            for axis in (axis for axis, size in enumerate(shape) if size > 1):
                places = lax.broadcasted_iota(np.uint32, shape, axis)
                words = lax.add(lax.mul(words, np.uint32(_ODD[0])), places)
            words = _hashed(words)
        self._words[shape] = words, used + 1
        return words, np.uint32(1 << used)


def _wide(values: Any) -> Any:
    return values.astype(np.float32) if epsilon(values.dtype) > epsilon(np.dtype(np.float32)) else values


@functools.partial(jax.jit, static_argnames="dtype")
def _moved(values: Any, words: Any, bit: Any, size: Any, salt: Any, dtype: np.dtype[Any]) -> Any:
    """`dtype` is the one that they are rounded to. With a `salt`, equal masks move alike, and stay equal."""
    wide, info = _wide(values), jnp.finfo(dtype)
    is_up, scale = words & bit == 0, wide
    if salt is not None and wide.dtype.kind == "f":
        bits = lax.bitcast_convert_type(wide.astype(np.float32), np.uint32)
        by_value = bits * (salt | 1) < np.uint32(2**31)
        is_up = jnp.where(abs(wide) > _MASK_STEP / float(info.eps), by_value, is_up)
    if info.tiny > np.finfo(np.float32).tiny:  # Below its least normal number, float16 has steps of one size.
        scale = jnp.maximum(abs(wide), float(info.tiny))
    moved = wide + scale * jnp.where(is_up, size, -size)
    # A mask such as `finfo.min` must not overflow.
    return jnp.where(abs(wide) < float(info.max) / 2, moved, wide).astype(values.dtype)


@jax.jit
def _unless_by_one(left: Any, right: Any, product: Any, moved: Any) -> Any:
    """A product with 1 or -1 is exact. The gradient of a saturated tanh counts on that, in `g + g * tanh`."""
    return jnp.where((abs(left) == 1) | (abs(right) == 1), product, moved)


@dataclass
class _Interpreter:
    model: Model
    meshes: Meshes
    numbers: Iterator[int]
    salt: Any  # Of the whole run. Loops and blocks derive their own from it.
    amplitude: Any
    casts_count: Any

    def run(self, graph: Graph, inputs: Sequence[Any], outer: Values, salt: Any) -> list[Any]:
        values: Values = ChainMap(dict(zip(graph.inputs, inputs, strict=True)), outer)
        coins = _Coins(salt, self.numbers)

        def read(value: Value) -> Any:
            if not value.is_constant:
                return values[value]
            is_plain = isinstance(value.aval.dtype, np.dtype)
            return np.asarray(value.constant, value.aval.dtype) if is_plain else value.constant

        for node in (node for node in graph.nodes if node.op not in equations.DEBUGGING):
            operands = list(map(read, node.inputs))
            if node.blocks:
                results = self._opened(node, operands, values, coins.salt())
            elif rounding := self.model.of.get(node):
                results = self._rounded(node, rounding, operands, coins)
            else:
                results = self.meshes.bind(node.eqn, operands, node.eqn.params)
            values.update(zip(node.outputs, results, strict=True))
        return list(map(read, graph.outputs))

    def _move(
        self, values: Any, size: Any, toss: Callable[[], Any], dtype: np.dtype[Any], salt: Any = None
    ) -> Any:
        scaled = self.amplitude * size
        values = _moved(values, *toss(), scaled, salt, dtype)
        return _moved(values, *toss(), scaled * 1j, salt, dtype) if dtype.kind == "c" else values

    def _rounded(self, node: Node, rounding: Rounding, operands: list[Any], coins: _Coins) -> list[Any]:
        params = node.eqn.params
        floats = [at for at, value in enumerate(node.inputs) if is_inexact(flow.dtype_of(value))]
        if node.op in PRODUCTS and len(floats) == 2:  # They accumulate in float32, and so must their noise.
            operands[:2] = map(_wide, operands[:2])
            params = {**params, "preferred_element_type": jnp.result_type(*operands[:2])}
            for at in floats if rounding.operands_as_bfloat16 else ():
                short = lax.reduce_precision(operands[at], exponent_bits=8, mantissa_bits=7)
                operands[at] = jnp.where(self.amplitude == 0, operands[at], short)
            floats = [min(floats, key=lambda at: flow.elements(node.inputs[at]))]
        if rounding.terms:
            size: Any = rounding.terms
            if rounding.narrowed_terms:
                size = jnp.where(self.casts_count, rounding.narrowed_terms, size)
            for at in floats:
                toss = functools.partial(coins.toss, operands[at].shape)
                operands[at] = self._move(operands[at], size, toss, operands[at].dtype)
        results = self.meshes.bind(node.eqn, operands, params)
        if rounding.drifts:
            results = [self._drifted(node, operands, results[0], coins)]
        if node.op == "mul" and not any(value.is_constant for value in node.inputs):
            moved = self._result(node, rounding, results[0], flow.dtype_of(node.outputs[0]), coins)
            return [_unless_by_one(*operands, results[0], moved)]
        if node.op in BOUNDED and (dtype := flow.dtype_of(node.outputs[0])).kind != "c":
            moved = jnp.clip(self._result(node, rounding, results[0], dtype, coins), -1, 1)
            if rounding.moves_when_saturated:
                return [moved]
            moves = abs(results[0]) < 1
            if rounding.may_saturate_later:  # We assume that it has saturated at twice the argument.
                moves |= abs(self.meshes.bind(node.eqn, [operands[0] / 2], params)[0]) < 1
            return [jnp.where(moves, moved, results[0])]
        return [
            self._result(node, rounding, result, flow.dtype_of(value), coins)
            if is_inexact(flow.dtype_of(value))
            else result
            for result, value in zip(results, node.outputs, strict=True)
        ]

    def _drifted(self, node: Node, operands: list[Any], total: Any, coins: _Coins) -> Any:
        """Moves it by its own distance from the sum in float32, and by that of the other elements."""

        def summed(change: Callable[[Any], Any]) -> Any:
            wide, params = (
                [change(_wide(at)) if is_inexact(at.dtype) else at for at in operands],
                node.eqn.params,
            )
            if node.op.startswith("scatter"):  # Its parameters hold the addition, in the narrow dtype.
                scatter: Any = lax.scatter_sub if node.op == "scatter-sub" else lax.scatter_add
                return scatter(*wide, params["dimension_numbers"], mode=params["mode"])
            return self.meshes.bind(node.eqn, wide, params)[0]

        def either_way(values: Any, shape: Shape) -> Any:
            words, bit = coins.toss(shape)
            return jnp.where(words & bit == 0, values, -values)

        sizes = jnp.nan_to_num(abs(summed(abs)), posinf=0)
        drift = jnp.nan_to_num(_wide(total) - summed(lambda at: at), posinf=0, neginf=0)
        shares = jnp.where(sizes > 0, drift / sizes, 0)
        usual = sizes * jnp.sqrt(jnp.square(shares).sum() / jnp.maximum(1, (sizes > 0).sum()))
        moved = _wide(total) + self.amplitude * (either_way(drift, ()) + either_way(usual, total.shape))
        return moved.astype(total.dtype)

    def _result(
        self, node: Node, rounding: Rounding, result: Any, dtype: np.dtype[Any], coins: _Coins
    ) -> Any:
        moved = self._move(result, rounding.result, lambda: coins.toss(result.shape), dtype, self.salt)
        if rounding.bias:
            moved = self._move(moved, rounding.bias, lambda: coins.toss(()), dtype)
        if rounding.is_exact_on_whole_numbers:
            is_exact = abs(_wide(result)) < 2 / epsilon(dtype)
            is_exact &= result == jnp.floor(result) if node.op == "div" else True
            moved = jnp.where(is_exact, result, moved)
        return moved.astype(dtype)

    def _opened(self, node: Node, operands: list[Any], outer: Values, salt: Any) -> Any:
        params, body = node.eqn.params, node.blocks[-1]

        def run(block: Graph, inputs: Sequence[Any], salt: Any) -> list[Any]:
            return self.run(block, inputs, outer, salt)

        def onward(salt: Any) -> Any:
            """Each turn of a loop rounds in its own way."""
            return _hashed(salt + np.uint32(1))

        if node.op == "cond":
            branches = [lambda block=block: run(block, [], salt) for block in node.blocks]
            return lax.switch(operands[0], branches)
        if node.op == "while":

            def in_turn(block: Graph, turns: Any, state: Sequence[Any]) -> list[Any]:
                amplitude = jnp.where(turns < _PERTURBED_TURNS, self.amplitude, 0)
                return replace(self, amplitude=amplitude).run(block, state, outer, onward(salt + turns))

            return lax.while_loop(
                lambda at: in_turn(node.blocks[0], *at)[0],
                lambda at: (at[0] + 1, in_turn(body, *at)),
                (np.uint32(0), operands),
            )[1]
        if node.op == "scan":
            carried = unstable.scan_counts(params)[1]

            def turn(state: Any, sliced: Any) -> Any:
                results = run(body, [*state[1], *sliced], state[0])
                return (onward(state[0]), results[:carried]), results[carried:]

            start, length, reverse = (salt, operands[:carried]), params["length"], params["reverse"]
            (_, final), stacked = lax.scan(turn, start, operands[carried:], length, reverse)
            return [*final, *stacked]

        def local(own: Any, whole: Any, amplitude: Any, casts_count: Any, *shards: Any) -> tuple[Any, ...]:
            inner = replace(self, salt=whole, amplitude=amplitude, casts_count=casts_count)
            return tuple(inner.run(body, shards, {}, own))

        dials = salt, self.salt, self.amplitude, self.casts_count
        return self.meshes.shard_map(local, params, dials, operands)
