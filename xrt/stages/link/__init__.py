"""Transfers between pairs of hosts or of devices."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import lax

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.harness.audit import Intent
from xrt.harness.collectives import OPS, Operands, auto_repeats, repeated
from xrt.harness.patterns import EXACT_UP_TO, Pattern, Role, Verifier, staging, widening
from xrt.harness.samples import Operation
from xrt.harness.stage import Planned
from xrt.results.tables import Finding
from xrt.results.traits import Traits
from xrt.runtime.executable import Executable
from xrt.runtime.program import Program
from xrt.stages.link import twist
from xrt.topology.group import AXIS, Group
from xrt.topology.pairs import Ends, Pair, coverage, listed, pairs_text, schedule
from xrt.topology.wiring import Wiring
from xrt.wording import plural

_SEND = OPS["ppermute"]


class Link(Stage):
    """Each direction between pairs of hosts or devices"""

    size: int = param("16MiB", unit="bytes", about="bytes that each sender sends")
    scope: str = param(
        "auto",
        choices=["host", "device", "within_host", "auto"],
        label="value",
        about="what to pair: host, device or within_host; auto: devices on a TPU, and otherwise hosts",
    )
    pairs: str = param("auto", parse=pairs_text, about="auto (neighbours on a TPU), all, or e.g. 0-1+2-3")
    direction: str = param("one_way", choices=["one_way", "both"], about="one_way, or both ways at once")
    dtype: str = param("float32", choices=EXACT_UP_TO, label="value")
    repeats: int | None = param("auto", minimum=1, about="transfers in each sample, in one loop")
    ops = ("receive",)
    checks_on_devices = True

    def traits(self) -> Traits:
        return super().traits() | {"is_fixed": bool(listed(self.pairs)), "shows_ran": True}

    def sized_for(self, size: GroupSize) -> Self:
        auto = "device" if size.is_tpu and self.pairs == "auto" else "host"
        return replace(self, scope=auto) if self.scope == "auto" else self

    def why_skip(self, size: GroupSize) -> str | None:
        scope = self.scope
        count = {"host": size.hosts, "device": size.devices, "within_host": size.devices_per_host}[scope]
        noun, owner = ("device", "a host") if scope == "within_host" else (scope, "the case")
        if beyond := [end for pair in listed(self.pairs) for end in pair if end >= count]:
            raise ValueError(
                f"pairs names {noun} {beyond[0]}, but {owner} has {plural(count, noun)}, "
                f"numbered 0 to {count - 1}."
            )
        return None if count > 1 else f"nothing would move: there is one {noun}"

    def programs(self, group: Group, seed: int) -> list[Planned]:
        pattern = self._pattern(group)
        rounds = (
            planned
            for wiring in group.wiring.possibilities
            for _, _, planned in self._rounds(group, wiring, pattern)
        )
        untimed = map(Planned, [_line_up(pattern), *twist.probes(group, pattern)])
        return [*pattern.planned, *untimed, *dict.fromkeys(rounds)]

    def run(self, bench: Bench) -> None:
        pattern = self._pattern(bench.group)
        verifier, client = Verifier(bench, pattern), bench.client
        everyone = bench.compile(_line_up(pattern))

        def line_up() -> None:
            bench.group.barrier()
            client.wait(client.execute_replicated(everyone, []))

        bench.line_up = line_up
        wiring = twist.measured_wiring(bench, pattern)
        self._say_what_is_covered(bench, wiring)
        for chosen, repeats, planned in self._rounds(bench.group, wiring, pattern):
            executable = bench.compile(planned.program, planned.intent)
            self._measure(bench, wiring, verifier, executable, chosen, repeats)

    def footprint(self, size: GroupSize) -> Footprint:
        """The input, the output, and a loop's copy of it."""
        each = self._true_bytes()
        staged = staging(each, size)
        return Footprint(per_device=(4 if staged else 3) * each * widening(self.dtype, size), per_host=staged)

    def _elements(self) -> int:
        return max(1, self.size // jnp.dtype(self.dtype).itemsize)

    def _true_bytes(self) -> int:
        return self._elements() * jnp.dtype(self.dtype).itemsize

    def _pattern(self, group: Group) -> Pattern:
        operands = Operands((AXIS,), group.size, self._elements(), self.dtype)
        return replace(_SEND.pattern(group.mesh, operands), is_pairwise=True)

    def _pairing_sets(self, group: Group) -> list[Ends]:
        """The sets whose members are paired with each other. A member is one device, or a host's devices."""
        hosts = defaultdict(list)
        for device, number in group.ordinals.items():
            hosts[group.site(device).host].append(number)
        if self.scope == "host":
            return [list(hosts.values())]
        together = hosts.values() if self.scope == "within_host" else [list(group.ordinals.values())]
        return [[[number] for number in numbers] for numbers in together]

    def _schedule(self, group: Group, wiring: Wiring) -> list[list[Pair]]:
        each = [
            schedule(self.pairs, self.direction == "both", ends, wiring) for ends in self._pairing_sets(group)
        ]
        return [list(itertools.chain(*at_once)) for at_once in itertools.zip_longest(*each, fillvalue=())]

    def _say_what_is_covered(self, bench: Bench, wiring: Wiring) -> None:
        group, what = bench.group, "links between chips"
        pairs = list(itertools.chain(*self._schedule(group, wiring)))
        if wiring.is_tpu:
            covered, links = coverage(pairs, list(group.ordinals.values()), wiring)
        else:
            what = f"pairs of {'hosts' if self.scope == 'host' else 'devices'}"
            covered = len(set(map(frozenset, pairs)))
            links = sum(math.comb(len(ends), 2) for ends in self._pairing_sets(group))
        if wiring.is_twisted is not None:
            what += f" of a {'twisted' if wiring.is_twisted else 'plain'} torus"
        bench.ran(f"covered {covered} of {links} {what}")
        bench.note(links_covered=covered, links=links)
        if wiring.is_tpu and (self.scope, self.pairs) == ("device", "auto") and covered < links:
            message = (
                f"{links - covered} of {links} links were not measured: they wrap around the slice, "
                "and neither JAX nor their latency shows whether it is twisted. "
                "Name them in `pairs`, with scope: device"
            )
            bench.warnings.append(Finding("unknown_twist", message))

    def _rounds(
        self, group: Group, wiring: Wiring, pattern: Pattern
    ) -> Iterator[tuple[list[Pair], int, Planned]]:
        """Each round is one ppermute of the whole mesh, with its pairs and its repeats."""
        ranks = {number: rank for rank, number in enumerate(group.ordinals.values())}
        for chosen in self._schedule(group, wiring):
            repeats = self.repeats or auto_repeats(self._true_bytes(), wiring.widest_fabric(chosen))
            moves = [(ranks[sender], ranks[receiver]) for sender, receiver in chosen]
            send = functools.partial(lax.ppermute, axis_name=AXIS, perm=moves)
            yield chosen, repeats, repeated(pattern, send, Intent(_SEND.opcode, repeats))

    def _measure(
        self,
        bench: Bench,
        wiring: Wiring,
        verifier: Verifier,
        executable: Executable,
        chosen: list[Pair],
        repeats: int,
    ) -> None:
        """Only the receiver knows when a transfer has ended, so each row belongs to a receiver."""
        senders = {receiver: sender for sender, receiver in chosen}
        sending, roles, operations, about = set(senders.values()), {}, {}, {}
        for device in bench.devices:
            number = bench.group.ordinals[device]
            roles[device] = Role(0, number, senders.get(number, number), sends=number in sending)
            if (peer := senders.get(number)) is not None:
                operations[device] = Operation(
                    "receive",
                    self._true_bytes(),
                    repeats=repeats,
                    group_size=2,
                    fabric=wiring.fabric(peer, number),
                    peer=peer,
                    hops=wiring.hops(peer, number),
                )
                about[device] = f"from host {wiring.sites[peer].host}, device {peer}, "
        timed = functools.partial(bench.time_program, operations, executable)
        verifier.measure("receive", roles, timed, about)


def _line_up(pattern: Pattern) -> Program:
    """Hosts leave a barrier one by one, so the first would count its wait as a slow link.

    This collective ends on all hosts together, and so starts a sample on all at once.
    """
    return pattern.on_each_block(lambda: lax.pmax(lax.axis_index(AXIS), AXIS)[None])
