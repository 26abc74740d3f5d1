"""The typed config. Stages stay raw mappings here; the planner checks them against their kinds."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from xrt.config import hardware, sweeps, values
from xrt.errors import InputError
from xrt.wording import unknown

DEFAULT_LOCAL_HOSTS = 2
client_name = values.choice("client", ("pjrt", "ifrt"))
backend_name = values.choice("backend", ("host", "device"))
STATIC_DISPATCH = "XRT_STATIC_DISPATCH_BACKENDS"
scaling_mode = values.choice("scaling mode", ("weak", "strong"))
DRILLS = ("kill", "freeze", "stall", "raise", "slow", "corrupt", "diverge")
_WEEK_SECONDS = 7 * 24 * 3600  # JAX takes its limits as 32-bit integers.


@dataclass(frozen=True)
class PodConfig:
    kind: str = "auto"
    hosts: int | None = None
    devices_per_host: int = 2
    accelerator: str | None = None
    topology: str | None = None
    slices: int = 1
    platform: str = "auto"
    process_ids: list[int] | None = None
    flags: Any = field(default_factory=list)  # A list, once checked.
    numa_interleave: bool = False

    @property
    def describes_slice(self) -> bool:
        return self.accelerator is not None or self.topology is not None or self.slices > 1

    def process_ids_for(self, hosts: int) -> list[int]:
        if self.process_ids is not None and len(self.process_ids) != hosts:
            raise InputError(f"pod.process_ids has {len(self.process_ids)} ids for {hosts} hosts")
        return self.process_ids or list(range(hosts))

    def slice_shape(self) -> hardware.SliceShape | None:
        """The shape of one slice, where the config alone settles it."""
        if self.accelerator is None or self.topology is None:
            return None
        shapes = hardware.slice_shapes(self.accelerator, self.topology)
        for shape in shapes:
            if self.hosts in (None, shape.hosts * self.slices):
                return shape
        counts = " or ".join(str(shape.hosts * self.slices) for shape in shapes)
        raise InputError(f"pod.hosts is {self.hosts}, but {self.slices} x {shapes[0]} has {counts} hosts")


@dataclass(frozen=True)
class RuntimeConfig:
    client: str | None = None
    static_dispatch_backends: Any = None  # A list, once checked.


@dataclass(frozen=True)
class ScalingConfig:
    hosts: Any = None  # A list or None, once checked.
    mode: str = "weak"


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    placement: float = 120
    startup: float = 600
    compile: float = 900
    case: float = 1800
    heartbeat: float = 10
    stall: float = 120


@dataclass(frozen=True)
class RetryConfig:
    lost_hosts: int = 3
    failures: int = 1
    errors_in_a_row: int = 5
    backoff: float = 1


@dataclass(frozen=True)
class DrillConfig:
    kind: str | None = None
    host: int = 0
    stage: str | None = None
    times: int = 1
    delay: float = 0.25


@dataclass(frozen=True)
class AcceptConfig:
    tolerance: float | None = None
    confirmations: int = 2
    floors: dict[str, float] = field(default_factory=dict)
    baseline: str | None = None


@dataclass(frozen=True)
class Config:
    pipeline: str = "bench"
    out: str | None = None
    resume: bool = False
    seed: int = 0
    trace: bool = False
    pod: PodConfig = field(default_factory=PodConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    scaling: ScalingConfig = field(default_factory=ScalingConfig)
    timeouts: Timeouts = field(default_factory=Timeouts)
    retry: RetryConfig = field(default_factory=RetryConfig)
    drill: DrillConfig = field(default_factory=DrillConfig)
    accept: AcceptConfig = field(default_factory=AcceptConfig)
    stages: dict[str, Any] = field(default_factory=dict)
    imported: Any = None  # Of an accelerator-microbenchmarks file; see `microbenchmarks.convert`.


def chosen_client(key: str, name: str | None) -> str:
    if name is not None:
        return values.parse(key, client_name, name)
    use_ifrt = values.parse("XLA_USE_IFRT", values.switch, os.environ.get("XLA_USE_IFRT") or "0")
    return "ifrt" if use_ifrt else "pjrt"


def chosen_backends(key: str, names: object) -> list[str]:
    """Those whose kernels are called without the dispatcher."""
    if names is None:
        key, names = STATIC_DISPATCH, os.environ.get(STATIC_DISPATCH, "")
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    listed = names if isinstance(names, list | tuple) else [names]
    return list(dict.fromkeys(values.parse(key, backend_name, name) for name in listed))


def checked(config: Config) -> Config:
    """Checks what types alone cannot, and gives every name its one spelling."""
    values.parse("seed", values.integer(0), config.seed)
    if config.out is not None and not config.out.strip():
        raise InputError("out: expected a folder or a URI, found an empty text")
    if config.resume and config.out is None:
        raise InputError("resume=true needs `out`, to know which run to carry on with")
    _check_retry(config.retry)
    _check_accept(config.accept)
    for name, seconds in asdict(config.timeouts).items():
        if not 0 < seconds <= _WEEK_SECONDS:
            raise InputError(
                f"timeouts.{name}: expected seconds, above 0 and up to a week, found {seconds:g}"
            )
    runtime = RuntimeConfig(
        chosen_client("runtime.client", config.runtime.client),
        chosen_backends("runtime.static_dispatch_backends", config.runtime.static_dispatch_backends),
    )
    counts = config.scaling.hosts
    scaling = ScalingConfig(
        None if counts is None else sweeps.expand("scaling.hosts", values.integer(1), counts),
        values.parse("scaling.mode", scaling_mode, config.scaling.mode),
    )
    pod, drill = _checked_pod(config.pod), _checked_drill(config)
    return replace(config, pod=pod, runtime=runtime, scaling=scaling, drill=drill)


def _check_retry(retry: RetryConfig) -> None:
    for name, least in (("lost_hosts", 0), ("failures", 0), ("errors_in_a_row", 1)):
        values.parse(f"retry.{name}", values.integer(least), getattr(retry, name))
    if not 0 <= retry.backoff <= _WEEK_SECONDS:
        raise InputError(f"retry.backoff: expected seconds, from 0 up to a week, found {retry.backoff:g}")


def _check_accept(accept: AcceptConfig) -> None:
    values.parse("accept.confirmations", values.integer(1), accept.confirmations)
    if accept.tolerance is not None and not 0 < accept.tolerance < 1:
        raise InputError(
            f"accept.tolerance: expected a share between 0 and 1, such as 0.1, found {accept.tolerance:g}"
        )
    for name, floor in accept.floors.items():
        if not 0 < floor < math.inf:
            raise InputError(f"accept.floors.{name}: expected a rate above 0, found {floor:g}")


def _checked_drill(config: Config) -> DrillConfig:
    drill = config.drill
    if drill.kind is None:
        if drill != DrillConfig():
            raise InputError(
                f"drill.kind is not set, so no drill would run. Choose from: {', '.join(DRILLS)}."
            )
        return drill
    values.parse("drill.host", values.integer(0), drill.host)
    values.parse("drill.times", values.integer(1), drill.times)
    if not 0 < drill.delay <= _WEEK_SECONDS:
        raise InputError(f"drill.delay: expected seconds, above 0 and up to a week, found {drill.delay:g}")
    if drill.stage is not None and drill.stage not in config.stages:
        raise InputError(f"drill.stage: {unknown('stage', drill.stage, config.stages)}")
    return replace(drill, kind=values.parse("drill.kind", values.choice("drill", DRILLS), drill.kind))


def _checked_pod(pod: PodConfig) -> PodConfig:
    parsers: dict[str, Any] = {
        "kind": values.choice("pod kind", ("auto", "local", "slice", "nodes")),
        "platform": values.choice("platform", ("auto", "tpu", "cpu")),
        "hosts": values.integer(1),
        "devices_per_host": values.integer(1),
        "slices": values.integer(1),
        "topology": values.topology,
    }
    given = {name: value for name, value in asdict(pod).items() if name in parsers and value is not None}
    pod = replace(pod, **{name: values.parse(f"pod.{name}", parsers[name], given[name]) for name in given})
    if pod.accelerator is not None:
        accelerator, topology = values.parse(
            "pod.accelerator", lambda name: hardware.slice_named(name, pod.topology), pod.accelerator
        )
        pod = replace(pod, accelerator=accelerator, topology=topology)
    flags = sweeps.split("pod.flags", pod.flags) if pod.flags and isinstance(pod.flags, str) else pod.flags
    pod = replace(pod, flags=sweeps.expand("pod.flags", str, flags) if flags else [])
    if pod.kind in ("local", "nodes") and pod.describes_slice:
        raise InputError(
            f"pod.accelerator, pod.topology and pod.slices describe a slice, but pod.kind is {pod.kind}"
        )
    shape = pod.slice_shape()
    if pod.process_ids is not None and sorted(pod.process_ids) != list(range(len(pod.process_ids))):
        raise InputError(f"pod.process_ids: expected each of 0 to hosts - 1 once, found {pod.process_ids}")
    if hosts := shape.hosts * pod.slices if shape else pod.hosts:
        pod.process_ids_for(hosts)
    return pod
