"""Copies a jaxpr into a graph. Calls are inlined, and control flow is opened where the host must steer it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun

from xrt.graph.markers import op_name
from xrt.graph.nodes import Graph, Node, Value
from xrt.runtime import unstable
from xrt.runtime.sources import callee_of, has_stale_lines

# Inlining drops custom derivative rules, which is why a function is differentiated first.
_CALLS = (
    *("jit", "closed_call", "eval_jaxpr", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)
CONTROL = ("scan", "while", "cond")
Opens = Callable[[Any], bool]


def import_jaxpr(jaxpr: Any, inputs: list[Value], opens: Opens) -> Graph:
    """Nodes that have neither effects nor readers are left out, as `jax.jit` would leave them.

    `opens` is asked about control flow, `shard_map` and `custom_partitioning`, which are otherwise one node.
    """
    return _block(jaxpr, [], inputs, opens, None)


def _block(jaxpr: Any, outer: Sequence[Value], inputs: list[Value], opens: Opens, origin: Any) -> Graph:
    importer = _Importer(opens)
    outputs = importer.inline(jaxpr, [*outer, *inputs], origin)
    live, kept = set(outputs), []
    for node in reversed(importer.nodes):
        if node.has_effects or live.intersection(node.outputs):
            live.update(node.reads)
            kept.append(node)
    return Graph(inputs, kept[::-1], outputs)


class _Importer:
    def __init__(self, opens: Opens) -> None:
        self.nodes: list[Node] = []
        self._opens = opens

    def inline(self, closed: Any, operands: Sequence[Value], origin: Any) -> list[Value]:
        """`origin`, if given, is the call whose source line stands for all the inlined equations."""
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = {var: Value(var.aval, const) for var, const in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(var: Any) -> Value:
            if getattr(var.aval, "dtype", None) == jax.dtypes.float0:  # The gradient of an integer.
                return Value(var.aval, np.zeros(var.aval.shape, jax.dtypes.float0))
            return Value(var.aval, var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._add(eqn, list(map(read, eqn.invars)), origin), strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, eqn: Any, operands: list[Value], origin: Any) -> list[Value]:
        op = eqn.primitive.name
        if op in _CALLS or (op == "custom_partitioning" and self._opens(eqn)):
            callee = callee_of(eqn)
            return self.inline(callee, operands, (origin or eqn) if has_stale_lines(callee) else None)
        outputs = [Value(var.aval, name=f"the result of {op_name(eqn)}") for var in eqn.outvars]
        blocks: list[Graph] = []
        if op in (*CONTROL, "shard_map") and self._opens(eqn):
            if plain := _rewritten(eqn):
                traced = jax.make_jaxpr(plain)(*(value.aval for value in operands))
                return self.inline(traced, operands, origin or eqn)
            operands, blocks = self._opened(eqn, operands, origin)
        self.nodes.append(Node(eqn, operands, outputs, origin or eqn, blocks))
        return outputs

    def _opened(self, eqn: Any, operands: list[Value], origin: Any) -> tuple[list[Value], list[Graph]]:
        params, op = eqn.params, eqn.primitive.name
        block = functools.partial(_block, opens=self._opens, origin=origin)

        def own(jaxpr: Any, outer: int) -> list[Value]:
            return [Value(aval, name=f"an operand of {op}") for aval in jaxpr.in_avals[outer:]]

        if op == "shard_map":
            body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
            return operands, [block(params["jaxpr"], [], [Value(var.aval) for var in body.invars])]
        if op == "cond":
            return operands[:1], [block(branch, operands[1:], []) for branch in params["branches"]]
        if op == "scan":
            consts, body = unstable.scan_counts(params)[0], params["jaxpr"]
            return operands[consts:], [block(body, operands[:consts], own(body, consts))]
        test_end, body = params["cond_nconsts"], params["body_jaxpr"]
        body_end = test_end + params["body_nconsts"]
        state = own(body, params["body_nconsts"])
        return operands[body_end:], [
            block(params["cond_jaxpr"], operands[:test_end], state),
            block(body, operands[test_end:body_end], state),
        ]


def _rewritten(eqn: Any) -> Callable[..., Any] | None:
    """A simpler equivalent of a scan of length 0, or of a while whose predicate `vmap` has batched."""
    params = eqn.params
    if eqn.primitive.name == "scan" and not params["length"]:
        consts, carried = unstable.scan_counts(params)
        stacked = [var.aval for var in eqn.outvars[carried:]]
        return lambda *given: [*given[consts:][:carried], *(jnp.zeros(at.shape, at.dtype) for at in stacked)]
    if eqn.primitive.name != "while" or not params["cond_jaxpr"].out_avals[0].shape:
        return None
    test_end = params["cond_nconsts"]
    body_end = test_end + params["body_nconsts"]

    def loop(*given: Any) -> Any:
        def test(state: Any) -> Any:
            return jaxpr_as_fun(params["cond_jaxpr"])(*given[:test_end], *state)[0]

        def body(state: Any) -> Any:
            active, stepped = (
                test(state),
                jaxpr_as_fun(params["body_jaxpr"])(*given[test_end:body_end], *state),
            )
            return [
                lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)
                for new, old in zip(stepped, state, strict=True)
            ]

        return lax.while_loop(lambda state: test(state).any(), body, list(given[body_end:]))

    return loop
