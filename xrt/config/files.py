"""Reads a YAML file strictly."""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xrt.errors import InputError

# YAML reads 010 in base 8 and 1:30 in base 60.
_ODD_BASE = re.compile(r"[-+]?(0[\d_]+|\d[\d_]*(:[0-5]?\d)+(\.\d*)?)")


def read_mapping(path: Path, what: str) -> Any:
    try:
        content = path.read_bytes()  # YAML finds the encoding from the byte order mark.
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        refuse_odd_bases(content)
        raw = OmegaConf.load(io.BytesIO(content))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {_yaml_problem(error)}") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{path}: {error.full_key}: {first_line(error)}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid YAML: {first_line(error)}") from None
    except OSError:  # OmegaConf's way to refuse a file that holds one scalar.
        raw = OmegaConf.create([])
    if not isinstance(raw, DictConfig):
        raise InputError(f"{path} must hold a mapping {what}")
    return OmegaConf.to_container(raw)


def refuse_odd_bases(content: str | bytes) -> None:
    for token in yaml.scan(content):
        if isinstance(token, yaml.ScalarToken) and token.plain and _ODD_BASE.fullmatch(token.value):
            problem = f"{token.value} is ambiguous; write a plain decimal number, or quote it as text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)


def _yaml_problem(error: yaml.YAMLError) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return first_line(error)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
