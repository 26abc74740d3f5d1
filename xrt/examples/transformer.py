"""A Flax transformer with AdamW, dropout, bfloat16 and donation, on a `data` by `model` mesh.

All but `build` is ordinary training code, which knows nothing of xrt. It needs Flax and Optax.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import xrt

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, DROPOUT = 128, 16, 32, 4, 1, 0.1


def dense(features: int, *axes: str | None) -> nn.Dense:
    kernel = nn.with_partitioning(nn.initializers.lecun_normal(), axes)
    return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, kernel_init=kernel)


class Transformer(nn.Module):
    """Takes one sequence."""

    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        x = nn.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16)(tokens)
        for _ in range(LAYERS):
            heads = dense(3 * WIDTH, None, "model")(nn.RMSNorm()(x)).reshape(LENGTH, HEADS, -1)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=-1), is_causal=True)
            x += nn.Dropout(DROPOUT, deterministic=False)(dense(WIDTH, "model", None)(mixed.reshape(x.shape)))
            hidden = nn.gelu(dense(4 * WIDTH, None, "model")(nn.RMSNorm()(x)))
            x += nn.Dropout(DROPOUT, deterministic=False)(dense(WIDTH, "model", None)(hidden))
        return dense(VOCABULARY, None, "model")(x).astype(jnp.float32)


def create_state(key: Any) -> Any:
    model = Transformer()
    params = model.init(key, jnp.zeros(LENGTH, jnp.int32))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-2))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: Any, tokens: Any, key: Any) -> Any:
    def loss(params: Any, row: Any, key: Any) -> Any:
        logits = state.apply_fn({"params": params}, row[:-1], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, row[1:]).mean()

    @jax.shard_map(in_specs=(P(), P("data"), P("data")), out_specs=P(), axis_names={"data"}, check_vma=False)
    def gradients(params: Any, rows: Any, keys: Any) -> Any:
        value, grads = jax.value_and_grad(lambda at: jax.vmap(loss, (None, 0, 0))(at, rows, keys).mean())(
            params
        )
        embedding = jax.lax.pmean(grads.pop("Embed_0"), "data")
        return jax.lax.pmean(value, "data"), {"Embed_0": embedding, **jax.lax.pmean(grads, "data")}

    value, grads = gradients(state.params, tokens, jax.random.split(key, len(tokens)))
    return state.apply_gradients(grads=grads), value


def build(mesh: Mesh) -> xrt.Sharded:
    layout = nn.get_partition_spec(jax.eval_shape(create_state, jax.random.key(0)))
    tokens = xrt.Generated((4 * mesh.size, LENGTH + 1), jnp.int32, high=VOCABULARY)
    return xrt.Sharded(
        train_step,
        inputs=(xrt.Init(create_state), tokens, jax.random.key(1)),
        in_specs=(layout, P("data"), P()),
        out_specs=(layout, P()),
    )
