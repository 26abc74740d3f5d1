"""Reads a config file and its overrides into a `Config`."""

import contextlib
import dataclasses
import numbers
import os
import re
import shlex
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xrt.config import interpolation, sweeps, values
from xrt.config.files import read_mapping
from xrt.config.microbenchmarks.convert import TOP_KEYS, convert
from xrt.config.overrides import PATH_KEYS, apply, key_of
from xrt.config.paths import user_path
from xrt.config.schema import Config, checked
from xrt.config.shipped import named_configs, named_pipelines
from xrt.errors import InputError
from xrt.wording import first_line, unknown

Source = str | Path | Mapping[str, Any]
_KEYS = [item.name for item in dataclasses.fields(Config) if item.name != "imported"]
_LEADING_KEY = re.compile(r"unknown key '(.+?)'|(\w+)([^\s:]*)")


def load_config(source: Source, overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file, the name of a shipped config, or a mapping; each override is `key=value`."""
    if isinstance(source, Mapping):
        path, raw = Path("the config"), _as_yaml_gives("", source)
    else:
        raw = read_mapping(path := _find(str(source)), "with keys such as 'pod' and 'stages'")
    theirs = [at for at in overrides if "benchmarks" in raw and key_of(at)[0] in TOP_KEYS]
    for override in theirs:
        apply(raw, override)
    with naming_the_file(source, overrides):
        raw, imported = (
            convert(raw, path, _KEYS, list(map(key_of, theirs))) if "benchmarks" in raw else (raw, None)
        )
        for override in overrides:
            if override not in theirs:
                apply(raw, override)
        config = dataclasses.replace(_typed(raw, path), imported=imported)
        return checked(_with_pipeline_beside(config, path))


def suite_config(path: str, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """For `xrt test`: its config and its overrides. What looks like none, from an option on, is pytest's."""
    if path.startswith("-"):
        raise InputError(f"give the suite's path first, and then options such as {path}")
    overrides, options = list[str](), list[str]()
    for argument in arguments:
        is_ours = "=" in argument and re.split(r"[.=]", argument)[0] in _KEYS
        is_theirs = not is_ours and (options or argument.startswith("-") or _is_a_path(argument))
        (options if is_theirs else overrides).append(argument)
    stage = {"path": path} | ({"options": shlex.join(options)} if options else {})
    return {"stages": {"pytest": interpolation.escaped(stage)}}, overrides


def _is_a_path(argument: str) -> bool:
    return os.path.exists(argument.partition("::")[0])  # noqa: PTH110 - pathlib can raise.


def restore_config(stored: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """The config that a run stored, whose values are already resolved."""
    raw = interpolation.escaped({key: value for key, value in stored.items() if key != "imported"})
    for override in overrides:
        apply(raw, override)
    return checked(dataclasses.replace(_typed(raw, "the stored config"), imported=stored.get("imported")))


@contextlib.contextmanager
def naming_the_file(source: Source, overrides: Sequence[str]) -> Iterator[None]:
    """Puts the user's file before a message that starts with a key, unless an override gave that key."""
    try:
        yield
    except InputError as error:
        found = _LEADING_KEY.match(str(error))
        if (
            not found
            or isinstance(source, Mapping)
            or not (found[1] or found[2] in (*_KEYS, *TOP_KEYS))
            or _find(str(source)) in named_configs().values()
        ):
            raise
        key = (found[1] or found[0]).split(".")
        if key == ["out"] or any(given[: len(key)] == key[: len(given)] for given in map(key_of, overrides)):
            raise
        raise InputError(f"{source}: {error}") from None


def _as_yaml_gives(key: str, value: Any) -> Any:
    """A copy, of nothing but what a run can store."""
    if isinstance(value, Mapping):
        return {name: _as_yaml_gives(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_yaml_gives(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise InputError(f"{key[1:]}: expected text, a number, a list or a mapping, found {value!r}")


def _typed(raw: dict[str, Any], source: object) -> Config:
    interpolation.check_references(raw)
    fitted = _fitted(raw, Config)
    if odd := [name for name in fitted.get("stages", {}) if not isinstance(name, str)]:
        raise InputError(f"stages: YAML read a stage's name as {odd[0]!r}; put it in quotes")
    sweeps.check_counts(fitted.get("stages", {}))
    # OmegaConf takes seconds over a long list, and has nothing to do in stages unless something refers.
    untouched = {} if interpolation.interpolates(fitted) else {"stages": fitted.pop("stages", {})}
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), fitted))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key or source}: {first_line(error)}") from None
    assert isinstance(config, Config)
    return dataclasses.replace(config, **untouched)


def _find(source: str) -> Path:
    path = user_path(source)
    if path.exists() and not path.is_dir():
        return path
    if source in named_configs():
        return named_configs()[source]
    if path.is_dir():
        raise InputError(f"{source} is a folder; expected a YAML file or the name of a config")
    if path.suffix or path.name != source:
        raise InputError(f"the config file {source} does not exist")
    raise InputError(unknown("config", source, named_configs()))


def _fitted(given: dict[str, Any], schema: type, prefix: str = "") -> dict[str, Any]:
    """Refuses what OmegaConf would let through, or would report without its key. Drops empty sections."""
    types = {name: hint for name, hint in typing.get_type_hints(schema).items() if name != "imported"}
    fitted = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        if name not in types:
            raise InputError(unknown("key", key, (prefix + known for known in types)) + _hint(name, given))
        if value == "???":
            raise InputError(f"{key} is marked as required (???); give it with {key}=...")
        if key in PATH_KEYS and not isinstance(value, str | None):
            raise InputError(f"{key}: YAML read this as {value!r} and not as a path; put it in quotes")
        is_section = dataclasses.is_dataclass(types[name])
        if is_section or typing.get_origin(types[name]) is dict:
            if value is None:
                continue
            if not isinstance(value, dict):
                # Variables may be secrets, so they are not quoted.
                found = ", as in pod.env.NAME=VALUE" if key == "pod.env" else f", found {value!r}"
                raise InputError(f"{key}: expected a mapping of keys to values{found}")
        elif isinstance(value, dict) or _is_nested_list(value):
            raise InputError(f"{key}: expected a plain value, found {value!r}")
        fitted[name] = _fitted(value, types[name], f"{key}.") if is_section else _spelt(value, types[name])
    return fitted


def _hint(name: object, siblings: Mapping[str, Any]) -> str:
    stages = siblings["stages"] if isinstance(siblings.get("stages"), dict) else {}
    owner = next(
        (stage for stage, given in stages.items() if isinstance(given, dict) and name in given), None
    )
    return f" A stage's parameter has a key such as stages.{owner}.{name}." if owner else ""


def _spelt(value: Any, wanted: object) -> Any:
    """OmegaConf takes neither 1e3 for a whole number, nor 1,0 for a list."""
    if wanted == list[int] | None and isinstance(value, str) and "," in value and "${" not in value:
        return value.split(",")
    if wanted in (int, int | None) and (number := values.whole_number(value)) is not None:
        return number
    return value


def _is_nested_list(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)


def _with_pipeline_beside(config: Config, path: Path) -> Config:
    """A relative pipeline file is looked for in the working directory, then beside the config."""
    beside = path.parent / config.pipeline
    if config.pipeline in named_pipelines() or user_path(config.pipeline).exists() or not beside.is_file():
        return config
    return dataclasses.replace(config, pipeline=str(beside))
