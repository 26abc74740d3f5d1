"""Makes a JAX function into a kernel for a client's devices or for the host, and crosses between the two."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import perf_counter
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.dispatch.arrays import NUMBERS, Arrays, is_number, narrowed, type_of
from xrt.dispatch.concrete import NotStaticError, needed_numbers
from xrt.dispatch.keys import HOST_ARRAYS
from xrt.dispatch.snapshot import Snapshot, bound_to
from xrt.dispatch.table import DEVICE, Kernel
from xrt.runtime import lowering, shardings, unstable
from xrt.runtime.client import ComputationClient
from xrt.runtime.compilation import CACHED_PROGRAMS
from xrt.runtime.copies import compare_copies
from xrt.runtime.data import ArrayType, Data
from xrt.runtime.executable import Executable
from xrt.runtime.host_arrays import local_parts
from xrt.runtime.program import Program

Compile = Callable[[Program], Executable]
Kinds = tuple[type, ...]
T = TypeVar("T")
_CACHED_NUMBERS = 32


class Devices:
    """`compile` stands in for the client's, so that a stage can have its hosts compile together."""

    def __init__(self, client: ComputationClient, compile: Compile | None = None) -> None:
        self.client, self.compile = client, compile or client.compile
        self._relayout = functools.lru_cache(CACHED_PROGRAMS)(self._compile_relayout)
        # An upload costs several launches, and most numbers come again. No kernel donates.
        self._number = functools.lru_cache(_CACHED_NUMBERS)(self._upload_number)

    def download(self, data: Data) -> np.ndarray:
        """The whole array, on every host."""
        if shardings.local_cover(data.type.shape, data.sharding) is None:
            data = self.placed(data, shardings.replicated_like(data.sharding))
        return self.client.transfer_from_device(data)

    def upload(self, name: str, target: Sharding, array: Any) -> Data:
        """Hosts whose copies differ refuse it by that name."""
        _compare({name: array}, target)
        return self.client.transfer_to_device(array, target, compare=False)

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

    def compared(self, name: str, kernel: Kernel, home: Sharding) -> Kernel:
        """A host kernel whose results will count as replicated on `home`."""

        def on_every_host(*operands: Any, **params: Any) -> Any:
            result = kernel(*operands, **params)
            _compare(
                {f"result {at} of {name}": array for at, array in enumerate(jax.tree.leaves(result))}, home
            )
            return result

        return kernel if home.is_fully_addressable else on_every_host

    def through_host(self, name: str, kernel: Kernel) -> Kernel:
        """Serves handles with a host kernel."""
        counted = self.counted(kernel)

        def crossing(*operands: Any, **params: Any) -> Any:
            home = _home(jax.tree.leaves(operands), params.pop(DEVICE, None))
            fetched = jax.tree.map(lambda at: self.download(at) if isinstance(at, Data) else at, operands)
            result = self.compared(name, counted, home)(*fetched, **params)
            return jax.tree.map(lambda at: self.client.transfer_to_device(at, home, compare=False), result)

        return crossing

    def kernel(self, function: Kernel, numbers: Kinds = NUMBERS) -> Kernel:
        """Uploads NumPy operands and those `numbers`. The rest is compiled in, like the parameters."""
        client, calls = self.client, _Calls(function, (Data, *HOST_ARRAYS, *numbers))

        def on_devices(*operands: Any, **params: Any) -> Any:
            arrays, device = Arrays(operands, calls.kinds), params.pop(DEVICE, None)
            home = None if device is None else _home(arrays.found, device)
            handles = [
                given if type(given) is Data else self._uploaded(at, given, _home(arrays.found, None))
                for at, given in enumerate(arrays.found)
            ]

            def build(flat: Kernel) -> tuple[Executable, Any]:
                weak = [_spec(given).weak_type for given in arrays.found]
                specs = [data.spec.update(weak_type=at) for data, at in zip(handles, weak, strict=True)]
                return self._compile_call(flat, specs, home)

            forms = tuple([data.type for data in handles]), tuple(map(type, arrays.found)), home
            executable, results = calls.compiled(arrays, params, forms, build)
            return results.unflatten(client.execute_replicated(executable, handles))

        return on_devices

    def _uploaded(self, at: int, operand: Any, home: Sharding) -> Data:
        name = f"operand {at}"
        if not is_number(operand):
            return self.upload(name, home, operand)
        array = narrowed(name, operand)
        _compare({name: array}, home)  # Outside the cache, which one host may hit while another misses.
        return self._number(array.tobytes(), array.dtype, home)

    def _upload_number(self, bits: bytes, dtype: np.dtype[Any], home: Sharding) -> Data:
        return self.client.transfer_to_device(np.frombuffer(bits, dtype)[0], home, compare=False)

    def _compile_call(
        self, function: Kernel, specs: Sequence[jax.ShapeDtypeStruct], home: Sharding | None
    ) -> tuple[Executable, Any]:
        results = []

        def call(*arrays: jax.Array) -> Any:
            results.append(jax.tree.structure(result := function(*arrays)))
            return result

        program = Program.from_function(call, *specs, out_shardings=home)
        return self.compile(program), results[0]

    def _compile_relayout(self, have: ArrayType, want: Sharding) -> Executable:
        return self.compile(Program.from_function(lambda array: array, have.spec, out_shardings=want))


