"""Runs random sharded programs against NumPy, for a count or a time."""

import itertools
import sys
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from xrt.config import values
from xrt.runtime.moves import why_compiler_aborts
from xrt.stages.agreement import RefusalError
from xrt.stages.group import Group
from xrt.stages.kind import Footprint, Planned, StageKind, param
from xrt.stages.loop import Bench
from xrt.stages.sharded.bound import Bound
from xrt.stages.sharded.exam import Exam
from xrt.stages.sharded.random_programs import RandomProgram, random_program
from xrt.stages.sharded.trials import Computation

_DEFAULT_COUNT = 20
# A program's inputs and intermediates are each at most 1 MiB.
_MOST_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Fuzz:
    count: int | None = param(None, values.optional(values.integer(1)), "programs; 20 if there is no budget")
    budget: int | None = param(None, values.optional(values.integer(1)), "seconds, after which none is begun")
    first: int = param(0, values.integer(0), "the number of the first program")


def settle(params: Fuzz) -> Fuzz:
    return params if params.count or params.budget else replace(params, count=_DEFAULT_COUNT)


def programs(params: Fuzz, group: Group, seed: int) -> Iterable[Planned]:
    """With a budget alone, the first few."""
    for number in range(params.first, params.first + (params.count or _DEFAULT_COUNT)):
        made = random_program(group, seed, number)
        if not why_compiler_aborts(made.mesh.axis_sizes):
            yield Planned(Bound(made.sharded, made.mesh).program)


def run(params: Fuzz, bench: Bench) -> None:
    began, left_out = time.monotonic(), Counter[str]()
    for done, number in enumerate(itertools.islice(itertools.count(params.first), params.count), start=1):
        made = random_program(bench.group, bench.seed, number)
        if why := why_compiler_aborts(made.mesh.axis_sizes):
            left_out[why] += 1
        else:
            _try(made, number, bench)
        bench.note(programs=done - left_out.total())
        # Clocks differ, so one host's decides for all.
        if params.budget and bench.group.confer(time.monotonic() - began >= params.budget, any):
            break
    bench.ran(f"programs {params.first} to {number}")
    for why, count in left_out.items():
        bench.ran(f"left out {count}, since {why}")


def _try(made: RandomProgram, number: int, bench: Bench) -> None:
    name = f"program {number}"
    stage = f"{{fuzz: {{first: {number}, count: 1, client: {bench.client.name}}}}}"
    replay = f"Replay it on the same {bench.group.size} devices with: seed={bench.seed} 'stages={stage}'"
    print(f"Running {name}. {replay}", file=sys.stderr, flush=True)  # A crash shows the end of this log.

    def with_replay(detail: str) -> str:
        return f"{detail}. {replay}\nIt is, {made.text}"

    try:
        Computation(Bound(made.sharded, made.mesh)).run(bench, Exam(bench, name, with_replay))
    except RefusalError as error:
        raise RefusalError(with_replay(f"{name}: {error.message}")) from None
    except Exception as error:
        error.add_note(with_replay(f"This was {name}"))
        raise


KIND = StageKind(
    "fuzz",
    "Random sharded programs, checked against NumPy",
    Fuzz,
    lambda params, size: Footprint(_MOST_BYTES, _MOST_BYTES),
    run,
    programs,
    settle=settle,
)
