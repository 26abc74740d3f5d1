"""One run from start to end: check the input, get a pod, drive the pipeline, give the pod back."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from xrt.config.flags import load_flag_sets
from xrt.config.schema import Config, PodConfig, ScalingConfig
from xrt.config.shipped import named_pipelines
from xrt.errors import InputError, StoreError
from xrt.orchestrator.destination import choose_destination
from xrt.orchestrator.execution import CaseError
from xrt.orchestrator.pipelines import find_pipeline, loaded_pipeline, users_traceback
from xrt.orchestrator.plan import Stage, configured_cases, known_shape, resolve_stages
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.workflow import Workflow
from xrt.pod import rollcall
from xrt.pod.connection import connect
from xrt.pod.errors import PodError
from xrt.pod.gang import Gang
from xrt.pod.reservation import Reservation, reserve
from xrt.pod.target import Target, resolve
from xrt.results.run import Run, load_run
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.stages.sharded.rehearsal import rehearsals
from xrt.wording import plural


def run_config(config: Config, progress: Progress) -> Run:
    """Raises InputError for bad input. Any other failure ends in an `incomplete` run that says why."""
    with rehearsals(config.timeouts.case):
        return _run(config, progress)


def _run(config: Config, progress: Progress) -> Run:
    stages = resolve_stages(config)
    path = find_pipeline(config.pipeline)
    load_flag_sets(config.pod.flags)
    target = resolve(config.pod)
    if shape := known_shape(target.pod, target.pod.slice_shape(), target.pod.hosts):
        configured_cases(config, stages, shape)
    if config.scaling != ScalingConfig() and path == named_pipelines()["bench"]:
        progress.say("The pipeline bench does not use `scaling`; set pipeline=scaling to sweep host counts.")
    with loaded_pipeline(path) as pipeline:
        location = choose_destination(config.out, progress.say)
        store = RunStore(location, config=asdict(config), versions=rollcall.versions())
        progress.say(f"Pod: {target.description}")
        progress.say(f"Results: {store.location}")
        try:
            with gang_for(config, target, stages, store, progress) as gang:
                _drive(pipeline, path, Workflow(config, gang, store, progress), store)
        except InputError as error:
            if not store.cases:
                store.discard()
                raise
            _stop(store, [Finding("bad_input", str(error))], progress)
            raise InputError(f"{error}\nThe finished cases are kept in {store.location}.") from None
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            _stop(store, _findings_for(error), progress)
    return load_run(store.location)


@contextlib.contextmanager
def gang_for(
    config: Config, target: Target, stages: Sequence[Stage], store: RunStore, progress: Progress
) -> Iterator[Gang]:
    """Shuts down in the reverse order: JAX, the actors, the reservation, Ray."""
    with contextlib.ExitStack() as stack:
        with _span(store, "placement"):
            stack.enter_context(connect(target))
            reservation = stack.enter_context(reserve(target.pod, config.timeouts.placement, progress.say))
        hosts = len(reservation.seats)
        gang = Gang(reservation, config, store.attempt)
        stack.callback(gang.kill)
        store.describe(pod=_describe(target.pod, reservation))
        if shape := known_shape(replace(target.pod, platform=gang.platform), reservation.shape, hosts):
            store.plan(case.row() for case in configured_cases(config, stages, shape))
        with _span(store, "roll_call"):
            gang.roll_call()
        with _span(store, "join"):
            gang.join()
        store.plan(case.row() for case in configured_cases(config, stages, gang.shape))
        store.describe(platform=gang.platform)
        store.append("devices", gang.device_rows())
        store.append("hosts", gang.host_rows())
        progress.say(
            f"Up: {plural(hosts, 'host')} of {plural(gang.devices_per_host, gang.platform + ' device')}"
        )
        yield gang
        with _span(store, "shutdown"):
            try:
                gang.leave()
            except PodError as error:
                # Every case is done, so the verdict stands.
                store.append("findings", map(asdict, error.findings))


def _drive(pipeline: Callable[[Workflow], None], path: Path, flow: Workflow, store: RunStore) -> None:
    try:
        pipeline(flow)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        flow._raise_failure()
        message = f"the pipeline raised {type(error).__name__}: {error}\n{users_traceback(error, path)}"
        raise PodError(Finding("pipeline_error", message)) from None
    store.finish(flow._verdict())


def _findings_for(error: BaseException) -> Sequence[Finding]:
    if isinstance(error, CaseError):
        return []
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
        store.append("findings", map(asdict, findings))
    except StoreError as error:
        for message in dict.fromkeys([*(finding.message for finding in findings), str(error)]):
            progress.say(message)


def _describe(pod: PodConfig, reservation: Reservation) -> dict[str, object]:
    shape = reservation.shape
    of_slices = {"accelerator": shape.accelerator, "topology": shape.topology} if shape else {}
    return {"kind": pod.kind, "hosts": len(reservation.seats), "slices": pod.slices, **of_slices}


@contextlib.contextmanager
def _span(store: RunStore, name: str) -> Iterator[None]:
    started, began = time.time(), time.perf_counter()
    yield
    store.append("events", [{"time": started, "name": name, "seconds": time.perf_counter() - began}])
