"""One run from start to end: check the input, get a pod, drive the pipeline, give the pod back."""

import contextlib
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xrt.config.flags import load_flag_sets
from xrt.config.schema import AbConfig, AcceptConfig, Config, ScalingConfig
from xrt.config.shipped import named_pipelines
from xrt.config.sides import SideConfig
from xrt.errors import InputError, StoreError
from xrt.harness.sandbox import Sandboxes
from xrt.harness.user_code import with_users_traceback
from xrt.orchestrator import callers_code, resumption
from xrt.orchestrator.destination import choose_destination
from xrt.orchestrator.gangs import Gangs, Planners, first_cases
from xrt.orchestrator.judging import check_acceptance
from xrt.orchestrator.pipelines import Pipeline, find_pipeline, loaded_pipeline, refuse_shadows
from xrt.orchestrator.planning.planner import Planner, known_shape
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.rounds import RoundRunner
from xrt.orchestrator.workflow import Workflow
from xrt.pod import rollcall
from xrt.pod.errors import PodError
from xrt.pod.target import Target, resolve
from xrt.results.layout import keys_of
from xrt.results.run import Run, holds_run, load_run
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.runtime.child import confirm_runs_xrt
from xrt.wording import plural


def resume_run(path: str, overrides: Sequence[str], progress: Progress) -> Run:
    # In a job, a relative path means what it meant as `out`.
    run = load_run(path if holds_run(path) else choose_destination(path, lambda notice: None))
    try:
        config, sides = resumption.to_resume(run, overrides)
        with callers_code.carrying([config.stages, *(at.config.stages for at in sides.values())], {}):
            return run_config(config, sides, progress)
    except InputError as error:
        if str(error).startswith(("stages.", "pipeline:", "pod.flags")) and run._started_in != str(
            Path.cwd()
        ):
            raise InputError(f"{error}\nThe run was started in {run._started_in}.") from None
        raise


def run_config(config: Config, sides: Mapping[str, SideConfig], progress: Progress) -> Run:
    """Raises InputError for bad input. Any other failure ends in an `incomplete` run that says why.

    For `xrt ab` there are two `sides`, and `config` is that of the first.
    """
    location = choose_destination(config.out, progress.say)
    earlier = load_run(location) if config.resume and holds_run(location) else None
    if earlier:
        resumption.refuse_changes(earlier, config, sides)
        if not resumption.has_work_left(earlier, config):
            progress.say(f"{earlier.out} is finished, so nothing is run.")
            return earlier
    refuse_shadows(path := find_pipeline(config.pipeline))
    configs: dict[str | None, Config] = {side: at.config for side, at in sides.items()} or {None: config}
    with contextlib.ExitStack() as stack:
        pipeline = stack.enter_context(loaded_pipeline(path))
        planners = {
            side: Planner(own, stack.enter_context(contextlib.closing(Sandboxes.of(own))))
            for side, own in configs.items()
        }
        target = _checked_target(config, planners, pipeline, earlier)
        _check_unused_keys(config, pipeline.path, bool(sides), progress)
        store = stack.enter_context(_open(location, resumption.description(config, sides), earlier))
        progress.say(f"Pod: {target.description}")
        progress.say(f"Results: {store.location}")
        if store.is_resumed:
            progress.say(f"Resuming after {plural(len(store.cases), 'finished case')}")
        # The outcome is stored before any clean-up, for which `ray job stop` leaves no time.
        with (
            contextlib.suppress(KeyboardInterrupt),
            Gangs(planners, pipeline, target, store, progress) as gangs,
        ):
            try:
                if sides:
                    store.finish(RoundRunner(planners, pipeline, gangs, store, progress).run())
                else:
                    _drive(pipeline, Workflow(planners[None], gangs, store, progress), store)
                gangs.finish()
            except InputError as error:
                if not store.cases and not store.is_resumed:
                    store.discard()
                    raise
                _stop(store, [Finding("bad_input", str(error))], progress)
                raise InputError(f"{error}\nThe finished cases are kept in {store.location}.") from None
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                _stop(store, _findings_for(error), progress)
        return store.load()


def _checked_target(config: Config, planners: Planners, pipeline: Pipeline, earlier: Run | None) -> Target:
    """Finds every mistake that can be found without a pod."""
    for planner in planners.values():
        load_flag_sets(planner.config.pod.flags)
        check_acceptance(planner)
    target = resumption.target_like(earlier, resolve(config.pod)) if earlier else resolve(config.pod)
    for planner in planners.values() if target.pod.kind == "local" else ():
        confirm_runs_xrt(planner.sandboxes.interpreter, config.timeouts.startup)
    shape = known_shape(target.pod, target.pod.slice_shape(), target.pod.hosts)
    cases = first_cases(planners, pipeline, shape, shape.hosts if shape else target.pod.hosts)
    if earlier:
        resumption.refuse_changed_cases(earlier.out, set(keys_of(earlier.cases)), cases)
    return target


def _check_unused_keys(config: Config, path: Path, has_sides: bool, progress: Progress) -> None:
    name = path.stem
    is_shipped = path == named_pipelines().get(name)
    if has_sides and not (is_shipped and name in ("bench", "scaling")):
        progress.say(f"`xrt ab` runs the cases that the pipeline {name} plans, and not its own gates.")
    if not has_sides and config.ab != AbConfig():
        progress.say("Only `xrt ab` uses the keys of `ab`.")
    if not is_shipped:
        return
    if name != "accept" and (config.accept.floors or config.accept.baseline):
        raise InputError(
            f"accept: the pipeline {name} would pass without judging the floors or the baseline; "
            "set pipeline=accept, or leave them out"
        )
    if name not in ("scaling", "first_contact") and config.scaling != ScalingConfig():
        progress.say(
            f"The pipeline {name} does not use `scaling`; set pipeline=scaling to sweep host counts."
        )
    if name != "accept" and config.accept != AcceptConfig():
        progress.say(f"The pipeline {name} does not use `accept`; set pipeline=accept to judge the timings.")


def _open(location: str, described: Mapping[str, Any], earlier: Run | None) -> RunStore:
    if not earlier:
        facts = {"versions": rollcall.versions(), "working_directory": str(Path.cwd())}
        return RunStore.create(location, **described, **facts)
    # More rounds may be added to a run of `xrt ab` that had its verdict, under a new budget.
    reopened = {**described, "status": "incomplete", "conclusion": None} if earlier.sides else {}
    return RunStore.reopen(location, **reopened)


def _drive(pipeline: Pipeline, flow: Workflow, store: RunStore) -> None:
    try:
        pipeline.run(flow)
    except (InputError, StoreError):
        raise
    except (Exception, SystemExit) as error:
        flow._raise_failure()
        raise PodError(
            Finding("pipeline_error", f"the pipeline raised {with_users_traceback(error)}")
        ) from None
    store.finish(flow._verdict())


def _findings_for(error: BaseException) -> Sequence[Finding]:
    if isinstance(error, PodError):
        return error.findings
    if isinstance(error, StoreError):
        return [Finding("storage", str(error))]
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return [Finding("interrupted", "the run was told to stop")]
    return [
        Finding("internal_error", f"a bug in xrt: {error!r}\n{''.join(traceback.format_exception(error))}")
    ]


def _stop(store: RunStore, findings: Sequence[Finding], progress: Progress) -> None:
    try:
        store.record(findings)
    except StoreError as error:
        for message in dict.fromkeys([*(finding.message for finding in findings), str(error)]):
            progress.say(message)
