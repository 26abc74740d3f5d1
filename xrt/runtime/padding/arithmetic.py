"""Rules for the primitives that compute: what they combine along an axis is masked first."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xrt.runtime.padding.sizes import Sizes, bind, identity, require, shape_of, varying

ELEMENTWISE = (
    *("abs", "neg", "sign", "floor", "ceil", "round", "is_finite", "square", "one_minus_square", "nextafter"),
    *("add", "add_any", "sub", "mul", "mulhi", "div", "rem", "max", "min", "pow", "integer_pow", "clamp"),
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "select_n"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac"),
    *("bessel_i0e", "bessel_i1e", "regularized_incomplete_beta", "real", "imag", "conj", "complex"),
    *("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "and", "or", "xor", "not", "clz"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count"),
    *("convert_element_type", "reduce_precision", "copy", "stage", "name", "stop_gradient"),
)
REDUCTIONS = (
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor"),
    *("argmax", "argmin"),  # A tie goes to the first, which is data.
)
# Gradients were taken in the trace, so only the value of a function with its own derivative matters.
CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_KEYS = ("random_seed", "random_wrap", "random_unwrap", "random_fold_in")
# Each works on the last two axes.
_MATRIX_OPERATIONS = ("cholesky", "triangular_solve", "lu", "qr", "eigh", "svd")


def unchanged(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    return bind(eqn, *operands)


def operation_of(eqn: Any) -> str:
    name: str = eqn.primitive.name
    return name.rpartition("_")[2].removeprefix("arg").removeprefix("cum")


def _reduce(sizes: Sizes, eqn: Any, x: Any) -> Any:
    axes = eqn.params["axes"] if "axes" in eqn.params else [eqn.params["axis"]]
    if varying(shape_of(eqn), axes):
        x = sizes.filled(x, shape_of(eqn), axes, identity(operation_of(eqn), x.dtype))
    return bind(eqn, x)


def _reduce_window(sizes: Sizes, eqn: Any, x: Any) -> Any:
    require(not varying(jax.tree.leaves(eqn.params)) and min(jax.tree.leaves(eqn.params["padding"])) >= 0)
    return bind(eqn, sizes.filled(x, shape_of(eqn), range(x.ndim), identity(operation_of(eqn), x.dtype)))


def _dot(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    contracted = eqn.params["dimension_numbers"][0]
    return bind(
        eqn, *(sizes.filled(x, shape_of(eqn, at), contracted[at], 0) for at, x in enumerate(operands))
    )


def _convolve(sizes: Sizes, eqn: Any, x: Any, kernel: Any) -> Any:
    require(not varying([*shape_of(eqn, 1), *jax.tree.leaves(eqn.params)]))
    require(eqn.params["batch_group_count"] == 1)
    return bind(eqn, sizes.filled(x, shape_of(eqn), range(x.ndim), 0), kernel)


def _sort(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    """No value sorts after NaN, so the padding has a key of its own."""
    axes = varying(shape_of(eqn), [eqn.params["dimension"]])
    if not axes:
        return bind(eqn, *operands)
    is_padding = jnp.broadcast_to(~sizes.is_data(shape_of(eqn), axes), operands[0].shape)
    return bind(eqn, is_padding, *operands, num_keys=eqn.params["num_keys"] + 1)[1:]


def _top_k(sizes: Sizes, eqn: Any, x: Any) -> Any:
    require(not varying([eqn.params["k"]]))
    axis, lowest = eqn.params["axis"], identity("max", x.dtype)
    sizes.note_window(shape_of(eqn)[axis], eqn.params["k"], has_identity=True)
    if jnp.issubdtype(x.dtype, jnp.floating):  # It ranks a NaN with a sign below -inf.
        is_lower = sizes.filled(jnp.isnan(x) & jnp.signbit(x), shape_of(eqn), [axis], False)
        lowest = jnp.where(is_lower.any(axis, keepdims=True), np.array(-np.nan, x.dtype), lowest)
    return bind(eqn, sizes.filled(x, shape_of(eqn), [axis], lowest))


def _batched(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    """Only the number of transforms or matrices may vary."""
    rank = len(eqn.params["fft_lengths"]) if eqn.primitive.name == "fft" else 2
    require(not any(varying(var.aval.shape[-rank:]) for var in eqn.invars))
    return bind(eqn, *(sizes.filled(x, shape_of(eqn, at), range(x.ndim), 0) for at, x in enumerate(operands)))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*ELEMENTWISE, *_KEYS, "bitcast_convert_type", "optimization_barrier"), unchanged),
    **dict.fromkeys((*REDUCTIONS, "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _reduce),
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), _reduce_window),
    **dict.fromkeys(("fft", *_MATRIX_OPERATIONS), _batched),
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "sort": _sort,
    "top_k": _top_k,
}
