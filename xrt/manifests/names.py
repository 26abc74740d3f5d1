"""What Kubernetes and Google Cloud take as names. A bad one is refused here, before any machine is made."""

import re
from dataclasses import dataclass

from xrt.errors import InputError

_WORD = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_DOMAIN = rf"{_WORD}(?:\.{_WORD})*"
_LABEL = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_REPOSITORY = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_PLAIN = "lower-case letters, digits and inner hyphens"


@dataclass(frozen=True)
class Rule:
    pattern: str
    expected: str
    longest: int

    def check(self, flag: str, text: str) -> str:
        if len(text) > self.longest:
            raise InputError(f"{flag}: {text!r} has {len(text)} characters, but the limit is {self.longest}")
        if not re.fullmatch(self.pattern, text, re.ASCII):
            raise InputError(f"{flag}: expected {self.expected}, found {text!r}")
        return text

    def check_given(self, flag: str, text: str | None) -> str | None:
        return None if text is None else self.check(flag, text)


def _name(longest: int) -> Rule:
    return Rule(f"(?=[a-z]){_WORD}", f"{_PLAIN}, starting with a letter", longest)


# KubeRay's own limits, which leave room for the suffixes that it adds.
RAY_JOB, RAY_CLUSTER = _name(47), _name(53)
# The launcher calls its head ray-NAME-head-12345678-compute, and a VM's name may have 63 characters.
LAUNCHER_CLUSTER = _name(37)
NAMESPACE = Rule(_WORD, _PLAIN, 63)
OBJECT = Rule(_DOMAIN, f"{_PLAIN} or dots", 253)
SELECTOR = Rule(
    rf"(?:{_DOMAIN}/)?{_LABEL}=(?:{_LABEL})?", "a node's label such as cloud.google.com/gke-spot=true", 381
)
IMAGE = Rule(
    rf"(?:{_DOMAIN}:\d+/)?{_REPOSITORY}(?:/{_REPOSITORY})*(?::\w[-\w.]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?",
    "an image such as REGISTRY/NAME:TAG, with its name in lower case",
    456,
)
# Old projects have their owner's domain in front.
PROJECT = Rule(rf"(?:{_DOMAIN}:)?(?=[a-z]){_WORD}", f"a project's id, of {_PLAIN}", 284)
ZONE = Rule(rf"(?![a-z]+-[a-z]+\d+$)(?=[a-z]){_WORD}", "a zone such as us-east5-b", 63)
RUNTIME_VERSION = Rule(_DOMAIN, "a version such as v2-alpha-tpuv6e", 63)
