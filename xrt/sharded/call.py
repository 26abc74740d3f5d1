"""Calls the user's function on flat arrays. The client's handles hold a key as its bits, and int4 as int8."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding

from xrt.graph import crossing
from xrt.harness.user_code import UserError, users_code
from xrt.runtime.errors import ArgumentError
from xrt.sharded.specs import explicit_axes, named_leaves, only_partitions
from xrt.wording import first_line

HIGHEST = "highest"
_QUOTED = 160
SEED = jax.ShapeDtypeStruct((), np.uint32)


@contextlib.contextmanager
def as_target_errors() -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise UserError(f"fn cannot be run: {error}") from None


@contextlib.contextmanager
def tracing(mesh: Mesh | None, precision: str | None, what: str = "fn") -> Iterator[None]:
    with (
        jax.set_mesh(mesh),
        jax.default_matmul_precision(precision or jax.config.values["jax_default_matmul_precision"]),
        users_code(f"tracing {what}"),
        as_target_errors(),
    ):
        yield


class UsersCall:
    """Traces to the function's result, and to the arrays that it writes into its arguments, as an NNX
    step does. `updated` names those arrays, if another call has already found them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        tree: Any,
        types: Sequence[jax.ShapeDtypeStruct],
        mesh: Mesh,
        updated: Collection[str] | None = None,
        what: str = "fn",
    ) -> None:
        self.tree, self.types, self.mesh, self.what = tree, types, mesh, what
        self._traces: dict[str | None, jax.stages.Traced] = {}
        self.why_no_mesh: str | None = None

        def call(*leaves: Any) -> tuple[Any, dict[str, Any]]:
            return with_updates(function, jax.tree.unflatten(tree, leaves), updated)

        self._jitted = jax.jit(call)

    def trace(self, precision: str | None) -> jax.stages.Traced:
        if precision not in self._traces:
            try:
                self._traces[precision] = self._traced(precision, has_mesh=not self.why_no_mesh)
            except UserError as error:
                if explicit_axes(self.mesh) or self.why_no_mesh:
                    raise
                # Some code is written to be jitted with no mesh, such as Flax's partitioned attention.
                try:
                    self._traces[precision] = self._traced(precision, has_mesh=False)
                except UserError:
                    raise error from None
                self.why_no_mesh = first_line(error).partition(" raised ")[2][:_QUOTED]
        return self._traces[precision]

    def _traced(self, precision: str | None, *, has_mesh: bool) -> jax.stages.Traced:
        with tracing(self.mesh if has_mesh else None, precision, self.what):
            return self._jitted.trace(*self.types)

    @property
    def any_trace(self) -> jax.stages.Traced:
        return self.trace(next(iter(self._traces), HIGHEST))

    @property
    def output_types(self) -> list[Any]:
        types: list[Any] = self.any_trace.jaxpr.out_avals
        for name, own in zip(self.output_names, types, strict=True):
            if not isinstance(own, jax.core.ShapedArray):
                raise UserError(f"{name} is {own}, but fn must return arrays")
        return types

    @property
    def output_names(self) -> list[str]:
        result, updates = self.any_trace.out_info
        return [*named_leaves("output", result), *updates]

    def arguments(self, held: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(jax.tree.unflatten(self.tree, list(map(_unpacked, held, self.types))))

    def as_written(self, precision: str | None) -> Callable[..., list[Any]]:
        """Replays the trace, so that the user's code runs once however many programs are made of it."""
        replay: Callable[..., list[Any]] = jaxpr_as_fun(self.trace(precision).jaxpr)
        return replay

    def on_held(self, precision: str | None) -> Callable[..., list[Any]]:
        """The function on arrays in the form that handles hold: keys as bits, and int4 as int8."""
        replay = self.as_written(precision)

        def function(*held: Any) -> list[Any]:
            leaves = map(_resharded, map(_unpacked, held, self.types), self.types)
            return [crossing.packed(_summed(leaf)) for leaf in replay(*leaves)]

        return function

    def trace_on_held(
        self, specs: Sequence[jax.ShapeDtypeStruct], precision: str | None
    ) -> jax.stages.Traced:
        with tracing(self.mesh, precision, self.what):
            return jax.jit(self.on_held(precision)).trace(*specs)


def with_updates(
    function: Callable[..., Any], arguments: Sequence[Any], updated: Collection[str] | None
) -> tuple[Any, dict[str, Any]]:
    """Also returns the fields that the call changes. A reference may change only the `updated` ones."""
    before = _fields(arguments)
    result = function(*arguments)
    after, returned = _fields(arguments), set(map(id, jax.tree.leaves(result)))
    own = [at for at, leaf in after.items() if leaf is not before.get(at) and id(leaf) not in returned]
    for name in own if updated is not None else ():
        is_traced = isinstance(after[name], jax.core.Tracer)
        if name not in (updated or ()) and (
            is_traced or not np.array_equal(after[name], before.get(name, ()))
        ):
            raise UserError(f"the reference produces an {name}, but fn does not modify that input")
    return result, {name: after[name] for name in (own if updated is None else updated) if name in after}


def _fields(arguments: Sequence[Any]) -> Mapping[str, Any]:
    """The leaves held in attributes. An entry that a function sets in a plain dict counts as scratch."""
    return {
        f"updated {name}": leaf
        for name, (path, leaf) in named_leaves("input", tuple(arguments)).items()
        if any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
    }


def _unpacked(array: Any, like: jax.ShapeDtypeStruct) -> Any:
    return crossing.unpacked_as(array, like.dtype)


def _resharded(array: Any, like: jax.ShapeDtypeStruct) -> Any:
    spec = like.sharding.spec if isinstance(like.sharding, NamedSharding) else None
    return jax.reshard(array, spec) if spec is not None and (spec.unreduced or spec.reduced) else array


def _summed(array: Any) -> Any:
    """Each device holds a term of an unreduced array, and only their sum has a defined value."""
    spec = jax.typeof(array).sharding.spec
    return jax.reshard(array, only_partitions(spec)) if spec.unreduced or spec.reduced else array
