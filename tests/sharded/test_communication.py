"""The collectives of a partitioned program, against the textbook's formulas."""

import functools
import inspect
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import steps
from jax import lax
from jax.sharding import PartitionSpec as P
from support import column

import xrt
from xrt.config.hardware import slice_shapes
from xrt.sharded.bound import Bound
from xrt.sharded.communication import hlo, least_times
from xrt.sharded.communication.memory import temporary_bytes
from xrt.sharded.communication.survey import Transfer
from xrt.sharded.communication.traffic import rows_of, why_beyond
from xrt.topology.axes import MeshAxes
from xrt.topology.stand_ins import stand_in_group

pytestmark = pytest.mark.lengthy

BATCH, WIDTH, HIDDEN, LAYERS = 8192, 32, 128, 3
WEIGHTS, ACTIVATIONS = 2 * WIDTH * HIDDEN * 2, BATCH * WIDTH * 2  # The bytes of one layer, in bfloat16.
SQUARE = jax.ShapeDtypeStruct((16, 16), np.float32)


def bound(mesh, target):
    mesh = MeshAxes.of(mesh).over(jax.devices())
    return Bound(target(mesh), mesh)


def surveyed(mesh, target):
    return bound(mesh, target).surveyed()[0]


def totals(found):
    summed = Counter()
    for at in found.transfers:
        summed[at.op, *at.axes] += at.bytes * at.count
    return summed


def layers(mesh, up, down, rows, is_scanned=False, dtype=jnp.bfloat16):
    """The gradients of the weights and of the input."""

    def layer(x, weights):
        x = lax.with_sharding_constraint(x, rows)
        return lax.with_sharding_constraint(jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]), rows), None

    def model(weights, x):
        if is_scanned:
            return lax.scan(jax.checkpoint(layer), x, weights)[0]
        return functools.reduce(lambda x, own: layer(x, own)[0], weights, x)

    def fn(weights, x, cotangent):
        return jax.vjp(model, weights, x)[1](cotangent)

    stack = (LAYERS,) * is_scanned
    weights = tuple(jax.ShapeDtypeStruct((*stack, *at), dtype) for at in ((WIDTH, HIDDEN), (HIDDEN, WIDTH)))
    layout = tuple(P(*[None] * is_scanned, *spec) for spec in (up, down))
    weights, layout = (weights, layout) if is_scanned else ([weights] * LAYERS, [layout] * LAYERS)
    x = jax.ShapeDtypeStruct((BATCH, WIDTH), dtype)
    return xrt.Sharded(fn, (weights, x, x), (layout, rows, rows), (layout, rows))


DATA_PARALLEL = {"up": P(), "down": P(), "rows": P("data")}
FSDP = {"up": P("data"), "down": P(None, "data"), "rows": P("data")}
TENSOR_PARALLEL = {"up": P(None, "model"), "down": P("model"), "rows": P()}
BOTH = {"up": P("data", "model"), "down": P("model", "data"), "rows": P("data")}


@pytest.mark.parametrize(
    ("mesh", "layout", "a_layer"),
    [
        ("data=4", DATA_PARALLEL, {("all_reduce", "data"): WEIGHTS}),
        ("data=4", DATA_PARALLEL | {"is_scanned": True}, {("all_reduce", "data"): WEIGHTS}),
        # The backward pass keeps what the forward pass gathered, unless the layer is rematerialised.
        ("data=4", FSDP, {("all_gather", "data"): WEIGHTS, ("reduce_scatter", "data"): WEIGHTS}),
        (
            "data=4",
            FSDP | {"is_scanned": True},
            {("all_gather", "data"): 2 * WEIGHTS, ("reduce_scatter", "data"): WEIGHTS},
        ),
        ("model=4", TENSOR_PARALLEL, {("all_reduce", "model"): 2 * ACTIVATIONS}),
        (
            "data=2,model=2",
            BOTH,
            {
                ("all_gather", "data"): WEIGHTS // 2,
                ("reduce_scatter", "data"): WEIGHTS // 2,
                ("all_reduce", "model"): 2 * ACTIVATIONS // 2,
            },
        ),
    ],
)
def test_the_bytes_are_the_textbooks(mesh, layout, a_layer):
    found = surveyed(mesh, functools.partial(layers, **layout))
    assert totals(found) == {key: LAYERS * size for key, size in a_layer.items()}
    assert {(at.dtype, at.origin) for at in found.transfers} == {("bfloat16", "compiler")}
    passes = 8 if layout.get("is_scanned") else 6
    assert found.flops == passes * BATCH * LAYERS * 2 * WIDTH * HIDDEN / 4


