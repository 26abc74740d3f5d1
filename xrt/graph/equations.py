"""What can be asked of one equation, and how it is bound again."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from xrt.runtime import unstable

DEBUGGING = ("debug_callback", "debug_print")
CALLBACKS = ("pure_callback", "io_callback", *DEBUGGING, "buffer_callback")
# These say only where an array lies on the devices.
PLACEMENTS = ("sharding_constraint", "reshard", "mesh_cast", "device_put", "layout_constraint")


def nested(eqn: Any) -> Iterator[Any]:
    """The equation and every one inside it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from nested(inner)


def callbacks_in(jaxpr: Any) -> list[Any]:
    return [inner for eqn in jaxpr.eqns for inner in nested(eqn) if inner.primitive.name in CALLBACKS]


def needs_mesh(eqn: Any) -> bool:
    return any(at.primitive.name in (*PLACEMENTS, "shard_map") for at in nested(eqn))


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        try:
            return _bound(eqn, operands, eqn.params)
        except unstable.ShardingTypeError:
            return _bound(eqn, list(map(functools.partial(_beside, eqn), eqn.invars, operands)), eqn.params)


def _beside(eqn: Any, var: Any, operand: Any) -> Any:
    """What was traced with no mesh could stand beside any sharding. Once uploaded, it is replicated."""
    like = [
        at.aval.sharding
        for at in eqn.invars
        if at.aval.ndim == var.aval.ndim and not at.aval.sharding.mesh.empty
    ]
    return jax.reshard(operand, like[0]) if like and var.aval.sharding.mesh.empty else operand


def mesh_named(jaxpr: Any) -> Mesh | None:
    """The first mesh of real devices that a function mentions."""
    for eqn in (inner for outer in jaxpr.eqns for inner in nested(outer)):
        for param in jax.tree.leaves(
            list(eqn.params.values()), is_leaf=lambda at: type(at) not in (list, tuple)
        ):
            mesh = param.mesh if isinstance(param, NamedSharding) else param
            if isinstance(mesh, Mesh) and not mesh.empty:
                return mesh
    return None


def bind_alone(eqn: Any, operands: Sequence[Any], mesh: AbstractMesh | None = None) -> list[Any]:
    """Without the shardings that it was traced with: on whole arrays, or under another mesh."""
    if eqn.primitive.name in PLACEMENTS:
        return list(operands)
    params = {name: None if isinstance(value, Sharding) else value for name, value in eqn.params.items()}
    with eqn.ctx.manager, no_mesh(), jax.sharding.use_abstract_mesh(mesh) if mesh else nullcontext():
        return _bound(eqn, operands, params)


def no_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def _bound(eqn: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]
