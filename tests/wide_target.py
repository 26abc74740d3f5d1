import jax
import numpy as np

import xrt

jax.config.update("jax_enable_x64", True)


def build(mesh):
    return xrt.Sharded(
        lambda x: x + 1e-12, (np.ones(6),), jax.P("x"), jax.P("x"), lambda x: x + 1e-12, rtol=0
    )
