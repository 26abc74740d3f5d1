"""Lowers a function of pytrees to a module of flat arguments, every one with a known place."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from xrt.runtime import shardings, unstable
from xrt.runtime.activity import COMPILING, counts_as
from xrt.runtime.data import ArrayType, array_type, device_dtype
from xrt.runtime.errors import ArgumentError
from xrt.runtime.unstable import Device
from xrt.wording import plural


@dataclass(frozen=True)
class Signature:
    """What a program takes."""

    inputs: tuple[ArrayType, ...]
    names: tuple[str, ...]  # For messages, such as "argument 2 (weights['bias'])".
    donated: tuple[int, ...]
    devices: tuple[Device, ...]  # In the order of the program's partitions.


def argument_names(function: Callable[..., Any], specs: Sequence[Any]) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    named = [
        item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
    ]
    paths = [
        f" ({named[position]}{jax.tree_util.keystr(path)})" if position < len(named) else ""
        for position, spec in enumerate(specs)
        for path, _ in jax.tree.leaves_with_path(spec)
    ]
    return tuple(f"argument {position}{path}" for position, path in enumerate(paths))


def donated_leaves(specs: Sequence[Any], donate: int | Collection[int] | None) -> tuple[int, ...]:
    positions = list(donate) if isinstance(donate, Collection) else [] if donate is None else [donate]
    for position in positions:
        if position not in range(len(specs)):
            raise ArgumentError(f"donate names argument {position!r}, but there are {len(specs)}, from 0")
    owners = [position for position, spec in enumerate(specs) for _ in jax.tree.leaves(spec)]
    return tuple(leaf for leaf, owner in enumerate(owners) if owner in positions)


def flat_shardings(out_shardings: Any) -> list[Sharding | None]:
    listed = jax.tree.leaves(out_shardings, is_leaf=lambda item: item is None)
    return [
        None if item is None else shardings.as_sharding(f"the sharding of output {at}", item)
        for at, item in enumerate(listed)
    ]


def home(placed: Iterable[tuple[str, Any]], fallback: Sharding | None = None) -> Sharding:
    """Where an argument with no sharding goes: on every device of those that have one."""
    given = [(name, shardings.as_sharding(f"the sharding of {name}", item)) for name, item in placed if item]
    if not given and not fallback and not (mesh := jax.sharding.get_mesh()).empty:
        return NamedSharding(mesh, PartitionSpec())
    if not given:
        return fallback or shardings.on_device(jax.local_devices()[0])
    first_name, first = given[0]
    order = shardings.device_order(first)
    for name, sharding in given:
        if shardings.device_order(sharding) != order:
            raise ArgumentError(
                f"{name} has {shardings.describe(sharding)}, but {first_name} has "
                f"{shardings.describe(first)}; a program has one list of devices, in one order"
            )
    return shardings.replicated_like(first)


@counts_as(COMPILING)
def check_specs(names: Sequence[str], leaves: Sequence[Any]) -> None:
    for name, leaf in zip(names, leaves, strict=True):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            raise ArgumentError(f"{name} must be a jax.ShapeDtypeStruct, found {type(leaf).__name__}")


def lower(
    function: Callable[..., Any],
    specs: Sequence[Any],
    out_shardings: Any,
    donate: int | Collection[int] | None,
    fallback: Sharding | None = None,
) -> tuple[jax.stages.Lowered, Signature, tuple[Sharding | None, ...]]:
    """Also returns each output's sharding, or None where the compiler is to choose."""
    leaves, tree = jax.tree.flatten(tuple(specs))
    names, wanted = argument_names(function, specs), flat_shardings(out_shardings)
    check_specs(names, leaves)
    everywhere = home(
        [
            *((name, leaf.sharding) for name, leaf in zip(names, leaves, strict=True)),
            *((f"output {at}", sharding) for at, sharding in enumerate(wanted)),
        ],
        fallback,
    )
    inputs = tuple(
        array_type(name, leaf.shape, leaf.dtype, leaf.sharding or everywhere)
        for name, leaf in zip(names, leaves, strict=True)
    )
    signature = Signature(inputs, names, donated_leaves(specs, donate), shardings.device_order(everywhere))
    if not inputs:  # Nothing else would tell JAX the devices.
        wanted = [sharding or everywhere for sharding in wanted]
    one_for_all = out_shardings is None or jax.tree_util.all_leaves([out_shardings])

    def program(*arguments: Any) -> tuple[Any, ...]:
        outputs = jax.tree.leaves(function(*jax.tree.unflatten(tree, arguments)))
        if one_for_all:
            wanted[:] = wanted[:1] * len(outputs)
        elif len(wanted) != len(outputs):
            raise ArgumentError(
                f"out_shardings has {len(wanted)} entries for {plural(len(outputs), 'output')}"
            )
        if not outputs:
            raise ArgumentError("function returns no array, so there is nothing to run")
        for at, (output, sharding) in enumerate(zip(outputs, wanted, strict=True)):
            found = jax.typeof(output)
            if not isinstance(found, jax.core.ShapedArray) or found.sharding.spec.unreduced:
                raise ArgumentError(f"output {at} is {found}, which a handle cannot hold")
            device_dtype(f"output {at}", found.dtype)
            shardings.check_divides(f"output {at}", found.shape, sharding or everywhere)
        return tuple(outputs)

    jitted = jax.jit(
        program,
        out_shardings=wanted[0] if one_for_all else tuple(wanted),
        donate_argnums=signature.donated,
        keep_unused=True,  # Raw execution passes every argument.
    )
    placed = [item.spec.update(weak_type=leaf.weak_type) for item, leaf in zip(inputs, leaves, strict=True)]
    try:
        with unstable.embedded_constants():
            lowered = jitted.lower(*placed)
    except ValueError as error:
        if "incompatible devices" not in str(error):
            raise
        raise ArgumentError(
            f"the function uses other devices than the program's, {shardings.describe(everywhere)}; "
            f"give a spec or an output a sharding on its mesh. {error}"
        ) from error
    return lowered, signature, tuple(wanted)
