"""Asks the real TPU compiler about nodes, since some that lower do not compile."""

import contextlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import jax

from xrt.config import hardware
from xrt.config.schema import Timeouts
from xrt.runtime import compile_only, unstable
from xrt.runtime.child import Child, NoAnswerError

# Takes StableHLO, and says why the compiler refuses it.
Compiler = Callable[[str], str | None]


@contextlib.contextmanager
def asking(accelerator: str) -> Iterator[Compiler]:
    """Compiles for one device of that generation's smallest slice."""
    # The first question comes inside the user's trace, which would get the blame.
    compile_only.require_compiler()
    shape = hardware.slice_shapes(accelerator, hardware.generations()[accelerator].topologies[0])[0]
    running: list[Child] = []
    with contextlib.ExitStack() as stack:

        def ask(module: str) -> str | None:
            if not running:
                process = compile_only.compiler_process(f"{__name__}:serve", shape, 1, {}, Timeouts.case)
                running.append(stack.enter_context(process))
            try:
                refusal = running[0].ask(module)
            except NoAnswerError as error:
                running.clear()
                refusal = str(error)
            return refusal and f"the {accelerator} compiler refuses it: {refusal}"

        yield ask


def serve(pipe: Connection) -> None:
    device = compile_only.compile_only_devices(*pipe.recv())[0]
    pipe.send("ready")
    while True:
        try:
            unstable.compile_only(pipe.recv(), device)
        except jax.errors.JaxRuntimeError as error:
            pipe.send(compile_only.gist(error))
        else:
            pipe.send(None)
