"""Every call into JAX that its API does not promise to keep. A JAX upgrade can break this module alone."""

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.extend.backend
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import Sharding

from xrt.errors import InputError
from xrt.version import untested

try:
    from jax._src import config, core, distributed, xla_bridge
    from jax._src.export.shape_poly import _DimExpr
    from jax._src.interpreters import pxla
    from jax._src.lax import linalg
    from jax._src.lib import _jax, xla_client

    # These would otherwise be missed only on a host, in the midst of a run.
    _NEEDED: list[Any] = [_jax.make_gloo_tcp_collectives, xla_bridge.make_cpu_client, xla_client.DeviceList]
    _NEEDED += [xla_client.batched_device_put, xla_client.batched_block_until_ready, xla_client.ArrayImpl]
    _NEEDED += [xla_client.HloSharding, xla_client.OpSharding, distributed.global_state, config.trace_context]
    _NEEDED += [config.embedded_constants_max_bytes, linalg.initialize_lapack]
    _NEEDED += [pxla.global_aval_to_result_handler, core.trace_state_clean, core.update_aval_with_sharding]
    ShardingTypeError = core.ShardingTypeError
except (ImportError, AttributeError) as error:
    raise InputError(untested("JAX", jax.__version__, error)) from None

Device = Any  # jax.Device is a value, which type checkers do not accept as a type.
LoadedExecutable = Any
if TYPE_CHECKING:
    HloSharding = Any
    OpSharding = Any
else:
    HloSharding, OpSharding = xla_client.HloSharding, xla_client.OpSharding

# Prints the text of the bytecode on standard input. It imports jaxlib alone, which is several times faster.
BYTECODE_READER = """
import resource, sys
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

bytecode = sys.stdin.buffer.read()
resource.setrlimit(resource.RLIMIT_DATA, (2**32 + 20 * len(bytecode),) * 2)  # A damaged length asks for more.
registry = ir.DialectRegistry()
_jax_mlir_ext.register_dialects(registry)
with ir.Context() as context:
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for register in (chlo.register_dialect, mhlo.register_mhlo_dialect, sdy.register_dialect):
        register(context)
    stablehlo.register_dialect(context)
    module = _jax.mlir.deserialize_portable_artifact(bytecode, context)
    # The usual form of some operations cannot be parsed back.
    sys.stdout.buffer.write(module.operation.get_asm(print_generic_op_form=True, binary=True))
"""
_DISTRIBUTED: Any = distributed.global_state
_WATCHING = threading.RLock()


def bind_cpu_collectives(address: str) -> None:
    """Left alone, gloo listens on whatever the hostname resolves to, which peers may not reach."""

    def make_client() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(_DISTRIBUTED.client, hostname=address)
        return xla_bridge.make_cpu_client(collectives=collectives)

    jax.extend.backend.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def barrier(name: str, process_ids: Sequence[int], timeout_seconds: float) -> None:
    """It goes through JAX's coordination service, so it touches no device. A name can be used again."""
    _DISTRIBUTED.client.wait_at_barrier(name, int(timeout_seconds * 1000), list(process_ids))


class KeyValueStore:
    """The coordination service's store of texts. Keys are paths, and a folder's ends in a slash."""

    def post(self, key: str, text: str) -> None:
        _DISTRIBUTED.client.key_value_set(key, text)

    def read(self, key: str, timeout_seconds: float) -> str:
        return str(_DISTRIBUTED.client.blocking_key_value_get(key, int(timeout_seconds * 1000)))

    def read_all(self, folder: str) -> dict[str, str]:
        return dict(_DISTRIBUTED.client.key_value_dir_get(folder))

    def remove(self, folder: str) -> None:
        _DISTRIBUTED.client.key_value_delete(folder)


def put(
    shards: Mapping[Device, np.ndarray], shape: tuple[int, ...], sharding: Sharding, *, copy: bool
) -> jax.Array:
    """On CPU, `jax.device_put` aliases a 64-byte-aligned source even with `may_alias=False`."""
    device, first = next(iter(shards.items()))
    array: jax.Array = xla_client.batched_device_put(
        _aval(shape, first.dtype, sharding),
        sharding,
        list(shards.values()),
        list(shards),
        committed=True,
        # An accelerator cannot alias host memory; forcing there would only add a staging copy.
        force_copy=copy and device.platform == "cpu",
    )
    return array


def buffers_of(array: jax.Array) -> list[jax.Array]:
    """Several times faster than going through `addressable_shards`."""
    return list(array._arrays)  # type: ignore[attr-defined]


def block_until_ready(arrays: Sequence[jax.Array]) -> None:
    xla_client.batched_block_until_ready(arrays)


def as_tile_assignment(hlo: HloSharding) -> HloSharding:
    """XLA can also write a sharding as named axes."""
    return HloSharding.v3_to_v2_sharding(hlo)


def shardings_of(exported: jax.export.Exported) -> list[list[Any]]:
    """Those of the inputs, then the outputs. Each is a NamedSharding, an older HloSharding, or None."""
    sides = [
        (exported._in_named_shardings, exported.in_shardings_hlo),
        (exported._out_named_shardings, exported.out_shardings_hlo),
    ]
    return [[named or hlo for named, hlo in zip(*side, strict=True)] for side in sides]


@contextlib.contextmanager
def embedded_constants() -> Iterator[None]:
    """Newer JAX would turn large closed-over constants into hidden arguments."""
    with config.embedded_constants_max_bytes(2**62):
        yield


