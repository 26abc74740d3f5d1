"""Finds the numbers whose values a trace needs, as for a shape or an `if`. JAX's errors seldom say which."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CodeType, TracebackType
from typing import Any

import jax

from xrt.runtime.errors import ProgramError


class NotStaticError(ProgramError):
    """A number was traced, and the function needs its value."""


def needed_numbers(
    function: Callable[..., Any], specs: Sequence[Any], numbers: Mapping[int, Any]
) -> list[int]:
    """Of a function whose trace has failed. It fails otherwise, or not at all, once those are constants."""

    def outcome(constants: Collection[int]) -> object:
        def call(*traced: Any) -> Any:
            return function(*(numbers[at] if at in constants else item for at, item in enumerate(traced)))

        try:
            jax.jit(call).trace(*specs)
        except Exception as error:  # The caller reports the first failure.
            return type(error), list(_places(error.__traceback__))
        return None

    if not numbers:
        return []
    needed, groups = set(numbers), [list(numbers)]
    best = outcome(needed)
    while groups:  # By halves, since a pytree can have many numbers.
        group = groups.pop()
        if outcome(needed.difference(group)) == best:
            needed.difference_update(group)
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return sorted(needed)


def _places(traceback: TracebackType | None) -> Iterator[tuple[CodeType, int]]:
    """Outside JAX, which reaches one error by several paths."""
    while traceback:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("jax."):
            yield traceback.tb_frame.f_code, traceback.tb_lasti
        traceback = traceback.tb_next