def by_hand(body, out=P("data", "model")):  # noqa: B008
    def target(mesh):
        fn = jax.shard_map(body, in_specs=P("data", "model"), out_specs=out, check_vma=False)
        return xrt.Sharded(fn, (SQUARE,))

    return surveyed("data=2,model=2", target)


@pytest.mark.parametrize(
    ("body", "op", "axes", "size"),
    [
        (lambda x: lax.psum(x, ("data", "model")), "all_reduce", ("data", "model"), 256),
        (lambda x: lax.all_gather(x, "model", tiled=True), "all_gather", ("model",), 512),
        (lambda x: lax.psum_scatter(x, "data", tiled=True), "reduce_scatter", ("data",), 256),
        (
            lambda x: lax.all_to_all(x.astype(jnp.int4), "model", 0, 1, tiled=True),
            "all_to_all",
            ("model",),
            32,
        ),
        (lambda x: lax.ppermute(x.astype(jnp.int8), "data", [(0, 1)]), "ppermute", ("data",), 64),
    ],
)
def test_a_collective_of_the_users_has_their_line(body, op, axes, size):
    (found,) = by_hand(body).transfers
    assert (found.op, found.axes, found.bytes, found.count, found.origin) == (op, axes, size, 1, "user")
    assert found.source.endswith(f"test_communication.py:{body.__code__.co_firstlineno}")


def test_the_sum_that_a_gradient_brings_is_not_the_users():
    def target(mesh):
        loss = jax.shard_map(lambda w, x: lax.psum((x @ w).sum(), "x"), in_specs=(P(), P("x")), out_specs=P())
        return xrt.Sharded(jax.value_and_grad(loss), (SQUARE, SQUARE))

    assert {(at.bytes, at.origin) for at in surveyed("4", target).transfers} == {
        (4, "user"),
        (1024, "autodiff"),
    }


def test_a_sum_is_scattered_only_if_its_own_members_share_it_out():
    def summed_into(spec):
        target = xrt.Sharded(
            lambda x: lax.with_sharding_constraint(x.sum(0), P()), (SQUARE,), P("data"), spec
        )
        return [
            at.op for at in surveyed("data=2,model=2", lambda mesh: target).transfers if "reduce" in at.op
        ]

    assert (summed_into(P("data")), summed_into(P("model"))) == (["reduce_scatter"], ["all_reduce"])


def summed(x, *_):
    return lax.psum(x, "data")


def counting(first, end, step):
    def body(x):
        return lax.while_loop(lambda at: at[0] < end, lambda at: (at[0] + step, summed(at[1])), (first, x))[1]

    return body


@pytest.mark.parametrize(
    ("body", "count", "at_most"),
    [
        (
            lambda x: lax.fori_loop(0, 5, lambda _, x: lax.fori_loop(2, 9, lambda _, x: summed(x), x), x),
            35,
            35,
        ),
        (counting(3, 10, 2), 4, 4),
        (lambda x: counting(lax.rem(-7, 8), 2, 1)(x), 9, 9),
        (
            lambda x: lax.while_loop(lambda at: at[0] >= 1, lambda at: (at[0] - 2, summed(at[1])), (7, x))[1],
            4,
            4,
        ),
        (lambda x: counting(0, x.sum().astype(int), 1)(x), None, None),
        (lambda x: counting(lax.axis_index("model"), 9, 1)(x), None, None),
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, summed, x), None, None),
        (lambda x: lax.fori_loop(0, 5, lambda at, x: lax.cond(at == 2, summed, jnp.sin, x), x), None, 5),
    ],
)
def test_loops_are_multiplied_out_or_unknown(body, count, at_most):
    (found,) = by_hand(body).transfers
    assert (found.count, found.at_most) == (count, at_most)
    if at_most:
        assert (why_beyond([found], 256 * at_most), bool(why_beyond([found], 256 * at_most - 1))) == (
            None,
            True,
        )
    else:
        assert "cannot be checked against its communication_limit" in why_beyond([found], 2**40)


def test_a_weight_that_is_gathered_by_mistake_is_named_and_fails_the_limit():
    within, beyond = (
        xrt.verify(steps.gathers_its_weights, **steps.GRID, communication_limit=at) for at in (388, 387)
    )
    lines, first = inspect.getsourcelines(steps.gathers_its_weights)
    line = first + next(at for at, text in enumerate(lines) if "constraint(" in text)
    assert (within.passed, beyond.passed, column(beyond.findings, "kind")) == (True, False, ["communication"])
    assert f"384 B: the all_gather of input 0 over model at tests/steps.py:{line}" in str(beyond)
    assert f"all_gather* at steps.py:{line}" in str(within)
    assert "The compiler gathers input 0 on every call." in str(within)
    assert xrt.verify(steps.shardings_of_the_inputs, **steps.GRID, communication_limit=0)


