"""`xrt.verify`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import pyarrow as pa
from rich.console import Console

from xrt.analysis.checks import unpassed_outputs
from xrt.config import values
from xrt.config.schema import chosen_client
from xrt.errors import InputError
from xrt.harness import carried
from xrt.harness.agreement import MistakeError
from xrt.harness.stage import Stage
from xrt.harness.user_code import own_settings
from xrt.orchestrator.in_process import run_here
from xrt.orchestrator.verdicts import failed_checks, why_stopped
from xrt.report import text
from xrt.report.stage_tables import StageView, communication_view, outputs_view
from xrt.report.summary import print_findings, print_view
from xrt.results.communication import grouped
from xrt.results.tables import make_table
from xrt.stages import KINDS
from xrt.topology.axes import MeshAxes
from xrt.wording import plural, unknown

_MORE_DEVICES = (
    'For CPU devices, call jax.config.update("jax_num_cpu_devices", {}) before JAX makes its first array.'
)


@dataclass(frozen=True, repr=False)
class Verification:
    """The verdict on a function. It is true if it passed, and prints as the summary of a run would."""

    passed: bool
    outputs: pa.Table
    collectives: pa.Table
    findings: pa.Table
    table: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.table


def verify(
    target: Callable[[Any], Any] | str,
    mesh: Mapping[str, int] | str | int | None = None,
    *,
    seed: int = 0,
    **parameters: Any,
) -> Verification:
    """Judges a target as the `function` stage does, in this process and on its own devices.

    `parameters` are that stage's, such as `communication_limit`. Bad input raises InputError.
    """
    if not (callable(target) or isinstance(target, str)):
        raise InputError(
            f"the target must be a function from a mesh to an xrt.Sharded, found {type(target).__name__}"
        )
    name = target if isinstance(target, str) else carried.name_for(target)
    stage = _stage(
        {"target": name, "runs": 1, "warmup": 0} | parameters | ({} if mesh is None else {"mesh": mesh})
    )
    devices, seed = _devices(stage.parameter_values()["mesh"]), values.parse("seed", values.integer(0), seed)
    with contextlib.ExitStack() as during:
        during.enter_context(carried.holding(carried.HELD, {} if isinstance(target, str) else {name: target}))
        during.enter_context(own_settings(name))
        during.enter_context(jax.set_mesh(None))  # The caller may have set one of their own.
        measured, supply = values.parse(name, lambda _: run_here(stage, devices, seed), None)
    if isinstance(measured.stop, MistakeError):
        raise InputError(f"{name}: {measured.stop.message}")
    checks, outputs = make_table("checks", measured.checks, host=0), make_table("outputs", measured.outputs)
    stops = {0: measured.stop} if measured.stop else {}
    failures = [*why_stopped(name, stops, {}), *failed_checks(checks, measured.outputs), *supply.findings]
    findings = make_table("findings", map(asdict, [*failures, *supply.warnings]), attempt=1)
    views = [StageView("", None, notes=measured.ran)] if measured.ran else []
    if unpassed := unpassed_outputs(outputs)[None, None]:  # type: ignore[index]
        views.append(outputs_view(f"outputs of {name}", unpassed, len(devices)))
    if measured.collectives:
        views.append(communication_view(f"communication of {name}", grouped(measured.collectives)))
    where = plural(len(devices), f"{devices[0].platform} device")
    compared = plural(sum(row["share"] is not None for row in measured.outputs), "output")
    headline = f"{'FAILED' if failures else 'PASSED'}: {name} on {where}, {compared} compared"
    table = text.as_text(functools.partial(_print, headline, findings, views))
    return Verification(
        not failures, outputs, make_table("collectives", measured.collectives), findings, table
    )


def _stage(given: Mapping[str, Any]) -> Stage:
    kind = KINDS["function"]
    for name in given.keys() - kind.parameters.keys():
        raise InputError(unknown("parameter", name, ["seed", *kind.parameters]))
    defaults = {name: at.default for name, at in kind.parameters.items()} | {
        "client": chosen_client("client", None)
    }
    parsed = {
        name: values.parse(name, at.parsed, given.get(name, defaults[name]))
        for name, at in kind.parameters.items()
    }
    if isinstance(parsed["mesh"], list):
        raise InputError("mesh: xrt.verify takes one mesh, and no sweep")
    stage: Stage = values.parse("xrt.verify", kind.settle, kind(**parsed))
    return stage


def _devices(mesh: str) -> list[Any]:
    axes, devices = MeshAxes.of(mesh), jax.local_devices()
    has_rest, has = -1 in axes.sizes, f"this process has {plural(len(devices), 'device')}"
    if len(devices) < axes.devices:
        raise InputError(
            f"the mesh {mesh} needs {axes.devices} devices, and {has}. {_MORE_DEVICES.format(axes.devices)}"
        )
    if has_rest and len(devices) == 1:
        raise InputError(f"{has}, on which nothing is sharded. {_MORE_DEVICES.format(4)}")
    return list(devices if has_rest else devices[: axes.devices])


def _print(headline: str, findings: pa.Table, views: Sequence[StageView], console: Console) -> None:
    console.print(headline, soft_wrap=True)
    print_findings(findings.to_pylist(), console)
    for view in views:
        print_view(view, console)
