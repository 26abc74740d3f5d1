"""Parallel steps and collectives as people write them. A seed picks the sizes, model and optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from mutations import Ops

import xrt

X = P("x")
# The dtype that arrays are kept in, and the one that products are computed in.
PRECISIONS = {"float32": ("float32",) * 2, "bfloat16": ("bfloat16",) * 2, "mixed": ("float32", "bfloat16")}
UNIT = 24  # Every mesh's sides divide it.


@dataclass
class Draw:
    mesh: Mesh
    ops: Ops
    random: np.random.Generator
    precision: str
    in_float64: bool = False  # With the same inputs.

    def __post_init__(self) -> None:
        self.act = self.pick(jnp.tanh, jax.nn.relu, jax.nn.gelu, jax.nn.silu)
        self.update = self.pick(self.gradients, self.gradients, self.adam, self.lion, self.clipped)

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def size(self, *multiples: int) -> int:
        return UNIT * self.pick(*multiples)

    def normal(self, *shape: int, scale: float = 1, mean: float = 0) -> np.ndarray:
        values = (mean + scale * self.random.standard_normal(shape)).astype(PRECISIONS[self.precision][0])
        return values.astype(np.float64) if self.in_float64 else values

    def weights(self, *shape: int) -> np.ndarray:
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def low(self, x: Any) -> Any:
        return x if self.in_float64 else x.astype(PRECISIONS[self.precision][1])

    def high(self, x: Any) -> Any:
        return x if self.in_float64 else x.astype(PRECISIONS[self.precision][0])

    def dot(self, x: Any, w: Any) -> Any:
        return self.low(x) @ self.low(w)

    def by_hand(self, body: Callable[..., Any], inputs: tuple[Any, ...], ins: Any, outs: Any) -> xrt.Sharded:
        return xrt.Sharded(self.mapped(body, ins, outs), inputs, ins, outs)

    def mapped(self, body: Callable[..., Any], ins: Any, outs: Any) -> Any:
        return jax.shard_map(body, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False)

    def gradients(self, tree: Any) -> Any:
        return tree

    def adam(self, tree: Any) -> Any:
        return jax.tree.map(lambda g: -1e-3 * g / (jnp.sqrt(g * g) + 1e-8), tree)

    def lion(self, tree: Any) -> Any:
        return jax.tree.map(lambda g: -1e-4 * jnp.sign(g), tree)

    def clipped(self, tree: Any) -> Any:
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(tree)))
        return jax.tree.map(lambda g: -0.1 * g / jnp.maximum(norm, 1e-3), tree)


def _mlp(d: Draw) -> tuple[Callable[..., Any], dict[str, np.ndarray], np.ndarray, np.ndarray]:
    batch, width, hidden, is_classifier = d.size(1, 4, 16), d.size(1, 2), d.size(2, 8), d.pick(True, False)
    params = {
        "w1": d.weights(width, hidden),
        "b1": d.normal(hidden, scale=0.1),
        "w2": d.weights(hidden, UNIT),
    }

    def loss(params: Any, x: Any, y: Any) -> Any:
        out = d.high(d.dot(d.act(d.dot(x, params["w1"]) + d.low(params["b1"])), params["w2"]))
        if is_classifier:
            return -jnp.take_along_axis(jax.nn.log_softmax(out), y[:, None], 1).mean()
        return jnp.mean((out - y) ** 2)

    targets = d.random.integers(UNIT, size=batch, dtype=np.int32) if is_classifier else d.normal(batch, UNIT)
    return loss, params, d.normal(batch, width), targets


def data_parallel(d: Draw) -> xrt.Sharded:
    (loss, *inputs), is_compressed = _mlp(d), d.pick(True, False)

    def step(params: Any, x: Any, y: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, x, y)
        gradients = d.ops.each(d.ops.pmean, jax.tree.map(d.low, gradients) if is_compressed else gradients)
        return d.ops.pmean("loss", value), d.update(jax.tree.map(d.high, gradients))

    return d.by_hand(step, tuple(inputs), (P(), X, X), P())


def accumulated(d: Draw) -> xrt.Sharded:
    loss, *inputs = _mlp(d)

    def step(params: Any, x: Any, y: Any) -> Any:
        def add(total: Any, batch: Any) -> Any:
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, *batch)), None

        batches = jax.tree.map(lambda at: at.reshape(-1, 3, *at.shape[1:]).swapaxes(0, 1), (x, y))
        total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)
        return d.update(d.ops.each(d.ops.pmean, total))

    inputs[1:] = [np.concatenate([at, at[::-1], np.roll(at, 1, -1)]) for at in inputs[1:]]
    return d.by_hand(step, tuple(inputs), (P(), X, X), P())


def fsdp(d: Draw) -> xrt.Sharded:
    loss, *inputs = _mlp(d)

    def local(shards: Any, x: Any, y: Any) -> Any:
        params = d.ops.each(lambda place, at: d.ops.all_gather(f"gather {place}", at), shards)
        value, gradients = jax.value_and_grad(loss)(params, x, y)
        own = d.ops.each(lambda place, at: d.ops.psum_scatter(place, at) / lax.axis_size("x"), gradients)
        return d.ops.pmean("loss", value), own

    def step(*inputs: Any) -> Any:
        value, gradients = d.mapped(local, X, (P(), X))(*inputs)
        return value, d.update(gradients)

    return xrt.Sharded(step, tuple(inputs), X, (P(), X))


def tensor_parallel(d: Draw) -> xrt.Sharded:
    """On a mesh of two axes, it is data parallel along the second."""
    layers, width, hidden, trains = d.pick(1, 2, 4), d.size(1, 2), d.size(2, 8), d.pick(True, True, False)
    params = {"up": d.weights(layers, width, hidden), "down": d.weights(layers, hidden, width)}
    specs = {"up": P(None, None, "x"), "down": P(None, "x")}
    rows = P("y") if "y" in d.mesh.shape else P()

    def local(params: Any, x: Any) -> Any:
        for layer in range(layers):
            normed = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
            partial = d.dot(d.act(d.dot(normed, params["up"][layer])), params["down"][layer])
            x = x + d.high(d.ops.psum(f"layer {layer}", partial))
        return x

    forward, inputs = d.mapped(local, (specs, rows), rows), (params, d.normal(d.size(1, 4), width))
    if not trains:
        return xrt.Sharded(forward, inputs, (specs, rows), rows)

    def step(params: Any, x: Any) -> Any:
        value, gradients = jax.value_and_grad(lambda at: jnp.mean(jnp.sin(forward(at, x))))(params)
        return value, d.update(gradients)

    return xrt.Sharded(step, inputs, (specs, rows), (P(), specs))


def vocabulary_parallel(d: Draw) -> xrt.Sharded:
    words, width, batch = d.size(4, 32), d.size(1, 2), d.size(2, 8)

    def local(table: Any, ids: Any, labels: Any) -> Any:
        first = d.ops.offset("offset", len(table))
        picked = d.ops.psum("embedding", d.dot(jax.nn.one_hot(ids - first, len(table)), table))
        logits = d.high(d.dot(d.act(picked), table.T))
        logits -= d.ops.pmax("largest", logits.max(-1, keepdims=True))
        total = d.ops.psum("total", jnp.exp(logits).sum(-1))
        is_label = jax.nn.one_hot(labels - first, len(table), dtype=logits.dtype)
        return jnp.log(total) - d.ops.psum("label", (logits * is_label).sum(-1))

    def step(*inputs: Any) -> Any:
        losses = d.mapped(local, (X, P(), P()), P())
        return losses(*inputs), jax.grad(lambda *given: losses(*given).mean())(*inputs)

    ids, labels = d.random.integers(words, size=(2, batch), dtype=np.int32)
    return xrt.Sharded(step, (d.normal(words, width, scale=0.3), ids, labels), (X, P(), P()), (P(), X))


def pipeline_parallel(d: Draw) -> xrt.Sharded:
    stages, width, batches, trains = d.mesh.shape["x"], d.size(1, 2), d.pick(2, 5), d.pick(True, False)

    def local(layers: Any, x: Any) -> Any:
        def layer(h: Any, w: Any) -> Any:
            return h + d.high(0.3 * d.act(d.dot(h, w))), None

        def tick(held: Any, fed: Any) -> Any:
            out, _ = lax.scan(layer, jnp.where(d.ops.offset("first stage", 1) == 0, fed, held), layers)
            return d.ops.pass_on("activations", out), out

        fed = jnp.concatenate([x, jnp.zeros((stages - 1, *x.shape[1:]), x.dtype)])
        outs = lax.scan(tick, jnp.zeros_like(x[0]), fed)[1][stages - 1 :]
        return d.ops.psum("last stage", jnp.where(lax.axis_index("x") == stages - 1, outs, 0))

    forward, inputs = (
        d.mapped(local, (X, P()), P()),
        (d.weights(UNIT, width, width), d.normal(batches, 8, width)),
    )
    if not trains:
        return xrt.Sharded(forward, inputs, (X, P()), P())
    return xrt.Sharded(
        lambda w, x: d.update(jax.grad(lambda at: jnp.mean(forward(at, x) ** 2))(w)), inputs, (X, P()), X
    )


def ring_matmul(d: Draw) -> xrt.Sharded:
    count = d.mesh.shape["x"]

    def local(a: Any, b: Any) -> Any:
        rows = len(a) // count
        first, total = d.ops.offset("offset", rows), 0
        for step in range(count):
            block = lax.dynamic_slice_in_dim(a, (first - (step + 1) * rows) % len(a), rows)
            total = d.dot(block, b) + (d.ops.pass_on("totals", total) if step else 0)
        return total

    inner, mean = d.size(2, 32), d.pick(0, 1)
    inputs = d.normal(d.size(1, 4), inner, mean=mean), d.normal(inner, d.size(1, 2), mean=mean)
    return d.by_hand(local, inputs, (P(None, "x"), X), X)


def halo_convolution(d: Draw) -> xrt.Sharded:
    reach, width = d.pick(1, 2), d.pick(1, 8)

    def local(x: Any, taps: Any) -> Any:
        before, after = d.ops.pass_on("before", x[-reach:]), d.ops.pass_on("after", x[:reach], -1)
        padded = jnp.concatenate([before, x, after])
        return d.act(sum(d.dot(padded[at : at + len(x)], tap) for at, tap in enumerate(taps)))

    return d.by_hand(
        local, (d.normal(d.size(4, 64), width), d.weights(2 * reach + 1, width, width)), (X, P()), X
    )


def ring_attention(d: Draw) -> xrt.Sharded:
    count = d.mesh.shape["x"]

    def local(q: Any, k: Any, v: Any) -> Any:
        queries, keys = (d.ops.offset(place, len(q)) + jnp.arange(len(q)) for place in ("queries", "keys"))
        largest, total, out = jnp.full((len(q), 1), -1e9, q.dtype), 0, 0
        for _ in range(count):
            scores = jnp.where(queries[:, None] >= keys, d.high(d.dot(q, k.T)) / 4, -1e9)
            new = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new), jnp.exp(largest - new)
            largest, total = new, total * decay + weights.sum(-1, keepdims=True)
            out = out * decay + d.high(d.dot(weights, v))
            k, v, keys = d.ops.pass_on("k", k), d.ops.pass_on("v", v), (keys - len(q)) % (count * len(q))
        return out / total

    length = d.size(2, 8)
    return d.by_hand(local, tuple(d.normal(length, 16) for _ in "qkv"), X, X)


def experts(d: Draw) -> xrt.Sharded:
    width = d.size(1, 2)

    def local(x: Any, router: Any, weights: Any) -> Any:
        gates = jax.nn.softmax(d.high(d.dot(x, router)))
        chosen = jax.nn.one_hot(gates.argmax(-1), UNIT, dtype=x.dtype)
        sent = d.ops.all_to_all("dispatch", d.low(jnp.einsum("te,tw->etw", chosen, x)), 0, 1)
        back = d.ops.all_to_all("combine", d.act(d.dot(sent, weights)), 1, 0)
        return jnp.einsum("te,etw->tw", chosen * gates, d.high(back)), d.ops.psum("load", chosen.sum(0))

    inputs = d.normal(d.size(2, 8), width), d.weights(width, UNIT), d.weights(UNIT, width, width)
    return d.by_hand(local, inputs, (X, P(), X), (X, P()))


def batch_norm(d: Draw) -> xrt.Sharded:
    def local(x: Any) -> Any:
        centred = x - d.ops.pmean("mean", x.mean(0))
        return d.low(centred * lax.rsqrt(d.ops.pmean("variance", (centred**2).mean(0)) + 1e-5))

    return d.by_hand(local, (d.normal(d.size(2, 16), d.pick(3, 40), mean=d.pick(0, 3)),), X, X)


def running_totals(d: Draw) -> xrt.Sharded:
    def local(x: Any) -> Any:
        x = d.low(x)
        totals = d.ops.all_gather("totals", x.sum(0, keepdims=True))
        earlier = jnp.where(jnp.arange(len(totals))[:, None] < d.ops.offset("rank", 1), totals, 0)
        return d.high(jnp.cumsum(x, 0)) + d.high(earlier.sum(0)), d.ops.psum("sum", x.sum(0))

    return d.by_hand(local, (d.normal(d.size(1, 8, 512), d.pick(1, 6), mean=d.pick(0, 0, 1)),), X, (X, P()))


def greedy_choice(d: Draw) -> xrt.Sharded:
    def local(x: Any, table: Any) -> Any:
        logits = d.dot(
            d.act(d.high(d.ops.psum("hidden", d.dot(x, table[:, : 2 * UNIT])))), table.T[: 2 * UNIT]
        )
        best = d.ops.pmax("best", logits.max(-1))
        index = d.ops.offset("offset", len(table)) + logits.argmax(-1)
        return best, lax.pmin(jnp.where(logits.max(-1) == best, index, 2**30), "x")

    words = d.size(4, 16)
    return d.by_hand(
        local, (d.normal(d.size(1, 8), words), d.weights(words, 2 * UNIT)), (P(None, "x"), X), P()
    )


def compiled_transformer(d: Draw) -> xrt.Sharded:
    """The compiler places every collective, so it has no mutations."""
    layers, width, words = d.pick(1, 3), d.size(1, 2), d.size(4)
    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    params = {name: d.weights(layers, *shape) for name, shape in shapes.items()}
    specs = {"qkv": P(None, None, "x"), "out": P(None, "x"), "up": P(None, None, "x"), "down": P(None, "x")}

    @jax.checkpoint
    def block(x: Any, w: Any) -> Any:
        q, k, v = jnp.split(d.dot(jax.nn.standardize(x), w["qkv"]), 3, -1)
        scores = jnp.where(np.tri(x.shape[1], dtype=bool), d.high(q @ k.mT) * width**-0.5, -1e9)
        x += d.high(d.dot(d.dot(jax.nn.softmax(scores), v), w["out"]))
        return x + d.high(d.dot(d.act(d.dot(jax.nn.standardize(x), w["up"])), w["down"])), None

    def loss(params: Any, table: Any, ids: Any) -> Any:
        logits = d.high(d.dot(lax.scan(block, table[ids[:, :-1]], params)[0], table.T))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1).mean()

    def step(*inputs: Any) -> Any:
        value, gradients = jax.value_and_grad(loss, (0, 1))(*inputs)
        return value, d.update(gradients)

    inputs = (
        params,
        d.normal(words, width, scale=0.3),
        d.random.integers(words, size=(UNIT, 9), dtype=np.int32),
    )
    return xrt.Sharded(step, inputs, (specs, X, P(d.mesh.axis_names[-1])), (P(), (specs, X)))


FAMILIES = (
    *(data_parallel, accumulated, fsdp, tensor_parallel, vocabulary_parallel, pipeline_parallel, ring_matmul),
    *(halo_convolution, ring_attention, experts, batch_norm, running_totals, greedy_choice),
)
