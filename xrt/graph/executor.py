"""Gives generated code its kernels, and runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xrt.dispatch.dispatcher import Dispatcher
from xrt.dispatch.table import DEVICE, HOST, Kernel
from xrt.graph import kernels, rows
from xrt.graph.codegen import Code
from xrt.graph.collector import FALLBACK
from xrt.graph.markers import host_op_name
from xrt.graph.nodes import Value
from xrt.graph.plan import Call, Partition, Region, Slot, Step
from xrt.graph.tracing import Traced

Watch = Callable[[Any, Sequence[Any], Sequence[Any]], None]


class Executor:
    """With `direct` off, a lone node finds its kernel through the dispatcher.

    With `compares` on, hosts whose fallbacks or uploads differ refuse to go on. A stage leaves it off,
    since it judges each device's outputs itself, and must name the host at fault.
    """

    def __init__(
        self,
        traced: Traced,
        plan: Region,
        dispatcher: Dispatcher,
        direct: bool,
        watch: Watch | None = None,
        compares: bool = False,
    ) -> None:
        self._traced, self._dispatcher, self._direct, self._compares = traced, dispatcher, direct, compares
        fallbacks = [node for node, mark in traced.marks.of.items() if mark.kind == FALLBACK]
        self._from_fallbacks = {value for node in fallbacks for value in node.outputs}
        code = Code(plan, watches=watch is not None)
        self._calls = {name: step for name, step in code.named.items() if isinstance(step, Call)}
        self._scope = {
            name: self._bound(item) for name, item in code.named.items() if name not in self._calls
        }
        self._scope |= {at.__name__: functools.partial(at, dispatcher) for at in (rows.rows_of, rows.stacked)}
        if watch:
            self._scope["watch"] = lambda name, operands, results: watch(code.named[name], operands, results)
        exec(compile(code.source, "<xrt graph>", "exec"), self._scope)
        self._run, self._generation = self._scope.pop("run"), -1
        if any(call.side == HOST for call in self._calls.values()):  # XLA does not warn of an overflow.
            self._run = np.errstate(all="ignore")(self._run)

    def __call__(self, *arguments: Any) -> list[Any]:
        if self._generation != self._dispatcher.generation:  # An op has been registered since.
            self._generation = self._dispatcher.generation
            self._scope |= {name: self.kernel(call) for name, call in self._calls.items()}
        outputs: list[Any] = self._run(*arguments)
        return outputs

    def kernel(self, call: Call) -> Kernel:
        dispatcher, node = self._dispatcher, call.node
        op, params = kernels.op_of(call, dispatcher.table)
        is_listed = dispatcher.table.ops.get(node.op) is op
        resolved = dispatcher.resolved[node.op] if is_listed else dispatcher.resolve(op)
        if op.schema.is_factory:
            places = self._traced.places
            is_one = len(node.outputs) == 1
            params[DEVICE] = (
                HOST if call.side == HOST else places.of(node.outputs[0]) if is_one else places.home
            )
        kernel: Kernel
        if self._direct:
            kernel = resolved.kernels[call.side]
        elif is_listed:
            kernel = getattr(dispatcher.ops, node.op)
        else:
            kernel = lambda *operands, **params: dispatcher.dispatch(resolved, operands, params)  # noqa: E731
        kernel = functools.partial(kernel, **params) if params else kernel
        if self._traced.marks.of[node].kind != FALLBACK:
            return kernel
        kernel = dispatcher.devices.counted(kernel)
        if not self._compares:
            return kernel
        name = f"the host_op {own}" if (own := host_op_name(node.eqn)) else node.op
        return dispatcher.devices.compared(f"{name} at {node.source.place}", kernel, self._traced.places.home)

    def _bound(self, item: Step | Value) -> Any:
        devices, places = self._dispatcher.devices, self._traced.places
        if isinstance(item, Value):
            return kernels.on_host(item)
        if isinstance(item, Partition):
            return kernels.partition_kernel(item, devices, places)
        assert isinstance(item, Slot)
        if item.side == HOST:
            return devices.download
        value = item.value
        if self._compares and value not in self._from_fallbacks:  # Those are compared as they are made.
            return functools.partial(devices.upload, value.name, places.of(value))
        return functools.partial(devices.client.transfer_to_device, target=places.of(value), compare=False)
