"""ResNet-50 v1.5 (He et al., 2015) in training mode. Its tensors have torchvision's names."""

import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from xrt.harness.patterns import precision_for
from xrt.stages.models.weights import Tensor

CLASSES = 1000
DEPTHS = (3, 4, 6, 3)
_STEM, _EXPANSION = 64, 4
_LEARNING_RATE, _MOMENTUM = 0.001, 0.9
# A small last scale in each block keeps rounding errors from growing through an untrained network.
_BRANCH_SCALE = 0.1

Weights = Mapping[str, jax.Array]


def _blocks() -> Iterator[tuple[str, int, int]]:
    """Each bottleneck's name, width and stride."""
    for stage, depth in enumerate(DEPTHS):
        for block in range(depth):
            yield f"layer{stage + 1}.{block}.", _STEM * 2**stage, 2 if stage and not block else 1


def tensors() -> dict[str, Tensor]:
    made = {}

    def add(conv: str, norm: str, size: int, inputs: int, outputs: int, scale: float = 1.0) -> None:
        deviation = math.sqrt(2 / (size * size * inputs))
        made[f"{conv}.weight"] = Tensor((size, size, inputs, outputs), 0, deviation, stored_axes=(3, 2, 0, 1))
        made[f"{norm}.weight"], made[f"{norm}.bias"] = Tensor((outputs,), scale), Tensor((outputs,))

    add("conv1", "bn1", 7, 3, channels := _STEM)
    for block, width, _ in _blocks():
        add(f"{block}conv1", f"{block}bn1", 1, channels, width)
        add(f"{block}conv2", f"{block}bn2", 3, width, width)
        add(f"{block}conv3", f"{block}bn3", 1, width, _EXPANSION * width, _BRANCH_SCALE)
        if channels != _EXPANSION * width:
            add(f"{block}downsample.0", f"{block}downsample.1", 1, channels, _EXPANSION * width)
        channels = _EXPANSION * width
    made["fc.weight"] = Tensor((channels, CLASSES), 0, channels**-0.5, stored_axes=(1, 0))
    made["fc.bias"] = Tensor((CLASSES,))
    return made


def logits(weights: Weights, images: jax.Array) -> jax.Array:
    """Convolutions run in the images' dtype. Batch statistics are over the whole batch, on all devices."""

    precision = precision_for(images.dtype)

    def layer(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = weights[f"{conv}.weight"].astype(x.dtype)
        padding = [(kernel.shape[0] // 2,) * 2] * 2
        y = lax.conv_general_dilated(
            x,
            kernel,
            (stride, stride),
            padding,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=precision,
        ).astype(jnp.float32)
        y = jax.nn.standardize(y, axis=(0, 1, 2), epsilon=1e-5)
        return (y * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]).astype(x.dtype)

    x = jax.nn.relu(layer(images, "conv1", "bn1", 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for block, _, stride in _blocks():
        branch = jax.nn.relu(layer(x, f"{block}conv1", f"{block}bn1"))
        branch = jax.nn.relu(layer(branch, f"{block}conv2", f"{block}bn2", stride))
        if f"{block}downsample.0.weight" in weights:
            x = layer(x, f"{block}downsample.0", f"{block}downsample.1", stride)
        x = jax.nn.relu(x + layer(branch, f"{block}conv3", f"{block}bn3"))
    features = x.astype(jnp.float32).mean(axis=(1, 2))
    return (
        jnp.matmul(features, weights["fc.weight"], precision=precision_for(jnp.float32)) + weights["fc.bias"]
    )


def evaluate(weights: Weights, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean cross-entropy, and the logits."""
    scores = logits(weights, images)
    return -(jax.nn.log_softmax(scores) * jax.nn.one_hot(labels, CLASSES)).sum(axis=1).mean(), scores


def train_step(
    weights: Weights, velocity: Weights, images: jax.Array, labels: jax.Array
) -> tuple[Weights, Weights, jax.Array, jax.Array]:
    """One step of SGD with momentum. The loss and logits are from before it."""
    (loss, scores), gradients = jax.value_and_grad(evaluate, has_aux=True)(weights, images, labels)
    velocity = {name: _MOMENTUM * velocity[name] + gradients[name] for name in weights}
    return {name: weights[name] - _LEARNING_RATE * velocity[name] for name in weights}, velocity, loss, scores
