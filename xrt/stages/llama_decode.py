"""Greedy decoding of a Llama model with a KV cache, tensor-parallel over the group."""

import functools
import json
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.harness.compare import Expected, Verdict, compare
from xrt.harness.parameters import When
from xrt.harness.samples import Operation
from xrt.harness.stage import Planned
from xrt.runtime import shardings
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.stages.models import llama, source, weights
from xrt.stages.models.llama_config import PRESETS, LlamaConfig, from_hugging_face
from xrt.topology.group import Group
from xrt.wording import unknown

# The largest difference from the full prefix's logits, as a share of the largest of them.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


def _model(value: object) -> str:
    text = str(value).strip()
    if text.lower() in PRESETS:
        return text.lower()
    if not source.names_a_source(text):
        raise ValueError(
            f"{unknown('model', text, PRESETS)} Or give a folder, or a Hub name such as owner/model."
        )
    pinned = source.pin(text)
    config = _config(str(pinned))
    if pinned.is_folder:
        weights.check_checkpoint(pinned, llama.tensors(llama.Split(config, 1)))
    return str(pinned)


class LlamaDecode(Stage):
    """Llama decoding with a KV cache, tensor-parallel"""

    model: str = param(
        "tiny",
        parse=_model,
        unit="checkpoint",
        label="always",
        about=f"{', '.join(PRESETS)}, or a folder or Hub model with real weights",
    )
    batch: int = param(1, minimum=1, load="pod", about="sequences decoded together")
    prompt_tokens: int = param(
        128,
        minimum=1,
        about="length of the generated prompt",
        when=When("where there is no `prompt`", lambda stage: stage.prompt is None),
    )
    tokens: int = param(32, minimum=1, about="decode steps in each sample")
    dtype: str = param("bfloat16", choices=TOLERANCES, label="value")
    prompt: str | None = param(None, about="text to use instead of a generated prompt; needs real weights")
    expect: str | None = param(None, about="text that the completion must contain")
    ops = ("prefill", "decode")

    def settle(self) -> Self:
        config, length = _config(self.model), _prompt_length(self)
        if self.expect is not None and self.prompt is None:
            raise ValueError("`expect` needs a `prompt`")
        if self.prompt is not None and not (length and _prompt(self, 0).max() < config.vocabulary):
            raise ValueError(
                "the tokenizer gives no tokens for `prompt`, "
                f"or some beyond the model's vocabulary of {config.vocabulary}"
            )
        if length + self.tokens > config.context:
            raise ValueError(
                f"{length} prompt tokens and {self.tokens} more exceed "
                f"the model's context of {config.context}"
            )
        return self

    def refuse_changes(self) -> None:
        if self.model not in PRESETS:
            source.pin(self.model)

    def programs(self, group: Group, seed: int) -> list[Planned]:
        split = llama.Split(_config(self.model), group.size)
        tensors = llama.tensors(split) if self.model in PRESETS else {}
        generators = weights.generators(tensors, _mesh(split, group), jnp.dtype(self.dtype))
        return [Planned(program) for program in (*generators, *_programs(self, group))]

    def run(self, bench: Bench) -> None:
        decoding, client = Decoding(self, bench), bench.client
        split, (_, length) = decoding.split, decoding.prompt.shape
        bench.note(
            parameters=weights.parameter_count(llama.tensors(split)),
            attention_shards=split.mesh_shape[0],
            mlp_shards=split.ways(split.axes(split.config.mlp)),
        )
        tokens = functools.partial(Operation, work_unit="tokens", collective=True)
        step = tokens("decode", work=self.batch, repeats=self.tokens)
        for _ in bench.rounds():
            bench.time_steps(tokens("prefill", work=self.batch * length), decoding.prefill)
            cached = client.get_shards(bench.time_steps(step, decoding.decode))
            full, largest = decoding.reference()
            tolerance = TOLERANCES[self.dtype] * float(client.transfer_from_device(largest))
            held = shardings.local_placement(full.shape, full.sharding)
            for device, shard in client.get_shards(full).items():
                expected = Expected(client.transfer_from_device(shard), [start for start, _ in held[device]])
                found = client.transfer_from_device(cached[device])
                bench.judge("cached_logits", device, compare(found, expected, tolerance))
            if self.prompt is not None:
                for device, shard in client.get_shards(decoding.tokens).items():
                    bench.judge(
                        "completion",
                        device,
                        _completion(self, client.transfer_from_device(shard)[0, length:]),
                    )

    def footprint(self, group: GroupSize) -> Footprint:
        config, itemsize = _config(self.model), jnp.dtype(self.dtype).itemsize
        split, length = llama.Split(config, group.devices), _prompt_length(self) + self.tokens
        shards = [
            math.prod(tensor.shape) // math.prod(map(split.ways, tensor.spec))
            for tensor in llama.tensors(split).values()
        ]
        share = self.batch * length / split.mesh_shape[0]
        cache = 2 * config.layers * config.kv_heads * config.head_size * share
        # Of the full prefix, in float32, before and after softmax.
        scores = 2 * 4 * config.heads * length * share
        staged = 0 if self.model in PRESETS else 4 * max(shards) * group.devices_per_host
        return Footprint(per_device=round(itemsize * (sum(shards) + cache) + scores), per_host=staged)


