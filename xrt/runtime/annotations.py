"""The shardings and donations that are written in a StableHLO module."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.runtime import hlo_sharding, shardings, stablehlo
from xrt.runtime.errors import ArgumentError, ProgramError
from xrt.runtime.unstable import Device

_SHARDY, _GSPMD = "sdy.sharding", "mhlo.sharding"
_DONATIONS = ("tf.aliasing_output", "jax.buffer_donor")


@dataclass(frozen=True)
class Annotations:
    inputs: list[Sharding | None]
    outputs: list[Sharding | None]
    donated: list[int]
    devices: Sequence[Device]  # In the order that the shardings agree on.


def partitions(module: ir.Module) -> int:
    """How many devices the module was made for. 1 if it does not say."""
    meshes = [op.attributes["mesh"] for op in module.body.operations if op.operation.name == "sdy.mesh"]
    sizes = [math.prod(_axes(mesh).values()) for mesh in meshes]
    tiled = [
        hlo_sharding.parsed(ir.StringAttr(attribute).value).num_devices()
        for attribute in _gspmd_attributes(module)
    ]
    counts = {stablehlo.count(module, "mhlo.num_partitions"), *sizes, *tiled} - {0, 1}
    if len(counts) > 1:
        raise ProgramError(f"module has shardings for different device counts: {sorted(counts)}")
    return counts.pop() if counts else 1


def donated(module: ir.Module) -> list[int]:
    arguments = attributes_of(stablehlo.main_of(module), "arg_attrs")
    return [at for at, attributes in enumerate(arguments) if any(key in attributes for key in _DONATIONS)]


def take(module: ir.Module, devices: Sequence[Device]) -> Annotations:
    """Removes @main's annotations, which the caller's replace, and rewrites the rest for Shardy."""
    main = stablehlo.main_of(module)
    arguments, results = attributes_of(main, "arg_attrs"), attributes_of(main, "res_attrs")
    donations = donated(module)
    inputs = [_sharding(module, attributes, devices) for attributes in arguments]
    outputs = [_sharding(module, attributes, devices) for attributes in results]
    # JAX has one order of devices for a whole program, where XLA lets each array have its own.
    orders = [shardings.device_order(item) for item in (*inputs, *outputs) if item is not None]
    order = next((order for order in orders if order != tuple(devices)), tuple(devices))
    if len(order) != len(devices):
        raise ProgramError("module puts an argument or a result on just one of its devices")
    for operation in list(_all_operations(module.operation)):
        if _GSPMD in operation.attributes:
            _constrain_with_shardy(operation, devices, order)
    for function in module.body.operations:
        for name in ("arg_attrs", "res_attrs"):
            if name in function.attributes and (function == main or _GSPMD in str(function.attributes[name])):
                del function.attributes[name]

    def reordered(found: list[Sharding | None], types: Sequence[Any]) -> list[Sharding | None]:
        return [item and _in_order(item, kind.rank, order) for item, kind in zip(found, types, strict=True)]

    return Annotations(
        reordered(inputs, main.type.inputs), reordered(outputs, main.type.results), donations, order
    )


def attributes_of(function: Any, name: str) -> list[Any]:
    if name in function.attributes:
        return list(ir.ArrayAttr(function.attributes[name]))
    return [{}] * len(function.type.inputs if name == "arg_attrs" else function.type.results)


def _all_operations(parent: Any) -> Iterator[Any]:
    for operation in stablehlo.operations(parent):
        yield operation
        yield from _all_operations(operation)


def _gspmd_attributes(module: ir.Module) -> list[ir.Attribute]:
    main = stablehlo.main_of(module)
    holders = [*attributes_of(main, "arg_attrs"), *attributes_of(main, "res_attrs")]
    holders += [operation.attributes for operation in _all_operations(module.operation)]
    return [attributes[_GSPMD] for attributes in holders if _GSPMD in attributes]


def _axes(mesh: ir.Attribute) -> dict[str, int]:
    return {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}


def _sharding(module: ir.Module, attributes: Any, devices: Sequence[Device]) -> Sharding | None:
    if _GSPMD in attributes:
        return _from_gspmd(attributes[_GSPMD], devices)
    if _SHARDY not in attributes:
        return None
    written = sdy.TensorShardingAttr(attributes[_SHARDY])
    mesh = written.mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = ir.SymbolTable(module.operation)[mesh.value].attributes["mesh"]
    axes, numbers = _axes(mesh), list(sdy.MeshAttr(mesh).device_ids)
    used = [
        list(map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(dimension).axes))
        for dimension in written.dimension_shardings
    ]
    if math.prod(axes.values()) != len(devices) or not axes:
        return None
    if written.unreduced_axes or any(axis.sub_axis_info for group in used for axis in group):
        raise ProgramError(f"module has the sharding {written}, which a PartitionSpec cannot express")
    grid = np.array([devices[number] for number in numbers] or devices).reshape(list(axes.values()))
    spec = PartitionSpec(*(tuple(axis.name for axis in group) or None for group in used))
    return NamedSharding(Mesh(grid, tuple(axes)), spec)


def _from_gspmd(attribute: ir.Attribute, devices: Sequence[Device]) -> Sharding | None:
    hlo = hlo_sharding.parsed(ir.StringAttr(attribute).value)
    try:
        return None if hlo.is_unknown() else hlo_sharding.from_hlo_sharding(hlo, devices)
    except ArgumentError as error:
        raise ProgramError(f"module: {error}") from None


def _in_order(sharding: Sharding, ndim: int, order: Sequence[Device]) -> Sharding:
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > ndim:
        raise ProgramError(f"module has a value with too few dimensions for its sharding, {sharding.spec}")
    if shardings.device_order(sharding) == tuple(order):
        return sharding
    reordered = hlo_sharding.from_hlo_sharding(hlo_sharding.to_hlo_sharding(sharding, ndim, order), order)
    if shardings.device_order(reordered) != tuple(order):
        raise ProgramError("module has shardings that need different orders of its devices")
    return reordered


def _constrain_with_shardy(operation: Any, devices: Sequence[Device], order: Sequence[Device]) -> None:
    """Newer JAX aborts on GSPMD's annotations."""
    attribute = operation.attributes[_GSPMD]
    if len(operation.results) != 1 or not isinstance(operation.result.type, ir.RankedTensorType):
        raise ProgramError(f"module has {_GSPMD} on {operation.operation.name}, which is not one array")
    del operation.attributes[_GSPMD]
    value, sharding = operation.result, _from_gspmd(attribute, devices)
    if isinstance(sharding, NamedSharding):
        sharding = _in_order(sharding, value.type.rank, order)
        assert isinstance(sharding, NamedSharding)
        with ir.InsertionPoint.after(operation), operation.location:
            constraint = sdy.ShardingConstraintOp(value, _as_shardy(sharding, value.type.rank))
        value.replace_all_uses_except(constraint.result, constraint.operation)
    if str(getattr(operation, "call_target_name", "")) == '"Sharding"':
        value.replace_all_uses_with(operation.operands[0])
        operation.erase()


def _as_shardy(sharding: NamedSharding, ndim: int) -> ir.Attribute:
    mesh = sdy.MeshAttr.get([sdy.MeshAxisAttr.get(*axis) for axis in sharding.mesh.shape.items()])
    entries = [*sharding.spec, *[None] * (ndim - len(sharding.spec))]
    names = [(entry,) if isinstance(entry, str) else entry or () for entry in entries]
    dimensions = [
        sdy.DimensionShardingAttr.get(list(map(sdy.AxisRefAttr.get, group)), True) for group in names
    ]
    return sdy.TensorShardingAttr.get(mesh, dimensions)
