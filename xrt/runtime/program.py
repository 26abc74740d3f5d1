"""A computation that is ready to compile. Every source is lowered through `jax.jit`."""

import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.extend.mlir import deserialize_portable_artifact, refine_polymorphic_shapes
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.runtime import annotations, hlo_sharding, lowering, shardings, stablehlo, unstable
from xrt.runtime.data import device_dtype, written
from xrt.runtime.errors import ArgumentError, ProgramError
from xrt.runtime.lowering import Signature
from xrt.runtime.unstable import Device
from xrt.wording import plural


class Program:
    """Made by `from_function`, `from_export` or `from_stablehlo`. Equal programs share one compile."""

    def __init__(
        self,
        source: str,
        lowered: jax.stages.Lowered,
        signature: Signature,
        outputs: Sequence[Sharding | None],
        *,
        calls_back: bool = False,
    ) -> None:
        self.lowered, self.signature = lowered, signature
        stablehlo.strip_locations(lowered.compiler_ir())
        self.stablehlo: str = lowered.as_text()
        if not calls_back:
            stablehlo.refuse_host_calls(source, self.stablehlo)
        self.callbacks = unstable.host_callbacks(lowered) if calls_back else ()
        main = stablehlo.main_of(lowered.compiler_ir())
        if (len(main.type.inputs), len(main.type.results)) != (len(signature.inputs), len(outputs)):
            raise ProgramError(f"{source} has effects, such as on a jax.Ref, which a program cannot have")
        if re.search(r'mhlo\.layout_mode = "(?!default)', str(annotations.attributes_of(main, "res_attrs"))):
            raise ProgramError(f"{source} gives an output a layout, and a handle has only the default one")
        # None where the compiler chooses. On a mesh of explicit axes, tracing has already chosen.
        self.out_shardings: tuple[Sharding | None, ...] = tuple(
            given or traced.sharding for given, traced in zip(outputs, lowered.out_info, strict=True)
        )
        text = hashlib.sha256(self.stablehlo.encode()).digest()
        self._identity = (text, signature, self.out_shardings, *map(id, self.callbacks))
        self._hash = hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    @property
    def output_specs(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(output.shape, output.dtype, sharding=sharding)
            for output, sharding in zip(self.lowered.out_info, self.out_shardings, strict=True)
        ]

    def bytecode(self) -> bytes:
        """The module as a raw compiler takes it."""
        module: Any = self.lowered.compiler_ir()
        bytecode = mlir.module_to_bytecode(module)
        if unstable.has_symbolic_shapes(self.lowered):
            # An export keeps them inside, though its arguments are now known.
            bytecode = refine_polymorphic_shapes(bytecode, enable_shardy=True)
        return bytecode

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        *specs: Any,
        out_shardings: Any = None,
        donate: int | Collection[int] | None = None,
    ) -> Self:
        """Each spec is a `jax.ShapeDtypeStruct` or a pytree of them. The program takes and returns leaves.

        `out_shardings` is one sharding for all outputs or one for each; None lets the compiler choose.
        `donate` has the positions of the specs whose handles an execution uses up.
        """
        if not callable(function):
            raise ArgumentError(f"function must be callable, found {type(function).__name__}")
        return cls("function", *lowering.lower(function, specs, out_shardings, donate))

    @classmethod
    def from_export(
        cls,
        exported: jax.export.Exported | bytes,
        *specs: jax.ShapeDtypeStruct,
        devices: Sequence[Device] | None = None,
        out_shardings: Any = None,
        donate: int | Collection[int] | None = None,
    ) -> Self:
        """Takes an `Exported` or its serialised form. Symbolic shapes need specs, one for each leaf."""
        artifact = _as_exported(exported)
        order = _devices("exported", artifact.nr_devices, specs, out_shardings, devices)
        if order[0].platform not in [{"cuda": "gpu"}.get(name, name) for name in artifact.platforms]:
            raise ProgramError(f"exported is for {', '.join(artifact.platforms)}, not {order[0].platform}")

        taken, given = (
            [_exported_sharding(item, order) for item in side] for side in unstable.shardings_of(artifact)
        )
        inputs = _merged(
            [(a.shape, a.dtype, s) for a, s in zip(artifact.in_avals, taken, strict=True)], specs
        )

        def call(*leaves: Any) -> Any:
            arguments, keywords = jax.tree.unflatten(artifact.in_tree, leaves)
            return artifact.call(*arguments, **keywords)

        outputs = given if out_shardings is None else out_shardings
        return cls._foreign(
            "exported", call, inputs, outputs, _donated(artifact) if donate is None else donate, order
        )

    @classmethod
    def from_stablehlo(
        cls,
        module: str | bytes,
        *specs: jax.ShapeDtypeStruct,
        devices: Sequence[Device] | None = None,
        out_shardings: Any = None,
        donate: int | Collection[int] | None = None,
    ) -> Self:
        """Takes text or bytecode. Shardings and donations that are not given are the module's own."""
        text = stablehlo.as_text("module", module)
        with mlir.make_ir_context():
            parsed = stablehlo.parse(text)
            entry = stablehlo.main_of(parsed).type
            taken = [stablehlo.spec_of(f"argument {at}", kind) for at, kind in enumerate(entry.inputs)]
            given = [stablehlo.spec_of(f"output {at}", kind) for at, kind in enumerate(entry.results)]
            own = annotations.take(
                parsed, _devices("module", annotations.partitions(parsed), specs, out_shardings, devices)
            )
            call = stablehlo.as_function(parsed, given)
        for at, output in enumerate(given):
            device_dtype(f"output {at}", output.dtype)
        inputs = _merged([(a.shape, a.dtype, s) for a, s in zip(taken, own.inputs, strict=True)], specs)
        return cls._foreign(
            "module",
            call,
            inputs,
            own.outputs if out_shardings is None else out_shardings,
            own.donated if donate is None else donate,
            own.devices,
        )

    @classmethod
    def _foreign(
        cls,
        source: str,
        call: Callable[..., Any],
        inputs: Sequence[jax.ShapeDtypeStruct],
        out_shardings: Any,
        donate: int | Collection[int],
        devices: Sequence[Device],
    ) -> Self:
        everywhere = NamedSharding(Mesh(np.array(devices), ("x",)), PartitionSpec())
        fallback = everywhere if len(devices) > 1 else shardings.on_device(devices[0])
        try:
            program = cls(source, *lowering.lower(call, inputs, out_shardings, donate, fallback))
        except ArgumentError:
            raise
        except (ValueError, TypeError, RuntimeError) as error:
            raise ProgramError(f"{source} cannot be lowered: {error}") from error
        if set(program.signature.devices) != set(devices):
            raise ArgumentError(f"the shardings given are on other devices than {source} is to run on")
        return program


