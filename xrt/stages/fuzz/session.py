"""One case of the fuzzer on one host: runs each program, and writes a finding for each failure."""

from dataclasses import replace

import numpy as np

from xrt.harness.agreement import RefusalError
from xrt.harness.bench import Bench
from xrt.results.tables import Finding
from xrt.sharded.checker import Checker
from xrt.stages.fuzz import known_faults
from xrt.stages.fuzz.cpu_devices import ABORT, REFUSAL, WRONG, Symptom
from xrt.stages.fuzz.listing import Listing, listing_of
from xrt.stages.fuzz.on_pod import PodTrial, mesh_for, shrunk_on_pod
from xrt.stages.fuzz.screening import Screener
from xrt.stages.fuzz.scripts import script_of
from xrt.stages.fuzz.triage import ATTEMPTS, CompilerFault, Screened
from xrt.stages.fuzz.triggers import KnownFault, jax_version

_DOES = {WRONG: "give wrong values in", ABORT: "abort in", REFUSAL: "fail to compile"}
_UNSTEADY = (
    f"The program is right on CPU devices, and its result differs between {ATTEMPTS} attempts on the pod, "
    "which points to a hardware fault"
)
_STEADY = (
    f"The program is right on CPU devices, and its result is the same in {ATTEMPTS} attempts on the pod. "
    "Replay it on other hardware: the same wrong values there point to the pod's compiler, and right values "
    "to a hardware fault"
)


class FuzzSession:
    def __init__(self, bench: Bench, screener: Screener) -> None:
        self._bench, self._screener = bench, screener
        self._reported: set[str] = set()
        self._has_shrunk = False
        self.ran_on_pod = 0

    def follow_up(self, name: str, screened: Screened, replay: str) -> None:
        """Reports the failures on CPU devices, and runs the program on the pod if it passed there."""
        for fault in screened.faults:
            self._report(name, fault, replay)
        if screened.no_reference:
            self._leave_out(name, screened.no_reference, replay)
        if screened.recipe and screened.recipe.devices == self._bench.group.size:
            assert screened.expected is not None
            self._run_on_pod(name, listing_of(screened.recipe), screened.expected, replay)

    def _leave_out(self, name: str, why: str, replay: str) -> None:
        self._bench.warnings.append(Finding("no_reference", f"{name} was left out, since {why}\n{replay}"))

    def _report(self, name: str, fault: CompilerFault, replay: str) -> None:
        listing, symptom = listing_of(fault.recipe), fault.symptom
        where = f"on a mesh of {'x'.join(map(str, fault.recipe.sides))} CPU devices"
        if fault.known is None:
            ops = ", ".join(step.op for step in fault.recipe.steps[1:])
            headline = f"{name} fails with {symptom.effect} {where}, in {ops}: {symptom.detail}"
            lines = [headline, _steadiness(fault), self._script(name, listing, headline), replay]
            self._bench.findings.append(Finding("compiler_fault", "\n".join(lines)))
        elif fault.known not in self._reported:
            self._reported.add(fault.known)
            self._report_known(known_faults.FAULTS[fault.known], listing, symptom, where)

    def _report_known(self, fault: KnownFault, listing: Listing, symptom: Symptom, where: str) -> None:
        does, seen = _DOES[symptom.effect], f"Seen {where}: {symptom.detail}"
        headline = f"JAX {jax_version()} can {does} {fault.primitive} when {fault.trigger}"
        if fault.is_listed:  # Comparisons match known faults by this headline, so it must not change.
            message = f"{headline}\nSeen {where}. {self._script(fault.name, listing, headline)}"
            self._bench.warnings.append(Finding("known_fault", message))
        else:
            unlisted = (
                f"This fault is known only in JAX {' and '.join(fault.versions)}, so it fails the case."
            )
            lines = [headline, unlisted, seen, self._script(fault.name, listing, headline)]
            self._bench.findings.append(Finding("compiler_fault", "\n".join(lines)))

    def _run_on_pod(self, name: str, listing: Listing, expected: np.ndarray, replay: str) -> None:
        bench = self._bench
        checker = Checker(bench, name, lambda detail: f"{detail}\n{replay}")
        try:
            trial = PodTrial(bench, checker, listing, expected)
        except RefusalError as error:
            headline = f"the pod's compiler refuses {name}, which compiles for CPU devices: {error.message}"
            script = self._pod_script(name, listing, headline, is_refused=True)
            bench.findings.append(Finding("refused", "\n".join([headline, script, replay])))
            return
        self.ran_on_pod += 1
        if not checker.inputs_hold(trial.inputs):
            return
        verdicts, more = trial.attempt(), list[str]()
        if trial.has_failed(verdicts):
            # A pod that disagrees with itself is wrong even if the reference is unreliable.
            is_steady = trial.repeats_itself(verdicts)
            if is_steady and (why := self._screener.why_no_reference(listing, expected)):
                self._leave_out(name, why, replay)
                return
            cause = f"{_STEADY if is_steady else _UNSTEADY}."
            about = f"{name} gave wrong values on a pod. {cause}"
            more = [cause, self._pod_script(name, listing, about, may_shrink=is_steady), replay]
        for device, verdict in verdicts.items():
            detail = None if verdict.passed else "\n".join([str(verdict.detail), *more])
            bench.judge(name, device, replace(verdict, detail=detail))

    def _pod_script(
        self, name: str, listing: Listing, about: str, *, is_refused: bool = False, may_shrink: bool = True
    ) -> str:
        """A bad device fails every program, so only a case's first failure is shrunk."""
        group = self._bench.group
        if may_shrink and not self._has_shrunk:
            self._has_shrunk = True
            listing = shrunk_on_pod(self._bench, self._screener, listing, is_refused=is_refused)
        ids = [at.id for at in mesh_for(listing.recipe, group).devices.flat] if group.wiring.is_tpu else None
        return self._script(f"{name} on the pod", listing, about, ids)

    def _script(self, name: str, listing: Listing, about: str, tpu_ids: list[int] | None = None) -> str:
        file = f"{name.replace(' ', '_')}.py"
        if self._bench.is_first_host:
            self._bench.files[file] = script_of(listing, about, tpu_ids).encode()
        return f"Script: {self._bench.files_folder}/{file}"


def _steadiness(fault: CompilerFault) -> str:
    shrunk = " Shrinking timed out, so the program may not be minimal." * fault.was_cut_short
    if fault.shown == ATTEMPTS:
        return f"It fails in each of {ATTEMPTS} fresh processes, so the compiler is at fault.{shrunk}"
    return (
        f"It fails in only {fault.shown} of {ATTEMPTS} fresh processes. Either the compiled program reads "
        f"memory that it has not written, or the first host's own hardware is at fault.{shrunk}"
    )
