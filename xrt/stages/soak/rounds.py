"""On a host: one spell of a soak. It ends when its time is up, or at the first round that raises an alarm."""

import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from xrt.harness.bench import Bench
from xrt.harness.samples import Task
from xrt.runtime.data import Data
from xrt.runtime.executable import Executable
from xrt.runtime.unstable import Device
from xrt.stages.soak import programs
from xrt.stages.soak.programs import ALARMS, DIGEST, INPUTS
from xrt.stages.soak.work import LAP, OPERATIONS, Work, keys_for, side_for, work_of
from xrt.topology.group import AXIS

_AHEAD = 2  # Operations in flight on a device. Each holds an array.


@dataclass(frozen=True)
class Spell:
    first_round: int = 0
    seconds: float = 0  # After which no round is begun.
    turns: Mapping[str, int] = field(default_factory=dict)  # By work. One, if it is not there.
    rounds_alike: bool = True
    is_replay: bool = False
    reference_step: int | None = None  # Of a replay: the first host's CPU does this step too.


@dataclass(frozen=True)
class Testimony:
    """What one device holds after a round."""

    device: int
    steps: list[int]  # Digests. For a collective's operations, the values that came wrong.
    senders: list[int | None]  # Of each step.
    is_alarmed: bool


@dataclass(frozen=True)
class SpellAnswer:
    rounds: int
    compile_seconds: float
    testimonies: Sequence[Testimony] = ()  # Of the last round, if it raised an alarm or was a replay.
    reference: int | None = None


