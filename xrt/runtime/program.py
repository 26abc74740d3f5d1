"""A computation that is ready to compile: StableHLO and the types at its edges."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
from jax.sharding import NamedSharding

from xrt.runtime.unstable import Device


class ArgumentError(ValueError):
    """An argument that the runtime cannot take. Raw execution would crash on it or give wrong numbers."""


@dataclass(frozen=True)
class Program:
    stablehlo: str
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    devices: tuple[Device, ...]  # In the order of the program's partitions.

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], *inputs: jax.ShapeDtypeStruct, out_sharding: NamedSharding
    ) -> Self:
        for position, spec in enumerate(inputs):
            if getattr(spec.sharding, "mesh", None) != out_sharding.mesh:
                raise ArgumentError(f"input {position} needs a NamedSharding on the output's mesh")
        # Raw execution passes every argument, so none may be pruned.
        lowered = jax.jit(function, out_shardings=out_sharding, keep_unused=True).lower(*inputs)
        outputs = tuple(
            jax.ShapeDtypeStruct(output.shape, output.dtype, sharding=out_sharding)
            for output in jax.tree.leaves(lowered.out_info)
        )
        return cls(lowered.as_text(), inputs, outputs, tuple(out_sharding.mesh.devices.flat))
