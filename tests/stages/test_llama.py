import json
import sys
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from benches import Corrupting, counters, failed_devices, group, measure, typed
from safetensors.numpy import save_file

import xrt
from xrt.harness.bench import Bench
from xrt.stages.llama_decode import Decoding
from xrt.stages.models import llama, source, weights
from xrt.stages.models.llama_config import PRESETS, from_hugging_face

SMALL = {"prompt_tokens": 5, "tokens": 3, "batch": 2, "dtype": "float32", "runs": 1, "warmup": 0}
CONFIG = {
    **{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 20},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 32, "max_position_embeddings": 16},
    **{"rms_norm_eps": 0.01, "rope_theta": 50.0},
}
WORDS = {f"w{number}": number for number in range(32)}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": WORDS, "unk_token": "w0"},
}


def write_model(folder, files=1, **changes):
    """A checkpoint as Hugging Face lays one out. Returns its tensors."""
    shapes = llama.tensors(llama.Split(from_hugging_face(CONFIG), 1))
    random = np.random.default_rng(0)
    stored = {
        name: random.normal(size=item.shape, scale=0.4).astype(jnp.bfloat16) for name, item in shapes.items()
    }
    homes = {
        name: f"part-{at % files}.safetensors" if files > 1 else "model.safetensors"
        for at, name in enumerate(stored)
    }
    for file in set(homes.values()):
        save_file({name: stored[name] for name in stored if homes[name] == file}, folder / file)
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return {name: tensor.astype(np.float64) for name, tensor in stored.items()}


def by_hand(stored, tokens):
    """The next token's logits, a position and a head at a time."""

    def normed(x, name):
        return x / np.sqrt(np.mean(x**2) + 0.01) * stored[f"{name}.weight"]

    def heads(x, name, position=0):
        each = (stored[f"{name}_proj.weight"] @ x).reshape(-1, 4)
        turned = (each[:, :2] + 1j * each[:, 2:]) * np.exp(1j * position * np.array([1, 50**-0.5]))
        return np.hstack([turned.real, turned.imag])

    states = list(stored["model.embed_tokens.weight"][tokens])
    for layer in ("model.layers.0", "model.layers.1"):
        keys, values = [], []
        for at, x in enumerate(states):
            seen = normed(x, f"{layer}.input_layernorm")
            keys.append(heads(seen, f"{layer}.self_attn.k", at))
            values.append(heads(seen, f"{layer}.self_attn.v"))
            mixed = []
            for head, query in enumerate(heads(seen, f"{layer}.self_attn.q", at)):
                shares = np.exp(np.array(keys)[:, head // 3] @ query / 2)
                mixed.extend(shares / shares.sum() @ np.array(values)[:, head // 3])
            x = x + stored[f"{layer}.self_attn.o_proj.weight"] @ mixed
            seen = normed(x, f"{layer}.post_attention_layernorm")
            gate, up = (stored[f"{layer}.mlp.{name}_proj.weight"] @ seen for name in ("gate", "up"))
            states[at] = x + stored[f"{layer}.mlp.down_proj.weight"] @ (gate / (1 + np.exp(-gate)) * up)
    return stored["lm_head.weight"] @ normed(states[-1], "model.norm")


def decoding_on(order, **params):
    client = xrt.get_client()
    return client.transfer_from_device, Decoding(
        typed("llama_decode", **params), Bench(client, group(order), 0, {})
    )


@pytest.mark.parametrize(("order", "files"), [((0,), 1), ((3, 1, 0), 1), ((2, 0, 3, 1), 3)])
def test_every_cached_step_matches_a_model_written_by_hand(tmp_path, order, files):
    stored = write_model(tmp_path, files)
    fetch, decoding = decoding_on(order, model=tmp_path, **SMALL | {"tokens": 4})
    decoding._steps = 1
    logits = [fetch(decoding.prefill()), *(fetch(decoding.decode()) for _ in range(4))]
    for row, tokens in enumerate(fetch(decoding.tokens)):
        for step, found in enumerate(logits):
            expected = by_hand(stored, tokens[: 5 + step])
            np.testing.assert_allclose(found[row], expected, atol=1e-4)
            assert tokens[5 + step] == expected.argmax()


def test_generated_weights_are_the_same_on_any_mesh():
    (fetch, alone), (_, split) = (decoding_on(order, **SMALL) for order in [(0,), (2, 0, 3, 1)])
    logits = fetch(alone.prefill())
    assert 0.5 < logits.std() < 2
    np.testing.assert_allclose(fetch(split.prefill()), logits, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_decoding_makes_no_copy_and_no_compile(dtype):
    measured = measure("llama_decode", **SMALL | {"dtype": dtype, "runs": 2})
    counted = counters(measured)
    assert failed_devices(measured) == []
    assert {name: counted[name] for name in counted if name.startswith("timed_") and counted[name]} == {
        "timed_executions": 2 * (1 + 3)
    }
    assert (counted["attention_shards"], counted["mlp_shards"]) == (4, 4)
    assert {(row["op"], row["work"], row["repeats"]) for row in measured.timings} == {
        ("prefill", 10, 1),
        ("decode", 2, 3),
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cache_that_forgets_fails_the_case(monkeypatch, dtype):
    def forgetful(config, tensors, state, real=llama.decode_step):
        return real(
            config, tensors, state._replace(cache=[(keys, 0 * values) for keys, values in state.cache])
        )

    monkeypatch.setattr(llama, "decode_step", forgetful)
    assert failed_devices(measure("llama_decode", **SMALL | {"dtype": dtype})) == [0, 1, 2, 3]


def test_a_wrong_logit_names_its_device():
    assert failed_devices(measure("llama_decode", Corrupting(fetch=1), **SMALL)) == [1]


def test_a_prompt_is_completed_and_the_completion_checked(tmp_path):
    stored, tokens = write_model(tmp_path), [3, 9]
    for _ in range(4):
        tokens.append(by_hand(stored, tokens).argmax())
    text = " ".join(f"w{token}" for token in tokens[2:])
    for expect, failing in [(text, []), ("Paris", [0, 1, 2, 3])]:
        measured = measure(
            "llama_decode", model=tmp_path, prompt="w3 w9", expect=expect, **SMALL | {"prompt_tokens": None}
        )
        assert failed_devices(measured, "completion") == failing
        assert all(text in row["detail"] for row in measured.checks if row["check"] == "completion")


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("135m", 134_515_008), ("1b", 1_235_814_400), ("3b", 3_212_749_824), ("7b", 6_738_415_616)],
)
def test_presets_have_the_sizes_of_the_published_models(preset, parameters):
    assert weights.parameter_count(llama.tensors(llama.Split(PRESETS[preset], 1))) == parameters


def test_rope_scaling_worked_by_hand():
    plain = from_hugging_face(CONFIG | {"head_dim": 6, "rope_theta": 1000})
    np.testing.assert_allclose(plain.rope_frequencies(), [1, 0.1, 0.01])
    linear = from_hugging_face(CONFIG | {"rope_scaling": {"type": "linear", "factor": 4}})
    np.testing.assert_allclose(linear.rope_frequencies(), [1 / 4, 50**-0.5 / 4])
    # These waves turn 20, 2 and 0.2 times in the original context: kept, a third of the way, and slowed.
    band = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 40 * np.pi}
    rope = {"rope_type": "llama3", "rope_theta": 1000, "factor": 8, **band}
    third = from_hugging_face(CONFIG | {"head_dim": 6, "rope_parameters": rope})
    np.testing.assert_allclose(third.rope_frequencies(), [1, 0.1 * (1 / 3 + 2 / 3 / 8), 0.01 / 8])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2', expected 'llama'"),
        ({"attention_bias": True}, "sets attention_bias"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope scaling 'yarn'"),
        ({"hidden_size": None}, "needs a positive int as hidden_size"),
        ({"rms_norm_eps": None, "head_dim": None}, "needs a positive float as rms_norm_eps"),
        ({"num_key_value_heads": 4}, "6 heads, which its 4"),
        ({"num_hidden_layers": 3}, "has no tensor called model.layers.2"),
        ({"num_hidden_layers": 1}, "has more layers than"),
        (
            {"intermediate_size": 24},
            r"gate_proj.weight of .* is BF16\[20, 24\], expected floats of shape \[24, 24\]",
        ),
    ],
)
def test_models_that_are_refused_when_planned(tmp_path, changes, message):
    write_model(tmp_path, **changes)
    with pytest.raises(xrt.InputError, match=f"stages.llama_decode.model: .*{message}"):
        typed("llama_decode", model=tmp_path, **SMALL)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json of .* is not JSON"),
        ("model.safetensors", None, "has neither model.safetensors nor"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "is not a safetensors file"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json of .* cannot be read"),
    ],
)
def test_files_that_are_missing_or_damaged(tmp_path, file, contents, message):
    write_model(tmp_path)
    (tmp_path / file).unlink()
    if contents:
        (tmp_path / file).write_text(contents)
    with pytest.raises(xrt.InputError, match=message):
        typed("llama_decode", model=tmp_path, prompt="w1", **SMALL | {"prompt_tokens": None})


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model": "7"}, "unknown model '7'. Did you mean '7b'"),
        ({"model": "/no/such/folder"}, "neither a folder here nor a Hub name"),
        ({"prompt": "Hello"}, "the preset tiny has none"),
        ({"prompt": 42}, "expected text, found 42"),
        ({"expect": "Paris"}, "`expect` needs a `prompt`"),
        (
            {"prompt_tokens": 2040, "tokens": [8, 9]},
            "2040 prompt tokens and 9 more exceed the model's context of 2048",
        ),
    ],
)
def test_parameters_that_are_refused(params, message):
    with pytest.raises(xrt.InputError, match=message):
        typed("llama_decode", **params)


