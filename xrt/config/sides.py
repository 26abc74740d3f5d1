"""The two sides of `xrt ab`, and what they may differ in."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from xrt.config import interpolation, pod_env
from xrt.config.schema import Config
from xrt.errors import InputError

_OWN_KEYS = (
    *("pod.flags", "pod.env", "pod.python", "pod.numa_interleave", "pod.premap"),
    *("runtime", "stages", "trace", "drill"),
)


@dataclass(frozen=True)
class SideConfig:
    given: Sequence[str]  # The overrides of this side alone.
    config: Config


def load_sides(
    load: Callable[[Sequence[str]], Config], shared: Sequence[str], given: Mapping[str, Sequence[str]]
) -> dict[str, SideConfig]:
    """`load` gives the config with some overrides. A side's own come last, and so win."""
    sides = {side: SideConfig(own, load([*shared, *own])) for side, own in given.items()}
    a, b = (setting.config for setting in sides.values())
    if fixed := [key for key in _unequal(asdict(a), asdict(b)) if not _is_own(key)]:
        raise InputError(
            f"the sides differ in {fixed[0]}, but they share one pod and one run. "
            f"They may differ in {', '.join(_OWN_KEYS)}"
        )
    for side, setting in sides.items():
        shown = pod_env.without_secrets(setting.config.pod.env)
        for name in (name for name in shown if shown[name] != setting.config.pod.env[name]):
            if a.pod.env.get(name) != b.pod.env.get(name) or any(name in at for at in setting.given):
                raise InputError(
                    f"--{side}: pod.env.{name} is a secret, and a run stores what each side was given. "
                    "Give it to both sides, outside --a and --b"
                )
    if a.pod.env.get("PYTHONPATH") != b.pod.env.get("PYTHONPATH"):
        for config in (a, b):
            _refuse_hidden_code(config.pod.env.get("PYTHONPATH", ""))
    return sides


def _refuse_hidden_code(folders: str) -> None:
    """Rejects a module that the working directory shadows, since both sides would import the same code."""
    for folder in map(Path, filter(None, folders.split(os.pathsep))):
        if not folder.exists():
            raise InputError(f"pod.env.PYTHONPATH: {folder} does not exist")
        if not folder.samefile(".") and (hidden := _modules(folder) & _modules(Path())):
            raise InputError(
                f"pod.env.PYTHONPATH: the working directory has its own {min(hidden)}, which would be "
                f"imported in place of the one in {folder}. Run this from a folder with neither side's code"
            )


def _modules(folder: Path) -> set[str]:
    return {at.stem for at in folder.glob("*.py")} | {at.parent.name for at in folder.glob("*/*.py")}


def overrides_between(base: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The overrides that turn `base` into `new`, among the keys in which two sides may differ."""
    values = dict(flattened(new))
    keys = (key for key in _unequal(base, new) if _is_own(key) and not key.startswith("stages."))
    return [f"{key}={_written(values.get(key))}" for key in keys]


def flattened(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _unequal(base: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = ({key: at for key, at in flattened(side) if at != {}} for side in (base, new))
    return [key for key in before | after if before.get(key) != after.get(key)]


def _is_own(key: str) -> bool:
    return any(f"{key}.".startswith(f"{own}.") for own in _OWN_KEYS)


def _written(value: object) -> str:
    return interpolation.escaped(value) if isinstance(value, str) else json.dumps(value)
