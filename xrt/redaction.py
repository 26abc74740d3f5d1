"""Keeps secrets out of what is printed and stored, since runs get shared."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 8  # A shorter value would be found inside ordinary words.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|CRED|COOKIE|APIKEY|SIGNATURE)S?(\b|_)"
    r"|(\b|_)(KEY|AUTH|PASS|PAT|DSN)(\b|_)",
    re.IGNORECASE,
)
_OF_THE_RUNTIME = re.compile(r"(XLA|LIBTPU|TPU|JAX|MEGASCALE|TF|NCCL|GLOO|OMP|MALLOC|GLIBC)_")
_PLAIN_VALUE = re.compile(rf"[-+.,\d]{{,14}}|[A-Za-z]{{,{_SHORTEST_SECRET - 1}}}|{HIDDEN[:-1]}( \w+)?>")
_SWITCH = re.compile(r"\d{,3}|true|false|auto", re.IGNORECASE)
_HARMLESS = re.compile(r"^--xla_\w*pass|^\w*TOKENS\w*=\d+$")  # The compiler's passes, and counts of tokens.
# A secret key often holds a slash, and pathlib drops one of a URI's two.
_URI_KEYS = re.compile(r"(?:(?<=s3)|(?<=gs)):/+[^/:?\s]*:[^@\s]*(?:@[^/@?\s]*)*@|://[^/?\s]*:[^/?\s]*@")
_ASSIGNMENT = re.compile(r"((?:--|[?&])[\w-]+=|\b[A-Z][A-Z0-9_]+(?:=|: +))([^\s&]+)")
_given: set[str] = set()


def remember(variables: Mapping[str, str]) -> None:
    """For variables that are not in this process's environment, whose secrets a host's error may quote."""
    _given.update(_secrets_among(variables))


def shown_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: _shown(name, value) for name, value in variables.items()}


def holds_secret(name: str, value: str) -> bool:
    return _is_secret(name, value) or redacted(without_assigned_secrets(value)) != value


def _is_secret(name: str, value: str) -> bool:
    is_harmless = _SWITCH.fullmatch(value) or _HARMLESS.search(f"{name.rstrip('=: ')}={value}")
    return bool(_SECRET_NAME.search(name) and not is_harmless)


def _shown(name: str, value: str) -> str:
    """A secret may be renewed, so nothing of it is kept. What only might be one can still be compared."""
    if _is_secret(name, value):
        return HIDDEN
    if _OF_THE_RUNTIME.match(name) or _PLAIN_VALUE.fullmatch(value):
        return without_assigned_secrets(value)
    slow = hashlib.scrypt(os.fsencode(value), salt=name.encode(), n=2**13, r=8, p=1, dklen=3)
    return f"{HIDDEN[:-1]} {slow.hex()}>"


def without_assigned_secrets(text: str) -> str:
    """For a line of a config or of flags."""

    def hide(found: re.Match[str]) -> str:
        return f"{found[1]}{HIDDEN}" if _is_secret(found[1], found[2]) else found[0]

    return _ASSIGNMENT.sub(hide, _URI_KEYS.sub("://", text))


def redacted(message: str) -> str:
    """For text that xrt did not write all of, such as a traceback, or a URI in the wrong place."""
    return redactor()(message)


def redactor() -> Callable[[str], str]:
    """Like `redacted`, but searches the environment only once for many messages."""
    secrets = sorted(_given | _secrets_among(os.environ), key=len, reverse=True)

    def redact(message: str) -> str:
        for secret in secrets:
            message = message.replace(secret, HIDDEN)
        return _URI_KEYS.sub("://", message)

    return redact


def _secrets_among(variables: Mapping[str, str]) -> set[str]:
    """The path of a file of keys is none."""
    return {
        value
        for name in variables
        if _SECRET_NAME.search(name)
        and len(value := variables[name]) >= _SHORTEST_SECRET
        and not os.path.exists(value)  # noqa: PTH110 - pathlib raises for a long name.
    }
