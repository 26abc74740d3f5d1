"""An Adam step of a decoder with 6.7 billion parameters, for `xrt explain`. The sizes are Llama 2 7B's.

Weights are sharded over `data` (FSDP) and over `model` (tensor parallelism).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import xrt

VOCABULARY, WIDTH, HIDDEN, HEADS, LAYERS = 32_000, 4096, 11_008, 32, 32
BATCH, LENGTH = 256, 2048
IN, OUT = P(None, "data", "model"), P(None, "model", "data")
LAYER = {
    **dict.fromkeys(["query", "key", "value"], ((WIDTH, WIDTH), IN)),
    **dict.fromkeys(["gate", "up"], ((WIDTH, HIDDEN), IN)),
    "out": ((WIDTH, WIDTH), OUT),
    "down": ((HIDDEN, WIDTH), OUT),
}


def normed(x: Any) -> Any:
    return (x * jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True))).astype(x.dtype)


def layer(x: Any, weights: Any) -> tuple[Any, None]:
    x = jax.lax.with_sharding_constraint(x, P("data"))
    heads = ((normed(x) @ weights[at]).reshape(*x.shape[:2], HEADS, -1) for at in ("query", "key", "value"))
    x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ weights["out"]
    x += (jax.nn.silu(normed(x) @ weights["gate"]) * (normed(x) @ weights["up"])) @ weights["down"]
    return jax.lax.with_sharding_constraint(x, P("data")), None


def loss(weights: Any, tokens: Any) -> Any:
    weights = jax.tree.map(lambda at: at.astype(jnp.bfloat16), weights)
    x, _ = jax.lax.scan(jax.checkpoint(layer), weights["embed"][tokens[:, :-1]], weights["layers"])
    logits = jax.nn.log_softmax((normed(x) @ weights["unembed"].T).astype(jnp.float32))
    return -(logits * jax.nn.one_hot(tokens[:, 1:], VOCABULARY)).sum(-1).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1, 2))
def step(weights: Any, mean: Any, square: Any, tokens: Any) -> Any:
    value, gradients = jax.value_and_grad(loss)(weights, tokens)
    mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, mean, gradients)
    square = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new**2, square, gradients)
    weights = jax.tree.map(lambda w, m, v: w - 1e-4 * m / (jnp.sqrt(v) + 1e-8), weights, mean, square)
    return weights, mean, square, value


def build(mesh: Mesh) -> xrt.Sharded:
    def array(shape: tuple[int, ...], spec: P) -> xrt.Generated:
        return xrt.Generated(shape, jnp.float32, high=0.02, sharding=jax.NamedSharding(mesh, spec))

    table = array((VOCABULARY, WIDTH), P("model", "data"))
    layers = {name: array((LAYERS, *shape), spec) for name, (shape, spec) in LAYER.items()}
    weights = {"embed": table, "layers": layers, "unembed": table}
    tokens = xrt.Generated((BATCH, LENGTH + 1), jnp.int32, high=VOCABULARY, sharding=P("data"))
    layout = jax.tree.map(lambda at: at.sharding, weights)
    return xrt.Sharded(step, (weights, weights, weights, tokens), out_specs=(layout, layout, layout, P()))
