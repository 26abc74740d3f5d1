"""JAX's primitives, grouped by how they round."""

from xrt.graph.equations import PLACEMENTS

SUMMING_COLLECTIVES = (
    "psum",
    "psum_invariant",
    "unreduced_psum",
    "reduce_scatter",
    "unreduced_reduce_scatter",
)
COLLECTIVES = (
    *SUMMING_COLLECTIVES,
    *("pmax", "pmin", "ppermute", "pbroadcast", "all_gather", "all_gather_invariant", "all_gather_reduced"),
    *("all_to_all", "ragged_all_to_all", "psend", "precv"),
    *("pxor", "pbroadcast_dynamic", "pmax_scatter", "pmin_scatter", "unreduced_pmax", "unreduced_pmin"),
)
# These change only what a value's type says of how it varies over the mesh.
CASTS = (
    *("pvary", "pcast", "preduced", "vary_unreduced_cast", "reduced_vary_cast"),
    *("vary_unreduced_cast_p", "reduced_vary_cast_p"),  # As JAX 0.10 spells them.
)
# These move or choose values, and make no new ones.
MOVES = (
    *("reshape", "transpose", "squeeze", "expand_dims", "broadcast_in_dim", "rev", "slice", "dynamic_slice"),
    *("dynamic_update_slice", "concatenate", "stack", "unstack", "split", "tile", "pad", "gather", "scatter"),
    *("select_n", "clamp", "max", "min", "reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k"),
    *("reduce_window_max", "reduce_window_min", "scatter-max", "scatter-min"),
    *("copy", "stage", "name", "stop_gradient", "optimization_barrier", *CASTS),
    *PLACEMENTS,
    *(op for op in COLLECTIVES if op not in SUMMING_COLLECTIVES),
)
# Their results are whole numbers, or bits that no arithmetic made.
WHOLE_RESULTS = ("floor", "ceil", "round", "sign", "iota", "bitcast_convert_type")
EXACT = (*MOVES, *WHOLE_RESULTS, "neg", "abs", "real", "imag", "conj", "complex", "rem", "nextafter")
REF_READS = ("get", "swap", "freeze")  # Exact too, but nothing is known of what was written.

# Each of these rounds once, and keeps whole numbers whole.
ARITHMETIC = ("add", "add_any", "sub", "mul", "square", "one_minus_square", "convert_element_type")
DIVISIONS = ("div", "sqrt", "rsqrt", "integer_pow")
BOUNDED = ("tanh", "logistic", "erf", "sin", "cos")  # By 1.
APPROXIMATED = (
    *BOUNDED,
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "cbrt", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "erf_inv", "lgamma", "digamma"),
)

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
REDUCTIONS = ("reduce_sum", "cumsum", "reduce_window_sum", "scatter-add", "scatter-sub")
SUMS = (*PRODUCTS, *REDUCTIONS)
