"""Reads StableHLO that was made elsewhere, refuses what would crash the process, and makes it callable."""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from xrt.runtime import unstable
from xrt.runtime.errors import ProgramError

_BYTECODE_MAGIC = b"ML\xefR"
_HOST_CALL = re.compile(r"custom_call @\w*callback\w*|is_host_transfer = true|stablehlo\.(?:in|out)feed")
_COLLECTIVE = re.compile(
    r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter|partition_id|replica_id|send|recv)"
)
_OLD_MANUAL_SHARDING = re.compile(r"SPMDFullToShardShape|SPMDShardToFullShape|@xla\.sdy\.\w+")
_CALLEE_ATTRIBUTES = ("callee", "decomposition", "called_computations", "called_computation", "computation")
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *(name for name in dir(jnp) if name.startswith("float8_")),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)


def as_text(name: str, module: object) -> str:
    if isinstance(module, str):
        return module
    if not isinstance(module, bytes | bytearray | memoryview):
        raise ProgramError(f"{name} must be StableHLO text or bytecode, found {type(module).__name__}")
    if bytes(module[:4]) == _BYTECODE_MAGIC:
        return _read_bytecode(name, bytes(module))
    try:
        return bytes(module).decode()
    except UnicodeDecodeError:
        raise ProgramError(f"{name} is neither MLIR bytecode nor UTF-8 text") from None


def _read_bytecode(name: str, bytecode: bytes) -> str:
    """In a child process, since damaged bytecode can abort or hang MLIR's reader."""
    command = [sys.executable, "-c", unstable.BYTECODE_READER]
    try:
        child = subprocess.run(command, input=bytecode, capture_output=True, timeout=60 + len(bytecode) / 1e6)
    except subprocess.TimeoutExpired:
        raise ProgramError(f"{name} is damaged bytecode: reading it timed out") from None
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "the reader crashed"
        raise ProgramError(f"{name} is damaged bytecode, or is from a newer JAX: {cause}")
    return child.stdout.decode()


def parse(text: str) -> ir.Module:
    """Needs an MLIR context."""
    try:
        module = ir.Module.parse(text.removeprefix("\ufeff"))
    except ir.MLIRError as error:
        raise ProgramError(
            f"module is not valid StableHLO: {str(error).partition(':')[2].strip()[:500]}"
        ) from None
    functions = _functions(module)
    if "main" not in functions:
        raise ProgramError("module has no function called @main")
    for operation in module.body.operations:
        if operation.operation.name not in ("func.func", "sdy.mesh"):
            raise ProgramError(f"module has {operation.operation.name} outside any function")
    if found := _OLD_MANUAL_SHARDING.search(str(module)):
        raise ProgramError(f"module uses GSPMD's manual partitioning ({found[0]}); export it with Shardy")
    if count(module, "mhlo.num_replicas") > 1:
        raise ProgramError("module has several replicas, as pmap makes; use partitions, as shard_map does")
    _check_calls(functions, ["main"], partitioned=True, checked=set())
    return module


def _functions(module: ir.Module) -> dict[str, Any]:
    return {op.sym_name.value: op for op in module.body.operations if isinstance(op, func.FuncOp)}


def main_of(module: Any) -> Any:
    return _functions(module)["main"]


def count(module: ir.Module, attribute: str) -> int:
    attributes = module.operation.attributes
    return ir.IntegerAttr(attributes[attribute]).value if attribute in attributes else 1


def operations(parent: Any) -> Iterator[Any]:
    """The operations directly inside another."""
    for region in parent.regions:
        for block in region.blocks:
            yield from list(block.operations)


def _check_calls(
    functions: dict[str, Any], stack: list[str], *, partitioned: bool, checked: set[tuple[str, bool]]
) -> None:
    """Recursion overflows the compiler's stack, and a collective in code that it partitions aborts it."""
    if (stack[-1], partitioned) in checked:
        return
    if functions[stack[-1]].is_external:
        raise ProgramError(f"module declares @{stack[-1]} and does not define it")
    pending = [(operation, partitioned) for operation in operations(functions[stack[-1]])]
    while pending:
        operation, automatic = pending.pop()
        name = operation.operation.name
        if automatic and _COLLECTIVE.fullmatch(name):
            raise ProgramError(f"module has {name} outside a manual computation, such as shard_map makes")
        for callee in _callees(operation):
            if callee not in functions:
                raise ProgramError(f"module calls @{callee} and does not define it")
            if callee in stack:
                raise ProgramError(f"module calls @{callee} recursively")
            _check_calls(functions, [*stack, callee], partitioned=automatic, checked=checked)
        pending += [
            (inner, automatic and name != "sdy.manual_computation") for inner in operations(operation)
        ]
    checked.add((stack[-1], partitioned))


def _callees(operation: Any) -> list[str]:
    named = [operation.attributes[key] for key in _CALLEE_ATTRIBUTES if key in operation.attributes]
    listed = [item for found in named for item in (found if isinstance(found, ir.ArrayAttr) else [found])]
    return [item.value for item in listed if isinstance(item, ir.FlatSymbolRefAttr)]


def strip_locations(module: Any) -> None:
    """Source paths and lines reach an executable's fingerprint, by which hosts match up their launches.

    On JAX 0.12, hosts that run the same code from different folders would wait for each other for ever.
    """
    with module.context:
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)


def refuse_host_calls(name: str, text: str) -> None:
    """A raw executable has no Python function to call, and crashes."""
    if found := _HOST_CALL.search(text):
        raise ProgramError(f"{name} calls back to the host ({found[0]}), which a program cannot do")


def needs_lapack(text: str) -> bool:
    return re.search(r"custom_call @(lapack|blas)_", text) is not None


def spec_of(name: str, value_type: ir.Type) -> jax.ShapeDtypeStruct:
    dtypes = {str(mlir.dtype_to_ir_type(jnp.dtype(dtype))): jnp.dtype(dtype) for dtype in _DTYPES}
    if not isinstance(value_type, ir.RankedTensorType) or str(value_type.element_type) not in dtypes:
        raise ProgramError(f"{name} is {value_type}, which a handle cannot hold")
    if not value_type.has_static_shape:
        raise ProgramError(f"{name} is {value_type}; for a dimension that varies, use xrt.DynamicProgram")
    return jax.ShapeDtypeStruct(tuple(value_type.shape), dtypes[str(value_type.element_type)])


def as_function(module: ir.Module, outputs: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Any]:
    """A function for `jax.jit` to trace, which lowers to a call of the module."""
    results = tuple((output.shape, np.dtype(output.dtype)) for output in outputs)
    bytecode = mlir.module_to_bytecode(module)
    return lambda *arguments: _call.bind(*arguments, bytecode=bytecode, results=results)


def _lower_call(context: mlir.LoweringRuleContext, *arguments: Any, bytecode: bytes, results: object) -> Any:
    entry = unstable.inline_module(context, bytecode)
    return func.CallOp(entry.type.results, entry.sym_name.value, list(arguments)).results


_call = Primitive("stablehlo_call")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, bytecode, results: [jax.core.ShapedArray(*result) for result in results])
mlir.register_lowering(_call, _lower_call)
