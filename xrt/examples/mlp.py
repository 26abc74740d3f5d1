"""A training step of a two-layer network, with the batch and the weights both sharded (FSDP)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import xrt

FEATURES, RATE = 64, 0.5


def loss(weights: dict[str, Any], batch: Any) -> Any:
    return jnp.mean((jnp.tanh(batch @ weights["up"]) @ weights["down"] - batch) ** 2)


def step(weights: dict[str, Any], batch: Any) -> Any:
    value, gradients = jax.value_and_grad(loss)(weights, batch)
    return value, jax.tree.map(lambda gradient: -RATE * gradient, gradients)


def build(mesh: Mesh) -> xrt.Sharded:
    examples, hidden = 16 * mesh.size, int(np.lcm(128, mesh.size))
    random = np.random.default_rng(0)  # Seeded, since every host must make the same weights.
    weights = {
        "up": random.normal(0, FEATURES**-0.5, (FEATURES, hidden)).astype(np.float32),
        "down": random.normal(0, hidden**-0.5, (hidden, FEATURES)).astype(np.float32),
    }
    batch = jax.ShapeDtypeStruct((examples, FEATURES), np.float32)  # Each host generates its own rows.
    layout = {"up": P(None, "x"), "down": P("x", None)}
    return xrt.Sharded(
        step,
        inputs=(weights, batch),
        in_specs=(layout, P("x")),
        out_specs=(P(), layout),
        work=examples,
        work_unit="examples",
    )
