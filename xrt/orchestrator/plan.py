"""Checks a config's stages against their kinds, and expands them into cases."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from xrt.config import sweeps, values
from xrt.config.hardware import SliceShape
from xrt.config.limits import check_case_count
from xrt.config.schema import Config, PodConfig, client_name
from xrt.config.shipped import named_pipelines
from xrt.errors import InputError
from xrt.orchestrator.needs import describe, unmet_need
from xrt.orchestrator.pipelines import find_pipeline
from xrt.pod.subsets import PodShape
from xrt.stages.arrays import HostHelp, Supply
from xrt.stages.case import KINDS, Case
from xrt.stages.group import GroupSize
from xrt.stages.kind import StageKind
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


@dataclass(frozen=True)
class _Sweep:
    """The values of each parameter, with `client` last."""

    key: str
    axes: dict[str, list[Any]]
    set_at: dict[str, str]  # The key of each parameter that the user gave.


def resolve_stage(config: Config, name: str, overrides: Mapping[str, Any] | None = None) -> Stage:
    """`name` is a stage of the config, or a kind, which then starts from its defaults."""
    return _resolve(config, [name], overrides or {})[0]


def resolve_stages(config: Config) -> list[Stage]:
    if not config.stages and config.pipeline in named_pipelines():
        raise InputError(f"stages: there is nothing to run. Add one of: {', '.join(KINDS)}.")
    return _resolve(config, list(config.stages), {})


def _resolve(config: Config, names: Sequence[str], overrides: Mapping[str, Any]) -> list[Stage]:
    """Counts the cases of every stage before it makes any."""
    swept, total = [], 0
    for name in names:
        kind, given = _kind_and_parameters(config, name, overrides)
        own: list[_Sweep] = []
        for sweep in _sweeps(config, f"stages.{name}", kind, given):
            check_case_count(sweep.key, count := math.prod(map(len, sweep.axes.values())))
            check_case_count("stages", total := total + count)
            own.append(sweep)
        _refuse_unused(kind, own, overrides)
        swept.append((name, kind, own))
    return [Stage(name, kind.name, _settings(config, kind, own), config.seed) for name, kind, own in swept]


def _kind_and_parameters(
    config: Config, name: str, overrides: Mapping[str, Any]
) -> tuple[StageKind[Any], dict[str, Any]]:
    key = f"stages.{name}"
    if name not in config.stages and name not in KINDS:
        raise InputError(unknown("stage", name, dict.fromkeys([*config.stages, *KINDS])))
    configured = config.stages.get(name)
    if not isinstance(configured, Mapping | None):
        raise InputError(f"{key}: expected a mapping of parameters, found {configured!r}")
    given = {**(configured or {}), **overrides}
    if "kind" not in given and values.folded(name) not in map(values.folded, KINDS):
        raise InputError(f"{key} has no `kind`, and its name is an {unknown('stage kind', name, KINDS)}")
    return KINDS[
        values.parse(f"{key}.kind", values.choice("stage kind", KINDS), given.pop("kind", name))
    ], given


def _sweeps(config: Config, key: str, kind: StageKind[Any], given: dict[str, Any]) -> Iterator[_Sweep]:
    """One for each item of `cases`. What stands beside `cases` wins, as an override must."""
    declared = {name: (item.parser, item.default) for name, item in kind.parameters.items()}
    declared["client"] = (client_name, config.runtime.client)

    def without_nulls(parameters: Mapping[str, Any]) -> dict[str, Any]:
        """So that an override can take back a parameter that no longer applies."""
        conditional = [name for name, item in kind.parameters.items() if item.when]
        return {name: at for name, at in parameters.items() if at is not None or name not in conditional}

    def axes(key: str, parameters: Mapping[str, Any]) -> dict[str, list[Any]]:
        for name in parameters:
            if name not in declared:
                raise InputError(f"{key}: {unknown('parameter', name, [*declared, 'kind', 'cases'])}")
        return {
            name: sweeps.expand(f"{key}.{name}", declared[name][0], at) for name, at in parameters.items()
        }

    listed = given.pop("cases", None)
    shared = axes(key, without_nulls(given))
    defaults = axes(key, {name: default for name, (_, default) in declared.items() if name not in shared})
    if listed is not None and not (
        listed and isinstance(listed, list) and all(isinstance(item, Mapping) for item in listed)
    ):
        raise InputError(f"{key}.cases: expected a list of mappings of parameters, found {listed!r}")
    items: list[Mapping[str, Any]] = listed or [{}]
    for number, item in enumerate(items):
        own = f"{key}.cases.{number}" if listed else key
        its_own = axes(
            own, without_nulls({name: at for name, at in item.items() if name in shared or name not in given})
        )
        merged = defaults | its_own | shared
        set_at = {name: f"{own}.{name}" for name in its_own} | {name: f"{key}.{name}" for name in shared}
        yield _Sweep(own, {name: merged[name] for name in declared}, set_at)


def _refuse_unused(kind: StageKind[Any], swept: Sequence[_Sweep], overrides: Mapping[str, Any]) -> None:
    """A pipeline that replaces some parameters answers for those alone."""
    for name, parameter in kind.parameters.items():
        if (when := parameter.when) and (name in overrides or not overrides):
            for key in dict.fromkeys(sweep.set_at[name] for sweep in swept if name in sweep.set_at):
                own = (sweep for sweep in swept if sweep.set_at.get(name) == key)
                if not any(when.holds(params) for sweep in own for params, _ in _combinations(kind, sweep)):
                    raise InputError(
                        f"{key} applies only {when.words}, so no case would use it. "
                        "Remove it, or set it to null"
                    )


def _combinations(kind: StageKind[Any], sweep: _Sweep) -> Iterator[tuple[Any, str]]:
    """The parameters of each case, with its client."""
    names = list(kind.parameters)
    for *chosen, client in itertools.product(*sweep.axes.values()):
        yield kind.params(**dict(zip(names, chosen, strict=True))), client


def _settings(config: Config, kind: StageKind[Any], swept: Sequence[_Sweep]) -> list[dict[str, Any]]:
    settings, own = {}, list(kind.parameters)
    for sweep in swept:
        for params, client in _combinations(kind, sweep):
            settled = values.parse(sweep.key, kind.settle, params) if kind.settle else params
            if (budget := getattr(settled, "budget", None)) and budget >= config.timeouts.case:
                raise InputError(
                    f"{sweep.key}.budget: {budget} s would outlast timeouts.case; raise that too"
                )
            settings[settled, client] = {name: getattr(settled, name) for name in own} | {"client": client}
    return list(settings.values())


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


def configured_cases(
    config: Config, stages: Sequence[Stage], pod: PodShape, *, for_any_pod: bool = False
) -> list[Case]:
    """What the shipped pipelines run. Refuses a case that does not suit the pod.

    `for_any_pod` lets an imported case that was written for another pod pass.
    """
    sweeps_hosts = is_scaling(config)
    cases = []
    for count in scaling_hosts(config, pod) if sweeps_hosts else [pod.hosts]:
        mode = config.scaling.mode if sweeps_hosts else None
        on_these = [case for stage in stages for case in stage.cases(count, scaling=mode)]
        size = pod.size(count)
        needs = {case.key: need for case in on_these if (need := unmet_need(config, case, size))}
        try:
            if needs and not for_any_pod:
                (stage, _), need = next(iter(needs.items()))
                raise InputError(
                    f"stages.{stage} needs {need.what}, but the pod has {describe(size)}. "
                    f"Run it on such a pod, or leave it out with stages.{stage}=null."
                )
            fitting = iter(suited([case for case in on_these if case.key not in needs], pod))
            cases += [case if case.key in needs else next(fitting) for case in on_these]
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


def supply_for(case: Case, size: GroupSize, host: HostHelp) -> Supply:
    return _ask(KINDS[case.kind].supply, case, size, case.seed, host) or Supply()


def refuse_changed_files(case: Case, size: GroupSize) -> None:
    _ask(KINDS[case.kind].refuse_changes, case, size)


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
