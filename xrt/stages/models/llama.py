"""The Llama architecture (Touvron et al., 2023), with a KV cache. Its tensors have Hugging Face's names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from xrt.harness.patterns import precision_for
from xrt.stages.models.llama_config import LlamaConfig
from xrt.stages.models.weights import Tensor

AXES = ("heads", "rest")
_EMBEDDING, _HEAD, _FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"

Weights = Mapping[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values: batch, KV head, position, size.


class State(NamedTuple):
    cache: Cache
    tokens: jax.Array  # Batch by position, with room for those to come.
    position: jax.Array  # Of the newest token, which is not in the cache yet.


@dataclass(frozen=True)
class Split:
    """Tensor parallelism on a mesh of `AXES`. A head stays whole, so attention may split less far."""

    config: LlamaConfig
    devices: int

    @property
    def mesh_shape(self) -> tuple[int, int]:
        heads = math.gcd(self.config.kv_heads, self.devices)
        return heads, self.devices // heads

    def axes(self, size: int) -> tuple[str, ...] | None:
        """The axes that split a dimension the most ways."""
        choices = [axes for axes in (AXES, AXES[:1], AXES[1:]) if size % self.ways(axes) == 0]
        return max(choices, key=self.ways, default=None)

    def ways(self, axes: tuple[str, ...] | None) -> int:
        return math.prod(self.mesh_shape[AXES.index(axis)] for axis in axes or ())


def tensors(split: Split) -> dict[str, Tensor]:
    config, heads = split.config, AXES[:1]
    hidden, mlp = config.hidden, split.axes(config.mlp)

    def linear(outputs: int, inputs: int, *spec: Any) -> Tensor:
        return Tensor((outputs, inputs), 0, inputs**-0.5, spec)

    norm, table = Tensor((hidden,), 1), linear(config.vocabulary, hidden, split.axes(config.vocabulary))
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    layer = {
        "input_layernorm": norm,
        "self_attn.q_proj": linear(queries, hidden, heads),
        "self_attn.k_proj": linear(keys, hidden, heads),
        "self_attn.v_proj": linear(keys, hidden, heads),
        "self_attn.o_proj": linear(hidden, queries, None, heads),
        "post_attention_layernorm": norm,
        "mlp.gate_proj": linear(config.mlp, hidden, mlp),
        "mlp.up_proj": linear(config.mlp, hidden, mlp),
        "mlp.down_proj": linear(hidden, config.mlp, None, mlp),
    }
    made = {f"model.layers.{at}.{name}.weight": layer[name] for at in range(config.layers) for name in layer}
    return {**made, _EMBEDDING: table, _FINAL_NORM: norm, **({} if config.tied else {_HEAD: table})}


def prefill(config: LlamaConfig, room: int, weights: Weights, prompt: jax.Array) -> tuple[State, jax.Array]:
    """Reads the prompt and chooses one token, leaving room for as many decode steps."""
    scores, cache = _forward(config, weights, prompt, 0, None)
    spare = [(0, 0), (0, 0), (0, room), (0, 0)]
    cache = [(jnp.pad(keys, spare), jnp.pad(values, spare)) for keys, values in cache]
    tokens = jnp.pad(prompt, [(0, 0), (0, room + 1)])
    return _chosen(scores, cache, tokens, jnp.int32(prompt.shape[1])), scores


def decode_step(config: LlamaConfig, weights: Weights, state: State) -> tuple[State, jax.Array]:
    newest = lax.dynamic_slice_in_dim(state.tokens, state.position, 1, axis=1)
    scores, cache = _forward(config, weights, newest, state.position, state.cache)
    return _chosen(scores, cache, state.tokens, state.position + 1), scores


def full_prefix_logits(config: LlamaConfig, weights: Weights, tokens: jax.Array) -> jax.Array:
    """The scores for the last token, from all before it and with no cache."""
    return _forward(config, weights, tokens[:, :-1], 0, None)[0]


def _chosen(scores: jax.Array, cache: Cache, tokens: jax.Array, position: jax.Array) -> State:
    best = scores.argmax(axis=-1).astype(tokens.dtype)[:, None]
    return State(cache, lax.dynamic_update_slice_in_dim(tokens, best, position, axis=1), position)


def _forward(
    config: LlamaConfig, weights: Weights, tokens: jax.Array, start: Any, cache: Cache | None
) -> tuple[jax.Array, Cache]:
    """The scores for the token after these, which begin at position `start`."""
    x, positions, updated = weights[_EMBEDDING][tokens], start + jnp.arange(tokens.shape[1]), []
    for at in range(config.layers):
        own = _of_layer(weights, at)
        normed = _normed(config, x, own["input_layernorm"])
        attended, remembered = _attention(config, own, normed, positions, cache[at] if cache else None)
        updated.append(remembered)
        x += attended
        normed = _normed(config, x, own["post_attention_layernorm"])
        gated = jax.nn.silu(_linear(normed, own["mlp.gate_proj"])) * _linear(normed, own["mlp.up_proj"])
        x += _linear(gated, own["mlp.down_proj"])
    last = _normed(config, x[:, -1], weights[_FINAL_NORM])
    return _product("bi,oi->bo", last, weights[_EMBEDDING if config.tied else _HEAD]), updated


def _of_layer(weights: Weights, at: int) -> Weights:
    prefix = f"model.layers.{at}."
    return {
        name.removeprefix(prefix).removesuffix(".weight"): tensor
        for name, tensor in weights.items()
        if name.startswith(prefix)
    }


def _attention(
    config: LlamaConfig,
    own: Weights,
    x: jax.Array,
    positions: jax.Array,
    past: tuple[jax.Array, jax.Array] | None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    def heads(name: str) -> jax.Array:
        """Batch, KV head, query head within it, position, size."""
        projected = _linear(x, own[f"self_attn.{name}_proj"])
        return jnp.moveaxis(projected.reshape(*x.shape[:2], config.kv_heads, -1, config.head_size), 1, 3)

    queries, keys = (_rotated(config, heads(name), positions) for name in "qk")
    keys, values = keys[:, :, 0], heads("v")[:, :, 0]
    if past is not None:
        keys = lax.dynamic_update_slice_in_dim(past[0], keys, positions[0], axis=2)
        values = lax.dynamic_update_slice_in_dim(past[1], values, positions[0], axis=2)
    scores = _product("bhgqd,bhkd->bhgqk", queries, keys) / math.sqrt(config.head_size)
    is_visible = jnp.arange(keys.shape[2]) <= positions[:, None]
    shares = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf)).astype(x.dtype)
    mixed = _product("bhgqk,bhkd->bqhgd", shares, values).astype(x.dtype)
    return _linear(mixed.reshape(*x.shape[:2], -1), own["self_attn.o_proj"]), (keys, values)


def _rotated(config: LlamaConfig, x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None] * config.rope_frequencies().astype(jnp.float32)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _normed(config: LlamaConfig, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + config.epsilon)).astype(
        x.dtype
    ) * scale


def _linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return _product("bti,oi->bto", x, weight).astype(x.dtype)


def _product(subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
    precision = precision_for(first.dtype)
    return jnp.einsum(subscripts, first, second, precision=precision, preferred_element_type=jnp.float32)
