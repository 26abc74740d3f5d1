"""Named sets of XLA and libtpu flags, and how they merge with a host's own."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from xrt.config.files import read_mapping
from xrt.config.paths import user_path
from xrt.config.shipped import named_flag_sets
from xrt.errors import InputError
from xrt.redaction import remember, shown_variables
from xrt.wording import unknown

# These hold several flags each. Any other variable holds one value.
_LISTS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_OF_LIBTPU = ("LIBTPU_", "TPU_")


def load_flag_sets(names: Sequence[str]) -> dict[str, str]:
    """The variables that the sets give together. A later set wins."""
    variables: dict[str, str] = {}
    for name in names:
        later = _read_set(_find(name))
        variables = later | merged(variables, own=later)
    remember(variables)
    return variables


def not_applied(names: Sequence[str], final: Mapping[str, str], on_cpu: bool = False) -> list[str]:
    """A sentence for each thing that a set asks for in vain. `final` is what applies, with secrets hidden."""
    spaced = {
        name: {at: " ".join(text.split()) for at, text in _read_set(_find(name)).items()} for name in names
    }
    sets = {name: _settings(shown_variables(spaced[name])) for name in names}
    last = {key: name for name, asked in sets.items() for key in asked}
    applied, sentences = _settings(final), []
    for name, asked in sets.items():
        for key, text in asked.items():
            if text != applied.get(key, text):  # The roll call leaves out the path of the installed libtpu.
                is_by_a_set = sets[last[key]][key] == applied[key]
                winner = f"the flag set {last[key]}" if is_by_a_set else "the environment"
                sentences.append(
                    f"Not applied: {text} of the flag set {name}, since {winner} has {applied[key]}."
                )
        if on_cpu and (idle := sorted({at for at, _ in asked if at.startswith(_OF_LIBTPU)})):
            sentences.append(
                f"Not applied: {', '.join(idle)} of the flag set {name}, since no host has a TPU."
            )
    return sentences


def left_on_driver(drivers: Mapping[str, str], hosts: Mapping[str, str]) -> list[str]:
    """The hosts of a running cluster do not inherit the driver's environment."""
    applied = _settings(hosts)
    lost = [text for key, text in _settings(drivers).items() if applied.get(key) != text]
    advice = "Give it with pod.env or pod.flags."
    return [f"Not applied: {text} is set for the driver, and not for the hosts. {advice}" for text in lost]


def _settings(variables: Mapping[str, str]) -> dict[tuple[str, str], str]:
    """Each flag and each other variable as it is written, by what it sets. The last of a flag wins."""
    found: dict[tuple[str, str], str] = {}
    for name, value in variables.items():
        if name in _LISTS:
            found |= {(name, _flag_name(flag)): flag for flag in value.split()}
        elif value:
            found[name, ""] = f"{name}={value}"
    return found


def merged(sets: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """The variables of `sets`, with what `own` says about them winning, flag by flag."""
    variables = {}
    for name, value in sets.items():
        given = own.get(name, "").split()
        if name in _LISTS:
            taken = {_flag_name(flag) for flag in given}
            kept = [flag for flag in value.split() if _flag_name(flag) not in taken]
            variables[name] = " ".join([*kept, own.get(name, "")]).strip()
        else:
            variables[name] = own[name] if given else value
    return variables


def _flag_name(flag: str) -> str:
    """--noxla_name is how a switch is turned off."""
    return re.sub(r"^-*(no(?=xla_|megascale_))?", "", flag).partition("=")[0]


def _find(name: str) -> Path:
    if name in named_flag_sets():
        return named_flag_sets()[name]
    if (path := user_path(name)).is_file():
        return path
    if path.suffix or path.name != name:
        raise InputError(f"pod.flags: the file {name} does not exist")
    raise InputError(f"pod.flags: {unknown('flag set', name, named_flag_sets())} Or give a YAML file.")


def _read_set(path: Path) -> dict[str, str]:
    variables = {}
    for name, value in read_mapping(path, "of variables such as XLA_FLAGS").items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Z_][A-Z0-9_]*", name)):
            raise InputError(f"{path}: expected a variable's name, such as XLA_FLAGS, found {name!r}")
        if name in _LISTS:
            flags = " ".join(map(str, value if isinstance(value, list) else [value])).split()
            if odd := [flag for flag in flags if not flag.startswith("--")]:
                raise InputError(f"{path}: {name}: expected flags such as --name=value, found {odd[0]!r}")
            variables[name] = " ".join(flags)
        elif name.startswith("JAX_") or name == "PYTHONPATH":
            raise InputError(f"{path}: {name} is read before a flag set applies; put it in pod.env")
        elif isinstance(value, str | int | float):
            variables[name] = str(value).lower() if isinstance(value, bool) else str(value)
        else:
            raise InputError(
                f"{path}: {name}: expected one value, found {'none' if value is None else 'several'}"
            )
    if not variables:
        raise InputError(f"{path} sets no variable")
    return variables