class _Calls:
    """What has been compiled of one function. Operands of those `kinds` are traced."""

    def __init__(self, function: Kernel, kinds: Kinds) -> None:
        self._function, self.kinds = function, kinds
        self._bound = [("the function's own object", at) for at in bound_to(function)]
        self._compiled: dict[Hashable, Any] = {}

    def compiled(
        self, arrays: Arrays, params: dict[str, Any], forms: tuple[Any, ...], build: Callable[[Kernel], T]
    ) -> T:
        """`build` must trace at once, while what is compiled in is as the key has it."""
        named = [*self._bound, *params.items()]
        if len(arrays.found) + 1 != arrays.tree.num_nodes:  # The usual call has nothing but arrays.
            named.append(("an operand", (*arrays.others, arrays.metadata)))
        snapshot = Snapshot(named) if named else None
        key = arrays.tree, forms, *params, snapshot and snapshot.key, unstable.trace_context()
        found: T | None = self._compiled.get(key)
        if found is None:
            if len(self._compiled) >= CACHED_PROGRAMS:
                del self._compiled[next(iter(self._compiled))]
            flat = arrays.filling(functools.partial(self._function, **params))
            with snapshot.tracing() if snapshot else contextlib.nullcontext():
                try:
                    found = self._compiled[key] = build(flat)
                except Exception as error:
                    _blame_numbers(flat, arrays, error)
                    raise
        return found


def _blame_numbers(function: Kernel, arrays: Arrays, error: Exception) -> None:
    numbers = {at: given for at, given in enumerate(arrays.found) if isinstance(given, NUMBERS)}
    if needed := needed_numbers(function, list(map(_spec, arrays.found)), numbers):
        leaf = arrays.chosen(range(len(arrays.others)))[needed[0]]
        raise NotStaticError(
            f"the kernel needs the value of operand {leaf}, which is traced; pass it as a parameter"
        ) from error


def _spec(operand: Any) -> jax.ShapeDtypeStruct:
    if is_number(operand):
        return type_of(operand)
    return operand.spec if type(operand) is Data else jax.ShapeDtypeStruct(operand.shape, operand.dtype)


def _compare(arrays: dict[str, Any], target: Sharding) -> None:
    if not target.is_fully_addressable:
        compare_copies(
            {name: local_parts(name, np.asarray(at), target) for name, at in arrays.items()}, target
        )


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


def host_kernel(function: Kernel, numbers: Kinds = NUMBERS) -> Kernel:
    """Has XLA compile a JAX function for this host's CPU."""
    calls = _Calls(function, (*HOST_ARRAYS, *numbers))

    def on_host(*operands: Any, **params: Any) -> Any:
        arrays = Arrays(operands, calls.kinds)
        forms = tuple(
            [(at.shape, at.dtype) if isinstance(at, HOST_ARRAYS) else type(at) for at in arrays.found]
        )
        with on_this_hosts_cpu():
            run = calls.compiled(arrays, params, forms, lambda at: jax.jit(at).lower(*arrays.found).compile())
            return jax.tree.map(np.asarray, run(*arrays.found))

    return on_host
