"""`xrt explain`: loads the user's function, and traces it on CPU devices that stand in for the target's."""

import ast
import contextlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xrt.config import values
from xrt.config.hardware import SliceShape
from xrt.config.shapes import choose_shape
from xrt.dispatch.arrays import NUMBERS
from xrt.dispatch.concrete import NotStaticError
from xrt.errors import InputError
from xrt.graph.compiled import explain
from xrt.graph.explanation import Explanation, explanation_of
from xrt.graph.support import support_for
from xrt.harness.user_code import UserError, find, target_text
from xrt.orchestrator import ranking
from xrt.sharded import target
from xrt.sharded.bound import Bound
from xrt.sharded.communication.partitioning import PartitioningError
from xrt.sharded.communication.study import Study
from xrt.sharded.launchers import traced_for
from xrt.topology.axes import AXIS_NAME, ONE_AXIS, MeshAxes, axis_types_text, mesh_text
from xrt.topology.group import GroupSize

_ARRAY = re.compile(r"(host:)?(\w+)\[((?: *\d+ *,?)*)\]", re.ASCII)
_MOST_DEVICES = 1024
_STATIC = "static:"
_MESH_HINT = "--mesh names the axes, as in --mesh data=2,model=2."
_ARG_HINT = "For a function of arrays, describe each with --arg, such as --arg 'float32[8,8]'."


@dataclass(frozen=True)
class Request:
    """The options of `xrt explain`, as they were typed."""

    function: str
    arguments: Sequence[str] = ()  # If given, `function` is a plain JAX function and not a target.
    platform: str = "tpu"
    compiler: str | None = None
    mesh: str | None = None
    axis_types: str | None = None
    accelerator: str | None = None
    topology: str | None = None
    slices: int = 1
    across_slices: str | None = None
    ranks: bool = True


def explain_named(request: Request, say: Callable[[str], None]) -> tuple[Explanation, dict[str, Any]]:
    """Returns the ops that fall back to the host, and a multi-device target's communication."""
    name, shape = values.parse("the function", target_text, request.function), _slice(request)
    axes, free = _axes(request, shape)
    study: dict[str, Any] = {}
    try:
        if not request.arguments and (shape or axes.devices > 1):
            axes, study = _studied(name, axes, free, shape, request, say)
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", axes.devices)
        with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints would spoil the JSON.
            return _what_leaves(name, axes, request), study
    except UserError as error:
        raise InputError(str(error)) from None
    except NotStaticError as error:
        raise InputError(
            f"{error}\nOn the command line, write {_STATIC} before its value, as in --arg {_STATIC}3."
        ) from None


def _slice(request: Request) -> SliceShape | None:
    if request.accelerator is None:
        if request.topology or request.slices != 1:
            raise InputError("--topology and --slices need --accelerator, such as v6e")
        return None
    if request.arguments:
        raise InputError("--accelerator needs a function that returns an xrt.Sharded, so it excludes --arg")
    shape = choose_shape(request.accelerator, request.topology, None)
    if (devices := _size(shape, request.slices).devices) > _MOST_DEVICES:
        raise InputError(f"xrt explain takes up to {_MOST_DEVICES:,} devices, but that pod has {devices:,}")
    return shape


def _size(shape: SliceShape, slices: int) -> GroupSize:
    return GroupSize(shape.hosts * slices, shape.devices_per_host, slices, is_tpu=True)


def _axes(request: Request, shape: SliceShape | None) -> tuple[MeshAxes, list[str]]:
    """Returns the mesh, and the axes whose sizes xrt must choose. Those axes have size 1 for now."""
    parts = [at.strip() for at in (request.mesh or ONE_AXIS).strip(" {}").replace(":", "=").split(",")]
    free = [at for at in parts if AXIS_NAME.fullmatch(at)]
    mesh = values.parse("--mesh", mesh_text, ",".join(f"{at}=1" if at in free else at for at in parts))
    types = values.parse("--axis-types", axis_types_text, request.axis_types)
    axes = values.parse("--mesh", lambda _: MeshAxes.of(str(mesh), types, request.across_slices), None)
    if free and not (shape and request.ranks):
        raise InputError(
            f"--mesh: the axis {free[0]} needs a size; xrt chooses one only with --accelerator and --rank"
        )
    if shape and not free:
        return values.parse("--mesh", axes.fitted, _size(shape, request.slices)), []
    if not shape and -1 in axes.sizes and axes.names[0] != "x":
        say_size = "give every size, or name a slice with --accelerator and --topology"
        raise InputError(f"--mesh: -1 stands for the rest of a slice's devices; {say_size}")
    if axes.devices > _MOST_DEVICES:
        raise InputError(f"--mesh: xrt explain takes up to {_MOST_DEVICES:,} devices, found {axes.devices:,}")
    free += [name for name, size in axes.shape.items() if size == -1 and shape]
    return replace(axes, sizes=tuple(map(abs, axes.sizes))), free


