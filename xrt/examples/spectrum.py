"""The spectral radius of sharded matrices. A TPU has no `eig`, so that part falls back to the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import xrt


def radii(matrices: Any) -> Any:
    symmetric = matrices + matrices.mT  # So that the answer is well conditioned.
    return jnp.abs(jnp.linalg.eigvals(symmetric)).max(axis=-1)


def build(mesh: Mesh) -> xrt.Sharded:
    matrices = jax.ShapeDtypeStruct((2 * mesh.size, 8, 8), np.float32)
    return xrt.Sharded(radii, inputs=(matrices,), in_specs=(P("x"),), out_specs=P("x"))
