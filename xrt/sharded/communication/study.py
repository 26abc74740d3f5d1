"""What a target would take on one mesh of a slice that is not here. It answers in a sandbox."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from xrt.config.hardware import SliceShape
from xrt.sharded import target
from xrt.sharded.bound import Bound
from xrt.sharded.communication import least_times
from xrt.sharded.communication.memory import temporary_bytes
from xrt.sharded.communication.traffic import rows_of
from xrt.topology.axes import MeshAxes
from xrt.topology.stand_ins import stand_in_group


@dataclass(frozen=True)
class Study:
    """Of one call, on one device."""

    collectives: Sequence[Mapping[str, Any]]
    warnings: Sequence[str]
    memory_bytes: Mapping[str, int]  # Inputs, outputs that reuse no input, and an estimate of temporaries.
    largest_inputs: Mapping[str, int]
    flops: float
    work: float | None
    input_shapes: Sequence[Sequence[int]]
    # These two need a slice.
    compute_seconds: float | None = None
    traffic_seconds: Mapping[str, float] = field(default_factory=dict)


class StudyServer:
    def study(self, name: str, axes: MeshAxes, shape: SliceShape | None, slices: int) -> Study:
        jax.clear_caches()  # The traces for other meshes would pile up.
        sharded = target.build(name, mesh := axes.over(jax.devices()))
        with target.naming_the_line(sharded):
            bound = Bound(sharded, mesh)
            bound.call.trace(None)  # Or the outputs would be learnt from another trace.
            (found, partitioned), (inputs, outputs) = bound.surveyed(), bound.device_bytes(as_held=False)
        memory = {
            "inputs": sum(inputs),
            "outputs": outputs,
            "temporaries": temporary_bytes(partitioned.module),
        }
        largest = dict(
            Counter(dict(zip((at.name for at in bound.leaves), inputs, strict=True))).most_common(2)
        )
        known = (
            found.warnings,
            memory,
            largest,
            found.flops,
            sharded.work,
            [at.array.shape for at in bound.inputs],
        )
        if shape is None:
            return Study(rows_of(found.transfers, np.arange(mesh.size), None), *known)
        group = stand_in_group(shape, slices)
        numbers = np.array([device.id for device in axes.grid(group).flat])
        return Study(
            rows_of(found.transfers, numbers, group.wiring),
            *known,
            least_times.compute_seconds(found.flops, shape.generation),
            least_times.traffic_seconds(found.transfers, numbers, group.wiring, shape.generation),
        )