def _studied(
    name: str,
    axes: MeshAxes,
    free: Sequence[str],
    shape: SliceShape | None,
    request: Request,
    say: Callable[[str], None],
) -> tuple[MeshAxes, dict[str, Any]]:
    """Studies the target on the given mesh, or on the best mesh if some sizes were left open."""
    meshes = [axes]
    if shape and request.ranks:
        meshes = list(ranking.candidates(axes, free or axes.names, _size(shape, request.slices)))
    if not meshes:
        raise InputError(f"--mesh: the sizes in {request.mesh} do not divide the slice's device count")
    outcomes = ranking.study_all(name, meshes, shape, request.slices, say)
    rows = ranking.ranked(outcomes, shape) if shape else {}
    chosen = next(iter(rows)) if free else axes
    if isinstance(study := outcomes[chosen], PartitioningError):
        say(f"xrt could not read the function's collectives: {study}")
        return chosen, {}
    if isinstance(study, UserError):
        raise _with_hint(study)
    loads = {str(at.input_shapes) for at in outcomes.values() if isinstance(at, Study) and not at.work}
    return chosen, {
        "mesh": chosen.shape,
        "slice": shape and (f"{request.slices} x {shape}" if request.slices > 1 else str(shape)),
        "device_bytes": shape and shape.generation.device_bytes,
        **{
            at: getattr(study, at)
            for at in (
                "collectives",
                "memory_bytes",
                "largest_inputs",
                "flops",
                "compute_seconds",
                "traffic_seconds",
            )
        },
        "findings": [{"kind": "rematerialization", "message": warning} for warning in study.warnings],
        "meshes": list(rows.values()),
        "loads_differ": len(loads) > 1,
    }


def _what_leaves(name: str, axes: MeshAxes, request: Request) -> Explanation:
    function, arguments, mesh = find(name, "function"), request.arguments, axes.over(jax.devices())
    if arguments:
        given = [values.parse("--arg", _argument, text) for text in arguments]
        static = [at for at, text in enumerate(arguments) if text.strip().startswith(_STATIC)]
        with jax.set_mesh(mesh):
            return explain(
                function, *given, static_argnums=static, target=request.platform, compiler=request.compiler
            )
    with support_for(request.platform, request.compiler) as support:
        try:
            sharded = target.build(name, mesh)
        except UserError as error:
            raise _with_hint(error) from None
        with target.naming_the_line(sharded):
            return explanation_of(traced_for(Bound(sharded, mesh), support, None), "fused")


def _with_hint(error: UserError) -> UserError:
    is_of_the_call = re.match(r"\S+(, on the mesh| must )", str(error))
    return UserError(f"{error}\n{_MESH_HINT} {_ARG_HINT}") if is_of_the_call else error


def _argument(given: object) -> object:
    text = str(given).strip()
    if match := _ARRAY.fullmatch(text):
        return _array(match)
    try:
        value = ast.literal_eval(text.removeprefix(_STATIC))
    except (SyntaxError, TypeError, ValueError):
        raise _unexpected(text) from None
    if not (text.startswith(_STATIC) or isinstance(value, NUMBERS)):
        raise _unexpected(text)
    return value


def _unexpected(text: str) -> ValueError:
    return ValueError(
        "expected an array such as float32[8,8] or host:int32[4], a number, or a Python literal "
        f"such as {_STATIC}3 or {_STATIC}'sum', found {text!r}"
    )


def _array(match: re.Match[str]) -> object:
    """Describes the array without allocating it."""
    try:
        dtype, shape = jnp.dtype(match[2]), tuple(map(int, re.findall(r"\d+", match[3])))
    except TypeError:
        raise _unexpected(match[0]) from None
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise ValueError(f"JAX would narrow {dtype}; set JAX_ENABLE_X64=1 if your program does")
    return np.broadcast_to(np.zeros((), dtype), shape) if match[1] else jax.ShapeDtypeStruct(shape, dtype)
