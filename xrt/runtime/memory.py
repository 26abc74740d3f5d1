"""How much of a device's memory is in use."""

from dataclasses import dataclass

import jax

from xrt.runtime import unstable
from xrt.runtime.unstable import Device


@dataclass(frozen=True)
class MemoryInfo:
    """In bytes. A CPU device has no allocator of its own, so no peak and no limit."""

    in_use: int
    peak: int | None
    limit: int | None


def memory_info(device: Device) -> MemoryInfo:
    if stats := device.memory_stats():
        return MemoryInfo(stats["bytes_in_use"], stats.get("peak_bytes_in_use"), stats.get("bytes_limit"))
    sizes = {
        buffer.unsafe_buffer_pointer(): buffer.nbytes for buffer in live_buffers() if buffer.device == device
    }
    return MemoryInfo(sum(sizes.values()), None, None)


def memory_limit(device: Device) -> int | None:
    limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
    return limit


def live_buffers() -> list[jax.Array]:
    """Every array of this process, whoever made it. A shared buffer can come more than once."""
    return [buffer for array in jax.live_arrays() for buffer in unstable.buffers_of(array)]
