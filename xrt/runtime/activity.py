"""What this process is doing, read from its threads' stacks, so that the work itself pays nothing for it."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar

from xrt.runtime.metrics import Metrics
from xrt.runtime.stacks import Frame, stacks_of

F = TypeVar("F", bound=Callable[..., Any])
COMPILING = "compiling"
BARRIER = "barrier"  # Waiting for other hosts, with no device involved.
COLLECTIVE = "collective"  # Waiting for a program that spans hosts.
WORKING = "working"  # Anything that needs no other host.
ON_DEVICES = "on devices"  # COLLECTIVE or WORKING, by what was launched last.
HELPER_THREADS = "xrt-device"
_STACK_FRAMES = 12
_MARKED: dict[CodeType, str] = {}


def counts_as(activity: str) -> Callable[[F], F]:
    """Marks a function, and returns it unwrapped."""

    def mark(function: F) -> F:
        _MARKED[function.__code__] = activity
        return function

    return mark


class Ledger:
    """What this host has entered together with others."""

    def __init__(self) -> None:
        self.barriers = 0
        # By the processes that a program spans. All of them launch it, so their counts must keep step.
        self.launches: Counter[tuple[int, ...]] = Counter()
        self._last: tuple[Metrics, int] | None = None

    def counted(self, launch: F, processes: tuple[int, ...], metrics: Metrics) -> Callable[..., Any]:
        @counts_as(ON_DEVICES)
        def spanning_launch(arguments: Sequence[Any]) -> Any:
            self.launches[processes] += 1
            self._last = metrics, metrics.executions
            outputs = launch(arguments)
            if outputs is None:  # It launched nothing.
                self.launches[processes] -= 1
            return outputs

        return spanning_launch

    def forget_last_launch(self) -> None:
        self._last = None

    @property
    def last_launch_spans_hosts(self) -> bool:
        last = self._last
        return last is not None and last[0].executions <= last[1] + 1


LEDGER = Ledger()


def look(thread: int | None) -> tuple[str, str]:
    """The activity of the process, and the stack of `thread` or of a helper that it waits for."""
    helpers = [at.ident for at in threading.enumerate() if at.name.startswith(HELPER_THREADS)]
    stacks = stacks_of([thread, *helpers])
    if thread not in stacks:
        return WORKING, ""
    own, *others = stacks.values()
    # A pool's thread with no task sits in the pool's own loop.
    busy = [own, *(stack for stack in others if stack[0].code.co_name != "_worker")]
    marks = [next((_MARKED[at.code] for at in stack if at.code in _MARKED), None) for stack in busy]
    activity = next(filter(None, marks), WORKING)
    if activity == ON_DEVICES:
        activity = COLLECTIVE if LEDGER.last_launch_spans_hosts else WORKING
    return activity, "\nand its helper thread:\n".join(map(_written, busy[:2]))


def _written(stack: Sequence[Frame]) -> str:
    return "\n".join(
        f'  File "{call.code.co_filename}", line {call.line}, in {call.code.co_name}'
        for call in reversed(stack[:_STACK_FRAMES])
    )
