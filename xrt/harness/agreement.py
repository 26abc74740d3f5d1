"""Hosts that launch different programs give garbage, abort or hang. So they compare first."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from xrt.runtime.program import Program
from xrt.topology.group import Group

T = TypeVar("T")
# Named texts that must be equal on every host.
Fingerprint = Mapping[str, str]
PROGRAM, ERROR = "the program", "the error that it met"
_LONG_CONSTANT = re.compile(r"(?<=dense<)[^>]{200,}")

# `custom_partitioning` writes the address of a Python object into the program.
_POINTER = re.compile(r'(@CustomSPMDPartitioning\(.*?backend_config = ")\d+')


class CaseStopError(Exception):
    """Every host of a case raises one at the same point, so the gang can go on with the next case."""


@dataclass
class DivergenceError(CaseStopError):
    fingerprint: Fingerprint


@dataclass
class RefusalError(CaseStopError):
    """The compiler refuses a program that the hosts agree on."""

    message: str


@dataclass
class MistakeError(CaseStopError):
    """The user's code or input is at fault, on every host alike."""

    message: str


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def program_text(program: Program) -> str:
    """Long constants become digests, which keeps a diff short."""
    text = _POINTER.sub(r"\1", program.stablehlo)
    return _LONG_CONSTANT.sub(lambda match: f"digest {digest(match[0].encode())}", text)


def fingerprint_of(program: Program, group: Group) -> Fingerprint:
    """The text of a program says nothing of which devices run it."""
    order = (group.ordinals.get(device, f"JAX id {device.id}") for device in program.signature.devices)
    return {PROGRAM: program_text(program), "the device order": "\n".join(f"device {at}" for at in order)}


def agree(group: Group, fingerprint: Fingerprint) -> None:
    """Only a digest travels, unless the hosts differ."""
    if not group.host_reduce(digest(repr(fingerprint).encode()), lambda digests: len(set(digests)) == 1):
        raise DivergenceError(fingerprint)


def together(group: Group, work: Callable[[], T], mistake: type[Exception]) -> T:
    """The user's code can fail on some hosts only, which would leave the others waiting."""
    try:
        result = work()
    except mistake as error:
        agree(group, {ERROR: str(error)})
        raise MistakeError(str(error)) from None
    agree(group, {ERROR: "none"})
    return result
