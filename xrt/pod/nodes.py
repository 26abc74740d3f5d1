"""A survey of the Ray cluster's live nodes."""

from dataclasses import dataclass

import ray

from xrt.pod import unstable

SLICE_NAME = "ray.io/tpu-slice-name"
WORKER_ID = "ray.io/tpu-worker-id"
TOPOLOGY = "ray.io/tpu-topology"
POD_TYPE = "ray.io/tpu-pod-type"


@dataclass(frozen=True)
class RayNode:
    node_id: str
    hostname: str
    address: str
    labels: dict[str, str]
    resources: dict[str, float]
    free: dict[str, float]

    @property
    def tpus(self) -> int:
        return int(self.resources.get("TPU", 0))

    @property
    def slice_name(self) -> str | None:
        return self.labels.get(SLICE_NAME)

    @property
    def worker_id(self) -> int | None:
        return int(self.labels[WORKER_ID]) if WORKER_ID in self.labels else None

    def has_free(self, bundle: dict[str, float]) -> bool:
        return all(self.free.get(name, 0) >= amount for name, amount in bundle.items())


def live_nodes() -> list[RayNode]:
    free = unstable.free_resources()
    return [
        RayNode(
            node["NodeID"],
            node["NodeManagerHostname"],
            node["NodeManagerAddress"],
            node["Labels"],
            node["Resources"],
            # A node that has only just joined has not yet reported what is free.
            free.get(node["NodeID"], node["Resources"]),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
