"""`pod.env`: the variables of every process that runs a stage or the user's code."""

import os
import re
from collections.abc import Mapping
from typing import Any

from xrt.errors import InputError
from xrt.redaction import HIDDEN, holds_secret, remember

# xrt decides these on the driver, so on a host they would do nothing.
_KEYS_INSTEAD = {
    "JAX_PLATFORMS": "pod.platform",
    "JAX_NUM_CPU_DEVICES": "pod.devices_per_host",
    "XLA_USE_IFRT": "runtime.client",
    "XRT_STATIC_DISPATCH_BACKENDS": "runtime.static_dispatch_backends",
}
_EXPANDED_BY_RAY = re.compile(r"\$[\w{]")


def checked(given: Mapping[str, Any]) -> dict[str, str]:
    """Leaves out a variable that is null."""
    variables = {name: _value(name, value) for name, value in given.items() if value is not None}
    remember(variables)
    return variables


def _value(name: str, value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InputError(
            f"pod.env: expected a variable's name, such as XLA_FLAGS, found {name.partition('=')[0]!r}"
        )
    if name in _KEYS_INSTEAD:
        raise InputError(f"pod.env.{name} would have no effect; set {_KEYS_INSTEAD[name]} instead")
    if not isinstance(value, str | int | float):
        raise InputError(f"pod.env.{name}: expected one value, found several; put it in quotes")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if _EXPANDED_BY_RAY.search(text):
        raise InputError(
            f"pod.env.{name}: Ray would expand the $ as a variable on the hosts. "
            "For one of the driver's variables, write ${oc.env:NAME}"
        )
    return text


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables as a run stores them."""
    return {name: HIDDEN if holds_secret(name, value) else value for name, value in variables.items()}


def with_secrets(stored: Mapping[str, str]) -> dict[str, str]:
    """Fills in the hidden values from this process's environment."""
    hidden = [name for name, value in stored.items() if value == HIDDEN]
    if unset := [name for name in hidden if name not in os.environ]:
        raise InputError(
            f"pod.env.{unset[0]} is a secret, which the run did not store; "
            f"set {unset[0]} in this command's environment"
        )
    return checked({**stored, **{name: os.environ[name] for name in hidden}})
