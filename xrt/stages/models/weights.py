"""Puts a model's weights on devices. No host makes or reads more than its devices hold."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.harness.patterns import random_bits
from xrt.runtime import shardings
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data
from xrt.runtime.executable import Executable
from xrt.runtime.program import Program
from xrt.stages.models.source import Checkpoint, optional

_LAYER = re.compile(r".*?\.\d+\.")
_FLOATS = ("F32", "F16", "BF16", "F64")


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    mean: float = 0.0  # Of generated values.
    deviation: float = 0.0
    spec: tuple[Any, ...] = ()
    stored_axes: tuple[int, ...] | None = None  # Our axes in the order of a checkpoint's, if they differ.

    def as_stored(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        return items if self.stored_axes is None else tuple(items[axis] for axis in self.stored_axes)


def parameter_count(tensors: Mapping[str, Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors.values())


def salts(seed: int, count: int) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(count)


def noise(shape: tuple[int, ...], salt: Any, period: int | None = None) -> jax.Array:
    """Uniform, with mean 0 and deviation 1. Rows repeat after `period`."""
    return ((random_bits(shape, salt, period) >> 8).astype(jnp.float32) - 2**23) * (math.sqrt(3) / 2**23)


def place(
    client: ComputationClient, tensors: Mapping[str, Tensor], mesh: Mesh, dtype: Any, source: Checkpoint | int
) -> dict[str, Data]:
    """Reads them from a source, or generates them from a seed. The keys are in a pytree's order."""
    ordered = dict(sorted(tensors.items()))
    if isinstance(source, Checkpoint):
        return _read(client, ordered, mesh, dtype, source)
    return _generate(client, ordered, mesh, dtype, source)


def specs(tensors: Mapping[str, Tensor], mesh: Mesh, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(
            tensor.shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*tensor.spec))
        )
        for name, tensor in tensors.items()
    }


def generators(tensors: Mapping[str, Tensor], mesh: Mesh, dtype: Any) -> list[Program]:
    """The programs that `place` runs when it is given a seed."""
    return [_generator(tensor, mesh, dtype) for tensor in dict.fromkeys(tensors.values()) if tensor.spec]


def check_checkpoint(source: Checkpoint, tensors: Mapping[str, Tensor]) -> None:
    with _opened(source, tensors):
        pass


def _generator(tensor: Tensor, mesh: Mesh, dtype: Any) -> Program:
    def values(salt: jax.Array) -> jax.Array:
        return (tensor.mean + tensor.deviation * noise(tensor.shape, salt)).astype(dtype)

    salt = jax.ShapeDtypeStruct((), np.uint32, sharding=NamedSharding(mesh, PartitionSpec()))
    return Program.from_function(values, salt, out_shardings=NamedSharding(mesh, PartitionSpec(*tensor.spec)))


def _generate(
    client: ComputationClient, tensors: Mapping[str, Tensor], mesh: Mesh, dtype: Any, seed: int
) -> dict[str, Data]:
    everywhere = NamedSharding(mesh, PartitionSpec())

    @functools.cache
    def generator(tensor: Tensor) -> Executable:
        return client.compile(_generator(tensor, mesh, dtype))

    def generated(tensor: Tensor, salt: np.uint32) -> Data:
        if not tensor.spec:  # Never sharded, so small: the host makes it sooner than a compile would.
            normal = np.random.default_rng(salt).standard_normal(tensor.shape, np.float32)
            return client.transfer_to_device(
                (tensor.mean + tensor.deviation * normal).astype(dtype), everywhere, compare=False
            )
        return client.execute_replicated(
            generator(tensor), [client.transfer_to_device(salt, everywhere, compare=False)]
        )[0]

    return dict(zip(tensors, map(generated, tensors.values(), salts(seed, len(tensors))), strict=True))


def _read(
    client: ComputationClient, tensors: Mapping[str, Tensor], mesh: Mesh, dtype: Any, source: Checkpoint
) -> dict[str, Data]:
    def read(stored: Any, tensor: Tensor) -> Data:
        sharding = NamedSharding(mesh, PartitionSpec(*tensor.spec))
        held = shardings.local_placement(tensor.shape, sharding)
        our_axes = np.argsort(tensor.as_stored(tuple(range(len(tensor.shape)))))
        parts = {
            index: stored[tuple(slice(*span) for span in tensor.as_stored(index))]
            .transpose(our_axes)
            .astype(dtype)
            for index in set(held.values())
        }
        shards = {device: parts[index] for device, index in held.items()}
        return client.transfer_shards_to_device(shards, tensor.shape, sharding)

    with _opened(source, tensors) as stored:
        return {name: read(stored[name], tensor) for name, tensor in tensors.items()}


@contextlib.contextmanager
def _opened(source: Checkpoint, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Any]]:
    safetensors = optional("safetensors")
    with contextlib.ExitStack() as stack:
        stored: dict[str, Any] = {}
        for path in source.weight_files():
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path.name} of {source.name} is not a safetensors file: {error}") from None
            stored |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        for name, tensor in tensors.items():
            if name not in stored:
                raise ValueError(f"{source.name} has no tensor called {name}")
            shape, dtype = stored[name].get_shape(), stored[name].get_dtype()
            expected = list(tensor.as_stored(tensor.shape))
            if shape != expected or dtype not in _FLOATS:
                raise ValueError(
                    f"{name} of {source.name} is {dtype}{shape}, expected floats of shape {expected}"
                )
        # Buffers such as running statistics may be left over, but a whole layer means another architecture.
        layers = {match[0] for name in tensors if (match := _LAYER.match(name))}
        for name in stored:
            if (match := _LAYER.match(name)) and match[0] not in layers:
                raise ValueError(f"{source.name} has more layers than the model, such as {name}")
        yield stored
