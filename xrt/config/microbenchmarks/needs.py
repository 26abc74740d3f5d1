"""The pod that an imported benchmark was written for, where that is not the present one."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from xrt.config.values import sides_of
from xrt.wording import plural


class Need(NamedTuple):
    what: str
    size: dict[str, Any]  # The changes that would make the pod's size do.


def unmet_need(
    benchmark: Mapping[str, Any], kind: str, params: Mapping[str, Any], size: Mapping[str, Any]
) -> Need | None:
    """`size` has the pod's hosts, devices_per_host, slices and is_tpu."""
    per_host = size["devices_per_host"]
    if benchmark["devices"] > size["hosts"] * per_host:
        return Need(f"at least {benchmark['devices']} devices", {})
    if kind == "collective" and params["mesh"] and "-" not in params["mesh"]:
        sides = sides_of(params["mesh"])
        devices, slices = math.prod(sides), size["slices"]
        if benchmark["family"] == "sliced":
            slices = sides[0] if len(sides) > 1 else 1
        # Otherwise the columns of one fabric would hold the times of another. CPU hosts have neither.
        if devices == size["hosts"] * per_host and (slices == size["slices"] or not size["is_tpu"]):
            return None
        each = math.gcd(devices, per_host)
        what = plural(devices, "device") + f" in {plural(slices, 'slice')}" * (
            max(slices, size["slices"]) > 1
        )
        return Need(what, {"hosts": devices // each, "devices_per_host": each, "slices": slices})
    wanted = params.get("devices") or 0
    if kind == "link" and params["scope"] == "within_host":
        wanted = 1 + max(map(int, re.findall(r"\d+", params["pairs"])), default=0)
    return Need(f"{wanted} devices on each host", {"devices_per_host": wanted}) if wanted > per_host else None
