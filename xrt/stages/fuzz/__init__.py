"""Runs random sharded programs against NumPy, for a count or a time."""

import itertools
import sys
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.harness.agreement import RefusalError
from xrt.harness.stage import Planned
from xrt.results.traits import Traits
from xrt.runtime.moves import why_compiler_aborts
from xrt.sharded.bound import Bound
from xrt.sharded.checker import Checker
from xrt.sharded.trials import Computation
from xrt.stages.fuzz.random_programs import RandomProgram, random_program
from xrt.topology.group import Group

_DEFAULT_COUNT = 20
# A program's inputs and intermediates are each at most 1 MiB.
_MOST_BYTES = 32 * 2**20


class Fuzz(Stage):
    """Random sharded programs, checked against NumPy"""

    count: int | None = param(None, minimum=1, about="programs; 20 if there is no budget")
    budget: int | None = param(None, minimum=1, is_duration=True, about="seconds, after which none is begun")
    first: int = param(0, minimum=0, about="the number of the first program")
    is_timed = False

    def traits(self) -> Traits:
        return super().traits() | {"shows_ran": True}

    def footprint(self, size: GroupSize) -> Footprint:
        return Footprint(_MOST_BYTES, _MOST_BYTES)

    def settle(self) -> Self:
        return self if self.count or self.budget else replace(self, count=_DEFAULT_COUNT)

    def programs(self, group: Group, seed: int) -> Iterable[Planned]:
        """With a budget alone, the first few."""
        for number in range(self.first, self.first + (self.count or _DEFAULT_COUNT)):
            made = random_program(group, seed, number)
            if not why_compiler_aborts(made.mesh.axis_sizes):
                yield Planned(Bound(made.sharded, made.mesh).program)

    def run(self, bench: Bench) -> None:
        began, left_out = time.monotonic(), Counter[str]()
        for done, number in enumerate(itertools.islice(itertools.count(self.first), self.count), start=1):
            made = random_program(bench.group, bench.seed, number)
            if why := why_compiler_aborts(made.mesh.axis_sizes):
                left_out[why] += 1
            else:
                _try(made, number, bench)
            bench.note(programs=done - left_out.total())
            # Clocks differ, so one host's decides for all.
            if self.budget and bench.group.host_reduce(time.monotonic() - began >= self.budget, any):
                break
        bench.ran(f"programs {self.first} to {number}")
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
        Computation(Bound(made.sharded, made.mesh)).run(bench, Checker(bench, name, with_replay))
    except RefusalError as error:
        raise RefusalError(with_replay(f"{name}: {error.message}")) from None
    except Exception as error:
        error.add_note(with_replay(f"This was {name}"))
        raise
