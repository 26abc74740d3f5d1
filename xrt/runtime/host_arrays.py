"""Checks a caller's arrays, and cuts them into what this host's devices hold."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.runtime import shardings, unstable
from xrt.runtime.data import ArrayType, Data, array_type, device_dtype, interned, written
from xrt.runtime.dynamic import Bounded
from xrt.runtime.errors import ArgumentError, HandleError
from xrt.runtime.shardings import Shape
from xrt.runtime.unstable import Device
from xrt.wording import numbered


def as_list(name: str, items: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(items, list | tuple):
        raise ArgumentError(f"{name} must be a list, found {type(items).__name__}")
    return items


def local_parts(
    name: str, given: np.ndarray, target: Device | Sharding | Bounded
) -> tuple[dict[Device, np.ndarray], ArrayType]:
    """`given` has been through `as_array`, so its shape and dtype need no second check."""
    whole = given
    if isinstance(target, Bounded):
        wanted = target.type_for(name, whole.shape, whole.dtype)
        if wanted.shape != whole.shape:
            whole = np.zeros(wanted.shape, wanted.dtype)
            whole[tuple(map(slice, given.shape))] = given
        cuts = _layout(wanted.shape, wanted.dtype, wanted.sharding)[1]
    else:
        sharding = shardings.as_sharding("target", target)
        shardings.check_divides(name, whole.shape, sharding)
        wanted, cuts = _layout(whole.shape, whole.dtype, sharding)
    return {device: whole[cut] for device, cut in cuts}, wanted


@functools.lru_cache(maxsize=1024)  # Every timed transfer asks.
def _layout(
    shape: Shape, dtype: np.dtype[Any], sharding: Sharding
) -> tuple[ArrayType, Sequence[tuple[Device, Any]]]:
    held = shardings.local_placement(shape, sharding)
    cuts = [(device, shardings.slices(index)) for device, index in held.items()]
    return interned(ArrayType(shape, dtype, sharding)), cuts


def put_each(shards: Mapping[Device, np.ndarray], wanted: ArrayType, *, copy: bool) -> list[jax.Array]:
    return [
        unstable.put({device: shard}, shard.shape, wanted.shard_on(device).sharding, copy=copy)
        for device, shard in shards.items()
    ]


def unpadded(array: np.ndarray, data: Data) -> np.ndarray:
    return array[tuple(map(slice, data.shape))] if data.type.length else array


def as_array(name: str, array: object) -> np.ndarray:
    if isinstance(array, Data):
        raise HandleError(f"{name} is already on devices; use reshard")
    if isinstance(array, np.ma.MaskedArray):
        raise ArgumentError(f"{name} has a mask, which a device would ignore; fill it first")
    try:
        converted = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} is not an array: {error}") from None
    device_dtype(name, converted.dtype)
    return converted


def type_of_whole(shards: Mapping[Device, np.ndarray | Data], shape: Shape, sharding: Sharding) -> ArrayType:
    if not shards:
        raise ArgumentError("shards is empty; for an array with no shard on this host, use placeholder")
    sharding = shardings.as_sharding("sharding", sharding)
    wanted = array_type("the array", shape, next(iter(shards.values())).dtype, sharding)
    if set(shards) != sharding.addressable_devices:
        expected = numbered(
            "device", [device.id for device in shardings.local_placement(wanted.shape, sharding)]
        )
        raise ArgumentError(f"expected shards for this host's {expected}, found them for {list(shards)}")
    for device, shard in shards.items():
        if (shard.shape, shard.dtype) != (wanted.shard_shape, wanted.dtype):
            found, each = written(shard.shape, shard.dtype), written(wanted.shard_shape, wanted.dtype)
            raise ArgumentError(f"the shard for {device} is {found}, expected {each}")
    return wanted
