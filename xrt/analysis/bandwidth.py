"""How many bytes an operation moves for each byte of its size."""

_STREAMS = {"copy": 2, "scale": 2, "add": 3, "triad": 3}
_IN_PARTS = ("all_gather", "reduce_scatter", "all_to_all")


def bus_factor(op: str, group_size: int) -> float:
    """Bus over algorithm bandwidth: nccl-tests' for a collective, and STREAM's arrays for a memory kernel."""
    others = (group_size - 1) / group_size
    if op == "all_reduce":
        return 2 * others
    if op in _IN_PARTS:
        return others
    return _STREAMS.get(op, 1)


def has_bus_bandwidth(op: str) -> bool:
    return op in ("all_reduce", *_IN_PARTS, "ppermute", "broadcast", *_STREAMS)


def is_memory_kernel(op: str) -> bool:
    return op in _STREAMS