def inline_module(context: mlir.LoweringRuleContext, bytecode: bytes) -> Any:
    """Copies a module into the one being lowered, and returns its entry function."""
    outer = context.module_context
    inner = ir.Module.parse(bytecode, outer.module.context)
    name = mlir.merge_mlir_modules(outer.module, "foreign", inner, dst_symtab=outer.symbol_table)
    return outer.symbol_table[name]


def has_symbolic_shapes(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args["shape_poly_state"].uses_dim_vars)


def load_lapack() -> None:
    """JAX does this as it lowers. A program that was lowered elsewhere would call a null pointer."""
    linalg.initialize_lapack()


def compile_uncached(module: bytes, devices: Sequence[Device], free: Sequence[bool]) -> LoadedExecutable:
    """Bypasses JAX's persistent cache. The compiler chooses the sharding of the `free` outputs."""
    backend, listed = devices[0].client, xla_client.DeviceList(tuple(devices))
    options = _options([device.id for device in devices], free, backend)
    with mlir.make_ir_context():
        return backend.compile_and_load(ir.Module.parse(module), listed, options)


def compile_unplaced(lowered: jax.stages.Lowered, partitions: int, flags: Mapping[str, Any]) -> None:
    """For its dumps alone, on the CPU backend, which need not have that many devices."""
    device, options = jax.local_devices(backend="cpu")[0], _options(range(partitions), [True])
    options.env_option_overrides = list(flags.items())
    device.client.compile_and_load(lowered.compiler_ir(), xla_client.DeviceList((device,)), options)


def _options(ids: Sequence[int], free: Sequence[bool], backend: Any = None) -> Any:
    options = jax.extend.backend.get_compile_options(1, len(ids), np.array([ids]), backend=backend)
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = list(free)
    return options


def host_callbacks(lowered: Any) -> Sequence[Any]:
    return list(lowered._lowering.compile_args["host_callbacks"])


def compile_only(module: str, device: Device) -> None:
    """For a device that is not there."""
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    with mlir.make_ir_context():
        device.client.compile(ir.Module.parse(module), xla_client.DeviceList((device,)), options)


def trace_context() -> Hashable:
    """The settings that a trace depends on, such as 64-bit mode and the mesh."""
    return cast(Hashable, config.trace_context())


def plain_jaxpr(traced: jax.stages.Traced) -> Any:
    """Newer JAX keeps some functions as primitives of their own until it lowers them."""
    return traced.lojax.jaxpr if traced.jaxpr.is_high else traced.jaxpr


def relabelled(array: jax.Array, *, weak: bool, committed: bool) -> jax.Array:
    """The same memory."""
    aval = jax.typeof(array).update(weak_type=weak)
    return cast(jax.Array, xla_client.ArrayImpl(aval, array.sharding, buffers_of(array), committed, True))


def is_tracing() -> bool:
    return not core.trace_state_clean()


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carried, _ = params["ft_in"].unpack()
    return len(consts), len(carried)


def manual_axes(params: Mapping[str, Any]) -> frozenset[Hashable]:
    """Those that a `shard_map` takes over."""
    return frozenset(params["newly_manual_axes"])


def dimension_terms(dimension: Any) -> list[tuple[int, list[tuple[str | None, Sequence[Any]]]]]:
    """A symbolic size is a sum of multiples of products. A factor with no operation is the variable."""
    return [
        (times, [(item.operation, item.operands) for item, power in term._factors for _ in range(power)])
        for term, times in dimension._sorted_terms
    ]


@contextlib.contextmanager
def watching_dimensions(watcher: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """JAX answers `==`, `bool` and `hash` of a symbolic size without knowing its value.

    `watcher` first gets the file that asks, the size, and what it is compared with, or None for a hash.
    """

    def watched(name: str, answer: Callable[..., Any]) -> Callable[..., Any]:
        def method(size: Any, *other: Any) -> Any:
            compared = other[0] if other else 0 if name == "__bool__" else None
            watcher(sys._getframe(1).f_globals.get("__file__") or "", size, compared)
            return answer(size, *other)

        return method

    with _WATCHING:
        own = {name: vars(_DimExpr).get(name) for name in ("__eq__", "__ne__", "__hash__", "__bool__")}
        for name, answer in own.items():
            setattr(_DimExpr, name, watched(name, answer or (lambda _: True)))
        try:
            yield
        finally:
            for name, answer in own.items():
                setattr(_DimExpr, name, answer) if answer else delattr(_DimExpr, name)


def optimized_hlo(executable: LoadedExecutable) -> str:
    return str(executable.get_hlo_text())


def load_executable(serialized: bytes, devices: Sequence[Device]) -> LoadedExecutable:
    return devices[0].client.deserialize_executable(serialized, xla_client.DeviceList(tuple(devices)))


# It checks only byte sizes, and a wrong one can crash the process.
RAW_CALL = "execute([{}]).consume_with_handlers(packers)"


def raw_call_names(
    executable: LoadedExecutable, outputs: Sequence[jax.ShapeDtypeStruct]
) -> dict[str, object]:
    packers = [
        pxla.global_aval_to_result_handler(_aval(spec.shape, spec.dtype, spec.sharding), spec.sharding, True)
        for spec in outputs
    ]
    return {"execute": executable.execute_sharded, "packers": packers}


def compiled_call(compiled: jax.stages.Compiled) -> Callable[..., Sequence[jax.Array]]:
    """What `compiled(...)` calls, without the Python frame in front of it."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


def _aval(shape: tuple[int, ...], dtype: np.dtype[Any], sharding: Sharding) -> Any:
    return core.update_aval_with_sharding(jax.core.ShapedArray(shape, dtype), sharding)
