"""On the driver: what a soak has done and found, and what its next spell is."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xrt.harness.spells import Account, Premises
from xrt.results.tables import Finding
from xrt.stages.soak.culprits import Culprits, FaultCount, operations_done
from xrt.stages.soak.disputes import COMPARISON, WrongStep, wrong_steps
from xrt.stages.soak.pace import EARLY_LAPS, Pace
from xrt.stages.soak.programs import INPUTS
from xrt.stages.soak.rounds import Spell, SpellAnswer, Testimony
from xrt.stages.soak.work import LAP, OPERATIONS, is_exact, work_of
from xrt.wording import plural

_ROUND_SECONDS = 1  # Long beside the hosts' barriers, and short beside a chip's warming up.
_FEWEST_LAPS, _LAPS_AIMED_AT = 2, 4  # The first only warms up.
_FEWEST_SPELLS = 8
_LAPS_KEPT = 120  # In `timings`, or a day's soak of a large pod would have hundreds of millions of rows.
_SLACK = 1.15  # By which a round's length may miss its aim before its turns are changed.
_MOST_REFERENCES = 3  # A CPU takes long over a TPU's operation.


@dataclass
class SoakState:
    rounds: int = 0
    seconds: float = 0  # With the pauses between rounds and spells, but not the compiling.
    busy_seconds: float = 0  # Of the mean device.
    references: int = 0
    turns: dict[str, int] = field(default_factory=dict)
    operations: dict[str, int] = field(default_factory=dict)  # Of each device, by work.
    faults: list[FaultCount] = field(default_factory=list)
    disputed: list[Testimony] = field(default_factory=list)  # Of the last round, until it has been replayed.


class SoakLogbook:
    def __init__(self, duration: float, premises: Premises, saved: Any = None) -> None:
        self._duration, self._premises = duration, premises
        self._round_seconds = min(_ROUND_SECONDS, duration / (_LAPS_AIMED_AT * len(LAP)))
        self._state = state = SoakState(**saved or {})
        if saved:
            state.faults = [FaultCount(**at) for at in saved["faults"]]
            state.disputed = [Testimony(**at) for at in saved["disputed"]]

    @property
    def share_done(self) -> float:
        return min(1, self._state.seconds / self._duration)

    def brief(self) -> Spell | None:
        state, is_alike = self._state, self._premises.rounds_alike
        if state.disputed:
            return Spell(state.rounds - 1, 0, state.turns, is_alike, True, self._reference_step())
        left = self._duration - state.seconds
        if left <= 0 and state.rounds >= _FEWEST_LAPS * len(LAP):
            return None
        # The first spells are short, since they show how many turns fill a round.
        longest = min(self._premises.longest_spell, self._duration / _FEWEST_SPELLS)
        seconds = min(left, state.seconds, longest) if state.rounds >= len(LAP) else 0
        return Spell(state.rounds, seconds, state.turns, is_alike)

    def enter(self, answers: Mapping[int, SpellAnswer], timings: pa.Table, seconds: float) -> pa.Table:
        state, spell, (first, *_) = self._state, self.brief(), answers.values()
        assert spell
        testimonies = [at for answer in answers.values() for at in answer.testimonies]
        state.seconds += seconds - min(answer.compile_seconds for answer in answers.values())
        busy = timings["seconds"].to_numpy() * timings["repeats"].to_numpy()
        state.busy_seconds += float(busy.sum()) / len(self._premises.sites)
        for number in range(spell.first_round, spell.first_round + first.rounds):
            for name, count in ((work_of(number).name, OPERATIONS), (INPUTS, 1), (COMPARISON, 1)):
                state.operations[name] = state.operations.get(name, 0) + count
        if spell.is_replay:
            digests = [at.reference for at in answers.values() if at.reference is not None]
            reference = {} if spell.reference_step is None else {spell.reference_step: digests[0]}
            state.faults = self._faults_with([state.disputed, testimonies], reference)
            state.references, state.disputed = state.references + len(reference), []
            self._calibrate(timings, None)
            return timings.slice(0, 0)
        state.rounds, state.disputed = state.rounds + first.rounds, testimonies
        self._calibrate(timings, work_of(state.rounds - 1).name if testimonies else None)
        stride = math.ceil(self._duration / (self._round_seconds * len(LAP) * _LAPS_KEPT))
        laps = timings["iteration"].to_numpy()
        return timings.filter((laps > 0) & ((laps <= EARLY_LAPS) | (laps % stride == 0)))

    def faults(self) -> list[Finding]:
        return self._culprits().findings

    def progress(self) -> str:
        state, found = self._state, len(self.faults())
        wrong = plural(found, "finding") if found else "none wrong"
        return f"{state.seconds:.0f} of {self._duration:g} s, {self._done()}, {wrong}"

    def account(self, timings: pa.Table) -> Account:
        state, culprits, pace = self._state, self._culprits(), Pace(timings, self._premises.sites)
        busy = f"The devices were at work for {state.busy_seconds / (state.seconds or 1):.0%} of that time."
        return Account(
            [*culprits.findings, *pace.findings(self._premises.tolerance)],
            list(culprits.checks()),
            f"Soaked for {state.seconds:.0f} s, with {self._done()}. {busy} {pace}",
        )

    def saved(self) -> Any:
        return asdict(self._state)

    def _done(self) -> str:
        return f"{operations_done(self._state.operations):,} operations on each device"

    def _calibrate(self, timings: pa.Table, disputed: str | None) -> None:
        """A replay needs the turns that its round had."""
        turns = self._state.turns
        for name in set(timings["op"].to_pylist()) - {disputed}:
            seconds = np.median(timings.filter(pc.field("op") == name)["seconds"].to_numpy())
            due = max(1, round(self._round_seconds / (OPERATIONS * seconds)))
            if not 1 / _SLACK < due / turns.get(name, 1) < _SLACK:
                turns[name] = due

    def _judged(
        self, runs: Sequence[Sequence[Testimony]], reference: Mapping[int, int]
    ) -> list[list[WrongStep]]:
        convicted = {at.device for at in self._state.faults if at.is_computed and at.device is not None}
        return wrong_steps(work_of(self._state.rounds - 1), runs, reference, convicted)

    def _reference_step(self) -> int | None:
        (wrong,) = self._judged([self._state.disputed], {})
        ties = [
            at.step for at in wrong if at.device is None and is_exact(at.step, self._premises.rounds_alike)
        ]
        return min(ties) if ties and self._state.references < _MOST_REFERENCES else None

    def _faults_with(
        self, runs: Sequence[Sequence[Testimony]], reference: Mapping[int, int]
    ) -> list[FaultCount]:
        first, *replays = self._judged(runs, reference)
        faults = {(at.work, at.device, at.sender): at for at in map(copy.copy, self._state.faults)}
        for wrong in [*first, *(at for replay in replays for at in replay)]:
            key = wrong.work, wrong.device, wrong.sender
            faults.setdefault(key, FaultCount(*key, self._state.seconds)).wrong += 1
        for replay in replays:
            for wrong in first:
                fault = faults[wrong.work, wrong.device, wrong.sender]
                fault.replayed, fault.recurred = fault.replayed + 1, fault.recurred + (wrong in replay)
        return list(faults.values())

    def _culprits(self) -> Culprits:
        """A round counts before its replay, which a crash may forestall."""
        state = self._state
        faults = self._faults_with([state.disputed], {}) if state.disputed else state.faults
        return Culprits(faults, state.operations, self._premises.sites)