@functools.cache
def _config(model: str) -> LlamaConfig:
    return PRESETS[model] if model in PRESETS else from_hugging_face(source.pin(model).json("config.json"))


@functools.cache
def _tokenizer(model: str) -> Any:
    if model in PRESETS:
        raise ValueError(f"`prompt` needs a tokenizer, and the preset {model} has none")
    settings = source.pin(model).json("tokenizer.json") | {"padding": None, "truncation": None}
    tokenizers = source.optional("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.
    except Exception as error:  # Older versions raise nothing narrower.
        raise ValueError(f"tokenizer.json of {model} cannot be read: {error}") from None


def _prompt(params: LlamaDecode, seed: int) -> np.ndarray:
    if params.prompt is not None:
        return np.tile(
            np.array(_tokenizer(params.model).encode(params.prompt).ids, np.int32), (params.batch, 1)
        )
    shape = (params.batch, params.prompt_tokens)
    return np.random.default_rng(seed).integers(_config(params.model).vocabulary, size=shape, dtype=np.int32)


def _prompt_length(params: LlamaDecode) -> int:
    return params.prompt_tokens if params.prompt is None else _prompt(params, 0).shape[1]


def _mesh(split: llama.Split, group: Group) -> Mesh:
    return Mesh(group.mesh.devices.reshape(split.mesh_shape), llama.AXES)


def _programs(params: LlamaDecode, group: Group) -> list[Program]:
    """Prefill, a decode step, and the reference."""
    config = _config(params.model)
    split = llama.Split(config, group.size)
    mesh = _mesh(split, group)
    specs = weights.specs(llama.tensors(split), mesh, jnp.dtype(params.dtype))
    whole, by_head, by_word = (
        NamedSharding(mesh, PartitionSpec(*spec))
        for spec in ((), (None, llama.AXES[0]), (None, split.axes(config.vocabulary)))
    )
    layout = llama.State([(by_head, by_head)] * config.layers, whole, whole), by_word  # type: ignore[arg-type, list-item]

    def program(function: Any, *arguments: Any, out: Any = layout, donate: Any = ()) -> Program:
        return Program.from_function(function, specs, *arguments, out_shardings=out, donate=donate)

    prompt = jax.ShapeDtypeStruct((params.batch, _prompt_length(params)), np.int32, sharding=whole)
    prefill = program(functools.partial(llama.prefill, config, params.tokens), prompt)
    state, _ = jax.tree.unflatten(jax.tree.structure(layout), prefill.output_specs)
    return [
        prefill,
        program(functools.partial(llama.decode_step, config), state, donate=1),
        program(functools.partial(_reference, config), state.tokens, out=[by_word, whole]),
    ]


class Decoding:
    """The model and a batch of sequences, all on the devices. No step waits for the host."""

    def __init__(self, params: LlamaDecode, bench: Bench) -> None:
        config, self._client, self._steps = _config(params.model), bench.client, params.tokens
        self.split = llama.Split(config, bench.group.size)
        mesh = _mesh(self.split, bench.group)
        origin = bench.seed if params.model in PRESETS else source.pin(params.model)
        placed = weights.place(bench.client, llama.tensors(self.split), mesh, jnp.dtype(params.dtype), origin)
        self._weights = list(placed.values())
        self._prefill, self._step, self._full = map(bench.compile, _programs(params, bench.group))
        self.prompt = bench.client.transfer_to_device(
            _prompt(params, bench.seed), self._prefill.inputs[-1].sharding, compare=False
        )
        self._state: list[Data] = []

    @property
    def tokens(self) -> Data:
        return self._state[-2]

    def prefill(self) -> Data:
        self._state = []  # Frees the last cache first.
        *self._state, self.logits = self._client.execute_replicated(
            self._prefill, [*self._weights, self.prompt]
        )
        return self.logits

    def decode(self) -> Data:
        for _ in range(self._steps):
            *self._state, self.logits = self._client.execute_replicated(
                self._step, self._weights + self._state
            )
        return self.logits

    def reference(self) -> list[Data]:
        return self._client.execute_replicated(self._full, [*self._weights, self.tokens])


def _reference(config: LlamaConfig, tensors: llama.Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also returns the largest logit, so that the tolerance does not depend on a device's shard."""
    logits = llama.full_prefix_logits(config, tensors, tokens)
    return logits, jnp.abs(logits).max()


def _completion(params: LlamaDecode, tokens: np.ndarray) -> Verdict:
    text = _tokenizer(params.model).decode(tokens.tolist())
    if params.expect is None or params.expect in text:
        return Verdict(True, detail=repr(text))
    return Verdict(False, detail=f"expected {params.expect!r} in {text!r}")
