"""The hot path of an execution, written out for each executable.

`jax.jit` calls a small program in a few microseconds. Loops and constructors would add a third to that,
so the checks and the new handles are straight-line code.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from xrt.runtime.data import ArrayType, Data, interned
from xrt.runtime.lowering import Signature
from xrt.runtime.metrics import Metrics

# Returns None, having done nothing, unless the arguments are live handles of exactly the expected types.
Launch = Callable[[Sequence[Data]], list[Data] | None]

_LAUNCH = """
def launch(arguments):
    ticket = metrics.ticket
    try:
        [{arguments}] = arguments
        if {mismatch}:
            return None
    except (AttributeError, TypeError, ValueError):
        return None
    if {conflict}:
        return None
    began = clock()
    try:
        [{results}] = {call}
    finally:
        {donate}
    seconds = clock() - began
    metrics.launch_seconds += seconds
    metrics.executions += 1
    {wrap}
    return [{outputs}]
"""
_MISMATCH = "a{0}.ticket is not ticket or (a{0}.type is not in{0} and a{0}.type != in{0})"
_HANDLE = "o{0} = Data(); o{0}.type = out{0}; o{0}.storage = r{0}; o{0}.ticket = ticket"
_BOX = "box = Box(); box.packed = r{0}; r{0} = box; "


@dataclass(frozen=True)
class Launcher:
    """How a client calls one of its executables."""

    source: str  # An expression that gives the results, with {} for the operands.
    names: Mapping[str, object]  # What it refers to.
    # The class of the client's storage, if what the call takes and returns is only its `packed` attribute.
    box: type | None = None


def make_launch(
    call: Launcher, signature: Signature, outputs: Sequence[ArrayType], metrics: Metrics
) -> Launch:
    def each(template: str, positions: Iterable[int], separator: str = ", ") -> str:
        return separator.join(map(template.format, positions))

    taken, given = range(len(signature.inputs)), range(len(outputs))
    source = _LAUNCH.format(
        arguments=each("a{}", taken),
        mismatch=each(_MISMATCH, taken, " or ") or "False",
        conflict=f"conflict([{each('a{}', taken)}])" if signature.donated else "False",
        results=each("r{}", given),
        call=call.source.format(each("a{}.storage.packed" if call.box else "a{}.storage", taken)),
        donate=each("a{}.donate()", signature.donated, "; ") or "pass",
        wrap=each(_BOX + _HANDLE if call.box else _HANDLE, given, "; "),
        outputs=each("o{}", given),
    )
    scope: dict[str, Any] = {
        **{f"in{at}": interned(item) for at, item in enumerate(signature.inputs)},
        **{f"out{at}": interned(item) for at, item in enumerate(outputs)},
        **call.names,
        "conflict": functools.partial(donation_conflict, signature),
        "clock": perf_counter,
        "metrics": metrics,
        "Box": call.box,
        "Data": Data,
    }
    exec(compile(source, "<xrt launch>", "exec"), scope)
    launch: Launch = scope.pop("launch")
    return launch


def donation_conflict(signature: Signature, arguments: Sequence[Data]) -> str | None:
    """A buffer that is both donated and read fails on some devices, and leaves the others waiting."""
    passed = set(arguments)
    repeats = len(passed) < len(arguments)
    for at in signature.donated:
        data = arguments[at]
        if repeats or data.is_shared:
            shared = data.aliases() | {data}
            for other_at, other in enumerate(arguments if repeats or len(shared & passed) > 1 else ()):
                if other_at != at and other in shared:
                    names = signature.names
                    return f"{names[at]} is donated, but shares its memory with {names[other_at]}"
    return None
