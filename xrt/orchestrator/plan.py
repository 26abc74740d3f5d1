"""Checks a config's stages against their kinds, and expands them into cases."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xrt.config import sweeps, values
from xrt.config.schema import DEFAULT_LOCAL_HOSTS, Config, client_name
from xrt.errors import InputError
from xrt.orchestrator.pipelines import find_pipeline
from xrt.stages.case import KINDS, Case
from xrt.stages.kind import GroupSize
from xrt.wording import unknown


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str
    axes: dict[str, list[Any]]  # Every parameter, with its values.
    seed: int

    @property
    def case_count(self) -> int:
        return math.prod(len(axis) for axis in self.axes.values())

    def cases(self, hosts: int, repeat: int = 0) -> list[Case]:
        """The last parameter varies fastest."""
        return [
            Case(self.name, self.kind, dict(zip(self.axes, chosen, strict=True)), hosts, self.seed, repeat)
            for chosen in itertools.product(*self.axes.values())
        ]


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
    stage = Stage(name, kind.name, axes, config.seed)
    _check_count(key, stage.case_count)
    if kind.check:
        for case in stage.cases(hosts=1):
            values.parse(key, kind.check, case.typed_params())
    return stage


def resolve_stages(config: Config) -> list[Stage]:
    stages = [resolve_stage(config, name) for name in config.stages]
    if not stages and config.pipeline == "bench":
        raise InputError(f"stages: there is nothing to run. Add one of: {', '.join(KINDS)}.")
    _check_count("stages", sum(stage.case_count for stage in stages))
    return stages


def _check_count(key: str, count: int) -> None:
    if count > sweeps.MAX_CASES:
        raise InputError(f"{key}: {count:,} cases are more than the limit of {sweeps.MAX_CASES:,}")


def describe_plan(config: Config) -> dict[str, Any]:
    """What `xrt plan` prints. With no cluster to ask, the pod's size comes from the config."""
    find_pipeline(config.pipeline)
    pod, shape = config.pod, config.pod.slice_shape()
    hosts = shape.hosts * pod.slices if shape else pod.hosts or DEFAULT_LOCAL_HOSTS * pod.slices
    per_host = shape.devices_per_host if shape and pod.platform != "cpu" else pod.devices_per_host

    def entry(case: Case) -> dict[str, Any]:
        memory = KINDS[case.kind].footprint(case.typed_params(), GroupSize(hosts * per_host, per_host))
        return {
            "id": case.id,
            "stage": case.stage,
            "kind": case.kind,
            "params": case.params,
            "device_memory_bytes": memory.per_device,
            "host_memory_bytes": memory.per_host,
        }

    return {
        "pod": {"hosts": hosts, "devices_per_host": per_host, "assumed": not (shape or pod.hosts)},
        "cases": [entry(case) for stage in resolve_stages(config) for case in stage.cases(hosts)],
        "skipped": [],
    }
