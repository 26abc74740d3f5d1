"""Calls the user's target, which takes a mesh and returns a `Sharded`."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from xrt.harness.user_code import UserError, find, takes_one_argument, users_code
from xrt.sharded.definition import Sharded


class NoReferenceError(UserError):
    """Nothing could be had to compare the outputs with."""


def load(target: str) -> Callable[[Mesh], Any]:
    function: Callable[[Mesh], Any] = find(target, "function")
    if not takes_one_argument(function):
        raise UserError(f"{target} must be a function of one argument, the mesh")
    return function


def build(target: str, mesh: Mesh) -> Sharded:
    function = load(target)
    with users_code(f"{target}, on the mesh {dict(mesh.shape)},"):
        built = function(mesh)
    if not isinstance(built, Sharded):
        raise UserError(
            f"{target} must return xrt.Sharded(fn, inputs, in_specs, out_specs), found {type(built).__name__}"
        )
    return built
