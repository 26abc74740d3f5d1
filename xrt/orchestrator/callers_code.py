"""Lets a config name functions of the calling script or notebook, or hold the functions themselves."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xrt.errors import InputError

_MAIN = "__main__:"


def with_names(config: Mapping[str, Any], functions: dict[str, Any]) -> dict[str, Any]:
    """Gives each function in the stages a name. Those that cannot be imported by it go into `functions`."""

    def named(value: Any) -> Any:
        if not callable(value):
            return value
        from xrt.harness import carried  # Only now, since it imports JAX.

        if carried.is_importable(value):
            return carried.name_for(value)
        first = _MAIN + carried.name_for(value).partition(":")[2]
        names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
        name = next(at for at in names if functions.get(at, _in_main(at) or value) is value)
        functions[name] = value
        return name

    return {key: _mapped(named, value) if key == "stages" else value for key, value in config.items()}


@contextlib.contextmanager
def carrying(stages: Sequence[Mapping[str, Any]], functions: Mapping[str, Any]) -> Iterator[None]:
    """Meanwhile, the sandboxes and the hosts are sent the caller's functions that the stages name."""
    from xrt.harness import carried

    pickled: dict[str, bytes] = {}

    def pack(name: Any) -> None:
        if (
            isinstance(name, str)
            and name.startswith(_MAIN)
            and (found := functions.get(name) or _in_main(name))
        ):
            try:
                pickled[name] = carried.pickled(found)
            except Exception as error:  # Any object's `__reduce__` may raise anything.
                raise InputError(
                    f"{name} cannot be sent to the hosts, since something that it refers to will not "
                    f"pickle: {error}. Make that inside the function, or move the function into a module"
                ) from None

    _mapped(pack, stages)
    with carried.holding(carried.PICKLED, pickled):
        yield


def _in_main(name: str) -> Any:
    return getattr(sys.modules["__main__"], name.removeprefix(_MAIN), None)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(change, item) for key, item in value.items()}
    return [_mapped(change, item) for item in value] if isinstance(value, list | tuple) else change(value)
