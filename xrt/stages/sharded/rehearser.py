"""The process in which the driver tries the user's code, on as many CPU devices as the pod has."""

import functools
import hashlib
import math
import pickle
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from xrt.runtime.shardings import Shape
from xrt.stages.agreement import PROGRAM
from xrt.stages.arrays import all_of
from xrt.stages.meshes import AXES
from xrt.stages.sharded import files, target
from xrt.stages.sharded.bound import Bound, Input
from xrt.stages.sharded.dtypes import default_rtol, is_inexact, typical_size
from xrt.stages.sharded.generated import generated
from xrt.stages.sharded.launchers import versions
from xrt.stages.sharded.rehearsal import Description, Reference
from xrt.stages.sharded.target import TargetError, users_code

_ON_ONE_DEVICE = "the default reference, which is the target on a mesh of one device,"
_SMALL = 1e-3  # Only an output that is smaller is tried for noise, which takes a second reference.
_digest_once = functools.cache(files.file_digest)


def cpu_mesh(shape: Shape) -> Mesh:
    return Mesh(np.array(jax.devices()[: math.prod(shape)]).reshape(shape), tuple(AXES[: len(shape)]))


@functools.cache
def _bound(name: str, mesh: Shape) -> Bound:
    return Bound(target.build(name, cpu_mesh(mesh)), cpu_mesh(mesh))


def load(name: str) -> None:
    target.load(name)


def describe(
    name: str, mesh: Shape, reference_limit: int, mode: str | None, fallback: str | None
) -> Description:
    bound = _bound(name, mesh)
    checked, _ = versions(bound, mode, fallback)
    paths = {item.array.name: item.path for item in bound.inputs if item.path}
    sources = [target.code_digest(name), *map(_digest_once, paths.values())]
    sharded, inputs = bound.sharded, [item.array for item in bound.inputs]
    size = sum(array.size_bytes for array in (*inputs, *bound.outputs))
    described = Description(
        inputs,
        bound.outputs,
        paths,
        narrowings=[
            f"{item.array.name} is {item.given_dtype}, and ran as {item.array.dtype}"
            for item in bound.inputs
            if item.given_dtype.itemsize > item.array.dtype.itemsize
        ],
        sources=hashlib.sha256(" ".join(sources).encode()).hexdigest(),
        fingerprint={**bound.fingerprint, PROGRAM: checked.text},
        rtol=sharded.rtol,
        atol=sharded.atol,
        default_rtol=default_rtol(checked.text),
        reference_bytes=size,
    )
    if sharded.reference is None and size <= reference_limit:  # Most of its mistakes show without running it.
        specs = [item.spec for item in bound.inputs]
        bound.check_shapes(_on_one_device(name, bound, specs, run=False), _ON_ONE_DEVICE)
    return described


def reference(name: str, mesh: Shape, seed: int, folder: str) -> str:
    """Returns the path of the pickled outputs. Meshes with the same inputs share a default reference."""
    bound = _bound(name, mesh)
    own = bound.sharded.reference
    identity = [name, seed, bound.fingerprint, [item.path for item in bound.inputs], bound.outputs]
    key = hashlib.sha256(repr([*identity, mesh if own else len(mesh)]).encode()).hexdigest()
    path = Path(folder) / key
    if not path.exists():
        inputs = [_whole(item, seed, number) for number, item in enumerate(bound.inputs)]
        expected = _expected(name, bound, inputs)
        path.write_bytes(pickle.dumps(Reference(expected, _noise(name, bound, seed, expected))))
    return str(path)


def _expected(name: str, bound: Bound, inputs: list[Any]) -> list[np.ndarray]:
    if bound.sharded.reference is None:
        return bound.expected(_on_one_device(name, bound, inputs, run=True), _ON_ONE_DEVICE)
    with users_code("reference"):
        result = bound.sharded.reference(*bound.arguments(inputs))
    return bound.expected(result, "reference")


def _noise(name: str, bound: Bound, seed: int, expected: list[np.ndarray]) -> list[bool]:
    """Which outputs are nothing but rounding, as the gradient of a bias that cancels is.

    Those change wholly when each float32 input moves to a neighbouring value.
    """
    sizes = [typical_size(output) * is_inexact(output.dtype) for output in expected]
    if not any(0 < size < _SMALL for size in sizes):
        return [False] * len(expected)
    rolls, inputs = np.random.default_rng(seed), []
    for number, item in enumerate(bound.inputs):
        values = _whole(item, seed, number)
        if isinstance(values, np.ndarray) and values.dtype == np.float32:
            away = rolls.integers(0, 2, values.shape, np.int8) * np.float32(2)  # Towards zero, or from it.
            values = np.nextafter(values, values * away)
        inputs.append(values)
    return [
        0 < size < _SMALL and float(np.median(np.abs(again - first))) > size / 10
        for size, first, again in zip(sizes, expected, _expected(name, bound, inputs), strict=True)
    ]


def _whole(item: Input, seed: int, number: int) -> Any:
    shape, dtype = item.array.shape, item.array.dtype
    if item.path:
        return files.read_whole(item.path, shape, dtype)
    if item.values is not None:
        return item.values.item() if item.is_weak else item.values.copy()  # A reference may write to it.
    return generated(shape, dtype, all_of(shape), seed, number)


def _on_one_device(name: str, bound: Bound, inputs: list[Any], *, run: bool) -> Any:
    """It gets the whole mesh's inputs, whatever its own would be."""
    alone = cpu_mesh((1,) * len(bound.mesh.shape))
    try:
        function = jax.jit(target.build(name, alone).fn)
        with jax.set_mesh(alone), jax.default_matmul_precision("highest"), users_code("fn"):
            call = function if run else function.eval_shape
            return jax.block_until_ready(call(*bound.arguments(inputs)))
    except TargetError as error:
        raise TargetError(f"{_ON_ONE_DEVICE} failed; give Sharded a `reference`. {error}") from None


def serve(pipe: Connection) -> None:
    tasks: dict[str, Any] = {task.__name__: task for task in (load, describe, reference)}
    while True:
        task, *arguments = pipe.recv()
        try:
            answer = tasks[task](*arguments)
        except TargetError as error:
            answer = error
        pipe.send(answer)
