import math

import jax
import numpy as np
import pytest
from benches import counters, failed_devices, group, measure, typed
from safetensors.numpy import save_file

import xrt
from xrt.harness.bench import Bench
from xrt.runtime.ifrt import IfrtClient
from xrt.runtime.pjrt import PjrtClient
from xrt.stages import resnet50
from xrt.stages.models import resnet, weights

SMALL = {"batch": 2, "image_size": 32, "dtype": "float32", "runs": 2, "warmup": 0}


@pytest.fixture
def one_block(monkeypatch):
    """The whole network takes long to compile. test_clients.py runs it."""
    monkeypatch.setattr(resnet, "DEPTHS", (1,))


def test_it_is_resnet_50():
    """Both figures are those that torchvision publishes for its resnet50."""
    tensors = resnet.tensors()
    assert (weights.parameter_count(tensors), len(tensors)) == (25_557_032, 161)
    specs = {name: jax.ShapeDtypeStruct(tensor.shape, np.float32) for name, tensor in tensors.items()}
    traced = jax.make_jaxpr(resnet.logits)(specs, jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32))
    multiply_adds = sum(
        equation.outvars[0].aval.size * math.prod(equation.invars[1].aval.shape[:-1])
        for equation in traced.eqns
        if equation.primitive.name in ("conv_general_dilated", "dot_general")
    )
    assert round(multiply_adds / 1e9, 3) == 4.089


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_learns_with_no_copy_and_no_compile(one_block, dtype):
    measured = measure("resnet50", **SMALL | {"dtype": dtype, "runs": 4})
    counted = counters(measured)
    assert failed_devices(measured) == []
    assert counted["last_loss"] < counted["first_loss"]
    timed = {name: amount for name, amount in counted.items() if name.startswith("timed_") and amount}
    assert timed == {"timed_executions": 4}
    assert {(row["work"], row["work_unit"], row["group_size"]) for row in measured.timings} == {
        (8, "images", 4)
    }


def test_both_clients_agree_on_a_pod_so_large_that_its_batches_repeat(one_block, monkeypatch):
    monkeypatch.setattr(resnet50, "_DISTINCT_IMAGES", 6)
    pjrt, ifrt = (measure("resnet50", client, **SMALL) for client in (PjrtClient(), IfrtClient()))
    assert (failed_devices(pjrt), pjrt.checks) == ([], ifrt.checks)
    differing = {name for name, amount in counters(pjrt).items() if amount != counters(ifrt)[name]}
    assert all(name.endswith(("_seconds", "_page_faults")) for name in differing)


@pytest.mark.parametrize(
    ("position", "step", "check", "devices"),
    [
        (-2, 0, "first_logits", [0, 1, 2, 3]),
        (-1, 0, "first_loss", [0, 1, 2, 3]),
        (0, 1, "replicas", [1]),
        (-2, 1, "finite", [0, 1, 2, 3]),
    ],
)
def test_each_check_can_fail(one_block, position, step, check, devices):
    class Spoiling(PjrtClient):
        """Changes the first row of one argument of one step, on the device whose ordinal is 1."""

        steps = 0

        def execute_replicated(self, executable, arguments, into=None):
            if executable.signature.donated:
                if self.steps == step:
                    data = arguments[position]
                    parts = {
                        at: self.transfer_from_device(part) for at, part in self.get_shards(data).items()
                    }
                    row = parts[jax.devices()[0]][:1]
                    row[...] = np.nan if check == "finite" else row[..., ::-1] if row.ndim > 1 else row + 1
                    arguments[position] = self.transfer_shards_to_device(parts, data.shape, data.sharding)
                self.steps += 1
            return super().execute_replicated(executable, arguments, into)

    assert failed_devices(measure("resnet50", Spoiling(), **SMALL), check) == devices


def test_a_checkpoint_is_read_in_torchs_layout(one_block, tmp_path):
    random = np.random.default_rng(0)
    stored = {
        name: random.normal(size=tensor.as_stored(tensor.shape)).astype(np.float16)
        for name, tensor in resnet.tensors().items()
    }
    assert (stored["conv1.weight"].shape, stored["fc.weight"].shape) == ((64, 3, 7, 7), (1000, 256))
    save_file(stored, tmp_path / "model.safetensors")
    bench = Bench(client := xrt.get_client(), group((0,)), 0, {})
    loaded = resnet50.Training(typed("resnet50", weights=tmp_path, **SMALL), bench).weights
    assert (
        client.transfer_from_device(loaded["conv1.weight"])[1, 2, 0, 5] == stored["conv1.weight"][5, 0, 1, 2]
    )
    np.testing.assert_array_equal(client.transfer_from_device(loaded["fc.weight"]), stored["fc.weight"].T)


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_trained_weights_from_the_hub(dtype):
    measured = measure(
        "resnet50", **SMALL | {"weights": "timm/resnet50.a1_in1k", "dtype": dtype, "image_size": 96}
    )
    assert failed_devices(measured) == []