class Rounds:
    def __init__(self, bench: Bench, spell: Spell) -> None:
        self._bench, self._client, self._spell = bench, bench.client, spell
        self._side, self._sharding = side_for(bench.group.wiring.is_tpu), bench.group.sharding((AXIS,))
        began = time.monotonic()
        if not bench.kept:
            bench.kept.update(self._compiled())
        self._compile_seconds = time.monotonic() - began
        self._local: Mapping[Device, Mapping[str, Executable]] = bench.kept["local"]
        self._shared: Mapping[tuple[str, int], Executable] = bench.kept["shared"]
        self._senders: Sequence[Mapping[int, int]] = bench.kept["senders"]

    def run(self) -> SpellAnswer:
        bench, spell, began = self._bench, self._spell, time.monotonic()
        for number in itertools.count(spell.first_round):
            steps = self._round(number)
            alarmed = self._alarmed(work_of(number), steps)
            # Clocks differ, and a bad device's alarm may too, so the hosts decide together.
            own = [bool(alarmed) or spell.is_replay, time.monotonic() - began >= spell.seconds]
            is_disputed, is_over = bench.group.host_reduce(own, _any_of_each)
            if is_disputed or is_over:
                break
        rounds, seconds = number + 1 - spell.first_round, self._compile_seconds
        if not is_disputed:
            return SpellAnswer(rounds, seconds)
        testimonies = [self._testimony(number, at, steps, at in alarmed) for at in bench.devices]
        step = spell.reference_step if bench.is_first_host else None
        return SpellAnswer(rounds, seconds, testimonies, None if step is None else self._reference(step))

    def _compiled(self) -> dict[str, object]:
        bench = self._bench
        shared = {
            key: bench.compile(at.program, at.intent) for key, at in programs.shared(bench.group, self._side)
        }

        def compile_for(device: Device) -> dict[str, Executable]:
            return {name: self._client.compile(at) for name, at in programs.local(device, self._side)}

        local = dict(zip(bench.devices, bench.at_once(compile_for, bench.devices), strict=True))
        senders = [{receiver: sender for sender, receiver in at} for at in programs.pairings(bench.group)]
        bench.group.barrier()  # So that no host counts another's compiling as time soaked.
        return {"local": local, "shared": shared, "senders": senders}

    def _keys(self, number: int) -> list[np.ndarray]:
        return keys_for(self._bench.seed, number, self._turns(number), self._spell.rounds_alike)

    def _turns(self, number: int) -> int:
        return self._spell.turns.get(work_of(number).name, 1)

    def _round(self, number: int) -> list[Data]:
        """Each step's result, with one element on each device."""
        bench, chosen, keys = self._bench, work_of(number), self._keys(number)
        operation = chosen.operation(self._side, self._turns(number))
        bench.iteration = number // len(LAP)
        if chosen.is_collective:
            steps: list[Data] = []
            bench.time_steps(operation, lambda: self._exchange(number, keys, steps))
            return steps
        calls = {at: functools.partial(self._compute, chosen, at, keys) for at in bench.devices}
        digests = bench.time_tasks([Task(operation, [at], calls[at]) for at in calls])
        return [self._joined(shards) for shards in zip(*digests, strict=True)]

    def _compute(self, chosen: Work, device: Device, keys: Sequence[np.ndarray]) -> list[Data]:
        client, executable = self._client, self._local[device][chosen.name]
        words = self._inputs(device, keys[0])
        digests = [self._digest(device, words)]
        for own in keys[1:]:
            result = self._bench.operate(executable, [client.transfer_to_device(own, device), words])
            digests.append(self._digest(device, result))
            client.wait(digests[-_AHEAD])
        client.wait(digests)
        return digests

    def _exchange(self, number: int, keys: Sequence[np.ndarray], steps: list[Data]) -> Data:
        devices = self._bench.devices
        blocks = [self._inputs(device, keys[0]) for device in devices]
        steps.append(self._joined(list(map(self._digest, devices, blocks))))
        words = self._joined(blocks)
        for step, own in enumerate(keys[1:], start=1):
            shape = (self._bench.group.size * len(own),)
            placed = self._client.transfer_shards_to_device(
                dict.fromkeys(devices, own), shape, self._sharding
            )
            executable = self._shared[work_of(number).name, self._pairing(number, step) or 0]
            steps.append(self._bench.operate(executable, [placed, words]))
        return steps[-1]

    def _pairing(self, number: int, step: int) -> int | None:
        if work_of(number).kind != "ppermute" or not step:
            return None
        return (number // len(LAP) * OPERATIONS + step - 1) % len(self._senders)

    def _inputs(self, device: Device, keys: np.ndarray) -> Data:
        placed = self._client.transfer_to_device(keys, device)
        return self._client.execute(self._local[device][INPUTS], [placed])[0]

    def _digest(self, device: Device, words: Data) -> Data:
        return self._client.execute(self._local[device][DIGEST], [words])[0]

    def _joined(self, shards: Sequence[Data]) -> Data:
        rows, *rest = shards[0].shape
        return self._client.wrap_shards(shards, (self._bench.group.size * rows, *rest), self._sharding)

    def _alarmed(self, chosen: Work, steps: Sequence[Data]) -> list[Device]:
        (alarms,) = self._client.execute_replicated(self._shared[ALARMS, 0], steps)
        shards = self._client.get_shards(alarms)
        fetched = self._client.transfer_many_from_device(list(shards.values()))
        return [
            device
            for device, (of_inputs, of_results, any_wrong) in zip(shards, fetched, strict=True)
            if of_inputs or of_results or (chosen.is_collective and any_wrong)
        ]

    def _testimony(self, number: int, device: Device, steps: Sequence[Data], is_alarmed: bool) -> Testimony:
        """Fetched from the device itself, so that no link can have changed it."""
        client, own = self._client, self._bench.group.ordinals[device]
        held = client.transfer_many_from_device([client.get_shards(step)[device] for step in steps])
        pairings = (self._pairing(number, step) for step in range(len(steps)))
        senders = [None if at is None else self._senders[at].get(own) for at in pairings]
        return Testimony(own, [at.item() for at in held], senders, is_alarmed)

    def _reference(self, step: int) -> int:
        client, cpu, number = self._client, jax.local_devices(backend="cpu")[0], self._spell.first_round

        def run(name: str, *arguments: Data, chosen: Work | None = None) -> Data:
            program = programs.of_one_device(cpu, self._side, name, chosen, is_reference=True)
            return client.execute(client.compile(program), arguments)[0]

        keys, chosen = self._keys(number), work_of(number)
        words = run(INPUTS, client.transfer_to_device(keys[0], cpu))
        if step:
            words = run(chosen.name, client.transfer_to_device(keys[step], cpu), words, chosen=chosen)
        return int(client.transfer_from_device(run(DIGEST, words)).item())


def _any_of_each(hosts: list[list[bool]]) -> list[bool]:
    return [any(flags) for flags in zip(*hosts, strict=True)]