def test_a_case_follows_the_files_and_a_host_with_others_refuses(tmp_path):
    write_model(tmp_path)
    pinned = typed("llama_decode", model=tmp_path, **SMALL).model
    write_model(tmp_path, rope_theta=60)
    assert typed("llama_decode", model=tmp_path, **SMALL).model != pinned
    with pytest.raises(ValueError, match="have the digest"):
        source.pin(pinned)


def test_one_changed_byte_of_large_weights_is_seen(tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(contents := bytearray(2**24))
    params = replace(typed("llama_decode"), model=str(source.pin(str(tmp_path))))
    contents[2**17] = 1
    weights.write_bytes(contents)
    assert str(source.pin(str(tmp_path))) != params.model
    with pytest.raises(ValueError, match=f"the files in {tmp_path} have the digest"):
        params.refuse_changes()


def test_without_the_models_extra(tmp_path, monkeypatch):
    write_model(tmp_path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(xrt.InputError, match=r"pip install 'xrt-pod\[models\]'"):
        typed("llama_decode", model=tmp_path, **SMALL)


@pytest.mark.hub
@pytest.mark.parametrize("client", ["pjrt", "ifrt"])
def test_smollm2_knows_the_capital_of_france(client):
    asked = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "prompt": "The capital of France is",
        "expect": "Paris",
    }
    measured = measure("llama_decode", xrt.get_client(client), **SMALL, **asked)
    assert failed_devices(measured) == []
    assert all(row["detail"].startswith("' Paris") for row in measured.checks if row["check"] == "completion")
