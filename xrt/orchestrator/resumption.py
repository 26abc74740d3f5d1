"""Checks that a resumed run has the same set-up, so that one run never mixes results from two."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from xrt.config import pod_env
from xrt.config.load import restore_config
from xrt.config.schema import Config
from xrt.config.shipped import named_pipelines
from xrt.config.sides import SideConfig, flattened
from xrt.errors import InputError
from xrt.orchestrator.planning.planner import PlannedCase
from xrt.pod import rollcall
from xrt.pod.target import Target
from xrt.results.layout import CaseKey
from xrt.results.locations import with_keys_of, without_keys
from xrt.results.run import Run

# These keys affect no result, so a resume may change them.
_FREE_KEYS = ("out", "resume", "timeouts", "retry", "ab.budget")
_CHANGES_SHOWN = 8
_LONGEST_SHOWN = 200


def storable(config: Config) -> dict[str, Any]:
    """The config as a run stores it, without secrets."""
    config = _with_baseline(config, config.accept.baseline and without_keys(config.accept.baseline))
    pod = replace(config.pod, env=pod_env.without_secrets(config.pod.env))
    return asdict(replace(config, out=config.out and without_keys(config.out), pod=pod))


def description(config: Config, sides: Mapping[str, SideConfig]) -> dict[str, Any]:
    """The entries of run.json for the config and for the sides of `xrt ab`."""
    stored = {side: {"given": list(at.given), "config": storable(at.config)} for side, at in sides.items()}
    return {"config": storable(config)} | ({"sides": stored} if sides else {})


def to_resume(run: Run, overrides: Sequence[str]) -> tuple[Config, dict[str, SideConfig]]:
    def resumed(stored: Mapping[str, Any]) -> Config:
        return replace(_config_of(run, stored, overrides), out=run._folder.address, resume=True)

    return resumed(run.config), {
        key: SideConfig(at["given"], resumed(at["config"])) for key, at in run.sides.items()
    }


def to_run_again(run: Run, overrides: Sequence[str]) -> Config:
    """The stored run's config, adapted for a new run."""
    return _config_of(run, run.config | {"out": None, "resume": False}, overrides)


def _config_of(run: Run, stored: Mapping[str, Any], overrides: Sequence[str]) -> Config:
    """`stored` is the config of the run, or of one of its sides."""
    config = restore_config(stored, overrides)
    config = replace(config, pod=replace(config.pod, env=pod_env.with_secrets(config.pod.env)))
    if baseline := config.accept.baseline:  # It was stored without its keys.
        config = _with_baseline(config, with_keys_of(run._folder.address, baseline))
    if config.pipeline in named_pipelines():
        return config
    # The working directory may have changed, as it does for every Ray job.
    path = Path(config.pipeline)
    places = [Path(run._started_in or "") / path, path, Path(path.name), Path("pipelines", path.name)]
    return replace(config, pipeline=str(next(filter(Path.is_file, places), path)))


def refuse_changes(run: Run, config: Config, sides: Mapping[str, SideConfig]) -> None:
    if bool(run.sides) != bool(sides):
        raise _refusal(run.out, f"it was begun by `xrt {'ab' if run.sides else 'run'}`")
    configs = [(run.sides[key]["config"], at.config) for key, at in sides.items()] or [(run.config, config)]
    for stored, given in configs:
        if changes := _changes(_settled(restore_config(stored)), _settled(given)):
            free = "timeouts.*, retry.* and ab.budget" if sides else "timeouts.* and retry.*"
            raise _refusal(run.out, f"the config has changed: {changes}. Only {free} may change")
    if changes := _changes(run.versions, rollcall.versions()):
        raise _refusal(run.out, f"the driver's versions have changed: {changes}")


def has_work_left(run: Run, config: Config) -> bool:
    if run.sides and config.ab.budget > restore_config(run.config).ab.budget:
        return True
    return run.status == "incomplete" or (not run.passed and "error" in run.cases["status"].to_pylist())


def target_like(run: Run, target: Target) -> Target:
    if run.pod is None:
        return target
    then = {"pod.kind": run.pod["kind"], "pod.platform": run.platform or target.pod.platform}
    now = {"pod.kind": target.pod.kind} | (
        {} if target.pod.platform == "auto" else {"pod.platform": target.pod.platform}
    )
    if changes := _changes(then, then | now):
        raise _refusal(run.out, f"in this environment the config selects another pod: {changes}")
    return pinned(target, run.pod, run.platform or target.pod.platform)


def pinned(target: Target, pod: Mapping[str, Any], platform: str) -> Target:
    """Fixes the pod's shape. Otherwise a cluster that has lost a node would give a smaller pod."""
    shape = {name: pod[name] for name in ("hosts", "accelerator", "topology") if name in pod}
    return replace(target, pod=replace(target.pod, platform=platform, **shape))


def refuse_changed_cases(location: str, planned: Collection[CaseKey], cases: Sequence[PlannedCase]) -> None:
    """With the same config and pod, only the user's code and files can change an id."""
    stages = {stage for stage, _ in planned}
    for case in (at.case for at in cases):
        if case.stage in stages and case.key not in planned:
            raise _refusal(location, f"the code or the files of the stage {case.stage} have changed")


def changes_on_hosts(earlier: pa.Table, side: str | None, setup: Mapping[str, str]) -> str:
    first = next((row for row in earlier.to_pylist() if row["side"] == side), None)
    return _changes(json.loads(first["versions"]) | json.loads(first["flags"]), setup) if first else ""


def _with_baseline(config: Config, baseline: str | None) -> Config:
    return replace(config, accept=replace(config.accept, baseline=baseline))


def _settled(config: Config) -> dict[str, Any]:
    stored = json.loads(json.dumps(storable(config) | {"pipeline": Path(config.pipeline).stem}))
    return {key: at for key, at in flattened(stored) if {key, key.partition(".")[0]}.isdisjoint(_FREE_KEYS)}


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    def written(values: Mapping[str, Any], key: str) -> str:
        return json.dumps(values[key], ensure_ascii=False) if key in values else "unset"

    def short(text: str) -> str:
        return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."

    pairs = {key: (written(then, key), written(now, key)) for key in {**then, **now}}
    changes = [
        f"{key} was {short(old)} and is now {short(new)}" for key, (old, new) in pairs.items() if old != new
    ]
    more = [f"and {len(changes) - _CHANGES_SHOWN} more"] if len(changes) > _CHANGES_SHOWN else []
    return "; ".join(changes[:_CHANGES_SHOWN] + more)


def _refusal(location: str, why: str) -> InputError:
    return InputError(f"cannot resume {location}: {why}")