def _as_exported(exported: object) -> jax.export.Exported:
    if isinstance(exported, jax.export.Exported):
        return exported
    if not isinstance(exported, bytes | bytearray):
        raise ProgramError(
            f"exported must be a jax.export.Exported or bytes, found {type(exported).__name__}"
        )
    try:
        artifact = jax.export.deserialize(bytearray(exported))
    except Exception as error:  # Damage can show as nearly any error.
        raise ProgramError(f"exported is damaged, or is from a newer JAX: {error!r}") from error
    # Read where it can do no harm, before JAX reads it here.
    text = stablehlo.as_text("exported", artifact.mlir_module_serialized)
    with mlir.make_ir_context():
        stablehlo.parse(text)
    return artifact


def _donated(artifact: jax.export.Exported) -> list[int]:
    """Its module has arguments of JAX's own first, and lacks those that are not used."""
    kept = list(artifact.module_kept_var_idx)
    with mlir.make_ir_context():
        module = deserialize_portable_artifact(artifact.mlir_module_serialized)
        hidden = len(stablehlo.main_of(module).type.inputs) - len(kept)
        return [kept[at - hidden] for at in annotations.donated(module)]


def _exported_sharding(recorded: Any, devices: Sequence[Device]) -> Sharding | None:
    """An artifact records the axes of its meshes, but no devices."""
    if recorded is None:
        return None
    if not isinstance(recorded, NamedSharding):
        return hlo_sharding.from_hlo_sharding(recorded, devices)
    axes = recorded.mesh
    if axes.size != len(devices):
        return None
    grid = np.array(devices).reshape(axes.axis_sizes)
    return recorded.update(mesh=Mesh(grid, axes.axis_names, axis_types=axes.axis_types))


def _devices(
    source: str, needed: int, specs: Sequence[Any], out_shardings: Any, devices: Sequence[Device] | None
) -> tuple[Device, ...]:
    """A program for one device can be partitioned over any number."""
    placed = [getattr(spec, "sharding", None) for spec in specs] + lowering.flat_shardings(out_shardings)
    if devices is None and (first := next(filter(None, placed), None)):
        devices = shardings.device_order(shardings.as_sharding("the sharding of a spec", first))
    elif devices is None:
        devices = jax.devices() if needed > 1 else jax.local_devices()[:1]
    order = tuple(hlo_sharding.distinct(devices))
    if needed not in (1, len(order)):
        raise ArgumentError(f"{source} is for {needed} devices, found {len(order)}; pass them as `devices`")
    return order


def _merged(
    own: Sequence[tuple[tuple[Any, ...], Any, Sharding | None]], specs: Sequence[Any]
) -> list[jax.ShapeDtypeStruct]:
    """A foreign program's inputs, with the sizes and shardings that the caller's specs add."""
    if specs and len(specs) != len(own):
        raise ArgumentError(f"the program takes {plural(len(own), 'argument')}, found {len(specs)} specs")
    merged = []
    for at, (shape, dtype, sharding) in enumerate(own):
        spec = specs[at] if specs else jax.ShapeDtypeStruct(shape, dtype)
        if not isinstance(spec, jax.ShapeDtypeStruct):
            raise ArgumentError(f"argument {at} must be a jax.ShapeDtypeStruct, found {type(spec).__name__}")
        sizes = zip(shape, spec.shape, strict=False)
        differs = any(isinstance(ours, int) and ours != theirs for ours, theirs in sizes)
        if differs or (len(shape), dtype) != (spec.ndim, spec.dtype):
            found = written(spec.shape, spec.dtype)
            raise ArgumentError(f"argument {at} is {found}, expected {written(shape, dtype)}")
        merged.append(jax.ShapeDtypeStruct(spec.shape, dtype, sharding=spec.sharding or sharding))
    return merged
