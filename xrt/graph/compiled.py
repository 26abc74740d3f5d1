"""`xrt.compile` and `xrt.explain`."""

import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh

from xrt.config import values
from xrt.dispatch.dispatcher import Dispatcher, get_dispatcher
from xrt.errors import InputError
from xrt.graph import crossing, differences
from xrt.graph.arguments import Arguments
from xrt.graph.equations import mesh_named
from xrt.graph.executor import Executor
from xrt.graph.explanation import Explanation, explanation_of
from xrt.graph.sources import place_of_error
from xrt.graph.support import parsed, parsed_target, support_for
from xrt.graph.tracing import FALLBACKS, HOST_OP_HINT, MODES, Operand, Traced
from xrt.runtime import unstable
from xrt.runtime.data import Data
from xrt.runtime.errors import ArgumentError, ProgramError
from xrt.runtime.execution import CACHED_PROGRAMS
from xrt.runtime.startup import get_client


@dataclass
class _Entry:
    traced: Traced
    operands: list[Operand]
    is_placed: bool
    executors: dict[Dispatcher, Executor]


class Compiled:
    """A function that is traced, partitioned and compiled once for each kind of arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str = "tpu",
        *,
        fallback: str = "host",
        mode: str = "fused",
        compiler: str | None = None,
        client: str | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"function must be callable, found {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._target = function, parsed_target(target, compiler)
        self._fallback = parsed("fallback", values.choice("fallback", FALLBACKS), fallback)
        self._mode = parsed("mode", values.choice("mode", MODES), mode)
        self._client = client and get_client(client).name
        self._entries: dict[Hashable, _Entry] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns handles if it was given any, and otherwise JAX's arrays. A host value is a NumPy array."""
        arguments = Arguments(self._function, args, kwargs)
        entry, dispatcher = self._entry(arguments), self._dispatcher(arguments)
        traced, client = entry.traced, dispatcher.devices.client
        if dispatcher not in entry.executors:
            if self._fallback == "error":
                traced.refuse_fallbacks()
            entry.executors[dispatcher] = Executor(
                traced, traced.plan(self._mode), dispatcher, self._mode == "fused"
            )
        given = arguments.values(entry.operands, client)
        outputs, seen = entry.executors[dispatcher](*given), set(map(id, given))
        for at, (output, value) in enumerate(zip(outputs, traced.graph.outputs, strict=True)):
            if type(output) is not Data:
                outputs[at] = crossing.unpacked(np.array(output), value)
                continue
            if id(output) in seen:  # Donating one would end the other.
                outputs[at] = output = client.reshard(output, output.sharding)
            seen.add(id(output))
            if not arguments.handles or not crossing.is_plain(value):
                array, weak = client.array_over(output), value.aval.weak_type
                if weak or not entry.is_placed:
                    array = unstable.relabelled(array, weak=weak, committed=entry.is_placed)
                outputs[at] = crossing.unpacked(array, value)
        return traced.out_tree.unflatten(outputs)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return explanation_of(self._entry(Arguments(self._function, args, kwargs)).traced, self._mode)

    def first_difference(
        self, /, *args: Any, against: str = "fused", rtol: float | None = None, **kwargs: Any
    ) -> differences.Difference | None:
        """Runs op by op, and compares each result with the `fused` run's or between `backends`."""
        against = parsed("against", values.choice("comparison", differences.AGAINST), against)
        if not (rtol is None or (isinstance(rtol, int | float) and rtol >= 0)):
            raise ArgumentError(f"rtol must be a number from 0, found {rtol!r}")
        arguments = Arguments(self._function, args, kwargs)
        entry, dispatcher = self._entry(arguments), self._dispatcher(arguments)
        given = arguments.values(entry.operands, dispatcher.devices.client)
        search = differences.Search(entry.traced, dispatcher, given, rtol)
        return search.against_fused() if against == "fused" else search.between_backends()

    def _dispatcher(self, arguments: Arguments) -> Dispatcher:
        owner = arguments.handles[0].ticket if arguments.handles else None
        return get_dispatcher(self._client or (owner.client if owner else None))

    def _entry(self, arguments: Arguments) -> _Entry:
        key = arguments.key
        entry = self._entries.pop(key, None) or self._trace(arguments)
        self._entries[key] = entry
        if len(self._entries) > CACHED_PROGRAMS:
            del self._entries[next(iter(self._entries))]
        return entry

    def _trace(self, arguments: Arguments, mesh: Mesh | None = None) -> _Entry:
        operands, home = arguments.operands(mesh)
        with support_for(*self._target) as support:
            try:
                traced = Traced(arguments.flat_function(), operands, home, support)
            except InputError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                where = f", at {place}" if (place := place_of_error(error)) else ""
                raise ProgramError(
                    f"the function cannot be traced{where}. {cause}\n{HOST_OP_HINT}"
                ) from error
        is_placed = arguments.is_placed or mesh is not None
        if not is_placed and (named := mesh_named(traced.jaxpr)):
            return self._trace(arguments, named)
        return _Entry(traced, operands, is_placed, {})


compile = Compiled


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    target: str = "tpu",
    mode: str = "fused",
    compiler: str | None = None,
) -> Explanation:
    """Runs nothing. An argument may be a `jax.ShapeDtypeStruct`, which counts as a device value."""
    return Compiled(function, target, mode=mode, compiler=compiler).explain(*args)
