"""`xrt explain`: loads the user's function, and traces it on CPU devices that stand in for the target's."""

import ast
import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from xrt.config import values
from xrt.dispatch.arrays import NUMBERS
from xrt.dispatch.concrete import NotStaticError
from xrt.errors import InputError
from xrt.graph.compiled import explain
from xrt.graph.explanation import Explanation, explanation_of
from xrt.graph.support import support_for
from xrt.harness.user_code import UserError, find, target_text
from xrt.sharded import target
from xrt.sharded.bound import Bound
from xrt.sharded.server import cpu_mesh
from xrt.topology import meshes

_ARRAY = re.compile(r"(host:)?(\w+)\[((?: *\d+ *,?)*)\]", re.ASCII)
_STATIC = "static:"
_ARG_HINT = "For a function of arrays, describe each with --arg, such as --arg 'float32[8,8]'."


def explain_named(
    name: str, arguments: Sequence[str], mesh: str, platform: str, compiler: str | None
) -> Explanation:
    """With `arguments`, `name` is the function itself. Otherwise it is a target, as for the stage."""
    name = values.parse("the function", target_text, name)
    sides = tuple(abs(int(side)) for side in values.parse("--mesh", meshes.mesh_text, mesh).split("x"))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", math.prod(sides))
    try:
        function = find(name, "function")
        if arguments:
            given = [values.parse("--arg", _argument, text) for text in arguments]
            static = [at for at, text in enumerate(arguments) if text.strip().startswith(_STATIC)]
            with jax.set_mesh(cpu_mesh(sides)):
                return explain(function, *given, static_argnums=static, target=platform, compiler=compiler)
        with support_for(platform, compiler) as support:
            return explanation_of(_bound(name, sides).traced(support), "fused")
    except UserError as error:
        raise InputError(str(error)) from None
    except NotStaticError as error:
        raise InputError(
            f"{error}\nHere, write {_STATIC} before its value, as in --arg {_STATIC}3."
        ) from None


def _bound(name: str, sides: tuple[int, ...]) -> Bound:
    try:
        sharded = target.build(name, cpu_mesh(sides))
    except UserError as error:
        raise UserError(f"{error}\n{_ARG_HINT}") from None
    return Bound(sharded, cpu_mesh(sides))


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
    """Takes no memory."""
    try:
        dtype, shape = jnp.dtype(match[2]), tuple(map(int, re.findall(r"\d+", match[3])))
    except TypeError:
        raise _unexpected(match[0]) from None
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise ValueError(f"JAX would narrow {dtype}; set JAX_ENABLE_X64=1 if your program does")
    return np.broadcast_to(np.zeros((), dtype), shape) if match[1] else jax.ShapeDtypeStruct(shape, dtype)
