"""The target built again for one device, and given the whole mesh's arrays."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from xrt.harness.user_code import UserError
from xrt.sharded import target
from xrt.sharded.bound import Bound, tracing

_PLAIN = (dict, list, tuple, type(None))


class OneDevice:
    """Its function and its inputs' static fields are its own, since sharded code can live in either."""

    def __init__(self, name: str, bound: Bound) -> None:
        self.mesh, self._bound = first_device(bound.mesh), bound
        self._sharded = target.build(name, self.mesh)
        own = bound.tree.children()
        others = [jax.tree.structure(at) for at in self._sharded.inputs]
        if len(others) != len(own):
            others = own
            for number, tree in enumerate(own):
                _check_is_plain(number, tree)
        trees = [_chosen(number, *pair) for number, pair in enumerate(zip(own, others, strict=True))]
        self._tree = jax.tree_util.treedef_tuple(trees)

    def arguments(self, leaves: Any) -> tuple[Any, ...]:
        return tuple(jax.tree.unflatten(self._tree, leaves))

    def trace(self, precision: str | None) -> jax.stages.Traced:
        with tracing(self.mesh, precision):
            function = jax.jit(lambda *leaves: self._sharded.fn(*self.arguments(leaves)))
            return function.trace(*(item.spec for item in self._bound.inputs))


def first_device(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices[(slice(1),) * len(mesh.shape)], mesh.axis_names)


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
                f"input {number} has other leaves there, so its {kind.__name__} cannot take "
                "its static fields from that build"
            )
