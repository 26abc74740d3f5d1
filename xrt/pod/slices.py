"""Reads the TPU slices of a cluster from its nodes' labels, and words what was wanted and found."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xrt.config import hardware, values
from xrt.config.hardware import SliceShape
from xrt.config.schema import PodConfig
from xrt.errors import InputError
from xrt.pod.nodes import POD_TYPE, SLICE_NAME, TOPOLOGY, WORKER_ID, RayNode
from xrt.wording import numbered, plural

_LISTED = 8


@dataclass(frozen=True)
class Slice:
    name: str
    shape: SliceShape
    nodes: tuple[RayNode, ...]

    @property
    def missing(self) -> list[int]:
        present = {node.worker_id for node in self.nodes}
        return [worker for worker in range(self.shape.hosts) if worker not in present]

    @property
    def busy(self) -> list[int]:
        return sorted(node.worker_id or 0 for node in self.nodes if not node.has_free({"TPU": node.tpus}))

    @property
    def tpus_due(self) -> int:
        """On each node. Some clusters count each core of a 7x chip as one TPU."""
        return max(self.shape.chips_per_host, *statistics.multimode(node.tpus for node in self.nodes))

    @property
    def short(self) -> list[RayNode]:
        """The nodes that came up without all their chips."""
        return sorted((at for at in self.nodes if at.tpus < self.tpus_due), key=lambda at: at.worker_id or 0)

    def chips_of(self, node: RayNode) -> int:
        return node.tpus * self.shape.chips_per_host // self.tpus_due

    @property
    def is_usable(self) -> bool:
        return not (self.missing or self.busy or self.short)

    def __str__(self) -> str:
        state = [f"{self.shape.hosts - len(self.missing)} of {self.shape.hosts} hosts up"]
        if self.missing:
            state.append(f"missing {numbered('worker', self.missing)}")
        if self.busy:
            state.append(f"busy: other work holds the TPUs of {numbered('worker', self.busy)}")
        due = self.shape.chips_per_host
        state += [f"worker {at.worker_id} has {self.chips_of(at)} of its {due} chips" for at in self.short]
        return f"slice '{self.name}' ({self.shape}, {', '.join(state)})"


def find_slices(nodes: Iterable[RayNode]) -> list[Slice]:
    members = defaultdict(list)
    for node in nodes:
        if shapes := _shapes(node):
            members[node.labels[SLICE_NAME], shapes].append(node)
    found = [Slice(name, _fitting(shapes, group), tuple(group)) for (name, shapes), group in members.items()]
    return sorted((at for at in found if any(node.tpus for node in at.nodes)), key=lambda item: item.name)


def _shapes(node: RayNode) -> tuple[SliceShape, ...]:
    if not {SLICE_NAME, WORKER_ID, TOPOLOGY, POD_TYPE} <= node.labels.keys():
        return ()
    try:
        accelerator = hardware.accelerator(node.labels[POD_TYPE].partition("-")[0])
        return tuple(hardware.slice_shapes(accelerator, values.topology(node.labels[TOPOLOGY])))
    except (ValueError, InputError):
        return ()  # `describe_found` reports such nodes.


def _fitting(shapes: Sequence[SliceShape], nodes: Sequence[RayNode]) -> SliceShape:
    """By the fullest node, since another may be short of a chip."""
    most = max(node.tpus for node in nodes)
    return next((shape for shape in reversed(shapes) if shape.chips_per_host >= most), shapes[0])


def choose_shape(pod: PodConfig, slices: Sequence[Slice]) -> SliceShape | None:
    """The shape to ask Ray for, or None while neither the config nor the cluster settles it."""
    seen = {
        item.shape
        for item in slices
        if pod.accelerator in (None, item.shape.accelerator) and pod.topology in (None, item.shape.topology)
    }
    if not seen:
        return pod.slice_shape()
    fitting = [shape for shape in seen if pod.hosts in (None, shape.hosts * pod.slices)]
    names = ", ".join(sorted(f"{shape} ({shape.hosts} hosts)" for shape in seen))
    if not fitting:
        raise InputError(f"pod.hosts is {pod.hosts}, but the cluster's slices are {names}; leave it out")
    if len(fitting) > 1:
        raise InputError(f"the cluster has slices of {names}; choose with pod.accelerator and pod.topology")
    return fitting[0]


def describe_wanted(pod: PodConfig, shape: SliceShape | None) -> str:
    count = plural(pod.slices, "free TPU slice")
    if shape is not None:
        return f"{count} of {shape} ({plural(shape.hosts * pod.slices, 'host')})"
    return f"{count} of {pod.accelerator or pod.topology or 'any shape'}"


def describe_found(nodes: Sequence[RayNode]) -> str:
    slices = sorted(find_slices(nodes), key=lambda item: item.is_usable)
    found = [str(item) for item in slices[:_LISTED]]
    if len(slices) > _LISTED:
        found.append(f"{len(slices) - _LISTED} more slices")
    strays = Counter(node.labels.get(POD_TYPE, "none") for node in nodes if node.tpus and not _shapes(node))
    found += [
        f"{count} TPU nodes with ray.io/tpu-* labels that are missing or unknown to xrt ({pod_type})"
        for pod_type, count in strays.items()
    ]
    return "; ".join(found) or f"no TPU among {len(nodes)} nodes (pod.kind=nodes runs on CPU nodes)"
