"""The shape of a Llama model: presets, and what a Hugging Face `config.json` says."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_REQUIRED = {"model_type": "llama", "hidden_act": "silu"}
_DERIVED = ("head_dim", "num_key_value_heads")  # Null means that they follow from the rest.
_UNSUPPORTED = ("attention_bias", "mlp_bias", "rope_interleaved", "quantization_config")


@dataclass(frozen=True)
class LlamaConfig:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int
    context: int
    tied: bool = False  # The embedding is also the output layer.
    epsilon: float = 1e-5
    rope_base: float = 10_000
    rope_scaling: tuple[float, ...] = ()  # The values that `_SCALINGS` names.

    def rope_frequencies(self) -> np.ndarray:
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if not self.rope_scaling:
            return frequencies
        factor, *band = self.rope_scaling
        kept: Any = 0
        if band:  # Llama 3 slows only the waves that turn few times in its original context.
            few, many, context = band
            kept = np.clip((context * frequencies / (2 * math.pi) - few) / (many - few), 0, 1)
        return np.asarray(frequencies * (kept + (1 - kept) / factor))


# After tiny, the shapes of SmolLM2-135M, Llama 3.2 1B and 3B, and Llama 2 7B.
PRESETS = {
    "tiny": LlamaConfig(2, 128, 8, 4, 16, 384, 1536, 2048),
    "135m": LlamaConfig(30, 576, 9, 3, 64, 1536, 49152, 8192, tied=True),
    "1b": LlamaConfig(16, 2048, 32, 8, 64, 8192, 128256, 131072, tied=True),
    "3b": LlamaConfig(28, 3072, 24, 8, 128, 8192, 128256, 131072, tied=True),
    "7b": LlamaConfig(32, 4096, 32, 32, 128, 11008, 32000, 4096),
}


def from_hugging_face(given: Mapping[str, Any]) -> LlamaConfig:
    """Refuses any variant that it would compute wrongly."""
    for key, value in _REQUIRED.items():
        if given.get(key, None if key == "model_type" else value) != value:
            raise ValueError(f"config.json has {key} {given.get(key)!r}, expected {value!r}")
    for key in _UNSUPPORTED:
        if given.get(key):
            raise ValueError(f"config.json sets {key}, which is not supported")
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    scaling = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    if not isinstance(rope, dict) or str(scaling) not in _SCALINGS:
        raise ValueError(f"config.json has the rope scaling {scaling!r}; choose from {', '.join(_SCALINGS)}")
    flat = {
        key: value for key, value in {**given, **rope}.items() if value is not None or key not in _DERIVED
    }

    def number(key: str, default: float | None = None, kind: Any = int) -> Any:
        value = flat.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < math.inf:
            raise ValueError(f"config.json needs a positive {kind.__name__} as {key}, found {value!r}")
        return value

    hidden, heads = number("hidden_size"), number("num_attention_heads")
    if heads % (kv_heads := number("num_key_value_heads", heads)):
        raise ValueError(f"config.json has {heads} heads, which its {kv_heads} key-value heads do not divide")
    if not isinstance(tied := given.get("tie_word_embeddings", False), bool):
        raise ValueError(f"config.json needs true or false as tie_word_embeddings, found {tied!r}")
    return LlamaConfig(
        layers=number("num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=number("head_dim", hidden // heads),
        mlp=number("intermediate_size"),
        vocabulary=number("vocab_size"),
        context=number("max_position_embeddings", 2048),
        tied=tied,
        epsilon=number("rms_norm_eps", 1e-6, float),
        rope_base=number("rope_theta", 10_000, float),
        rope_scaling=tuple(number(key, kind=float) for key in _SCALINGS[str(scaling)]),
    )
