"""Gives the analysis what the `accept` keys ask for."""

from xrt.analysis.acceptance import Standard
from xrt.analysis.published import Published
from xrt.analysis.readings import read_off
from xrt.config.schema import Config
from xrt.errors import InputError
from xrt.harness.users_stage import is_users
from xrt.orchestrator.planning.planner import Planner
from xrt.results import fabrics
from xrt.results.run import Run, load_run
from xrt.stages import KINDS
from xrt.wording import unknown

# CPU hosts share their cores, and so differ far more than chips do.
_TOLERANCES = {"tpu": 0.1, "cpu": 0.6}
_FABRICS = (fabrics.PCIE, fabrics.HBM, *fabrics.NEAREST_FIRST)


def check_acceptance(planner: Planner) -> None:
    """Only a run shows the ops of a kind of the user's."""
    config, is_open = planner.config, any(is_users(sweep.kind) for sweep in planner.configured.values())
    known = dict.fromkeys([*config.stages, *(op for kind in KINDS.values() for op in kind.ops), *_FABRICS])
    for name in config.accept.floors:
        if name not in known and not is_open:
            raise InputError(f"accept.floors: {unknown('stage, op or fabric', name, known)}")
    _baseline(config)


def standard_for(config: Config, platform: str, published: Published) -> Standard:
    baseline, device_kind = _baseline(config), published.device_kind
    if baseline and (kind := baseline.devices["kind"][0].as_py()) != device_kind:
        raise InputError(f"accept.baseline: {baseline.out} ran on {kind}, and this pod has {device_kind}")
    readings = read_off(baseline.cases, baseline.timings) if baseline else None
    return Standard(
        tolerance_for(config, platform), config.accept.floors, readings, published, config.accept.published
    )


def tolerance_for(config: Config, platform: str) -> float:
    return config.accept.tolerance or _TOLERANCES[platform]


def _baseline(config: Config) -> Run | None:
    if config.accept.baseline is None:
        return None
    try:
        run = load_run(config.accept.baseline)
    except InputError as error:
        raise InputError(f"accept.baseline: {error}") from None
    if run.sides:
        raise InputError(f"accept.baseline: {run.out} is a run of `xrt ab`, which holds two settings")
    if run.drill or not run.timings.num_rows:
        why = "was a drill" if run.drill else "holds no timings"
        raise InputError(f"accept.baseline: {run.out} {why}")
    return run
