"""Compiles each program once for both clients, which differ only in how they hold data and launch."""

import threading
import weakref
from dataclasses import dataclass, field
from time import perf_counter

import jax
from jax.stages import Compiled

from xrt.runtime import stablehlo, unstable
from xrt.runtime.activity import COMPILING, counts_as
from xrt.runtime.data import ArrayType
from xrt.runtime.errors import ProgramError
from xrt.runtime.executable import Executable, output_types
from xrt.runtime.metrics import Metrics
from xrt.runtime.program import Program

CACHED_PROGRAMS = 128


@dataclass(frozen=True)
class Compilation:
    compiled: Compiled
    outputs: tuple[ArrayType, ...]
    needs_lapack: bool
    executables: dict[object, Executable] = field(default_factory=dict)  # By client.


class CompilationCache:
    def __init__(self) -> None:
        self._held: dict[Program, Compilation] = {}  # The least recently used comes first.
        self._lock = threading.Lock()
        self._turns = weakref.WeakValueDictionary[Program, threading.Lock]()

    def get(self, program: Program, metrics: Metrics) -> Compilation:
        """Threads that want the same program take turns. Different programs compile in parallel."""
        with self._lock:
            turn = self._turns.setdefault(program, threading.Lock())
        with turn:
            if compilation := self._held.get(program):
                metrics.add(cache_hits=1)
            else:
                began, compilation = perf_counter(), _compile(program)
                metrics.add(compiles=1, compile_seconds=perf_counter() - began)
            with self._lock:
                self._held.pop(program, None)
                self._held[program] = compilation
                if len(self._held) > CACHED_PROGRAMS:
                    del self._held[next(iter(self._held))]
        return compilation


@counts_as(COMPILING)
def _compile(program: Program) -> Compilation:
    if needs_lapack := stablehlo.needs_lapack(program.stablehlo):
        unstable.load_lapack()
    try:
        compiled = program.lowered.compile()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ProgramError(f"the compiler refused program: {error}") from error
    return Compilation(compiled, output_types(program, compiled.runtime_executable()), needs_lapack)
