"""A data-parallel training step of ResNet-50."""

import functools
from collections import Counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.harness.compare import Expected, compare, holding
from xrt.harness.patterns import random_bits
from xrt.harness.samples import Operation
from xrt.harness.stage import Planned
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.stages.models import resnet, source, weights
from xrt.topology.group import AXIS, Group

_DTYPES = ("float32", "bfloat16")
# The allowed difference from one device in float32, as a share of the largest value.
_TOLERANCE = 1e-3
# How far bfloat16 strays depends on the weights, so it is measured, and this multiple of it allowed.
_ROUNDING_MARGIN = 3
_GENERATED = "generated"
# The devices' batches repeat once they hold this many images. Repeats change neither the batch statistics
# nor the mean loss, so one device can give the reference for a pod of any size.
_DISTINCT_IMAGES = 256
_REFERENCE_BYTES_PER_PIXEL = 256  # A forward pass in float32.
_ACTIVATIONS_PER_PIXEL = 350  # Values kept for the backward pass, as the TPU compiler plans them.


def _weights(value: object) -> str:
    if str(value).lower() == _GENERATED:
        return _GENERATED
    pinned = source.pin(str(value))
    if pinned.is_folder:
        weights.check_checkpoint(pinned, resnet.tensors())
    return str(pinned)


class Resnet50(Stage):
    """A training step of ResNet-50, over all devices"""

    batch: int = param(8, minimum=1, load="device", about="images for each device")
    image_size: int = param(224, minimum=32, about="height and width of an image")
    dtype: str = param("bfloat16", choices=_DTYPES, label="value")
    weights: str = param(
        _GENERATED,
        parse=_weights,
        unit="checkpoint",
        about="generated, or a folder or Hub model with torchvision's tensor names",
    )
    ops = ("train_step",)

    def programs(self, group: Group, seed: int) -> list[Planned]:
        return list(map(Planned, _programs(self, group, seed)))

    def run(self, bench: Bench) -> None:
        training = Training(self, bench)
        bench.note(parameters=weights.parameter_count(resnet.tensors()))
        reference = training.on_one_device()
        images, history = self.batch * bench.group.size, []
        step = Operation("train_step", work=images, work_unit="images", collective=True)
        for round_number, _ in enumerate(bench.rounds()):
            losses = bench.client.get_shards(bench.time_steps(step, training.step))
            if round_number == 0:
                _verify_first_step(self, bench, training, *reference)
            for device, shard in losses.items():
                loss = float(bench.client.transfer_from_device(shard))
                verdict = holding(np.isfinite(loss), f"the loss is {loss} at step {round_number}")
                bench.judge("finite", device, verdict)
            history.append(loss)
        bench.note(first_loss=history[0], last_loss=history[-1])
        _verify_weights(bench, training)

    def footprint(self, group: GroupSize) -> Footprint:
        model, pixels = 4 * weights.parameter_count(resnet.tensors()), self.image_size**2
        activations = _ACTIVATIONS_PER_PIXEL * self.batch * pixels * jnp.dtype(self.dtype).itemsize
        reference = _REFERENCE_BYTES_PER_PIXEL * _distinct(self.batch, group.devices) * pixels
        return Footprint(per_device=3 * model + activations, per_host=2 * model + reference)

    def refuse_changes(self) -> None:
        if self.weights != _GENERATED:
            source.pin(self.weights)


