"""Names the first op whose result differs from that of the fused run, or from the other backend's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from xrt.dispatch.dispatcher import Dispatcher
from xrt.dispatch.table import DEVICE, HOST, Kernel
from xrt.graph import equations
from xrt.graph.executor import Executor, Watch
from xrt.graph.markers import op_name
from xrt.graph.nodes import Node, Value
from xrt.graph.plan import Call, Partition
from xrt.graph.tracing import Traced
from xrt.runtime.data import Data, written

AGAINST = ("fused", "backends")
_ROUNDING_STEPS = 64
_MOST_RTOL = 0.05


@dataclass(frozen=True)
class Difference:
    op: str
    source: str
    index: tuple[int, ...]
    values: dict[str, Any]  # The element on each of the two sides.

    def __str__(self) -> str:
        sides = ", and ".join(f"{value} {side}" for side, value in self.values.items())
        return f"{self.op} at {self.source} differs at {list(self.index)}: {sides}"


class Search:
    def __init__(self, traced: Traced, dispatcher: Dispatcher, arguments: Sequence[Any], rtol: float | None):
        self._traced, self._dispatcher, self._arguments, self._rtol = traced, dispatcher, arguments, rtol
        self._found: list[Difference] = []

    def against_fused(self) -> Difference | None:
        """A partition that returns all its values may fuse differently, so its real results come first."""
        fused = self._recorded(exposes=True) | self._recorded(exposes=False)

        def watch(call: Call, operands: Sequence[Any], results: Sequence[Any]) -> None:
            for value, result in zip(call.node.outputs, results, strict=True):
                if (other := next(fused.get(value, iter(())), None)) is not None:
                    self._compare(call.node, {"alone": result, "fused": other})

        self._executor("op_by_op", watch)(*self._arguments)
        return next(iter(self._found), None)

    def between_backends(self) -> Difference | None:
        """Both backends get the same operands. A node that only one can run is passed over."""
        kernels: dict[Node, Kernel] = {}

        def watch(call: Call, operands: Sequence[Any], results: Sequence[Any]) -> None:
            node, other = call.node, HOST if call.side == DEVICE else DEVICE
            if node.has_effects or equations.needs_mesh(node.eqn) or not self._traced.runs_on_devices(node):
                return
            if node not in kernels:
                kernels[node] = executor.kernel(Call(node, other))
            again = kernels[node](*map(self._moved, operands, node.inputs))
            for pair in zip(results, again if node.eqn.primitive.multiple_results else [again], strict=True):
                self._compare(node, dict(zip((f"on the {call.side}", f"on the {other}"), pair, strict=True)))

        executor = self._executor("op_by_op", watch)
        executor(*self._arguments)
        return next(iter(self._found), None)

    def _executor(self, mode: str, watch: Watch, exposes: bool = False) -> Executor:
        return Executor(
            self._traced,
            self._traced.plan(mode, exposes),
            self._dispatcher,
            mode == "fused",
            watch,
            compares=True,
        )

    def _recorded(self, exposes: bool) -> dict[Value, Iterator[np.ndarray]]:
        """A value in a loop has a result for each step."""
        seen = defaultdict(list)

        def watch(step: Partition | Call, operands: Sequence[Any], results: Sequence[Any]) -> None:
            outputs = step.outputs if isinstance(step, Partition) else step.node.outputs
            for value, result in dict(zip(outputs, results, strict=True)).items():
                seen[value].append(self._on_host(result))

        self._executor("fused", watch, exposes)(*self._arguments)
        return {value: iter(results) for value, results in seen.items()}

    def _on_host(self, array: Any) -> np.ndarray:
        return self._dispatcher.devices.download(array) if isinstance(array, Data) else np.asarray(array)

    def _moved(self, array: Any, value: Value) -> Any:
        if isinstance(array, Data):
            return self._on_host(array)
        return self._dispatcher.devices.client.transfer_to_device(array, self._traced.places.of(value))

    def _compare(self, node: Node, sides: dict[str, Any]) -> None:
        if self._found:
            return
        arrays = {side: self._on_host(array) for side, array in sides.items()}
        first, second = arrays.values()
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            types = {side: written(array.shape, array.dtype) for side, array in arrays.items()}
            self._found.append(Difference(op_name(node.eqn), node.source.place, (), types))
        elif (differs := ~_close(first, second, self._rtol)).any():
            index = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
            elements = {side: array[index] for side, array in arrays.items()}
            self._found.append(Difference(op_name(node.eqn), node.source.place, index, elements))


def _close(first: np.ndarray, second: np.ndarray, rtol: float | None) -> np.ndarray:
    """Relative to the largest element, since a sum that cancels keeps the error of its terms."""
    if not jnp.issubdtype(first.dtype, jnp.inexact):
        return np.asarray(first == second)
    if rtol is None:
        rtol = min(_MOST_RTOL, _ROUNDING_STEPS * float(jnp.finfo(first.dtype).eps))
    ours, theirs = first.astype(np.complex128), second.astype(np.complex128)
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return np.asarray(np.isclose(ours, theirs, rtol=0, atol=rtol * scale, equal_nan=True))
