"""The reference of a target that no one host can hold: its one-device build, which the compiler partitions
over the pod. None of the user's collectives runs in it, since on one device they do nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.harness.bench import Bench
from xrt.runtime import shardings, unstable
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.runtime.shardings import Index
from xrt.sharded import costs, flow, noise, rounding
from xrt.sharded.bound import Bound
from xrt.sharded.call import tracing
from xrt.sharded.inlined import Inlined
from xrt.sharded.noise import Noise, Spread
from xrt.sharded.one_device import OneDevice
from xrt.sharded.outputs import Expectation
from xrt.sharded.perturbed import DIALS, perturbed
from xrt.sharded.specs import Array, axes_in, only_partitions
from xrt.sharded.tally import Tolerance
from xrt.topology.meshes import prime_factors


def _spare(axis: str) -> str:
    return f"spare {axis}"


class _Partitioned(Inlined):
    """Runs a graph that was traced for one device on a mesh with these sides.

    What an axis of the full mesh has beyond its side is a spare axis, along which devices repeat each other's
    work. So the inputs and outputs keep their places, and the mesh has no gaps, on which a TPU aborts.
    """

    def __init__(self, full: Mesh, sides: Sequence[int]) -> None:
        sizes: dict[str, int] = {}
        for (axis, size), side in zip(full.shape.items(), sides, strict=True):
            sizes |= {axis: side, _spare(axis): size // side}
        self.mesh = Mesh(full.devices.reshape(*sizes.values()), tuple(sizes))
        self.abstract_mesh = self.mesh.abstract_mesh

    def sharding(self, array: Array) -> NamedSharding:
        """Puts each shard where the full mesh has it."""
        parts = (
            [at for axis in axes_in(part) for at in (axis, _spare(axis))] for part in array.spec.partitions
        )
        return replace(array, spec=PartitionSpec(*(tuple(part) or None for part in parts))).on(self.mesh)

    def placed(self, arrays: Sequence[Any], specs: Sequence[PartitionSpec]) -> list[Any]:
        """The specs of a `shard_map` still tell the compiler the layout that the user chose."""
        return list(map(jax.lax.with_sharding_constraint, arrays, map(only_partitions, specs)))


class OtherMesh:
    """Raises UserError if the target cannot run there."""

    def __init__(self, name: str, bound: Bound, is_tpu: bool, precision: str | None) -> None:
        full, traced = bound.mesh, OneDevice(name, bound).trace(precision)
        graph = flow.opened(unstable.plain_jaxpr(traced))
        # Without a `shard_map`, the same mesh would give the very program that is checked.
        self.sides: tuple[int, ...] = full.devices.shape
        if not flow.in_shard_maps(graph):
            self.sides = tuple(side // min(prime_factors(side), default=1) for side in self.sides)
        whole = [
            item.array.dtype.kind in "iub"
            or (item.leaf.values is not None and rounding.are_whole_numbers(item.leaf.values))
            for item in bound.inputs
        ]
        self._model = rounding.model(graph, rounding.Setting(dict(full.shape), is_tpu), whole)
        self._bound, self._pairs = bound, noise.pairs_for(costs.work(graph) / math.prod(self.sides))
        meshes, arrays = _Partitioned(full, self.sides), [item.array for item in bound.inputs]
        function = perturbed(graph, self._model, meshes)

        def partitioned(*given: Any) -> list[Any]:
            inputs = [
                jax.device_put(own, jax.memory.Space.Device) if array.memory_kind else own
                for own, array in zip(given[len(DIALS) :], arrays, strict=True)
            ]
            inputs = meshes.placed(inputs, [array.spec for array in arrays])
            return meshes.placed(function(*given[: len(DIALS)], *inputs), [at.spec for at in bound.outputs])

        specs = [
            spec.update(sharding=meshes.sharding(array))
            for spec, array in zip(bound.held_specs(full), arrays, strict=True)
        ]
        places = list(map(meshes.sharding, bound.outputs))
        with tracing(meshes.mesh, precision):
            self.program = Program.from_function(partitioned, *DIALS, *specs, out_shardings=places)

    def standards(
        self,
        bench: Bench,
        inputs: Sequence[Data],
        tolerances: Sequence[Tolerance],
        has_noise: bool,
        earlier: Sequence[Expectation] = (),
    ) -> list[Expectation]:
        """For each output. Every host calls it. The `earlier` ones, if any, say what is expected."""
        client, executable, arrays = bench.client, bench.compile(self.program), self._bound.outputs
        everywhere = self.program.signature.inputs[0].sharding
        held = [shardings.local_placement(array.shape, self._bound.sharding(array)) for array in arrays]
        holders = [{part: device for device, part in own.items()} for own in held]
        keys = [(number, part) for number, own in enumerate(holders) for part in own]

        def run(*dials: Any) -> list[np.ndarray]:
            given = [client.transfer_to_device(np.asarray(dial), everywhere, compare=False) for dial in dials]
            shards = list(map(client.get_shards, client.execute_replicated(executable, [*given, *inputs])))
            return [
                client.transfer_from_device(shards[number][holders[number][part]]) for number, part in keys
            ]

        def by_output(values: Sequence[Any]) -> list[dict[Index, Any]]:
            parts: list[dict[Index, Any]] = [{} for _ in arrays]
            for (number, part), value in zip(keys, values, strict=True):
                parts[number][part] = value
            return parts

        still = [np.zeros((), dial.dtype) for dial in DIALS]
        expected = [standard.expected for standard in earlier] or by_output(run(*still))
        standards = [
            Expectation(own, None, allowed) for own, allowed in zip(expected, tolerances, strict=True)
        ]
        if not has_noise:
            return standards
        is_narrowed = [self._model.is_narrowed[number] for number, _ in keys]
        return self._with_noise(
            bench, standards, by_output(noise.measure(run, is_narrowed, self._pairs, bench.seed))
        )

    def _with_noise(
        self, bench: Bench, standards: Sequence[Expectation], spreads: Sequence[Mapping[Index, Spread]]
    ) -> list[Expectation]:
        said = [
            [asdict(Noise.of(standard.expected[part], own[part])) for part in self._bound.first_held(array)]
            for array, standard, own in zip(self._bound.outputs, standards, spreads, strict=True)
        ]
        noisy = []
        for standard, own, whole in zip(
            standards, spreads, bench.group.host_reduce(said, _added), strict=True
        ):
            deviations = {part: spread.deviations for part, spread in own.items()}
            noisy.append(
                Expectation(standard.expected, deviations, replace(standard.tolerance, noise=Noise(**whole)))
            )
        return noisy


def _added(hosts: list[Any]) -> list[Any]:
    each = ([Noise(**part) for host in output for part in host] for output in zip(*hosts, strict=True))
    return [asdict(sum(parts[1:], parts[0])) for parts in each]
