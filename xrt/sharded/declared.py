"""What a jitted function or a `shard_map` says of its own arguments."""

from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal
from jax.sharding import NamedSharding


@dataclass
class Declaration:
    sharding: NamedSharding | None = None
    is_donated: bool = False


def declarations(closed: Any) -> list[Declaration]:
    """For each input of a jaxpr. The call may lie behind a `functools.partial` or a lambda."""
    jaxpr = getattr(closed, "jaxpr", closed)
    found = {var: Declaration() for var in jaxpr.invars}
    for eqn in jaxpr.eqns:
        own = [None if isinstance(var, Literal) else found.get(var) for var in eqn.invars]
        for known, said in zip(own, _said_by(eqn) if any(own) else (), strict=False):
            if known:
                known.sharding = known.sharding or said.sharding
                known.is_donated |= said.is_donated
    return list(found.values())


def _said_by(eqn: Any) -> list[Declaration]:
    params = eqn.params
    if eqn.primitive.name == "shard_map":
        return [Declaration(NamedSharding(params["mesh"], spec)) for spec in params["in_specs"]]
    if eqn.primitive.name != "jit":
        return []
    said = zip(params["in_shardings"], params["donated_invars"], declarations(params["jaxpr"]), strict=True)
    return [
        Declaration(
            given if isinstance(given, NamedSharding) else inner.sharding, donated or inner.is_donated
        )
        for given, donated, inner in said
    ]
