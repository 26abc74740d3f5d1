"""Whether a case fits in memory. The driver decides, so every host skips it or none does."""

from collections import Counter
from collections.abc import Sequence

from xrt.config.values import format_size
from xrt.harness.stage import Footprint
from xrt.pod.machine import Room
from xrt.topology.group import GroupSize

_USABLE = 0.97  # The rest of a device's memory is for programs and the runtime.


def why_too_large_for_device(need: Footprint, device_bytes: int | None) -> str | None:
    if device_bytes is None or need.per_device <= _USABLE * device_bytes:
        return None
    spare = format_size(int(_USABLE * device_bytes))
    return f"needs {format_size(need.per_device)} on a device, which has {spare} to spare"


def _sharers(rooms: Sequence[Room]) -> Counter[str]:
    """How many hosts draw on each pool of memory."""
    return Counter(pool for room in rooms for pool in room.pools)


def why_too_large(
    need: Footprint, size: GroupSize, rooms: Sequence[Room], hosts: Sequence[int]
) -> str | None:
    """`rooms` are those of `hosts`."""
    sharers = _sharers(rooms)
    on_devices = 0 if size.is_tpu else need.per_device * (need.busy_devices or size.devices_per_host)
    for host, room in zip(hosts, rooms, strict=True):
        if why := why_too_large_for_device(need, room.device_bytes):
            return why
        for pool, free in room.pools.items():
            if (total := sharers[pool] * (need.per_host + on_devices)) > free:
                where = f"host {host}" if sharers[pool] == 1 else f"the machine of {sharers[pool]} hosts"
                return (
                    f"needs {format_size(total)} on {where}, which has {format_size(max(free, 0))} to spare"
                )
    return None


def roomiest(need: Footprint, rooms: Sequence[Room], hosts: Sequence[int]) -> tuple[int, int, int]:
    """The host with the most free memory once the case's arrays arrive, that memory, and the pod's total.

    Those arrays take less than half of a host's footprint.
    """
    sharers = _sharers(rooms)
    # Hosts that share a pool read it at different moments. The lowest reading comes last, and so wins.
    free = dict(sorted((at for room in rooms for at in room.pools.items()), key=lambda at: -at[1]))
    spare = [min(free[at] - sharers[at] * need.per_host // 2 for at in room.pools) for room in rooms]
    each = min(free[at] // sharers[at] for at in sharers)
    return hosts[spare.index(max(spare))], max(spare), each * len(hosts)
