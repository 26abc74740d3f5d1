"""Functions that no other process can import, such as a notebook's. They travel pickled, under a name."""

import contextlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import jax

MAIN = "__main__"
# A script sets these at its top, and they change what its functions compute.
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)

PICKLED: dict[str, bytes] = {}
HELD: dict[str, Any] = {}


def name_for(function: Any) -> str:
    """MODULE:FUNCTION as far as it has one. It need not lead back to the function."""
    named = getattr(function, "func", function)  # Of a `functools.partial`.
    name = getattr(named, "__name__", type(named).__name__).strip("<>")
    return f"{getattr(named, '__module__', None) or MAIN}:{name}"


def is_importable(function: Any) -> bool:
    module, _, name = name_for(function).partition(":")
    return module != MAIN and getattr(sys.modules.get(module), name, None) is function


def pickled(function: Any) -> bytes:
    settings = {name: jax.config.values[name] for name in _SETTINGS}
    return pickle.dumps((sys.version_info[:2], settings, cloudpickle.dumps(function)))


def unpickled(name: str) -> Any:
    """Like an import, it happens once, and may change JAX's settings."""
    if name not in HELD:
        python, settings, function = pickle.loads(PICKLED[name])
        if python != sys.version_info[:2]:  # Its bytecode would crash this one.
            raise ValueError(
                f"it comes from a script on Python {python[0]}.{python[1]}, and pod.python is another "
                "version; move the function into a module"
            )
        for setting, value in settings.items():
            jax.config.update(setting, value)
        HELD[name] = pickle.loads(function)
    return HELD[name]


@contextlib.contextmanager
def holding(registry: dict[str, Any], entries: Mapping[str, Any]) -> Iterator[None]:
    registry.update(entries)
    try:
        yield
    finally:
        for name in entries:
            del registry[name]
