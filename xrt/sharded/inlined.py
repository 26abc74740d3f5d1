"""Runs a graph that was traced for one device with no mesh at all. Its collectives then do nothing."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from xrt.graph import equations
from xrt.sharded import primitives
from xrt.sharded.perturbed import Local, Meshes


class Inlined(Meshes):
    abstract_mesh: AbstractMesh | None = None

    def placed(self, arrays: Sequence[Any], specs: Sequence[PartitionSpec]) -> list[Any]:
        return list(arrays)

    def bind(self, eqn: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        op = eqn.primitive.name
        if op in ("sharding_constraint", "reshard"):
            return self.placed(operands, [params["dst_sharding" if op == "reshard" else "sharding"].spec])
        if op == "axis_index" or (op == "ppermute" and not params["perm"]):
            return [jnp.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        mapped = [axis for axis in params.get("axes", ()) if isinstance(axis, int)]
        if op in primitives.COLLECTIVES and mapped:
            reduce = {"pmax": jax.lax.reduce_max, "pmin": jax.lax.reduce_min}.get(op, jax.lax.reduce_sum)
            return [reduce(operand, mapped) for operand in operands]  # Over an axis of `vmap`.
        if op in (*primitives.COLLECTIVES, *primitives.CASTS) and len(operands) == len(eqn.outvars):
            return [jnp.reshape(at, var.aval.shape) for at, var in zip(operands, eqn.outvars, strict=True)]
        return equations.bind_alone(eqn.replace(params=params), operands, self.abstract_mesh)

    def shard_map(
        self, local: Local, params: dict[str, Any], dials: Sequence[Any], operands: Sequence[Any]
    ) -> Sequence[Any]:
        return self.placed(local(*dials, *self.placed(operands, params["in_specs"])), params["out_specs"])
