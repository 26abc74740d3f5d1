"""The pod that an imported benchmark was written for, where that is not the present one."""

import math
from dataclasses import dataclass, replace

from xrt.config.schema import Config
from xrt.config.values import sides_of
from xrt.stages import pairs
from xrt.stages.case import Case
from xrt.stages.group import GroupSize
from xrt.wording import plural


@dataclass(frozen=True)
class Need:
    what: str
    size: GroupSize  # One that would do.


def unmet_need(config: Config, case: Case, size: GroupSize) -> Need | None:
    benchmark = (config.imported or {}).get("benchmarks", {}).get(case.stage)
    if benchmark is None:
        return None
    if benchmark["devices"] > size.devices:
        return Need(f"at least {benchmark['devices']} devices", size)
    params = case.params
    if case.kind == "collective" and params["mesh"] and "-" not in params["mesh"]:
        sides = sides_of(params["mesh"])
        devices, slices = math.prod(sides), size.slices
        if benchmark["family"] == "sliced":
            slices = sides[0] if len(sides) > 1 else 1
        # Otherwise the columns of one fabric would hold the times of another. CPU hosts have neither.
        if devices == size.devices and (slices == size.slices or not size.is_tpu):
            return None
        each = math.gcd(devices, size.devices_per_host)
        where = f" in {plural(slices, 'slice')}" if max(slices, size.slices) > 1 else ""
        return Need(plural(devices, "device") + where, GroupSize(devices // each, each, slices, size.is_tpu))
    on_each_host = params.get("devices") or 0
    if case.kind == "link" and params["scope"] == "within_host":
        on_each_host = 1 + max(map(max, pairs.listed(params["pairs"])), default=0)
    if on_each_host <= size.devices_per_host:
        return None
    return Need(f"{on_each_host} devices on each host", replace(size, devices_per_host=on_each_host))


def describe(size: GroupSize) -> str:
    slices = f" in {size.slices} slices" if size.slices > 1 else ""
    return f"{plural(size.hosts, 'host')} of {plural(size.devices_per_host, 'device')}{slices}"
