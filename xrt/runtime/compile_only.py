"""The real TPU compiler with no TPU. It can abort, so it gets a process of its own."""

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from jax.experimental import topologies

from xrt.config.hardware import SliceShape
from xrt.errors import InputError
from xrt.runtime.child import Child, NoAnswerError
from xrt.runtime.interpreter import Interpreter

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_SKIP_MDS_QUERY": "1",  # libtpu would ask a cloud metadata server what it runs on.
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_DETAIL_CHARACTERS = 300


def has_compiler() -> bool:
    return bool(importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH"))


def require_compiler() -> None:
    if not has_compiler():
        raise InputError(
            "the TPU compiler comes with libtpu, which is not installed. "
            "Install xrt's tpu extra: pip install '.[tpu]' in a clone"
        )


@contextlib.contextmanager
def compiler_process(
    serve: str,
    shape: SliceShape,
    slices: int,
    variables: Mapping[str, str],
    seconds: float,
    interpreter: Interpreter | None = None,
) -> Iterator[Child]:
    """`serve` is first sent the shape and the count of slices."""
    if not (interpreter and interpreter.python):  # Another says for itself what it lacks.
        require_compiler()
    with tempfile.TemporaryDirectory(prefix="xrt-compile") as folder:
        variables = {**variables, **_ENVIRONMENT, "TPU_LOG_DIR": folder}
        child = Child("the compiler", serve, variables, seconds, interpreter)
        with contextlib.closing(child):
            try:
                child.ask((shape, slices))
            except NoAnswerError as error:
                raise InputError(f"cannot compile for {shape}: {error}") from None
            yield child


def compile_only_devices(shape: SliceShape, slices: int) -> list[Any]:
    """With the coordinates and hosts of a real slice's. They can be compiled for, but not run."""
    options: dict[str, object] = {"num_slices": slices}
    if shape.accelerator == "v4":
        options["chip_config_name"] = "megacore"
    if shape.hosts == 1:
        options["chips_per_host_bounds"] = (*map(int, shape.topology.split("x")), 1)[:3]
    name = f"{shape.generation.compiler_name}:{shape.topology}"
    return list(topologies.get_topology_desc(name, "tpu", **options).devices)


def gist(error: Exception) -> str:
    return " ".join(str(error).partition("\n\n")[0].split())[:_DETAIL_CHARACTERS]