@pytest.mark.parametrize(
    ("fn", "array"),
    [
        (lambda x: x, "input 0"),
        (lambda x: lax.with_sharding_constraint(x * 2, P(("data", "model"))), r"an array at \S+ion.py:\d+"),
    ],
)
def test_an_involuntary_rematerialisation_is_a_finding_that_does_not_fail(fn, array):
    cube = jax.ShapeDtypeStruct((4, 4, 4), np.float32)
    target = xrt.Sharded(fn, (cube,), P(("data", "model")), P(None, None, "data"))
    found = xrt.verify(lambda mesh: target, **steps.GRID)
    assert (found.passed, column(found.findings, "kind")) == (True, ["rematerialization"])
    assert re.search(rf"to reshard {array}, XLA gathers all its shards of f32\[1,4,4\]", str(found)), found


@pytest.mark.parametrize(
    ("written", "groups"),
    [
        ("{{0,2},{1,3}}", [[0, 2], [1, 3]]),
        ("{}", [[0, 1, 2, 3]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2] {'b','a'}", [[0, 2, 1, 3]]),
        ("mesh['a'=4] {'a':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=(3,2,1,0) {'b'}", [[3, 2], [1, 0]]),
    ],
)
def test_each_way_that_xla_writes_groups(written, groups):
    instruction = hlo.Instruction(
        "all-gather", "f32[4]", [], "", f", replica_groups={written}, dimensions={{0}}"
    )
    assert hlo.groups_of(instruction, 4).tolist() == groups


def test_memory_is_in_the_users_own_dtypes_and_only_a_donation_that_fits_is_reused():
    fn = jax.jit(lambda q, x, y: (q, x + 1, y[:4]), donate_argnums=(1, 2))
    found = bound(
        "4", lambda mesh: xrt.Sharded(fn, (SQUARE.update(dtype=jnp.int4), SQUARE, SQUARE), P("x"), P("x"))
    )
    assert found.device_bytes(as_held=False) == ([32, 256, 256], 32 + 64)


def test_the_flops_of_experts_on_one_device():
    def target(mesh):
        experts, sizes = jax.ShapeDtypeStruct((4, 16, 8), np.float32), np.full(4, 4, np.int32)
        return xrt.Sharded(
            jax.value_and_grad(lambda *at: lax.ragged_dot(*at).sum(), (0, 1)), (SQUARE, experts, sizes)
        )

    assert surveyed("1", target).flops == 3 * 2 * 16 * 16 * 8


@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_estimate_of_temporaries_is_near_the_cpu_compilers_plan(is_scanned):
    found = bound("data=4", functools.partial(layers, **FSDP, is_scanned=is_scanned, dtype=np.float32))
    planned = found.as_written.lowered.compile().memory_analysis().temp_size_in_bytes
    assert 0.5 < temporary_bytes(found.partitioned.module) / planned < 2


@pytest.mark.parametrize(
    ("topology", "slices", "mesh", "axis", "fabric", "gb_per_second"),
    [
        ("16x16", 1, "data=16,model=16", "model", "ICI", 2 * 90 / (2 * 15 / 16)),  # One ring, both ways.
        ("16x16", 1, "data=256", "data", "ICI", 4 * 90 / (2 * 255 / 256)),
        ("8x8", 1, "data=8,model=8", "data", "ICI", 90 / (2 * 7 / 8)),  # Its ends are not joined.
        ("4x4", 2, "data=16,model=2", "model", "DCN", 12.5 / (2 * 1 / 2)),
        ("4x4", 2, "data=16,model=2", "data", "ICI", 2 * 90 / (2 * 15 / 16)),
    ],
)
def test_the_least_time_of_an_all_reduce(topology, slices, mesh, axis, fabric, gb_per_second):
    (shape,), axes = slice_shapes("v6e", topology), MeshAxes.of(mesh, None, "model" if slices > 1 else None)
    group, places = stand_in_group(shape, slices), np.arange(axes.devices).reshape(axes.sizes)
    groups = np.moveaxis(places, axes.names.index(axis), -1).reshape(-1, axes.shape[axis])
    transfers = [Transfer("all_reduce", (axis,), 10**9, "float32", 3, 3, "user", None, None, None, groups)]
    numbers = np.array([device.id for device in axes.grid(group).flat])
    assert rows_of(transfers, numbers, group.wiring)[0]["fabric"] == fabric
    seconds = least_times.traffic_seconds(transfers, numbers, group.wiring, shape.generation)
    assert seconds == {axis: pytest.approx(3 / gb_per_second)}
