"""Turns what a pipeline asks for into cases that suit the pod. Each is made once."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from xrt.config import values
from xrt.config.hardware import SliceShape
from xrt.config.microbenchmarks.needs import unmet_need
from xrt.config.schema import Config, PodConfig, scaling_mode
from xrt.config.shipped import named_pipelines
from xrt.errors import InputError
from xrt.harness import users_stage
from xrt.harness.case import Case
from xrt.harness.sandbox import Sandboxes
from xrt.harness.stage import Assessment, Stage
from xrt.orchestrator.planning.sweeps import ExpandedStage, expand
from xrt.stages import KINDS
from xrt.topology.group import GroupSize
from xrt.topology.subsets import PodShape
from xrt.wording import plural

T = TypeVar("T")


@dataclass(frozen=True)
class PlannedCase:
    """The driver's view of a case. The hosts get `case` alone."""

    case: Case
    stage: Stage
    assessment: Assessment
    needs: str | None = None  # The pod that an imported case was written for, if not this one.

    def row(self) -> dict[str, Any]:
        """The columns of `cases` that are known before it runs."""
        case = self.case
        return {
            "case_id": case.id,
            **{
                name: getattr(case, name)
                for name in ("stage", "kind", "hosts", "repeat", "scaling", "side", "round")
            },
            "sources_digest": case.sources,
            "params": json.dumps(case.params),
            "base_params": case.base_params and json.dumps(case.base_params),
            "traits": json.dumps(self.assessment.traits),
        }

    def in_turn(self, side: str, number: int) -> "PlannedCase":
        return replace(self, case=replace(self.case, side=side, round=number))

    def ask(self, hook: Callable[..., T], *arguments: object) -> T:
        """Its ValueError is about this stage's input."""
        return _ask(self.case.stage, hook, *arguments)

    def refuse_changes(self) -> None:
        self.ask(self.stage.refuse_changes)
        if self.assessment.provenance:
            self.ask(self.assessment.provenance.refuse_changes)


def _ask(stage: str, hook: Callable[..., T], *arguments: object) -> T:
    return values.parse(f"stages.{stage}", lambda given: hook(*given), arguments)


def kind_on_driver(sandboxes: Sandboxes, kind: str) -> type[Stage]:
    return users_stage.proxy(kind, sandboxes) if users_stage.is_users(kind) else KINDS[kind]


