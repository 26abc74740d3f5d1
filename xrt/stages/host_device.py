"""Transfers from host memory to devices and back."""

import contextlib
import gc
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.config import values
from xrt.runtime import shardings
from xrt.runtime.unstable import Device
from xrt.stages.group import AXIS, GroupSize
from xrt.stages.kind import Footprint, Load, Sampling, StageKind, When, param
from xrt.stages.lanes import WORD, Lane, Lanes
from xrt.stages.loop import Bench
from xrt.stages.strategies import STRATEGIES
from xrt.wording import plural

_DEFAULT_BYTES = 16 * 2**20  # Of a transfer, and of a pipelined chunk.
_MODES = ("all", "alone", "sharded")
_DIRECTIONS = ("each", "h2d", "d2h", "both")
_MOST_CHUNKS = 2**16
_optional_size = values.optional(values.size)


@dataclass(frozen=True)
class HostDevice(Sampling):
    size: int | None = param(None, _optional_size, "bytes for each device; 16MiB if neither size is given")
    total_size: int | None = param(
        None, _optional_size, "instead: bytes of one array, sharded over the devices"
    )
    devices: int | None = param(
        "all", values.optional(values.integer(1), "all"), "the first ones of each host"
    )
    mode: str = param(
        "all",
        values.choice("mode", _MODES),
        "all: at once; alone: in turn; sharded: one array",
        When(
            "where there is no total_size, which implies sharded",
            lambda params: params.total_size is None or params.mode != "all",
        ),
    )
    direction: str = param(
        "each", values.choice("direction", _DIRECTIONS), "each: in turn; h2d; d2h; both: at once"
    )
    strategy: str = param("simple", values.choice("strategy", STRATEGIES), ", ".join(STRATEGIES))
    chunk_size: int | None = param(
        "auto",
        values.optional(values.size, "auto"),
        "auto: 16MiB if pipelined, searched for if chunked",
        When(
            "with the strategy pipelined or chunked",
            lambda params: params.strategy in ("pipelined", "chunked"),
        ),
    )
    threads: int | None = param(
        4,
        values.integer(1),
        "for each array, if chunked",
        When("with the strategy chunked", lambda params: params.strategy == "chunked"),
    )


def settle(params: HostDevice) -> HostDevice:
    if params.total_size is None:
        params = replace(params, size=params.size or _DEFAULT_BYTES)
    elif params.size is not None:
        raise ValueError(
            "size is for each device and total_size for all together. Give one, and set the other to null"
        )
    elif params.mode == "alone":
        raise ValueError("total_size is one array over several devices, so mode cannot be alone; give size")
    else:
        params = replace(params, mode="sharded")
    if params.strategy == "chunked":
        return params
    chunk_size = params.chunk_size or _DEFAULT_BYTES if params.strategy == "pipelined" else None
    return replace(params, chunk_size=chunk_size, threads=None)


def why_skip(params: HostDevice, size: GroupSize) -> None:
    if params.devices and params.devices > size.devices_per_host:
        raise ValueError(
            f"devices is {params.devices}, but a host has {plural(size.devices_per_host, 'device')}. "
            f"Give 1 to {size.devices_per_host}, or all."
        )
    array = _array_bytes(params, params.devices or size.devices_per_host)
    if params.chunk_size and array > params.chunk_size * _MOST_CHUNKS:
        whole, chunk = values.format_size(array), values.format_size(params.chunk_size)
        raise ValueError(f"chunk_size is {chunk}, which cuts {whole} into more than {_MOST_CHUNKS:,} chunks")


def _array_bytes(params: HostDevice, devices: int) -> int:
    shards = devices if params.mode == "sharded" else 1
    each = params.size or (params.total_size or 0) // shards
    return max(1, each // WORD.itemsize) * WORD.itemsize * shards


def run(params: HostDevice, bench: Bench) -> None:
    devices = bench.devices[: params.devices]
    singles = [[device] for device in devices]
    turns = {"all": [singles], "alone": [[single] for single in singles], "sharded": [[devices]]}
    chunk = params.chunk_size  # One search serves every turn, so that the devices can be compared.
    for targets in turns[params.mode]:
        with contextlib.ExitStack() as pools:
            chunk = _measure(params, bench, _lanes(params, bench, targets, pools), chunk)
        gc.collect(0)  # Only then does JAX 0.12 let go of the last source that it copied.


def _lanes(
    params: HostDevice, bench: Bench, targets: Sequence[Sequence[Device]], pools: contextlib.ExitStack
) -> Lanes:
    def make(devices: Sequence[Device]) -> Lane:
        target = shardings.on_device(devices[0])
        if len(devices) > 1:
            target = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))
        senders, receivers = (pools.enter_context(ThreadPoolExecutor(params.threads or 1)) for _ in range(2))
        words = _array_bytes(params, len(devices)) // WORD.itemsize
        strategy = STRATEGIES[params.strategy](bench.client, target, senders, receivers)
        return Lane(devices, strategy, words, bench.seed, bench.group.ordinals[devices[0]])

    return Lanes(bench, bench.at_once(make, targets))


def _measure(params: HostDevice, bench: Bench, lanes: Lanes, chunk: int | None) -> int:
    """Returns the chunk size that it used."""
    directions = [params.direction] if params.direction in ("h2d", "d2h") else ["h2d", "d2h"]
    chunk = chunk or (lanes.best_chunk(directions) if params.strategy == "chunked" else lanes.size)
    pieces = lanes.cut(chunk)
    if params.strategy in ("pipelined", "chunked"):
        bench.ran(f"{plural(len(pieces), 'chunk')} of {values.format_size(pieces[0])}")
        bench.note(chunk_bytes=pieces[0])
    rounds = bench.rounds(params.runs, params.warmup)
    if params.direction == "both":
        _both_at_once(lanes, rounds)
    else:
        _in_turn(lanes, rounds, directions)
    return chunk


def _in_turn(lanes: Lanes, rounds: Iterable[None], timed: Sequence[str]) -> None:
    for _ in rounds:
        lanes.move("h2d", timed="h2d" in timed)
        lanes.mark()
        lanes.move("d2h", timed="d2h" in timed)
        lanes.verify()


def _both_at_once(lanes: Lanes, rounds: Iterable[None]) -> None:
    """Each round fetches what the last one sent, while it sends the next."""
    lanes.move("h2d", timed=False)
    lanes.mark()
    for _ in rounds:
        lanes.move("h2d", "d2h", timed=True)
        lanes.verify()
        lanes.mark()
    lanes.move("d2h", timed=False)
    lanes.verify()


def footprint(params: HostDevice, size: GroupSize) -> Footprint:
    devices = 1 if params.mode == "alone" else params.devices or size.devices_per_host
    each = _array_bytes(params, devices) // (devices if params.mode == "sharded" else 1)
    is_both = params.direction == "both"
    # The source and what comes back, and with `pinned` their copies in that memory.
    copies = 2 + ((1 + is_both) if params.strategy == "pinned" else 0)
    # malloc keeps freed chunks: up to 2.7 more payloads were seen, with threads or a profiler at work.
    copies += 3 if params.strategy in ("pipelined", "chunked") else 0
    return Footprint(each * (1 + is_both), each * devices * copies, busy_devices=devices)


KIND = StageKind(
    "host_device",
    "Host memory to devices and back",
    HostDevice,
    footprint,
    run,
    lambda params, group, seed: [],
    settle=settle,
    why_skip=why_skip,
    load=Load(("size", "total_size")),
)
