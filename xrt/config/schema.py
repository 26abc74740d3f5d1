"""The typed config. Stages stay raw mappings here; the planner checks them against their kinds."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from xrt.config import hardware, pod_env, sweeps, values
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
    premap: bool = True
    env: dict[str, Any] = field(default_factory=dict)  # Of text, once checked.
    python: str | None = None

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
    test: float = 300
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
    host: int | None = None  # That of `device`, or else 0.
    device: int | None = None
    rate: float = 1
    stage: str | None = None
    times: int = 1
    delay: float = 0.25


@dataclass(frozen=True)
class AcceptConfig:
    tolerance: float | None = None
    confirmations: int = 2
    floors: dict[str, float] = field(default_factory=dict)
    baseline: str | None = None
    published: float = 0.7


@dataclass(frozen=True)
class AbConfig:
    margin: Any = None  # A share or None, once checked.
    budget: float = 300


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
    ab: AbConfig = field(default_factory=AbConfig)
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


def _within(what: str, holds: Callable[[float], bool]) -> Callable[[Any], float]:
    def parser(value: float) -> float:
        if not holds(value):
            raise ValueError(f"expected {what}, found {value:g}")
        return value

    return parser


_seconds = _within("seconds, above 0 and up to a week", lambda value: 0 < value <= _WEEK_SECONDS)
_rate = _within("a rate above 0", lambda value: 0 < value < math.inf)
# By section, the parsers of the keys whose types do not say all.
_PARSERS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "retry": dict.fromkeys(["lost_hosts", "failures"], values.integer(0))
    | {"errors_in_a_row": values.integer(1)}
    | {"backoff": _within("seconds, from 0 up to a week", lambda value: 0 <= value <= _WEEK_SECONDS)},
    "accept": {
        "confirmations": values.integer(1),
        "published": _within("a share from 0 to 1, such as 0.7", lambda value: 0 <= value <= 1),
        "tolerance": _within("a share between 0 and 1, such as 0.1", lambda value: 0 < value < 1),
    },
    "ab": {"margin": values.margin, "budget": _seconds},
    "timeouts": dict.fromkeys(asdict(Timeouts()), _seconds),
    "scaling": {"mode": scaling_mode},
    "pod": dict.fromkeys(["hosts", "devices_per_host", "slices"], values.integer(1))
    | {"kind": values.choice("pod kind", ("auto", "local", "slice", "nodes")), "topology": values.topology}
    | {"platform": values.choice("platform", ("auto", "tpu", "cpu")), "python": values.text},
    "drill": {"host": values.integer(0), "times": values.integer(1), "delay": _seconds}
    | {"kind": values.choice("drill", DRILLS), "device": values.integer(0)}
    | {"rate": _within("a share above 0 and up to 1, such as 0.01", lambda value: 0 < value <= 1)},
}


def checked(config: Config) -> Config:
    """Checks what types alone cannot, and gives every name its one spelling."""
    values.parse("seed", values.integer(0), config.seed)
    if config.out is not None and not config.out.strip():
        raise InputError("out: expected a folder or a URI, found an empty text")
    if config.resume and config.out is None:
        raise InputError("resume=true needs `out`, to know which run to carry on with")
    if config.drill.kind is None and config.drill != DrillConfig():
        raise InputError(f"drill.kind is not set, so no drill would run. Choose from: {', '.join(DRILLS)}.")
    for name, parsers in _PARSERS.items():
        given = {key: at for key in parsers if (at := getattr(getattr(config, name), key)) is not None}
        parsed = {key: values.parse(f"{name}.{key}", parsers[key], given[key]) for key in given}
        config = replace(config, **{name: replace(getattr(config, name), **parsed)})
    for name, floor in config.accept.floors.items():
        values.parse(f"accept.floors.{name}", _rate, floor)
    if config.drill.kind != "corrupt" and (config.drill.device is not None or config.drill.rate != 1):
        raise InputError(
            f"drill.device and drill.rate are for a corrupt drill, and this is {config.drill.kind}"
        )
    if config.drill.stage is not None and config.drill.stage not in config.stages:
        raise InputError(f"drill.stage: {unknown('stage', config.drill.stage, config.stages)}")
    runtime = RuntimeConfig(
        chosen_client("runtime.client", config.runtime.client),
        chosen_backends("runtime.static_dispatch_backends", config.runtime.static_dispatch_backends),
    )
    if (counts := config.scaling.hosts) is not None:
        counts = sweeps.expand("scaling.hosts", values.integer(1), counts)
    return replace(
        config, pod=_checked_pod(config.pod), runtime=runtime, scaling=replace(config.scaling, hosts=counts)
    )


def _checked_pod(pod: PodConfig) -> PodConfig:
    if pod.accelerator is not None:
        accelerator, topology = values.parse(
            "pod.accelerator", lambda name: hardware.slice_named(name, pod.topology), pod.accelerator
        )
        pod = replace(pod, accelerator=accelerator, topology=topology)
    flags = sweeps.split("pod.flags", pod.flags) if pod.flags and isinstance(pod.flags, str) else pod.flags
    pod = replace(
        pod, flags=sweeps.expand("pod.flags", str, flags) if flags else [], env=pod_env.checked(pod.env)
    )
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