class Planner:
    """Making one finds every mistake in the stages' parameters that does not depend on the pod.

    `for_any_pod` lets an imported case that was written for another pod pass.
    """

    def __init__(self, config: Config, sandboxes: Sandboxes, *, for_any_pod: bool = False) -> None:
        if not config.stages and config.pipeline in named_pipelines():
            raise InputError(f"stages: there is nothing to run. Add one of: {', '.join(KINDS)}.")
        self.config, self.sandboxes, self._for_any_pod = config, sandboxes, for_any_pod
        self._load = functools.cache(functools.partial(kind_on_driver, sandboxes))
        self.configured = expand(config, list(config.stages), {}, self._load)
        self._sweeps = {repr((name, {})): sweep for name, sweep in self.configured.items()}
        self._cases: dict[object, list[PlannedCase]] = {}

    def sweep(self, name: str, /, **params: Any) -> ExpandedStage:
        if (key := repr((name, params))) not in self._sweeps:
            sweep = expand(self.config, [name], params, self._load)[name]
            for stage in sweep.stages:
                _ask(name, stage.import_users_code, self.sandboxes)
            self._sweeps[key] = sweep
        return self._sweeps[key]

    @contextlib.contextmanager
    def checking_users_code(self, pod: PodShape | None) -> Iterator[None]:
        """Imports it. Once a stage proves bad, here or within, every other is tried too, so that the user
        can mend them all at once.
        """
        try:
            for name, sweep in self.configured.items():
                for stage in sweep.stages:
                    _ask(name, stage.import_users_code, self.sandboxes)
            yield
        except InputError as first:
            if not str(first).startswith("stages."):
                raise
            others = [at for at in dict.fromkeys(self._mistakes(pod)) if not str(first).startswith(at)]
            raise InputError("\n\n".join([str(first), *others])) from None

    def _mistakes(self, pod: PodShape | None) -> Iterator[str]:
        for name, sweep in self.configured.items():
            # One for each target, since its other cases would mostly say the same.
            targets = {at.users_target(): at for at in reversed(sweep.stages)}
            for stage in (stage for target, stage in reversed(targets.items()) if target):
                try:
                    _ask(name, stage.import_users_code, self.sandboxes)
                    if pod:
                        _ask(name, stage.assess, pod.size(pod.hosts), self.sandboxes)
                except InputError as error:
                    yield str(error)

    def cases(
        self, pod: PodShape, name: str, /, hosts: Any = None, repeat: int = 0, scaling: Any = None, **own: Any
    ) -> list[PlannedCase]:
        """Takes the arguments of `Workflow.run`. Refuses a case that does not suit the pod."""
        size = pod.size(pod.hosts if hosts is None else values.parse("hosts", values.integer(1), hosts))
        repeat = values.parse("repeat", values.integer(0), repeat)
        mode = values.parse("scaling", values.optional(scaling_mode), scaling)
        sweep = self.sweep(name, **own)
        if (key := (repr((name, own)), size, repeat, mode)) not in self._cases:
            try:
                planned = (self._planned(name, sweep.kind, at, size, repeat, mode) for at in sweep.stages)
                self._cases[key] = list({at.case.id: at for at in planned}.values())
            except InputError as error:
                hint = f" Or leave {size.hosts} out of scaling.hosts." * bool(mode and not size.is_whole_pod)
                raise InputError(f"{error}{hint}") from None
        return self._cases[key]

    def scaling_hosts(self, pod: PodShape) -> list[int]:
        """The most first, so that a pod that fails as a whole fails early."""
        powers = [count for count in pod.subsets if count.bit_count() == 1]
        counts = self.config.scaling.hosts or [*powers, pod.hosts]
        for count in counts:
            try:
                pod.choose(count)
            except InputError as error:
                raise InputError(f"scaling.hosts: {error}") from None
        return sorted(set(counts), reverse=True)

    def _planned(
        self, name: str, kind: str, given: Stage, size: GroupSize, repeat: int, scaling: str | None
    ) -> PlannedCase:
        given = given.sized_for(size)
        stage = replace(given, **dict(_scaled(given, size.hosts, scaling))) if scaling else given
        base = given.parameter_values() if scaling else None
        case = Case(name, kind, stage.parameter_values(), size.hosts, self.config.seed, repeat, scaling, base)
        benchmark = self.config.imported and self.config.imported["benchmarks"].get(name)
        need = unmet_need(benchmark, kind, case.params, asdict(size)) if benchmark else None
        if need and not self._for_any_pod:
            slices = f" in {size.slices} slices" * (size.slices > 1)
            raise InputError(
                f"stages.{name} needs {need.what}, but the pod has {plural(size.hosts, 'host')} of "
                f"{plural(size.devices_per_host, 'device')}{slices}. "
                f"Run it on such a pod, or leave it out with stages.{name}=null."
            )
        found = _ask(name, stage.assess, replace(size, **need.size) if need else size, self.sandboxes)
        case = replace(case, sources=found.provenance.digest) if found.provenance else case
        return PlannedCase(case, stage, found, need.what if need else None)


def _scaled(stage: Stage, hosts: int, scaling: str) -> Iterator[tuple[str, Any]]:
    """The configured load is that of one host. Weak scaling gives each as much; strong shares it out."""
    for name, value in stage.parameter_values().items():
        if value and (scaling, stage.parameters[name].load) == ("strong", "device"):
            yield name, max(stage.parameters[name].minimum or 1, value // hosts)
        elif value and (scaling, stage.parameters[name].load) == ("weak", "pod"):
            yield name, value * hosts


def known_shape(pod: PodConfig, shape: SliceShape | None, hosts: int | None) -> PodShape | None:
    """The pod's shape, where it can be told before its devices are up."""
    if shape and pod.platform != "cpu":
        return PodShape.of_tpus(shape, pod.slices)
    hosts = shape.hosts * pod.slices if shape else hosts
    is_cpu = pod.platform == "cpu"
    return PodShape.of_cpus(hosts, pod.devices_per_host, pod.slices) if hosts and is_cpu else None
