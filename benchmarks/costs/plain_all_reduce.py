"""One checked all-reduce on two hosts without xrt: by a bare `script`, or by Ray Train's `trainer`."""

import os
import socket
import sys

import ray

HOSTS = 2
VARIABLES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


def all_reduce(coordinator: str, rank: int) -> None:
    import jax
    import numpy as np

    jax.distributed.initialize(coordinator, HOSTS, rank, cluster_detection_method="deactivate")
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.sharding.PartitionSpec("x")
    own = np.ones(256 * jax.local_device_count(), np.float32)
    ones = jax.make_array_from_process_local_data(jax.sharding.NamedSharding(mesh, spec), own)
    summed = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=spec, out_specs=spec))
    assert all((np.asarray(at.data) == jax.device_count()).all() for at in summed(ones).addressable_shards)
    jax.distributed.shutdown()


class Host:
    def run(self, coordinator: str, rank: int) -> None:
        all_reduce(coordinator, rank)


def script(coordinator: str) -> None:
    hosts = [ray.remote(Host).options(num_cpus=0).remote() for _ in range(HOSTS)]
    ray.get([host.run.remote(coordinator, rank) for rank, host in enumerate(hosts)])


def trainer(coordinator: str) -> None:
    import ray.train
    from ray.train.v2.jax import JaxTrainer

    # Without accelerators, the trainer leaves `jax.distributed` to its function.
    JaxTrainer(
        lambda: all_reduce(coordinator, ray.train.get_context().get_world_rank()),
        scaling_config=ray.train.ScalingConfig(num_workers=HOSTS),
    ).fit()


if __name__ == "__main__":
    os.environ.update(VARIABLES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With no CPUs, Ray starts no spare workers. The trainer's workers need one each.
    cpus = HOSTS if sys.argv[1] == "trainer" else 0
    ray.init("local", num_cpus=cpus, resources={"TPU": 0}, include_dashboard=False, object_store_memory=2**29)
    {"script": script, "trainer": trainer}[sys.argv[1]](f"127.0.0.1:{port}")
