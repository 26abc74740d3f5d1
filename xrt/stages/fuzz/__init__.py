"""Runs random sharded programs against one device, for a count or a time."""

import itertools
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.harness.stage import Planned
from xrt.results.traits import Traits
from xrt.stages.fuzz import known_faults
from xrt.stages.fuzz.cpu_devices import WRONG
from xrt.stages.fuzz.listing import listing_of, random_recipe
from xrt.stages.fuzz.on_pod import lowered, mesh_for
from xrt.stages.fuzz.screening import Screener
from xrt.stages.fuzz.session import FuzzSession
from xrt.topology.group import Group

_DEFAULT_COUNT = 20
# XLA's CPU backend has at most this many threads, and each device of a collective can hold one as it waits.
_MOST_DEVICES = 256
# A program's inputs and intermediates are each well under 1 MiB.
_MOST_BYTES = 32 * 2**20


class Fuzz(Stage):
    """Random sharded programs, checked against one device"""

    count: int | None = param(None, minimum=1, about="number of programs; default 20 without a budget")
    budget: int | None = param(
        None, minimum=1, is_duration=True, about="seconds, after which no new program starts"
    )
    first: int = param(0, minimum=0, about="index of the first program")
    known_faults: bool = param(False, about="also check which of the compiler's known faults this JAX has")
    is_timed = False

    def traits(self) -> Traits:
        return super().traits() | {"shows_ran": True}

    def why_skip(self, size: GroupSize) -> str | None:
        if size.devices <= _MOST_DEVICES:
            return None
        return (
            f"each program is first tried on CPU devices, and more than {_MOST_DEVICES} can deadlock; "
            "run it on fewer hosts, with pipeline=scaling and scaling.hosts"
        )

    def footprint(self, size: GroupSize) -> Footprint:
        return Footprint(_MOST_BYTES, _MOST_BYTES)

    def settle(self) -> Self:
        return self if self.count or self.budget else replace(self, count=_DEFAULT_COUNT)

    def programs(self, group: Group, seed: int) -> Iterable[Planned]:
        """The random programs that the pod would run. With only a budget, the first few."""
        with Screener(group, is_first_host=True) as screener:
            for number in range(self.first, self.first + (self.count or _DEFAULT_COUNT)):
                if recipe := screener.screen(random_recipe(seed, number, group.size)).recipe:
                    yield Planned(lowered(listing_of(recipe), mesh_for(recipe, group))[0])

    def run(self, bench: Bench) -> None:
        with Screener(bench.group, is_first_host=bench.is_first_host) as screener:
            session = FuzzSession(bench, screener)
            if self.known_faults:
                _check_known_faults(bench, screener, session)
            began = time.monotonic()
            for number in itertools.islice(itertools.count(self.first), self.count):
                name, replay = f"program {number}", _replay(bench, f"first: {number}")
                # After a crash, the finding quotes the end of this log.
                print(f"Running {name}. {replay}", file=sys.stderr, flush=True)
                recipe = random_recipe(bench.seed, number, bench.group.size)
                screened = screener.screen(recipe)
                if self.count and not self.budget and number + 1 < self.first + self.count:
                    screener.begin(random_recipe(bench.seed, number + 1, bench.group.size))
                session.follow_up(name, screened, replay)
                bench.note(programs=session.ran_on_pod)
                # Clocks differ, so one host's decides for all.
                if self.budget and bench.group.host_reduce(time.monotonic() - began >= self.budget, any):
                    break
        bench.ran(f"programs {self.first} to {number}")


def _check_known_faults(bench: Bench, screener: Screener, session: FuzzSession) -> None:
    for fault in sorted(known_faults.FAULTS.values(), key=lambda at: WRONG not in at.effects):
        session.follow_up(fault.name, screener.check(fault), _replay(bench, "known_faults: true"))
    bench.ran(f"{len(known_faults.FAULTS)} known faults looked for on CPU devices")


def _replay(bench: Bench, settings: str) -> str:
    stage = f"{{fuzz: {{{settings}, count: 1, client: {bench.client.name}}}}}"
    return f"Replay it on the same {bench.group.size} devices with: seed={bench.seed} 'stages={stage}'"
