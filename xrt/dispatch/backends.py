"""Makes a JAX function into a kernel for a client's devices or for the host, and crosses between the two."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import perf_counter
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.dispatch.arrays import Arrays, frozen
from xrt.dispatch.keys import HOST_ARRAYS
from xrt.dispatch.table import DEVICE, Kernel
from xrt.runtime import lowering, shardings, unstable
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import ArrayType, Data
from xrt.runtime.executable import Executable
from xrt.runtime.execution import CACHED_PROGRAMS
from xrt.runtime.program import Program

Compile = Callable[[Program], Executable]


class Devices:
    """`compile` stands in for the client's, so that a stage can have its hosts compile together."""

    def __init__(self, client: ComputationClient, compile: Compile | None = None) -> None:
        self.client, self.compile = client, compile or client.compile
        self._relayout = functools.lru_cache(CACHED_PROGRAMS)(self._compile_relayout)

    def download(self, data: Data) -> np.ndarray:
        """The whole array, on every host."""
        if shardings.local_cover(data.type.shape, data.sharding) is None:
            data = self.placed(data, shardings.replicated_like(data.sharding))
        return self.client.transfer_from_device(data)

    def placed(self, data: Data, sharding: Sharding) -> Data:
        """Unlike `reshard`, which hosts must agree on at every call, this keeps its executable."""
        if shardings.same_placement(data.type.shape, data.sharding, sharding):
            return data
        return self.client.execute_replicated(self._relayout(data.type, sharding), [data])[0]

    def counted(self, kernel: Kernel) -> Kernel:
        """A host kernel that runs as a fallback."""

        def fallback(*operands: Any, **params: Any) -> Any:
            began = perf_counter()
            result = kernel(*operands, **params)
            self.client.metrics.add(fallbacks=1, fallback_seconds=perf_counter() - began)
            return result

        return fallback

    def through_host(self, kernel: Kernel) -> Kernel:
        """Serves handles with a host kernel."""
        counted = self.counted(kernel)

        def crossing(*operands: Any, **params: Any) -> Any:
            home = _home(jax.tree.leaves(operands), params.pop(DEVICE, None))
            fetched = jax.tree.map(lambda at: self.download(at) if isinstance(at, Data) else at, operands)
            return jax.tree.map(
                lambda at: self.client.transfer_to_device(at, home), counted(*fetched, **params)
            )

        return crossing

    def kernel(self, function: Kernel) -> Kernel:
        """Uploads NumPy operands. Whatever else is not a handle is compiled in, like the parameters."""
        client, compiled = self.client, dict[Hashable, tuple[Executable, Any]]()

        def on_devices(*operands: Any, **params: Any) -> Any:
            arrays, device = Arrays(operands, (Data, *HOST_ARRAYS)), params.pop(DEVICE, None)
            home = None if device is None else _home(arrays.found, device)
            handles = [
                at if type(at) is Data else client.transfer_to_device(at, _home(arrays.found, None))
                for at in arrays.found
            ]
            types = tuple([data.type for data in handles])
            key = arrays.key, types, frozen(params) if params else None, home, unstable.trace_context()
            if key not in compiled:
                if len(compiled) >= CACHED_PROGRAMS:
                    del compiled[next(iter(compiled))]
                compiled[key] = self._compile_call(
                    arrays.filling(functools.partial(function, **params)), handles, home
                )
            executable, results = compiled[key]
            return results.unflatten(client.execute_replicated(executable, handles))

        return on_devices

    def _compile_call(
        self, function: Kernel, handles: Sequence[Data], home: Sharding | None
    ) -> tuple[Executable, Any]:
        results = []

        def call(*arrays: jax.Array) -> Any:
            results.append(jax.tree.structure(result := function(*arrays)))
            return result

        program = Program.from_function(call, *(data.spec for data in handles), out_shardings=home)
        return self.compile(program), results[0]

    def _compile_relayout(self, have: ArrayType, want: Sharding) -> Executable:
        return self.compile(Program.from_function(lambda array: array, have.spec, out_shardings=want))


def _home(leaves: Sequence[Any], device: object) -> Sharding:
    """Where new arrays go: where a factory is told, or beside the handles."""
    if device not in (None, DEVICE):
        return shardings.as_sharding("device", device)
    handles = {f"operand {at}": leaf.sharding for at, leaf in enumerate(leaves) if isinstance(leaf, Data)}
    return lowering.home(handles.items())


@contextlib.contextmanager
def on_this_hosts_cpu() -> Iterator[None]:
    with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def host_kernel(function: Kernel) -> Kernel:
    """Has XLA compile a JAX function for this host's CPU."""
    compiled: dict[Hashable, Kernel] = {}

    def on_host(*operands: Any, **params: Any) -> Any:
        arrays = Arrays(operands, HOST_ARRAYS)
        if (key := (arrays.key, frozen(params))) not in compiled:
            compiled[key] = jax.jit(arrays.filling(functools.partial(function, **params)))
        with on_this_hosts_cpu():
            return jax.tree.map(np.asarray, compiled[key](*arrays.found))

    return on_host
