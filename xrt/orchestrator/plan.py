"""Checks a config's stages against their kinds, and expands them into cases."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from xrt.config import sweeps, values
from xrt.config.hardware import SliceShape
from xrt.config.schema import Config, PodConfig, client_name
from xrt.config.shipped import named_pipelines
from xrt.errors import InputError
from xrt.orchestrator.pipelines import find_pipeline
from xrt.pod.subsets import PodShape
from xrt.stages.arrays import Supply
from xrt.stages.case import KINDS, Case
from xrt.stages.group import GroupSize
from xrt.wording import unknown

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str
    settings: list[dict[str, Any]]  # The parameters of each case. The last one varies fastest.
    seed: int

    def cases(self, hosts: int, repeat: int = 0, scaling: str | None = None) -> list[Case]:
        cases = (
            Case(
                *(self.name, self.kind, self._scaled(params, hosts, scaling), hosts, self.seed, repeat),
                *(scaling, params if scaling else None),
            )
            for params in self.settings
        )
        return list({case.id: case for case in cases}.values())

    def _scaled(self, params: dict[str, Any], hosts: int, scaling: str | None) -> dict[str, Any]:
        """The configured load is that of one host. Weak scaling gives each as much; strong shares it out."""
        load = KINDS[self.kind].load
        names = [name for name in load.names if params[name] is not None]
        if scaling == "strong" and load.is_for_each_device:
            return params | {name: max(1, params[name] // hosts) for name in names}
        if scaling == "weak" and not load.is_for_each_device:
            return params | {name: params[name] * hosts for name in names}
        return params


def resolve_stage(config: Config, name: str, overrides: Mapping[str, Any] | None = None) -> Stage:
    """`name` is a stage of the config, or a kind, which then starts from its defaults."""
    key = f"stages.{name}"
    if name not in config.stages and name not in KINDS:
        raise InputError(unknown("stage", name, dict.fromkeys([*config.stages, *KINDS])))
    configured = config.stages.get(name)
    if not isinstance(configured, Mapping | None):
        raise InputError(f"{key}: expected a mapping of parameters, found {configured!r}")
    given = {**(configured or {}), **(overrides or {})}
    if "kind" not in given and name not in KINDS:
        raise InputError(f"{key} has no `kind`, and its name is an {unknown('stage kind', name, KINDS)}")
    kind = KINDS[values.parse(f"{key}.kind", values.choice("stage kind", KINDS), given.pop("kind", name))]

    declared = {name: (item.parser, item.default) for name, item in kind.parameters.items()}
    declared["client"] = (client_name, config.runtime.client)
    for parameter in given:
        if parameter not in declared:
            raise InputError(f"{key}: {unknown('parameter', parameter, [*declared, 'kind'])}")
    axes = {
        parameter: sweeps.expand(f"{key}.{parameter}", parser, given.get(parameter, default))
        for parameter, (parser, default) in declared.items()
    }
    _check_count(key, math.prod(map(len, axes.values())))
    settings, own = {}, list(kind.parameters)
    for *chosen, client in itertools.product(*axes.values()):
        params = kind.params(**dict(zip(axes, chosen, strict=False)))
        settled = values.parse(key, kind.settle, params) if kind.settle else params
        if (budget := getattr(settled, "budget", None)) and budget >= config.timeouts.case:
            raise InputError(f"{key}.budget: {budget} s would outlast timeouts.case; raise that too")
        settings[settled, client] = {name: getattr(settled, name) for name in own} | {"client": client}
    return Stage(name, kind.name, list(settings.values()), config.seed)


def resolve_stages(config: Config) -> list[Stage]:
    stages = [resolve_stage(config, name) for name in config.stages]
    if not stages and config.pipeline in named_pipelines():
        raise InputError(f"stages: there is nothing to run. Add one of: {', '.join(KINDS)}.")
    _check_count("stages", sum(len(stage.settings) for stage in stages))
    return stages


def _check_count(key: str, count: int) -> None:
    if count > sweeps.MAX_CASES:
        raise InputError(f"{key}: {count:,} cases are more than the limit of {sweeps.MAX_CASES:,}")


def scaling_hosts(config: Config, pod: PodShape) -> list[int]:
    """The most first, so that a pod that fails as a whole fails early."""
    powers = [count for count in pod.subsets if count.bit_count() == 1]
    counts = config.scaling.hosts or [*powers, pod.hosts]
    for count in counts:
        try:
            pod.choose(count)
        except InputError as error:
            raise InputError(f"scaling.hosts: {error}") from None
    return sorted(set(counts), reverse=True)


def is_scaling(config: Config) -> bool:
    return find_pipeline(config.pipeline) == named_pipelines()["scaling"]


def configured_cases(config: Config, stages: Sequence[Stage], pod: PodShape) -> list[Case]:
    """What the shipped pipelines run. Refuses a case that does not suit the pod."""
    sweeps_hosts = is_scaling(config)
    cases = []
    for count in scaling_hosts(config, pod) if sweeps_hosts else [pod.hosts]:
        mode = config.scaling.mode if sweeps_hosts else None
        on_these = [case for stage in stages for case in stage.cases(count, scaling=mode)]
        try:
            cases += suited(on_these, pod)
        except InputError as error:
            hint = f" Or leave {count} out of scaling.hosts." if count < pod.hosts else ""
            raise InputError(f"{error}{hint}") from None
    return cases


def suited(cases: Sequence[Case], pod: PodShape) -> list[Case]:
    """Refuses a case that does not suit the pod, and ties the other ids to the user's code and files."""
    sizes = {count: pod.size(count) for count in {case.hosts for case in cases}}
    for case in cases:
        why_idle(case, sizes[case.hosts])
    return [replace(case, sources=_ask(KINDS[case.kind].sources, case, sizes[case.hosts])) for case in cases]


def why_idle(case: Case, size: GroupSize) -> str | None:
    """Why the case has nothing to measure on such a group."""
    return _ask(KINDS[case.kind].why_skip, case, size)


def supply_for(case: Case, size: GroupSize) -> Supply:
    return _ask(KINDS[case.kind].supply, case, size, case.seed) or Supply()


def _ask(hook: Callable[..., T] | None, case: Case, *arguments: object) -> T | None:
    if hook is None:
        return None
    return values.parse(f"stages.{case.stage}", lambda params: hook(params, *arguments), case.typed_params())


def known_shape(pod: PodConfig, shape: SliceShape | None, hosts: int | None) -> PodShape | None:
    """The pod's shape, where it can be told before its devices are up."""
    if shape and pod.platform != "cpu":
        return PodShape.of_tpus(shape, pod.slices)
    hosts = shape.hosts * pod.slices if shape else hosts
    return (
        PodShape.of_cpus(hosts, pod.devices_per_host, pod.slices) if hosts and pod.platform == "cpu" else None
    )
