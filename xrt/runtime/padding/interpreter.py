"""Evaluates a jaxpr of symbolic length on padded arrays, as XLA's dynamic padder does a module."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

from xrt.runtime import unstable
from xrt.runtime.padding import arithmetic, blocks, indexing, shaping, shards
from xrt.runtime.padding.blocks import Ragged
from xrt.runtime.padding.sizes import NoRule, Sizes, bind, fitted, positions, require, taken, varying
from xrt.runtime.sources import callee_of, has_stale_lines

_RULES = arithmetic.RULES | shaping.RULES | indexing.RULES | shards.RULES


def evaluate(sizes: Sizes, closed: Any, operands: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, operands, strict=True))
    block_sizes: set[Any] = set()

    def read(var: Any) -> Any:
        value = var.val if isinstance(var, Literal) else values[var]
        is_plain = isinstance(value, int | float | complex) and var.aval.dtype != jax.dtypes.float0
        return jnp.asarray(value, var.aval.dtype) if is_plain else value

    for eqn in jaxpr.eqns:
        try:
            _follow_block_sizes(sizes, eqn, block_sizes)
            values.update(zip(eqn.outvars, _apply(sizes, eqn, list(map(read, eqn.invars))), strict=True))
        except NoRule as missing:
            missing.op, missing.site = missing.op or eqn.primitive.name, missing.site or eqn
            raise
    return list(map(read, jaxpr.outvars))


def _follow_block_sizes(sizes: Sizes, eqn: Any, found: set[Any]) -> None:
    """A size that was rounded up can give a position, but a mean over it would count the padding."""
    inputs = [var in found for var in eqn.invars if not isinstance(var, Literal)]
    if any(inputs):
        require(not any(jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in eqn.outvars))
    if (
        all(inputs)
        if inputs
        else eqn.primitive.name == "dim_as_value" and not sizes.is_whole(eqn.params["dim"])
    ):
        found.update(eqn.outvars)


def _is_symbolic(eqn: Any) -> bool:
    shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
    inner = (item for jaxpr in jaxprs_in_params(eqn.params) for item in jaxpr.eqns)
    return bool(varying(jax.tree.leaves([shapes, eqn.params]))) or any(map(_is_symbolic, inner))


def _apply(sizes: Sizes, eqn: Any, operands: list[Any]) -> list[Any]:
    name, mesh = eqn.primitive.name, jax.sharding.get_abstract_mesh()
    is_ragged = blocks.applies(sizes, eqn, operands)
    is_fixed = not is_ragged and not _is_symbolic(eqn)
    # Within a shard, or off explicit axes, the types in the trace are not those of the arrays here.
    is_retyped = bool(mesh.manual_axes) or sizes.symbolic.is_explicit
    if name in shards.PLACEMENTS and (is_retyped or not is_fixed):
        if name != "sharding_constraint" or is_retyped or is_ragged:
            return operands
        return [bind(eqn, *operands, sharding=eqn.params["sharding"])]
    if is_fixed and not is_retyped:
        results = bind(eqn, *operands, **eqn.params)
    elif name in _NESTING:
        require(name in (*arithmetic.CALLS, "scan") or not is_ragged)
        return list(_NESTING[name](sizes, eqn, *operands))
    elif is_fixed and name not in shards.RULES:
        results = bind(eqn, *operands)
    else:
        require(is_ragged or name in _RULES)
        try:
            results = (blocks.rule if is_ragged else _RULES[name])(sizes, eqn, *operands)
        except (TypeError, ValueError, NotImplementedError) as error:  # Such as a mask on random keys.
            raise NoRule(f": {error}") from error
    listed = results if eqn.primitive.multiple_results else [results]
    return [
        result if is_fixed or isinstance(result, Ragged) else fitted(result, sizes.shape(var.aval.shape))
        for result, var in zip(listed, eqn.outvars, strict=True)
    ]


def _call(sizes: Sizes, eqn: Any, *operands: Any) -> list[Any]:
    callee = callee_of(eqn)
    if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
        operands = lax.optimization_barrier(operands)  # Or XLA would undo the rematerialization.
    try:
        return evaluate(sizes, callee, operands)
    except NoRule as missing:
        if has_stale_lines(callee):
            missing.site = None
        raise


def _plain(values: list[Any]) -> list[Any]:
    require(not any(isinstance(value, Ragged) for value in values))
    return values


def _require_no_refs(eqn: Any) -> None:
    """A loop discards the results of a step in the padding, but could not undo a write."""
    require(not any(isinstance(var.aval, jax.ref.AbstractRef) for var in eqn.invars))


def _cond(sizes: Sizes, eqn: Any, index: Any, *operands: Any) -> Any:
    def branch(jaxpr: Any) -> list[Any]:
        return _plain(evaluate(sizes, jaxpr, operands))

    return lax.switch(index, [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]])


def _while(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    test, body, first = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], eqn.params["cond_nconsts"]
    last = first + eqn.params["body_nconsts"]
    if shape := test.out_avals[0].shape:
        _require_no_refs(eqn)

    def goes_on(state: list[Any]) -> Any:
        """Under `vmap` each row has its own answer, and the padding must not keep the loop going."""
        return sizes.filled(
            evaluate(sizes, test, [*operands[:first], *state])[0], shape, range(len(shape)), 0
        )

    def step(state: list[Any]) -> list[Any]:
        new = _plain(evaluate(sizes, body, [*operands[first:last], *state]))
        return _chosen(goes_on(state), new, state) if shape else new

    return lax.while_loop(lambda state: jnp.any(goes_on(state)), step, list(operands[last:]))


def _chosen(is_new: Any, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    return [
        lax.select(lax.broadcast_in_dim(is_new, np.shape(one), range(is_new.ndim)), one, other)
        for one, other in zip(new, old, strict=True)
    ]


def _scan(sizes: Sizes, eqn: Any, *operands: Any) -> list[Any]:
    """Every device takes every padded step, since a step may hold a collective."""
    constant, carried = unstable.scan_counts(eqn.params)
    length, rows = eqn.params["length"], operands[constant + carried :]
    count = sizes.extent(length)
    if varying([length]):
        _require_no_refs(eqn)

    def step(carry: list[Any], at: Any) -> tuple[list[Any], list[Any]]:
        # A step in the padding reads the last row again, since a loop on garbage might not end.
        row = jax.tree.map(lambda x: taken(x, jnp.minimum(at, count - 1), 0), rows)
        results = evaluate(sizes, eqn.params["jaxpr"], [*operands[:constant], *carry, *row])
        new = _plain(results[:carried])
        return _chosen(at < count, new, carry) if varying([length]) else new, results[carried:]

    start, steps = _plain(list(operands[constant : constant + carried])), jnp.arange(sizes.padded(length))
    carry, stacked = lax.scan(step, start, steps, reverse=eqn.params["reverse"], unroll=eqn.params["unroll"])
    if sizes.counts_blocks(length):
        for at, value in enumerate(stacked):
            each = value if isinstance(value, Ragged) else Ragged(value, True)
            is_data = positions(len(steps), 0, each.array.ndim) < count
            stacked[at] = replace(each, is_data=is_data & each.is_data)
    return [*carry, *stacked]


def _shard_map(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    return shards.shard_map(lambda *arguments: _plain(evaluate(*arguments)), sizes, eqn, *operands)


_NESTING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(arithmetic.CALLS, _call),
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "shard_map": _shard_map,
}
