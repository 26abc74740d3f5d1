"""`xrt.compile` and `xrt.explain`."""

import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from jax.sharding import Mesh

from xrt.config import values
from xrt.dispatch.concrete import NotStaticError
from xrt.dispatch.dispatcher import Dispatcher, get_dispatcher
from xrt.dispatch.snapshot import frozen
from xrt.errors import InputError
from xrt.graph import crossing, differences
from xrt.graph.arguments import Arguments
from xrt.graph.equations import mesh_named
from xrt.graph.executor import Executor
from xrt.graph.explanation import Explanation, explanation_of
from xrt.graph.statics import Argnames, Argnums, Statics
from xrt.graph.support import parsed, parsed_target, support_for
from xrt.graph.tracing import FALLBACKS, HOST_OP_HINT, MODES, Operand, Traced
from xrt.runtime import unstable
from xrt.runtime.compilation import CACHED_PROGRAMS
from xrt.runtime.data import Data
from xrt.runtime.errors import ArgumentError, ProgramError
from xrt.runtime.sources import place_of_error
from xrt.runtime.startup import get_client


@dataclass
class _Entry:
    traced: Traced
    operands: list[Operand]
    is_placed: bool
    executors: dict[Dispatcher, Executor]
    held: list[object]  # What is compiled in and could change. A host_op or a constant may still refer to it.
    state: Hashable

    def serves(self, objects: list[object]) -> bool:
        """Equal static objects can share the trace, unless the objects that it captured have changed."""
        return all(map(operator.is_, objects, self.held)) or frozen(*self.held) == self.state


class Compiled:
    """A function that is traced, partitioned and compiled once for each kind of arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str = "tpu",
        *,
        static_argnums: Argnums = None,
        static_argnames: Argnames = None,
        fallback: str = "host",
        mode: str = "fused",
        compiler: str | None = None,
        client: str | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"function must be callable, found {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._target = function, parsed_target(target, compiler)
        self._statics = Statics(function, static_argnums, static_argnames)
        self._fallback = parsed("fallback", values.choice("fallback", FALLBACKS), fallback)
        self._mode = parsed("mode", values.choice("mode", MODES), mode)
        self._client = client and get_client(client).name
        self._entries: dict[Hashable, _Entry] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns handles if it was given any, and otherwise JAX's arrays. A host value is a NumPy array."""
        arguments = self._arguments(args, kwargs)
        entry, dispatcher = self._entry(arguments), self._dispatcher(arguments)
        traced, client = entry.traced, dispatcher.devices.client
        if dispatcher not in entry.executors:
            if self._fallback == "error":
                traced.refuse_fallbacks()
            entry.executors[dispatcher] = Executor(
                traced, traced.plan(self._mode), dispatcher, self._mode == "fused", compares=True
            )
        given = arguments.values(entry.operands, client)
        outputs, seen = entry.executors[dispatcher](*given), set(map(id, given))
        for at, (output, value) in enumerate(zip(outputs, traced.graph.outputs, strict=True)):
            if type(output) is not Data:
                outputs[at] = crossing.unpacked(np.array(output), value)
                continue
            if id(output) in seen:  # Copy it, or donating one handle would invalidate the other.
                outputs[at] = output = client.reshard(output, output.sharding)
            seen.add(id(output))
            if not arguments.handles or not crossing.is_plain(value):
                array, weak = client.array_over(output), value.aval.weak_type
                if weak or not entry.is_placed:
                    array = unstable.relabelled(array, weak=weak, committed=entry.is_placed)
                outputs[at] = crossing.unpacked(array, value)
        return traced.out_tree.unflatten(outputs)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else _Method(self, owner)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return explanation_of(self._entry(self._arguments(args, kwargs)).traced, self._mode)

    def first_difference(
        self, /, *args: Any, against: str = "fused", rtol: float | None = None, **kwargs: Any
    ) -> differences.Difference | None:
        """Runs op by op, and compares each result with the `fused` run's or between `backends`."""
        against = parsed("against", values.choice("comparison", differences.AGAINST), against)
        if not (rtol is None or (isinstance(rtol, int | float) and rtol >= 0)):
            raise ArgumentError(f"rtol must be a number, 0 or more, found {rtol!r}")
        arguments = self._arguments(args, kwargs)
        entry, dispatcher = self._entry(arguments), self._dispatcher(arguments)
        given = arguments.values(entry.operands, dispatcher.devices.client)
        search = differences.Search(entry.traced, dispatcher, given, rtol)
        return search.against_fused() if against == "fused" else search.between_backends()

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(self._function, self._statics, args, kwargs)

    def _dispatcher(self, arguments: Arguments) -> Dispatcher:
        owner = arguments.handles[0].ticket if arguments.handles else None
        return get_dispatcher(self._client or (owner.client if owner else None))

    def _entry(self, arguments: Arguments) -> _Entry:
        key = arguments.key
        entry = self._entries.pop(key, None)
        if entry is None or not entry.serves(arguments.compiled_in.objects):
            entry = self._trace(arguments)
        self._entries[key] = entry
        if len(self._entries) > CACHED_PROGRAMS:
            del self._entries[next(iter(self._entries))]
        return entry

    def _trace(self, arguments: Arguments, mesh: Mesh | None = None) -> _Entry:
        operands, home = arguments.operands(mesh)
        held = arguments.compiled_in.objects
        state = frozen(*held)
        with support_for(*self._target) as support, arguments.compiled_in.tracing():
            try:
                traced = Traced(arguments.flat_function(), operands, home, support)
            except InputError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                where = f", at {place}" if (place := place_of_error(error)) else ""
                failure = f"the function cannot be traced{where}. {cause}"
                if why := arguments.why_static(operands):
                    raise NotStaticError(f"{failure}\n{why}") from error
                raise ProgramError(f"{failure}\n{HOST_OP_HINT}") from error
        is_placed = arguments.is_placed or mesh is not None
        if not is_placed and (named := mesh_named(traced.jaxpr)):
            return self._trace(arguments, named)
        return _Entry(traced, operands, is_placed, {}, held, state)


class _Method(functools.partial[Any]):
    """A compiled function with its `self`, which `explain` and `first_difference` need too."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return cast(Compiled, self.func).explain(*self.args, *args, **kwargs)

    def first_difference(self, /, *args: Any, **kwargs: Any) -> Any:
        return cast(Compiled, self.func).first_difference(*self.args, *args, **kwargs)


compile = Compiled


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    static_argnums: Argnums = None,
    static_argnames: Argnames = None,
    target: str = "tpu",
    mode: str = "fused",
    compiler: str | None = None,
    **kwargs: Any,
) -> Explanation:
    """Runs nothing. An argument may be a `jax.ShapeDtypeStruct`, which counts as a device value."""
    compiled = Compiled(
        function,
        target,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        mode=mode,
        compiler=compiler,
    )
    return compiled.explain(*args, **kwargs)