def _distinct(batch: int, devices: int) -> int:
    fitting = range(1, max(1, _DISTINCT_IMAGES // batch) + 1)
    return batch * max(count for count in fitting if devices % count == 0)


def _batch(params: Resnet50, seed: int, distinct: int, count: int) -> tuple[jax.Array, jax.Array]:
    size, (pixels, classes) = params.image_size, weights.salts(seed + 1, 2)
    images = weights.noise((count, size, size, 3), pixels, distinct).astype(params.dtype)
    return images, random_bits((count,), classes, distinct) % resnet.CLASSES


def _checksums(*tensors: jax.Array) -> Any:
    words = jnp.stack([lax.bitcast_convert_type(tensor, jnp.uint32).sum() for tensor in tensors])
    is_finite = jnp.stack([jnp.isfinite(tensor).all() for tensor in tensors]).all()
    return lax.all_gather(jnp.stack([words.sum(), is_finite.astype(jnp.uint32)]), AXIS)


class Programs(NamedTuple):
    batch: Program
    step: Program
    checksums: Program


def _programs(params: Resnet50, group: Group, seed: int) -> Programs:
    whole, rows = group.sharding(()), group.sharding((AXIS,))
    specs = weights.specs(dict(sorted(resnet.tensors().items())), group.mesh, np.float32)
    making = functools.partial(
        _batch, params, seed, _distinct(params.batch, group.size), params.batch * group.size
    )
    batch = Program.from_function(making, out_shardings=rows)
    step = Program.from_function(
        resnet.train_step,
        *(specs, specs, *batch.output_specs),
        out_shardings=[*[whole] * (2 * len(specs) + 1), rows],
        donate=(0, 1),
    )
    gather = jax.shard_map(
        _checksums, mesh=group.mesh, in_specs=whole.spec, out_specs=whole.spec, check_vma=False
    )
    return Programs(batch, step, Program.from_function(gather, *specs.values(), out_shardings=whole))


class Training:
    """The model, its optimiser and one batch, all on the devices."""

    def __init__(self, params: Resnet50, bench: Bench) -> None:
        self._params, self._bench, self._client = params, bench, bench.client
        group = bench.group
        origin = bench.seed if params.weights == _GENERATED else source.pin(params.weights)
        self.weights = weights.place(bench.client, resnet.tensors(), group.mesh, np.float32, origin)
        self._velocity = [
            bench.client.transfer_to_device(
                np.zeros(data.shape, data.dtype), group.sharding(()), compare=False
            )
            for data in self.weights.values()
        ]
        self.distinct = _distinct(params.batch, group.size)
        self.programs = _programs(params, group, bench.seed)
        self._examples = bench.client.execute_replicated(bench.client.compile(self.programs.batch), [])
        self._step = bench.compile(self.programs.step)

    def step(self) -> Data:
        """Returns the loss, without waiting."""
        arguments = [*self.weights.values(), *self._velocity, *self._examples]
        *state, self.loss, self.logits = self._client.execute_replicated(self._step, arguments)
        self.weights = dict(zip(self.weights, state, strict=False))
        self._velocity = state[len(self.weights) :]
        return self.loss

    def on_one_device(self) -> list[np.ndarray]:
        """The next loss and logits in float32, and the error that the dtype causes in the logits.

        They come from this host's CPU, which compiles them in seconds where a TPU's compiler takes minutes.
        """

        def reference(tensors: resnet.Weights) -> tuple[jax.Array, ...]:
            images, labels = _batch(self._params, self._bench.seed, self.distinct, self.distinct)
            loss, logits = resnet.evaluate(tensors, images.astype(jnp.float32), labels)
            rounded = logits if images.dtype == jnp.float32 else resnet.logits(tensors, images)
            return loss, logits, jnp.abs(rounded - logits).max()

        client, cpu = self._client, jax.local_devices(backend="cpu")[0]
        local = {
            name: client.transfer_to_device(client.transfer_from_device(data), cpu)
            for name, data in self.weights.items()
        }
        program = Program.from_function(reference, {name: data.spec for name, data in local.items()})
        outputs = client.execute(client.compile(program), list(local.values()))
        return [client.transfer_from_device(output) for output in outputs]


def _verify_first_step(
    params: Resnet50,
    bench: Bench,
    training: Training,
    loss: np.ndarray,
    logits: np.ndarray,
    rounding: np.ndarray,
) -> None:
    """An untrained network's loss is near ln 1000 whatever goes wrong, so the logits are compared too."""
    client, slack = bench.client, _ROUNDING_MARGIN * float(rounding)
    losses, scores = client.get_shards(training.loss), client.get_shards(training.logits)
    for device, rank in bench.group.local_ranks.items():
        start = rank * params.batch
        own = logits[start % training.distinct :][: params.batch]
        for check, shard, expected, tolerance in [
            ("first_loss", losses[device], Expected(loss), _TOLERANCE * abs(loss)),
            ("first_logits", scores[device], Expected(own, [start, 0]), _TOLERANCE * np.abs(logits).max()),
        ]:
            bench.judge(
                check, device, compare(client.transfer_from_device(shard), expected, float(tolerance) + slack)
            )


def _verify_weights(bench: Bench, training: Training) -> None:
    """Every device applied the same summed gradients, so all must hold the same bits.

    A NaN need not reach the loss, since a maximum may drop it.
    """
    group, client, held = bench.group, bench.client, list(training.weights.values())
    (gathered,) = client.execute_replicated(bench.compile(training.programs.checksums), held)
    sums, finite = client.transfer_from_device(gathered).T.tolist()
    counts = Counter(sums)
    for device, rank in group.local_ranks.items():
        agreeing = counts[sums[rank]]
        outvoted = f"its weights equal those of only {agreeing} of {group.size} devices"
        bench.judge("replicas", device, holding(2 * agreeing > group.size, outvoted))
        bench.judge(
            "finite", device, holding(finite[rank], "some weights are not finite after the last step")
        )
