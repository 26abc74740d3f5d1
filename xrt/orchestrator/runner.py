"""One run from start to end: check the input, get a pod, drive the pipeline, give the pod back."""

import contextlib
import traceback
from collections.abc import Sequence
from pathlib import Path

from xrt.config.flags import load_flag_sets
from xrt.config.schema import AcceptConfig, Config, ScalingConfig
from xrt.config.shipped import named_pipelines
from xrt.errors import InputError, StoreError
from xrt.harness.sandbox import Sandboxes
from xrt.harness.user_code import with_users_traceback
from xrt.orchestrator import callers_code, resumption
from xrt.orchestrator.destination import choose_destination
from xrt.orchestrator.drilling import check_drill
from xrt.orchestrator.gangs import Gangs
from xrt.orchestrator.judging import check_acceptance
from xrt.orchestrator.pipelines import Pipeline, find_pipeline, loaded_pipeline, refuse_shadows
from xrt.orchestrator.planning.dry_run import cases_ahead
from xrt.orchestrator.planning.planner import Planner, known_shape
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.workflow import Workflow
from xrt.pod import rollcall
from xrt.pod.errors import PodError
from xrt.pod.target import Target, resolve
from xrt.results.layout import keys_of
from xrt.results.run import Run, holds_run, load_run
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.wording import plural


def resume_run(path: str, overrides: Sequence[str], progress: Progress) -> Run:
    # In a job, a relative path means what it meant as `out`.
    run = load_run(path if holds_run(path) else choose_destination(path, lambda notice: None))
    try:
        config = resumption.config_of(run, overrides)
        with callers_code.carrying(config.stages, {}):
            return run_config(config, progress)
    except InputError as error:
        if str(error).startswith(("stages.", "pipeline:", "pod.flags")) and run._started_in != str(
            Path.cwd()
        ):
            raise InputError(f"{error}\nThe run was started in {run._started_in}.") from None
        raise


def run_config(config: Config, progress: Progress) -> Run:
    """Raises InputError for bad input. Any other failure ends in an `incomplete` run that says why."""
    location = choose_destination(config.out, progress.say)
    earlier = load_run(location) if config.resume and holds_run(location) else None
    if earlier:
        resumption.refuse_changes(earlier, config)
        if not resumption.has_work_left(earlier):
            progress.say(f"{earlier.out} is finished, so nothing is run.")
            return earlier
    refuse_shadows(path := find_pipeline(config.pipeline))
    with contextlib.closing(Sandboxes(config.timeouts.case)) as sandboxes, loaded_pipeline(path) as pipeline:
        return _run(Planner(config, sandboxes), pipeline, location, earlier, progress)


def _run(planner: Planner, pipeline: Pipeline, location: str, earlier: Run | None, progress: Progress) -> Run:
    target = _checked_target(planner, pipeline, earlier)
    _check_unused_keys(planner.config, pipeline.path, progress)
    with _open(location, planner.config, earlier) as store:
        progress.say(f"Pod: {target.description}")
        progress.say(f"Results: {store.location}")
        if store.is_resumed:
            progress.say(f"Resuming after {plural(len(store.cases), 'finished case')}")
        # The outcome is stored before any clean-up, for which `ray job stop` leaves no time.
        with (
            contextlib.suppress(KeyboardInterrupt),
            Gangs(planner, pipeline, target, store, progress) as gangs,
        ):
            try:
                _drive(pipeline, Workflow(planner, gangs, store, progress), store)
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


def _checked_target(planner: Planner, pipeline: Pipeline, earlier: Run | None) -> Target:
    """Finds every mistake that can be found without a pod."""
    config = planner.config
    load_flag_sets(config.pod.flags)
    check_acceptance(planner)
    target = resumption.target_like(earlier, resolve(config.pod)) if earlier else resolve(config.pod)
    shape = known_shape(target.pod, target.pod.slice_shape(), target.pod.hosts)
    check_drill(config.drill, planner.configured, shape.hosts if shape else target.pod.hosts, shape)
    cases = cases_ahead(planner, pipeline, shape)
    if earlier:
        resumption.refuse_changed_cases(earlier.out, set(keys_of(earlier.cases)), cases)
    return target


def _check_unused_keys(config: Config, path: Path, progress: Progress) -> None:
    if (name := path.stem) not in named_pipelines() or path != named_pipelines()[name]:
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


def _open(location: str, config: Config, earlier: Run | None) -> RunStore:
    if earlier:
        return RunStore.reopen(location)
    facts = {"versions": rollcall.versions(), "working_directory": str(Path.cwd())}
    return RunStore.create(location, config=resumption.storable(config), **facts)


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
