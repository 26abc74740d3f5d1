"""Tries programs on CPU devices of another process, where an abort, a crash or a hang harms nobody."""

import functools
import math
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from xrt.harness.compare import Expected, compare
from xrt.runtime.child import Child
from xrt.stages.fuzz.listing import Listing, loaded

WRONG, ABORT, REFUSAL, HANG = "wrong values", "an abort", "a compile error", "a hang"
# The second variable skips only LLVM's passes. XLA still partitions and rewrites as usual.
_VARIABLES = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
_SECONDS = 60  # For one program, which takes well under one.
_PROGRAMS_A_WORKER = 200  # JAX's caches grow with each.
_FATAL = re.compile(r"^F\d{4} [\d:. ]+ (\S+):\d+\] (.*)|^(LLVM ERROR: .*)", re.MULTILINE)


class OneDeviceError(Exception):
    """The program fails on one device too, so it says nothing of the partitioner."""


@dataclass(frozen=True)
class Symptom:
    effect: str
    detail: str

    def is_like(self, other: "Symptom") -> bool:
        """Whether both may have one cause. A message changes with the shapes after its first words."""
        ours, theirs = (re.findall(r"[A-Za-z_]{4,}", at.detail)[:8] for at in (self, other))
        return self.effect == other.effect and (self.effect == WRONG or ours == theirs)


@dataclass(frozen=True)
class Tried:
    expected: np.ndarray
    symptom: Symptom | None


class CpuDevices:
    """The process starts with the first program. It forks a worker, so a new one costs no imports."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._child: Child | None = None
        self._asked = 0

    def attempt(self, listing: Listing) -> Tried:
        self._asked += 1
        if self._asked % _PROGRAMS_A_WORKER == 0:
            self.refresh()
        text = listing.text
        expected = self._reference(text, op_by_op=False)
        symptom = self._ask(_on_mesh, text, listing.mesh, expected)
        return Tried(expected, symptom)

    def confirm_reference(self, listing: Listing, expected: np.ndarray) -> None:
        """Op by op, the compiler has nothing to fuse or rewrite."""
        verdict = compare(expected, Expected(self._reference(listing.text, op_by_op=True)))
        if not verdict.passed:
            raise OneDeviceError(
                f"a single device gives different values when it runs op by op: {verdict.detail}"
            )

    def refresh(self) -> None:
        """A malformed program can write out of bounds, and a later one would get the blame."""
        if self._child:
            self._child.ask(None)

    def close(self) -> None:
        """Without a `refresh` first, the worker ends only when it finds the pipe closed."""
        if self._child:
            self._child.close()
            self._child = None

    def _reference(self, text: str, *, op_by_op: bool) -> np.ndarray:
        answer: np.ndarray | Symptom = self._ask(_on_one_device, text, op_by_op)
        if isinstance(answer, Symptom):
            raise OneDeviceError(f"a single device fails with {answer.effect}: {answer.detail}")
        return answer

    def _ask(self, *question: object) -> Any:
        if self._child is None:
            variables = _VARIABLES | {"JAX_NUM_CPU_DEVICES": str(self._count)}
            self._child = Child("the fuzzer's process", f"{__name__}:serve", variables, 3 * _SECONDS)
        answer = self._child.ask(question)
        if isinstance(answer, RuntimeError):
            raise answer
        return answer


def serve(pipe: Connection) -> None:
    """Forks workers, and reports when one dies. No backend starts here, so forking is safe."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while pipe.poll(None):
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            if not (worker := os.fork()):
                os.dup2(log.fileno(), sys.stderr.fileno())
                _work(pipe)
            code, _ = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), log.seek(0)
            pipe.send(_death(code, log.read()) if code else None)


def _work(pipe: Connection) -> NoReturn:
    try:
        while question := pipe.recv():
            function, *arguments = question
            os.ftruncate(sys.stderr.fileno(), os.lseek(sys.stderr.fileno(), 0, os.SEEK_SET))
            signal.alarm(_SECONDS)  # It has no handler, so it ends a worker that is stuck in XLA too.
            answer = function(*arguments)
            signal.alarm(0)
            pipe.send(answer)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _death(code: int, log: str) -> Symptom | RuntimeError:
    if code > 0:
        return RuntimeError(f"the fuzzer's process failed: {log.strip()}")
    if code == -signal.SIGALRM:
        return Symptom(HANG, f"it had not finished after {_SECONDS} s")
    stated = [other or f"{file}: {message}" for file, message, other in _FATAL.findall(log)]
    return Symptom(ABORT, ": ".join([signal.Signals(-code).name, *stated[:1]]).strip())


def _refusal(error: Exception) -> Symptom:
    return Symptom(REFUSAL, " ".join(str(error).partition(", metadata=")[0].split())[:400])


def _on_one_device(text: str, op_by_op: bool) -> np.ndarray | Symptom:
    names = loaded(text)
    program = functools.partial(names["program"], None)
    try:
        return np.asarray((program if op_by_op else jax.jit(program))(*map(jax.device_put, names["inputs"])))
    except jax.errors.JaxRuntimeError as error:
        return _refusal(error)


def _on_mesh(text: str, axes: Mapping[str, int], expected: np.ndarray) -> Symptom | None:
    names, sides = loaded(text), tuple(axes.values())
    mesh = Mesh(np.reshape(jax.devices()[: math.prod(sides)], sides), tuple(axes))
    inputs = jax.device_put(names["inputs"], [NamedSharding(mesh, spec) for spec in names["in_specs"]])
    program = functools.partial(names["program"], mesh)
    jitted = jax.jit(program, out_shardings=NamedSharding(mesh, names["out_spec"]), keep_unused=True)
    try:
        shards = [(at.index, np.asarray(at.data)) for at in jitted(*inputs).addressable_shards]
    # JAX raises the second if it cannot name a layout that the compiler has chosen.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return _refusal(error)
    for index, found in shards:
        verdict = compare(found, Expected(expected[index], [part.start or 0 for part in index]))
        if not verdict.passed:
            return Symptom(WRONG, f"in one shard, {verdict.detail}")
    return None
