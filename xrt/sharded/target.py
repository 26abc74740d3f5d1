"""Calls the user's target, which takes a mesh and returns a `Sharded`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jax.sharding import Mesh

from xrt.harness.user_code import UserError, find, takes_one_argument, users_code
from xrt.runtime.sources import innermost
from xrt.sharded.definition import Sharded


class NoReferenceError(UserError):
    """Nothing could be had to compare the outputs with."""


def load(target: str) -> Callable[[Mesh], Any]:
    function: Callable[[Mesh], Any] = find(target, "function")
    if not takes_one_argument(function):
        raise UserError(f"{target} must be a function of one argument, the mesh{_line_of(function)}")
    return function


def build(target: str, mesh: Mesh) -> Sharded:
    function = load(target)
    with users_code(f"{target}, on the mesh {dict(mesh.shape)},"):
        built = function(mesh)
    if not isinstance(built, Sharded):
        raise UserError(
            f"{target} must return xrt.Sharded(fn, inputs, in_specs, out_specs), found {type(built).__name__}"
            + _line_of(function)
        )
    return built


@contextlib.contextmanager
def naming_the_line(sharded: Sharded) -> Iterator[None]:
    """For a mistake in the `Sharded` that has no traceback through the user's code."""
    try:
        yield
    except UserError as error:
        if "Traceback (most" in str(error) or not sharded._line:
            raise
        raise type(error)(f"{error}\n  The Sharded is made at {sharded._line}.") from None


def _line_of(function: Any) -> str:
    code = getattr(getattr(function, "func", function), "__code__", None)
    source = innermost([(code.co_filename, code.co_firstlineno)] if code else [])
    return f"\n  It is defined at {source.place}." if source else ""
