"""The bandwidth of each device's own memory, by STREAM's four kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from xrt.config import values
from xrt.results import fabrics
from xrt.stages.group import Group, GroupSize
from xrt.stages.kernel import Kernel, auto_launches
from xrt.stages.kind import Footprint, Load, Sampling, StageKind, param
from xrt.stages.loop import Operation
from xrt.stages.patterns import EXACT_UP_TO, Keys, Pattern, mix, tiled, whole_numbers
from xrt.stages.repeating import parse_repeats

# Each op's operand count and its arithmetic.
OPS: dict[str, tuple[int, Callable[..., Any]]] = {
    "copy": (1, lambda a: a),
    "scale": (1, lambda a: 3 * a),
    "add": (2, lambda a, b: a + b),
    "triad": (2, lambda a, b: a + 3 * b),
}
_TPU_BYTES_A_SAMPLE, _CPU_BYTES_A_SAMPLE = 2**34, 2**26
_TPU_BYTES, _CPU_BYTES = 2**28, 2**24


@dataclass(frozen=True)
class Memory(Sampling):
    op: str = param(list(OPS), values.choice("op", OPS), ", ".join(OPS))
    size: int | None = param(
        "256MiB",
        values.optional(values.size, "auto"),
        "bytes in each array, on each device; auto: 256MiB on a TPU, 16MiB on a CPU",
    )
    dtype: str = param("float32", values.dtype(EXACT_UP_TO), ", ".join(EXACT_UP_TO))
    repeats: int | None = param("auto", parse_repeats, "launches in each sample")


def _bytes(params: Memory, is_tpu: bool) -> int:
    return params.size or (_TPU_BYTES if is_tpu else _CPU_BYTES)


def _kernel(params: Memory, group: Group) -> Kernel:
    (count, arithmetic), dtype = OPS[params.op], jnp.dtype(params.dtype)
    elements = max(1, _bytes(params, group.wiring.is_tpu) // dtype.itemsize)
    shape, size, is_tpu = tiled(elements), elements * dtype.itemsize, group.wiring.is_tpu

    def operands(keys: Keys) -> list[jax.Array]:
        return [
            whole_numbers(shape, mix(keys.salt, at), EXACT_UP_TO[params.dtype] // 4) for at in range(count)
        ]

    pattern = Pattern(
        group.mesh,
        lambda keys: [jnp.zeros(shape, dtype), *(operand.astype(dtype) for operand in operands(keys))],
        lambda keys: arithmetic(*operands(keys)).astype(dtype),
    )
    repeats = params.repeats or auto_launches(size, _TPU_BYTES_A_SAMPLE if is_tpu else _CPU_BYTES_A_SAMPLE)
    operation = Operation(params.op, size, repeats=repeats, fabric=fabrics.HBM if is_tpu else fabrics.RAM)
    # JAX would hand back an operand that is returned as it is.
    return Kernel(pattern, lambda *arrays: jnp.copy(arithmetic(*arrays)), operation)


def footprint(params: Memory, size: GroupSize) -> Footprint:
    each = _bytes(params, size.is_tpu)
    checking = 0 if size.is_tpu else each  # A CPU does not fuse the whole comparison.
    return Footprint(per_device=(OPS[params.op][0] + 1) * each + checking, per_host=0)


KIND = StageKind(
    "memory",
    "Each device's own memory",
    Memory,
    footprint,
    lambda params, bench: _kernel(params, bench.group).run(params, bench),
    lambda params, group, seed: _kernel(params, group).planned,
    load=Load(("size",)),
)
