"""What differs between two sides besides their results: versions, flags, hardware, settings and code."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from xrt.analysis.comparison.sides import RepeatedCase, Side
from xrt.config import sides
from xrt.results.run import Run
from xrt.wording import numbered

Row = dict[str, Any]
Facts = dict[tuple[str, str], str | None]
UNKNOWN_SETTING = "KEY=VALUE"
_GROUPS = ("version", "flag", "hardware", "setting")
_OF_AN_INTERPRETER = ("jax", "jaxlib", "libtpu", "numpy", "python")


def differences(base: Side, new: Side) -> list[Row]:
    return changed(*map(_of_side, (base, new)))


def changed(before: Facts, after: Facts) -> list[Row]:
    keys = sorted(before | after, key=lambda key: _GROUPS.index(key[0]))
    rows = [{"group": key[0], "name": key[1], "base": before.get(key), "new": after.get(key)} for key in keys]
    unequal = [row for row in rows if row["base"] != row["new"]]
    # The driver's version is news only where it is not the hosts'.
    said = {(f"{row['name']} (driver)", row["base"], row["new"]) for row in unequal}
    return [row for row in unequal if (row["name"], row["base"], row["new"]) not in said]


def edits(pairs: Iterable[tuple[RepeatedCase, RepeatedCase]]) -> list[Row]:
    """The stages whose code or input files differ."""
    digests = {
        new.stage: [case.executions[-1].row["sources_digest"] for case in (base, new)]
        for base, new in pairs
        if base.settings == new.settings
    }
    return [
        {"group": "code", "name": f"and files of {stage}", "base": was[:8], "new": now[:8]}
        for stage, (was, now) in digests.items()
        if was and now and was != now
    ]


def command_to_settle(base: Side, new: Side, edited: Sequence[Row]) -> str | None:
    """The `xrt ab` that runs the settings of each side's latest run. There is none for other hardware."""
    configs = [side.configs[-1] for side in (base, new)]
    found = changed(facts(base.runs[-1], configs[0]), facts(new.runs[-1], configs[1]))
    if any(row["group"] == "hardware" and row["name"] not in ("host names", "numa") for row in found):
        return None
    given = {"a": list[str](), "b": sides.overrides_between(*configs)}
    versions = {row["name"]: row for row in found if row["group"] == "version"}
    upgraded = next((versions[name] for name in _OF_AN_INTERPRETER if name in versions), None)
    for key, column, age in (("a", "base", "OLD"), ("b", "new", "NEW")):
        if upgraded and _agree(configs, "python"):
            given[key].append(f"pod.python=PYTHON_WITH_{upgraded['name'].upper()}_{upgraded[column]}")
        if _agree(configs, "flags", "env"):  # Then any difference in flags came from outside the configs.
            given[key] += [
                f"pod.env.{at['name']}={at[column] or ''}" for at in found if at["group"] == "flag"
            ]
        if edited:
            given[key].append(f"pod.env.PYTHONPATH=FOLDER_OF_THE_{age}_CODE")
    if not any(given.values()):
        given = {key: [UNKNOWN_SETTING] for key in given}
    options = [word for key in given for override in given[key] for word in (f"--{key}", override)]
    return shlex.join(["xrt", "ab", base.runs[-1].out, *options])


def _agree(configs: Sequence[Row], *keys: str) -> bool:
    ours, theirs = ([config.get("pod", {}).get(key) or None for key in keys] for config in configs)
    return ours == theirs


def _of_side(side: Side) -> Facts:
    each = [facts(run, config, side.key) for run, config in zip(side.runs, side.configs, strict=True)]
    values = {key: list(dict.fromkeys(own.get(key) for own in each)) for own in each for key in own}
    return {
        key: " or ".join(at or "none" for at in own) if own[1:] else own[0] for key, own in values.items()
    }


def facts(run: Run, config: Mapping[str, Any], side: str | None = None) -> Facts:
    # After a retry a host may be another machine. The last attempt speaks for it.
    hosts: dict[int, Row] = {}
    for row in (row for row in run.hosts.sort_by("attempt").to_pylist() if row["side"] == side):
        # A gang that only launched processes did not learn its NUMA policy.
        hosts[row["host"]] = row | {"numa": row["numa"] or hosts.get(row["host"], row)["numa"]}
    kinds = {row["device"]: row["kind"] for row in run.devices.sort_by("attempt").to_pylist()}
    devices = ", ".join(sorted(f"{count} x {kind}" for kind, count in Counter(kinds.values()).items()))
    pod = config.get("pod", {})
    settings = {name: config.get(name) for name in ("pipeline", "seed", "trace")}
    settings |= {"client": config.get("runtime", {}).get("client"), "pod.python": pod.get("python")}
    settings |= {f"pod.env.{name}": value for name, value in pod.get("env", {}).items()}
    found = {
        **_of_hosts(hosts),
        **{("version", f"{name} (driver)"): version for name, version in run.versions.items()},
        **{("hardware", "pod" if name == "kind" else name): at for name, at in (run.pod or {}).items()},
        ("hardware", "devices"): devices or None,
        **{("setting", name): value for name, value in settings.items()},
    }
    return {key: None if value is None else str(value) for key, value in found.items()}


def _of_hosts(hosts: dict[int, Row]) -> Facts:
    holders: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, host in sorted(hosts.items()):
        for key, value in _of_host(host):
            if value is not None:
                holders[key][str(value)].append(number)
    found: Facts = {key: _by_hosts(values, len(hosts)) for key, values in holders.items()}
    names = sorted({host["hostname"] for host in hosts.values()} - {None})
    found["hardware", "host names"] = " ".join(names) or None
    return found


def _of_host(host: Row) -> Iterator[tuple[tuple[str, str], object]]:
    for group, column in (("version", "versions"), ("flag", "flags")):
        for name, value in json.loads(host[column] or "{}").items():
            yield (group, name), value
    yield ("hardware", "numa"), host["numa"]


def _by_hosts(values: dict[str, list[int]], hosts: int) -> str:
    return "; ".join(
        value if len(own) == hosts else f"{value} on {numbered('host', own)}" for value, own in values.items()
    )
