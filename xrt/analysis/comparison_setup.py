"""What differs between two runs besides their results: versions, flags, hardware and settings."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from xrt.results.run import Run
from xrt.wording import numbered

Row = dict[str, Any]
Facts = dict[tuple[str, str], str | None]
_GROUPS = ("version", "flag", "hardware", "setting")


def differences(base: Run, new: Run) -> list[Row]:
    before, after = _facts(base), _facts(new)
    keys = sorted(before | after, key=lambda key: _GROUPS.index(key[0]))
    rows = [{"group": key[0], "name": key[1], "base": before.get(key), "new": after.get(key)} for key in keys]
    changed = [row for row in rows if row["base"] != row["new"]]
    # The driver's version is news only where it is not the hosts'.
    said = {(f"{row['name']} (driver)", row["base"], row["new"]) for row in changed}
    return [row for row in changed if (row["name"], row["base"], row["new"]) not in said]


def _facts(run: Run) -> Facts:
    # After a retry a host may be another machine. The last attempt speaks for it.
    hosts = {row["host"]: row for row in run.hosts.sort_by("attempt").to_pylist()}
    kinds = {row["device"]: row["kind"] for row in run.devices.sort_by("attempt").to_pylist()}
    devices = ", ".join(sorted(f"{count} x {kind}" for kind, count in Counter(kinds.values()).items()))
    settings = {name: run.config.get(name) for name in ("pipeline", "seed", "trace")}
    settings["client"] = run.config.get("runtime", {}).get("client")
    facts = {
        **_of_hosts(hosts),
        **{("version", f"{name} (driver)"): version for name, version in run.versions.items()},
        **{("hardware", "pod" if name == "kind" else name): at for name, at in (run.pod or {}).items()},
        ("hardware", "devices"): devices or None,
        **{("setting", name): value for name, value in settings.items()},
    }
    return {key: None if value is None else str(value) for key, value in facts.items()}


def _of_hosts(hosts: dict[int, Row]) -> Facts:
    holders: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, host in sorted(hosts.items()):
        for key, value in _of_host(host):
            if value is not None:
                holders[key][str(value)].append(number)
    facts: Facts = {key: _by_hosts(values, len(hosts)) for key, values in holders.items()}
    names = sorted({host["hostname"] for host in hosts.values()} - {None})
    facts["hardware", "host names"] = " ".join(names) or None
    return facts


def _of_host(host: Row) -> Iterator[tuple[tuple[str, str], object]]:
    for group, column in (("version", "versions"), ("flag", "flags")):
        for name, value in json.loads(host[column] or "{}").items():
            yield (group, name), value
    yield ("hardware", "numa"), host["numa"]


def _by_hosts(values: dict[str, list[int]], hosts: int) -> str:
    return "; ".join(
        value if len(own) == hosts else f"{value} on {numbered('host', own)}" for value, own in values.items()
    )
