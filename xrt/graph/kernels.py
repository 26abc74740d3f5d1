"""Builds the callable that runs a partition, or a node outside any partition."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Sharding

from xrt.dispatch.backends import Devices, host_kernel, on_this_hosts_cpu
from xrt.dispatch.dispatcher import general_op
from xrt.dispatch.table import DEVICE, HOST, Kernel, Op, Table
from xrt.graph import crossing, equations, markers
from xrt.graph.crossing import Places
from xrt.graph.nodes import Node, Value
from xrt.graph.plan import Call, Partition
from xrt.runtime.data import ArrayType, Data, written
from xrt.runtime.errors import ArgumentError
from xrt.runtime.executable import Executable
from xrt.runtime.program import Program


def partition_program(partition: Partition, shardings: Sequence[Sharding], places: Places) -> Program:
    def run(*arrays: Any) -> list[Any]:
        values = dict(zip(partition.inputs, map(crossing.unpacked, arrays, partition.inputs), strict=True))
        if partition.jaxpr is not None:
            return list(map(crossing.packed, jaxpr_as_fun(partition.jaxpr)(*values.values())))
        for node in partition.nodes:
            operands = [value.constant if value.is_constant else values[value] for value in node.inputs]
            values.update(zip(node.outputs, equations.bind(node.eqn, operands), strict=True))
        return [crossing.packed(values[value]) for value in partition.outputs]

    specs = [
        crossing.spec_of(value).update(sharding=sharding, weak_type=value.aval.weak_type)
        for value, sharding in zip(partition.inputs, shardings, strict=True)
    ]
    wanted = [places.wanted.get(value) if specs else places.of(value) for value in partition.outputs]
    return Program.from_function(run, *specs, out_shardings=wanted)


def partition_kernel(partition: Partition, devices: Devices, places: Places) -> Kernel:
    """It compiles for the shardings that it meets, since the compiler chooses those between partitions."""
    execute = devices.client.execute_replicated
    executables: dict[tuple[ArrayType, ...], Executable] = {}

    def launch(*handles: Data) -> list[Data]:
        types = tuple([data.type for data in handles])
        if (executable := executables.get(types)) is None:
            program = partition_program(partition, [data.sharding for data in handles], places)
            executable = executables[types] = devices.compile(program)
        return execute(executable, handles)

    return launch


def op_of(call: Call, table: Table) -> tuple[Op, dict[str, Any]]:
    """The table's op if it has every parameter that the node sets, or else one made for this node."""
    node, op = call.node, table.ops.get(call.node.op)
    params = {name: value for name, value in node.eqn.params.items() if value is not None}
    if call.side == HOST:
        params = {name: value for name, value in params.items() if not isinstance(value, Sharding)}
    if op and op.serves(call.side) and all(map(_suits_the_table, (*node.inputs, *node.outputs))):
        declared = set(op.schema.params)
        if declared - {DEVICE, *op.schema.defaults} <= params.keys() <= declared:
            return op, params
    if call.side == DEVICE:
        kernel = _as_function(node, equations.bind)
    elif markers.is_to_host(node.eqn):
        kernel = np.asarray
    elif node.op in equations.CALLBACKS and node.op != "buffer_callback":
        kernel = functools.partial(_call_back, node)
    else:
        kernel = functools.partial(_on_the_cpu, node, host_kernel(_as_function(node, equations.bind_alone)))
    return general_op(node.op, bool(node.inputs), **{call.side: kernel}), {}


def _suits_the_table(value: Value) -> bool:
    """NumPy has no maximum of nothing, and the device kernels know nothing of explicit axes."""
    return crossing.is_plain(value) and value.aval.size > 0 and not any(value.aval.sharding.spec.partitions)


def _as_function(node: Node, bind: Kernel) -> Kernel:
    def function(*arrays: Any) -> Any:
        results = list(
            map(crossing.packed, bind(node.eqn, list(map(crossing.unpacked, arrays, node.inputs))))
        )
        return results if node.eqn.primitive.multiple_results else results[0]

    return function


def _on_the_cpu(node: Node, kernel: Kernel, *arrays: np.ndarray) -> Any:
    try:
        return kernel(*arrays)
    except NotImplementedError as error:
        raise ArgumentError(
            f"{node.op} at {node.source.place} has no lowering for the CPU either; "
            "give it a host kernel with xrt.register_op"
        ) from error


def _call_back(node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    """Calls the callback directly, so that its exceptions reach the caller unwrapped."""
    with on_this_hosts_cpu():
        operands = list(map(crossing.unpacked, jax.device_put(arrays), node.inputs))
        if node.op.startswith("debug"):
            return list(node.eqn.primitive.impl(*operands, **node.eqn.params))
        results = [
            np.array(result) for result in node.eqn.params["callback"](*operands)
        ]  # It may reuse its buffers.
    # As JAX does, take 64-bit results where it runs in 32 bits.
    results = [result.astype(jax.dtypes.canonicalize_dtype(result.dtype), copy=False) for result in results]
    found, expected = [written(at.shape, at.dtype) for at in results], list(map(str, node.outputs))
    if found != expected:
        name = markers.host_op_name(node.eqn)
        raise ArgumentError(
            f"{f'the host_op {name}' if name else 'the callback'} at {node.source.place} returned "
            f"{', '.join(found) or 'nothing'}, expected {', '.join(expected) or 'nothing'}"
            + ("; declare what it returns with host_op's `result` argument" if name else "")
        )
    return list(map(crossing.packed, results))


def on_host(constant: Value) -> np.ndarray:
    """Read-only, since every call shares it."""
    array = np.asarray(crossing.packed(constant.constant), crossing.spec_of(constant).dtype).view()
    array.flags.writeable = False
    return array
