"""Transfers between pairs of hosts or of devices."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from xrt.config import values
from xrt.runtime.data import Data
from xrt.runtime.executable import Executable
from xrt.stages import pairs
from xrt.stages.audit import Intent
from xrt.stages.collective_ops import OPS, Setting
from xrt.stages.group import AXIS, Group, GroupSize
from xrt.stages.kind import Footprint, Load, Planned, Sampling, StageKind, param
from xrt.stages.loop import Bench, Operation
from xrt.stages.patterns import EXACT_UP_TO, Pattern, Role, Verifier, staging, widening
from xrt.stages.repeating import auto_repeats, parse_repeats, repeated
from xrt.wording import plural

_SEND = OPS["ppermute"]
_DIRECTIONS = values.choice("direction", ["one_way", "both"])


@dataclass(frozen=True)
class Link(Sampling):
    size: int = param("16MiB", values.size, "bytes that each sender sends")
    scope: str = param(
        "host",
        values.choice("scope", ["host", "device", "within_host", "auto"]),
        "what is paired: host, device, within_host; auto: devices on a TPU",
    )
    pairs: str = param("auto", pairs.pairs_text, "auto: neighbours on a TPU; all; or such as 0-1+2-3")
    direction: str = param("one_way", _DIRECTIONS, "one_way: each in turn; both: at once")
    dtype: str = param("float32", values.dtype(EXACT_UP_TO), ", ".join(EXACT_UP_TO))
    repeats: int | None = param("auto", parse_repeats, "inside the program, in each sample")


def _scope(params: Link, is_tpu: bool) -> str:
    return ("device" if is_tpu else "host") if params.scope == "auto" else params.scope


def why_skip(params: Link, size: GroupSize) -> str | None:
    scope = _scope(params, size.is_tpu)
    count = {"host": size.hosts, "device": size.devices, "within_host": size.devices_per_host}[scope]
    noun, owner = ("device", "a host") if scope == "within_host" else (scope, "the case")
    if beyond := [end for pair in pairs.listed(params.pairs) for end in pair if end >= count]:
        raise ValueError(
            f"pairs names {noun} {beyond[0]}, but {owner} has {plural(count, noun)}, "
            f"numbered 0 to {count - 1}."
        )
    return None if count > 1 else f"nothing would move: there is one {noun}"


def _elements(params: Link) -> int:
    return max(1, params.size // jnp.dtype(params.dtype).itemsize)


def _true_bytes(params: Link) -> int:
    return _elements(params) * jnp.dtype(params.dtype).itemsize


def _pattern(params: Link, group: Group) -> Pattern:
    return _SEND.pattern(group.mesh, Setting((AXIS,), group.size, _elements(params), params.dtype))


def _schedule(params: Link, group: Group) -> list[list[pairs.Pair]]:
    scope, hosts = _scope(params, group.wiring.is_tpu), defaultdict(list)
    for device, number in group.ordinals.items():
        hosts[group.site(device).host].append(number)
    if scope == "host":
        circles = [list(hosts.values())]
    else:
        together = hosts.values() if scope == "within_host" else [list(group.ordinals.values())]
        circles = [[[number] for number in numbers] for numbers in together]
    each = [pairs.schedule(params.pairs, params.direction == "both", ends, group.wiring) for ends in circles]
    return [list(itertools.chain(*at_once)) for at_once in itertools.zip_longest(*each, fillvalue=())]


def _rounds(params: Link, group: Group, pattern: Pattern) -> Iterator[tuple[list[pairs.Pair], int, Planned]]:
    """Each round is one ppermute of the whole mesh, with its pairs and its repeats."""
    ranks = {number: rank for rank, number in enumerate(group.ordinals.values())}
    for chosen in _schedule(params, group):
        repeats = params.repeats or auto_repeats(_true_bytes(params), group.wiring.widest_fabric(chosen))
        moves = [(ranks[sender], ranks[receiver]) for sender, receiver in chosen]
        send = functools.partial(lax.ppermute, axis_name=AXIS, perm=moves)
        yield chosen, repeats, repeated(pattern, send, Intent(_SEND.opcode, repeats))


def programs(params: Link, group: Group, seed: int) -> list[Planned]:
    pattern = _pattern(params, group)
    return [*pattern.planned, *(planned for _, _, planned in _rounds(params, group, pattern))]


def run(params: Link, bench: Bench) -> None:
    pattern = _pattern(params, bench.group)
    verifier = Verifier(bench, pattern)
    for chosen, repeats, planned in _rounds(params, bench.group, pattern):
        _measure(params, bench, verifier, bench.compile(planned.program, planned.intent), chosen, repeats)


def _measure(
    params: Link,
    bench: Bench,
    verifier: Verifier,
    executable: Executable,
    chosen: list[pairs.Pair],
    repeats: int,
) -> None:
    """Only a receiver knows when a transfer has ended, so the rows are its."""
    wiring, senders = bench.group.wiring, {receiver: sender for sender, receiver in chosen}
    roles, operations, about = {}, {}, {}
    for device in bench.devices:
        number = bench.group.ordinals[device]
        roles[device] = Role(0, number, senders.get(number, number))
        if (peer := senders.get(number)) is not None:
            operations[device] = Operation(
                "receive",
                _true_bytes(params),
                repeats=repeats,
                group_size=2,
                fabric=wiring.fabric(peer, number),
                peer=peer,
                hops=wiring.hops(peer, number),
            )
            about[device] = f"from host {wiring.sites[peer].host}, device {peer}, "

    def timed(inputs: list[Data]) -> Data:
        return bench.time_steps(operations, lambda: bench.client.execute_replicated(executable, inputs)[0])

    verifier.measure(params, "receive", roles, timed, about)


def footprint(params: Link, size: GroupSize) -> Footprint:
    """The input, the output, and a loop's copy of it."""
    each = _true_bytes(params)
    staged = staging(each, size)
    return Footprint(per_device=(4 if staged else 3) * each * widening(params.dtype, size), per_host=staged)


KIND = StageKind(
    "link",
    "Each direction between pairs of hosts or devices",
    Link,
    footprint,
    run,
    programs,
    why_skip=why_skip,
    load=Load(("size",)),
)
