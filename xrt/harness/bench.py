"""`xrt.Bench`: the measuring loop, with the short way to time and check plain JAX functions."""

import contextlib
import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.dispatch.arrays import Arrays, narrowed
from xrt.graph.crossing import is_key
from xrt.harness.agreement import agree
from xrt.harness.arrays import origin_of
from xrt.harness.audit import AUDIT, count_collectives
from xrt.harness.compare import Expected, compare
from xrt.harness.loop import Loop
from xrt.harness.samples import Operation
from xrt.runtime import shardings, unstable
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.topology.group import AXIS

CALL = "its call on the bench"
_ROWS = PartitionSpec(AXIS)


class Bench(Loop):
    """What a stage works with on one host. Every host must make the same calls in the same order."""

    @property
    def mesh(self) -> Mesh:
        """The devices of the case, along the one axis "x"."""
        return self.group.mesh

    def put(self, array: Any, spec: PartitionSpec = _ROWS) -> jax.Array:
        """Takes the whole array, and uploads the parts that this host's devices hold."""
        whole = narrowed("the array", array)
        agree(self.group, {CALL: f"put {whole.dtype}{list(whole.shape)} as {spec}"})
        return self.client.array_over(self.client.transfer_to_device(whole, NamedSharding(self.mesh, spec)))

    def time(
        self,
        op: str,
        function: Callable[..., Any],
        *arguments: Any,
        bytes: int | None = None,
        work: float | None = None,
        work_unit: str = "items",
    ) -> Any:
        """Compiles, warms up, times each device, and returns the last result. Amounts are for one device."""
        _check_name(op, [row["op"] for _, _, row in self._timings])
        _check_amounts(bytes=bytes, work=work)
        agree(self.group, {CALL: f"time {op}, with bytes={bytes} and work={work} {work_unit}"})
        given, trees = Arrays(arguments, (jax.Array, np.ndarray)), []
        placed = (getattr(at, "sharding", None) for at in given.found)
        mesh: Any = next((at.mesh for at in placed if isinstance(at, NamedSharding)), self.mesh)
        inputs = [
            self._on_every_device(jax.random.key_data(at) if is_key(at.dtype) else at, mesh)
            for at in given.found
        ]
        specs = [
            data.spec.update(weak_type=jax.typeof(at).weak_type)
            for at, data in zip(given.found, inputs, strict=True)
        ]

        def traced(*arrays: jax.Array) -> Any:
            leaves, tree = jax.tree.flatten(given.filling(function)(*map(_as_given, given.found, arrays)))
            if not leaves:
                raise ValueError(f"{op} returns no array, so the compiler would delete its work")
            trees.append(tree)
            return leaves

        with contextlib.nullcontext() if inputs else jax.set_mesh(mesh):
            program = Program.from_function(traced, *specs)
        executable, outputs = self.compile(program), list[Data]()
        is_collective = bool(count_collectives(unstable.optimized_hlo(executable.raw)))
        members = self.group.size if is_collective else 1
        operation = Operation(op, int(bytes) if bytes else None, group_size=members, collective=is_collective)
        if work:
            operation = replace(operation, work=float(work) * members, work_unit=str(work_unit))

        def launch() -> Data:
            outputs.extend(self.client.execute_replicated(executable, inputs))
            return outputs[0]  # A device has all its outputs at once.

        self.client.wait(inputs)
        for _ in self.rounds():
            outputs.clear()
            self.time_steps(operation, launch)
        return jax.tree.unflatten(trees[-1], map(self.client.array_over, outputs))

    def check(self, name: str, found: jax.Array, expected: Any, *, rtol: float = 0, atol: float = 0) -> None:
        """Judges each of this host's devices by its shard. `expected` is the whole array."""
        _check_name(name, [AUDIT])
        _check_amounts(rtol=rtol, atol=atol)
        whole = np.asarray(expected)
        if not (isinstance(found, jax.Array) and found.sharding.device_set <= self.group.ordinals.keys()):
            raise TypeError(f"{name} must be a jax.Array on bench.mesh, found {type(found).__name__}")
        if found.shape != whole.shape or not found.size:
            shapes = f"has the shape {list(found.shape)}, and is expected to have {list(whole.shape)}"
            raise ValueError(f"{name} {shapes if found.size else 'is empty, so nothing can be compared'}")
        agree(self.group, {CALL: f"check {name}, with rtol={rtol} and atol={atol}"})
        data = self.client.handle_over(found)
        parts = shardings.local_placement(data.shape, data.sharding)
        for device, shard in self.client.get_shards(data).items():
            held, wanted = _alike(
                self.client.transfer_from_device(shard), whole[shardings.slices(parts[device])], rtol or atol
            )
            self.judge(name, device, compare(held, Expected(wanted, origin_of(parts[device])), atol, rtol))

    def _on_every_device(self, array: Any, mesh: Any) -> Data:
        if isinstance(array, jax.Array) and array.sharding.device_set == self.group.ordinals.keys():
            return self.client.handle_over(array)
        if isinstance(array, jax.Array) and array.sharding.num_devices > 1:
            raise ValueError("an array must be on all the devices of bench.mesh, or on just one")
        return self.client.transfer_to_device(
            narrowed("an array", array), NamedSharding(mesh, PartitionSpec())
        )


def _as_given(given: Any, array: jax.Array) -> Any:
    """The client holds a typed key as its bits."""
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(given)) if is_key(given.dtype) else array


def _check_name(name: object, taken: list[str]) -> None:
    if not (isinstance(name, str) and name):
        raise TypeError(f"the first argument is a name, such as 'gelu'; found {name!r}")
    if name in taken:
        raise ValueError(f"the name {name} is taken in this case; give another")


def _check_amounts(**amounts: object) -> None:
    for name, amount in amounts.items():
        if amount is not None and not (isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf):
            raise ValueError(f"{name} must be a finite number, 0 or more; found {amount!r}")


def _alike(found: np.ndarray, expected: Any, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """With no tolerance, a float is right if it is the nearest to what is expected."""
    is_float = jnp.issubdtype(found.dtype, jnp.inexact)
    if is_float and not tolerance and (np.iscomplexobj(found) or not np.iscomplexobj(expected)):
        with np.errstate(over="ignore"):
            nearest = np.asarray(expected).astype(found.dtype)
        if np.array_equal(np.isinf(nearest), np.isinf(expected)):  # An overflow is no rounding.
            return found, nearest
    dtypes = (np.float64 if at.dtype.kind == "V" else at.dtype for at in (found, expected))
    common = np.result_type(*dtypes)
    return found.astype(common, copy=False), np.asarray(expected, common)
