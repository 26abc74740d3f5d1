"""Rules for `shard_map` and its collectives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import AxisType, PartitionSpec

from xrt.runtime import unstable
from xrt.runtime.padding.arithmetic import CALLS, ELEMENTWISE
from xrt.runtime.padding.sizes import Dimension, Sizes, bind, require, shape_of, taken, varying

# These say only where an array lies, or whether it differs between devices.
PLACEMENTS = ("sharding_constraint", "reshard", "mesh_cast", "device_put", "layout_constraint", "pvary")
_BY_ROW = (*ELEMENTWISE, *PLACEMENTS, "broadcast_in_dim", "transpose", "squeeze")
_COLLECTIVE_AFTER = {"reduce_sum": "psum", "dot_general": "psum", "reduce_max": "pmax", "reduce_min": "pmin"}


def shard_map(evaluate: Callable[..., list[Any]], sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    """Unless it makes no difference, each device first gets the shard that it has at the true length."""
    params = eqn.params
    body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
    taking = _split_axes(eqn.invars, body.invars, params["in_specs"])
    giving = _split_axes(eqn.outvars, body.outvars, params["out_specs"])
    splits = {split for axes in (*taking, *giving) for split in axes.values()}
    require(len(splits) <= 1 and all(whole == sizes.symbolic.length for whole, _, _ in splits))
    require(not sizes.known and all(all(map(sizes.is_whole, var.aval.shape)) for var in eqn.invars))
    _, shard, names = next(iter(splits), (None, None, ()))

    stays = (
        bool(splits)
        and _ignores_shards(body, shard, names)
        and all(
            axes or not set(names) & set(jax.tree.leaves(tuple(spec)))
            for axes, spec in zip(taking, params["in_specs"], strict=True)
        )
    )

    def on_a_device(length: Any, *shards: Any) -> tuple[Any, ...]:
        own = replace(sizes, length=length)
        if splits:
            full = own.padded(shard) if stays else own.rounded_up(shard)
            own = replace(
                own, known={shard: jnp.clip(length - lax.axis_index(names) * full, 0, full)}, split=names
            )
        return tuple(evaluate(own, params["jaxpr"], shards))

    def moved(given: Any, axes: list[dict[int, Any]], spread: bool) -> list[Any]:
        arrays = list(given)
        for at, split in enumerate(() if stays else axes):
            for axis in split:
                arrays[at] = _moved(sizes, arrays[at], axis, shard, spread=spread)
        return arrays

    mesh = params["mesh"]
    if not (present := jax.sharding.get_abstract_mesh()).empty and AxisType.Explicit in mesh.axis_types:
        mesh = present
    mapped = jax.shard_map(
        on_a_device,
        mesh=mesh,
        in_specs=(PartitionSpec(), *params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=unstable.manual_axes(params),
        check_vma=False,  # The trace has passed that check, and the masks are not typed for it.
    )
    return moved(mapped(sizes.length, *moved(operands, taking, True)), giving, False)


def _ignores_shards(jaxpr: Any, shard: Dimension, names: tuple[Any, ...]) -> bool:
    """Whether rows are worked on one by one, and what is reduced over them is then reduced over devices."""
    partial: dict[Any, str] = {}  # The collective that each result of one shard still needs.
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name.removesuffix("_invariant")
        shapes = [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
        owed = [partial[var] for var in eqn.invars if not isinstance(var, Literal) and var in partial]
        inner = list(jaxprs_in_params(eqn.params))
        if owed and name == "transpose":
            partial[eqn.outvars[0]] = owed[0]
        elif owed:
            axes = () if eqn.params.get("axis_index_groups") else eqn.params.get("axes", ())
            if set(owed) != {name} or not set(names) <= set(axes):
                return False
        elif name in CALLS:
            if not all(_ignores_shards(callee, shard, names) for callee in inner):
                return False
        elif inner or name in ("axis_index", "dim_as_value"):
            return False
        elif (counts := [shape.count(shard) for shape in shapes]) and any(counts):
            if max(counts) > 1 or name not in (*_BY_ROW, *_COLLECTIVE_AFTER):
                return False
            if not counts[-1]:
                partial[eqn.outvars[0]] = _COLLECTIVE_AFTER.get(name, "")
    return not any(var in partial for var in jaxpr.outvars if not isinstance(var, Literal))


def _split_axes(outer: Any, inner: Any, specs: Any) -> list[dict[int, Any]]:
    """For each array, the varying axes that are split: their size, a shard's, and the mesh's axes."""
    return [
        {
            axis: (whole.aval.shape[axis], shard.aval.shape[axis], _as_tuple(spec[axis]))
            for axis in varying(whole.aval.shape)
            if whole.aval.shape[axis] != shard.aval.shape[axis]
        }
        for whole, shard, spec in zip(outer, inner, specs, strict=True)
    ]


def _as_tuple(names: Any) -> tuple[Any, ...]:
    return names if isinstance(names, tuple) else (names,)


def _moved(sizes: Sizes, x: Any, axis: int, shard: Dimension, *, spread: bool) -> Any:
    true, padded = jnp.maximum(sizes.rounded_up(shard), 1), sizes.padded(shard)
    device, place = jnp.divmod(jnp.arange(x.shape[axis]), padded if spread else true)
    return taken(x, device * (true if spread else padded) + place, axis)


def _collective(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    """Shards differ in their true sizes, so they cannot be combined or exchanged."""
    require(all(all(map(sizes.is_whole, var.aval.shape)) for var in eqn.invars))
    if eqn.primitive.name == "psum_invariant":
        sums = lax.psum(list(operands), eqn.params["axes"])
        return sums if eqn.primitive.multiple_results else sums[0]
    return bind(eqn, *operands)


def _all_gather(sizes: Sizes, eqn: Any, x: Any) -> Any:
    names, axis, shape = eqn.params["axis_name"], eqn.params["all_gather_dimension"], shape_of(eqn)
    is_tiled, groups = eqn.params.get("tiled", True), eqn.params.get("axis_index_groups")
    joined = varying(shape, [axis]) if is_tiled else []
    require(all(sizes.is_whole(size) != (at in joined) for at, size in enumerate(shape)))
    gathered = lax.all_gather(x, names, axis=axis, tiled=is_tiled, axis_index_groups=groups)
    if not joined:
        return gathered
    require(shape[axis] in sizes.known and _as_tuple(names) == sizes.split and groups is None)
    return _moved(sizes, gathered, axis, shape[axis], spread=False)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin", "ppermute"), _collective),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), _all_gather),
}
