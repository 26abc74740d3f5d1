"""Pairs what a reference gives with the outputs of the function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from xrt.graph import crossing
from xrt.harness.user_code import UserError, users_code
from xrt.sharded.bound import Bound
from xrt.sharded.call import with_updates
from xrt.sharded.inputs.dtypes import MisfitError, fitted
from xrt.sharded.specs import leaf_name
from xrt.wording import plural


def check_shapes(bound: Bound, found: tuple[Any, Any], source: str) -> None:
    """`found` has a result, and the updates of the arguments."""
    theirs, ours = (jax.tree.leaves_with_path(at) for at in (found, bound.call.any_trace.out_info))
    if len(theirs) != len(ours):
        raise UserError(f"{source} gives {plural(len(theirs), 'array')}, and fn gives {len(ours)}")
    for (path, leaf), (own_path, own), name in zip(theirs, ours, bound.call.output_names, strict=True):
        if _keys(path) != _keys(own_path):  # JAX sorts a dict, so position would pair the wrong arrays.
            raise UserError(f"{source} gives {leaf_name('output', path[1:])} where fn gives {name}")
        if np.shape(leaf) != own.shape:
            raise UserError(
                f"{source} gives {name} the shape {list(np.shape(leaf))}, and fn gives it {list(own.shape)}"
            )


def expected_by(reference: Callable[..., Any], arguments: Sequence[Any], bound: Bound) -> list[np.ndarray]:
    """One array for each output."""
    with users_code("reference"):
        found = with_updates(reference, arguments, bound.call.any_trace.out_info[1])
    check_shapes(bound, found, "reference")
    return [
        _as_expected(f"{output.name} of reference", leaf, output.dtype)
        for leaf, output in zip(jax.tree.leaves(found), bound.outputs, strict=True)
    ]


def _as_expected(name: str, leaf: Any, dtype: np.dtype[Any]) -> np.ndarray:
    values = np.asarray(crossing.packed(leaf) if crossing.is_packed(getattr(leaf, "dtype", dtype)) else leaf)
    try:
        return fitted(name, values, dtype)
    except MisfitError:  # Then the function overflows, which is a wrong result and not bad input.
        return values


def _keys(path: Sequence[Any]) -> list[Any]:
    return [step.key for step in path if isinstance(step, jax.tree_util.DictKey)]
