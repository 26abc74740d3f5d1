"""Reads a config file and its overrides into a `Config`."""

import dataclasses
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xrt.config.files import first_line, read_mapping, refuse_odd_bases
from xrt.config.paths import user_path
from xrt.config.schema import Config, checked
from xrt.config.shipped import named_configs, named_pipelines
from xrt.errors import InputError
from xrt.wording import unknown

# Paths are taken as typed: YAML would read out=2026_01 as the number 202601.
_PATH_KEYS = ("out", "pipeline")


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file or the name of a shipped config; each override is `key=value`."""
    path = _find(str(source))
    raw = read_mapping(path, "with keys such as 'pod' and 'stages'")
    for override in overrides:
        _apply(raw, override)
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), _fitted(raw, Config)))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key or path}: {first_line(error)}") from None
    assert isinstance(config, Config)
    return checked(_with_pipeline_beside(config, path))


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


def _apply(raw: dict[str, Any], override: str) -> None:
    """Replaces the value whole, so that a list can take the place of a range."""
    key, equals, text = override.partition("=")
    *parents, name = key.split(".")
    if not equals or not all([*parents, name]):
        raise InputError(f"expected an override like pod.hosts=4, found '{override}'")
    for parent in parents:
        if not isinstance(raw.get(parent), dict):
            raw[parent] = {}
        raw = raw[parent]
    if key in _PATH_KEYS and text != "null" and not text.startswith(("'", '"')):
        raw[name] = text
        return
    if parents == ["stages"] and text == "null":
        if name not in raw:
            raise InputError(f"cannot remove an {unknown('stage', name, map(str, raw))}")
        del raw[name]
        return
    try:
        refuse_odd_bases(text)
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        problem = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"cannot read the override '{override}': {problem}") from None
    raw[name] = parsed["value"]


def _fitted(given: dict[str, Any], schema: type, prefix: str = "") -> dict[str, Any]:
    """Refuses what OmegaConf would let through, or would report without its key. Drops empty sections."""
    types = typing.get_type_hints(schema)
    fitted = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        if name not in types:
            raise InputError(unknown("key", key, (prefix + known for known in types)))
        if value == "???":
            raise InputError(f"{key} is marked as required (???); give it with {key}=...")
        if key in _PATH_KEYS and not isinstance(value, str | None):
            raise InputError(f"{key}: YAML read this as {value!r} and not as a path; put it in quotes")
        is_section = dataclasses.is_dataclass(types[name])
        if is_section or typing.get_origin(types[name]) is dict:
            if value is None:
                continue
            if not isinstance(value, dict):
                raise InputError(f"{key}: expected a mapping of keys to values, found {value!r}")
        elif isinstance(value, dict) or _is_nested_list(value):
            raise InputError(f"{key}: expected a plain value, found {value!r}")
        fitted[name] = _fitted(value, types[name], f"{key}.") if is_section else value
    return fitted


def _is_nested_list(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)


def _with_pipeline_beside(config: Config, path: Path) -> Config:
    """A relative pipeline file is looked for in the working directory, then beside the config."""
    beside = path.parent / config.pipeline
    if config.pipeline in named_pipelines() or user_path(config.pipeline).exists() or not beside.is_file():
        return config
    return dataclasses.replace(config, pipeline=str(beside))
