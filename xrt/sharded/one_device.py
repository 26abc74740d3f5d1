"""The target built again for one device, and given the whole mesh's arrays."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from xrt.harness.user_code import UserError
from xrt.sharded import target
from xrt.sharded.bound import Bound
from xrt.sharded.call import UsersCall
from xrt.sharded.leaves import flattened

_PLAIN = (dict, list, tuple, type(None))


class OneDevice:
    """Uses the one-device build's function and static fields, since either can hold sharded code."""

    def __init__(self, name: str, bound: Bound) -> None:
        self.mesh, self._bound = first_device(bound.mesh), bound
        sharded, own = target.build(name, first_device(bound.given_mesh)), bound.tree.children()
        others = flattened(sharded.inputs, self.mesh)[1].children()
        if len(others) != len(own):
            others = own
            for number, tree in enumerate(own):
                _check_is_plain(number, tree)
        trees = [_chosen(number, *pair) for number, pair in enumerate(zip(own, others, strict=True))]
        types = [at.update(sharding=at.sharding.update(mesh=self.mesh)) for at in bound.call.types]
        updated = list(bound.call.any_trace.out_info[1])
        self.call = UsersCall(sharded.fn, jax.tree_util.treedef_tuple(trees), types, self.mesh, updated)

    def trace(self, precision: str | None) -> jax.stages.Traced:
        return self.call.trace_on_held(self._bound.held_specs(self.mesh), precision)


def first_device(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices[(slice(1),) * len(mesh.shape)], mesh.axis_names, axis_types=mesh.axis_types)


def holds_code(tree: Any) -> bool:
    """Whether a static field of a pytree is a function, as a Flax `TrainState` has, or a mesh."""
    fields = (field for _, static in _nodes(tree) for field in jax.tree.leaves(static))
    return any(callable(field) or isinstance(field, Mesh) for field in fields)


def _nodes(tree: Any) -> Iterator[tuple[type, Any]]:
    if node := tree.node_data():
        yield node
    for child in tree.children():
        yield from _nodes(child)


def _chosen(number: int, own: Any, other: Any) -> Any:
    if _paths(own) == _paths(other):
        return other
    _check_is_plain(number, own)  # Such as a list with an entry for each device.
    return own


def _paths(tree: Any) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(jax.tree.unflatten(tree, range(tree.num_leaves)))]


def _check_is_plain(number: int, tree: Any) -> None:
    for kind, _ in _nodes(tree):
        if not issubclass(kind, _PLAIN):
            raise UserError(
                f"input {number} has different leaves on a mesh of one device, so its {kind.__name__} "
                "cannot take its static fields from the one-device build"
            )
