"""Which of a function's arguments are static, by the rules of `jax.jit`."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from xrt.runtime.errors import ArgumentError

Argnums = int | Iterable[int] | None
Argnames = str | Iterable[str] | None
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_ANY = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


class Statics:
    """If only the positions or only the names are given, the signature supplies the others."""

    def __init__(self, function: Callable[..., Any], argnums: Argnums, argnames: Argnames) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            parameters = _ANY
        kinds = {at.kind for at in parameters}
        positional = [at for at in parameters if at.kind in _POSITIONAL]
        self._positions, self._names = _positions(argnums), _names(argnames)
        self._last_names: dict[int, str] = {}
        if Parameter.VAR_POSITIONAL not in kinds:
            for position in self._positions:
                _check_position(position, len(positional), "the function takes")
        for name in self._names - {at.name for at in parameters if at.kind in _KEYWORD}:
            if Parameter.VAR_KEYWORD not in kinds or name in (at.name for at in positional):
                raise ArgumentError(
                    f"static_argnames has {name!r}, which the function does not take as a keyword"
                )
        either = {at: item.name for at, item in enumerate(positional) if item.kind in _KEYWORD}
        if argnums is None:
            self._positions = {at for at, name in either.items() if name in self._names}
        elif argnames is None:
            if Parameter.VAR_POSITIONAL not in kinds:
                self._last_names = {at - len(positional): name for at, name in either.items()}
            self._names = {name for at, name in (either | self._last_names).items() if at in self._positions}

    def among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[int | str]:
        """A negative position counts from the call's last positional argument, unless it came by name."""
        found: set[int | str] = {*self._names.intersection(kwargs)}
        for position in self._positions:
            if 0 <= position < len(args):
                found.add(position)
            elif position < 0 and self._last_names.get(position) not in kwargs:
                _check_position(position, len(args), "the call has")
                found.add(position + len(args))
        return found


def _check_position(position: int, count: int, whose: str) -> None:
    if not -count <= position < count:
        raise ArgumentError(f"static_argnums has {position}, but {whose} {count} positional arguments")


def _positions(given: Any) -> set[int]:
    try:
        return set(
            map(operator.index, () if given is None else given if isinstance(given, Iterable) else [given])
        )
    except TypeError:
        raise ArgumentError(
            f"static_argnums must be an integer or a sequence of integers, found {given!r}"
        ) from None


def _names(given: Any) -> set[str]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    names = [] if given is None else list(given) if is_many else [given]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"static_argnames must be a name or a sequence of names, found {given!r}")
    return set(names)
