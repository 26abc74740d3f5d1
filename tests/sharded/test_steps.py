"""Training steps as people write them, judged by `xrt.verify`."""

import dataclasses
import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import steps
from in_process import has_passed, judge
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import RIGHT, W, X
from support import ROOT, column, documented

import xrt
from xrt.harness.arrays import all_of
from xrt.sharded import checker
from xrt.sharded.inputs.generated import bounds_for, generated

pytestmark = [pytest.mark.lengthy, pytest.mark.filterwarnings("ignore:Some donated buffers")]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"steps.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


def off_by_the_mesh(target, mesh):
    """Doubles one float input, except on one device."""
    sharded = target(mesh)

    def fn(*inputs):
        return sharded.fn(*inputs[:-1], inputs[-1] * min(2, mesh.size))

    return xrt.Sharded(fn, sharded.inputs, sharded.in_specs, sharded.out_specs)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_step_passes(name):
    found = xrt.verify(getattr(steps, name), **RIGHT[name])
    assert (found.passed, found.findings.num_rows) == (True, 0), found
    assert set(column(found.outputs, "passed")) == {True}
    assert str(found).startswith(f"PASSED: steps:{name} on 4 cpu devices")


@pytest.mark.parametrize("name", ["explicit_axes", "unreduced_output", "host_memory", "int4", "optax_state"])
def test_it_would_not_pass_if_it_were_wrong(name):
    assert not xrt.verify(functools.partial(off_by_the_mesh, getattr(steps, name)), **RIGHT[name])


@pytest.mark.parametrize("name", ["explicit_axes", "unreduced_by_hand", "host_memory", "optax_state"])
def test_its_reference_can_run_on_the_pod(name):
    found = xrt.verify(getattr(steps, name), **RIGHT[name], reference_limit=1)
    assert found, found
    assert "partitioned by the compiler" in column(found.outputs, "reference")[0]


def test_what_an_nnx_step_changes_in_place_is_compared():
    found = xrt.verify(steps.nnx_with_a_psum)
    wrong = {row["leaf"] for row in found.outputs.to_pylist() if not row["passed"]}
    assert wrong == {f"updated input 0.0.layers.0.{name}.value" for name in ("bias", "kernel")}
    assert "bias.value: 4 times the reference, the size of axis x" in str(found)


def test_the_same_key_on_every_shard_is_caught_at_its_line():
    found = xrt.verify(steps.same_key_on_every_shard)
    line = line_of(steps.dropout, "bernoulli")
    assert (found.passed, f"{line}, from the same key on every shard along x" in str(found)) == (False, True)


def test_dropout_by_shard_with_no_reference_is_told_to_give_one():
    said = str(xrt.verify(functools.partial(steps.dropout_by_shard, has_reference=False)))
    assert ("a `reference` that draws them shard by shard" in said, "same key" in said) == (True, False)


def test_a_donated_input_is_used_up_and_every_run_starts_from_a_fresh_one(monkeypatch):
    placed, place = [], checker.Checker.place
    monkeypatch.setattr(checker.Checker, "place", lambda *at: placed.append(data := place(*at)) or data)
    measured = judge(steps.shardings_of_the_jit, mesh="data=2,model=2", runs=3)
    assert has_passed(measured)
    states = [data.state for data in placed if data.shape == W.shape]
    assert states == ["donated"] * 5  # For the check, at the user's precision, and for three runs.
    assert [data.state for data in placed if data.shape == X.shape] == ["live"]
    assert {row["name"]: row["value"] for row in measured.metrics}["timed_transfers_in"] == 0


def test_an_init_follows_the_seed_and_is_sharded_from_the_start():
    seen = []

    def target(mesh):
        def init(key):
            values = jax.random.normal(key, (8, 4))
            jax.debug.inspect_array_sharding(values, callback=seen.append)
            return values

        return xrt.Sharded(jnp.subtract, (xrt.Init(init), xrt.Init(init)), P("x"))

    prints = [column(xrt.verify(target, seed=seed).outputs, "fingerprint") for seed in (0, 0, 1)]
    assert prints[0] == prints[1] != prints[2]
    assert any(prints[0][0]), "two Inits got one key"
    assert {sharding.shard_shape((8, 4)) for sharding in seen} == {(2, 4)}


def test_prints_reach_the_user_and_the_noise_adds_none(capfd):
    assert xrt.verify(steps.calls_back_in_a_shard_map, client="ifrt")
    jax.effects_barrier()
    printed = re.findall(r"shard (\d) of (\d)", capfd.readouterr().out)
    assert sorted(printed) == sorted([("0", "1"), *2 * [(str(shard), "4") for shard in range(4)]])


@pytest.mark.parametrize(
    ("dtype", "low", "high", "least", "greatest"),
    [
        (np.int32, -3, 4, -3, 3),
        (np.uint8, 250, 256, 250, 255),
        (np.int8, None, 2, 0, 1),
        (jnp.int4, None, None, -8, 7),
        (jnp.bfloat16, 1.001, 1.03125, 1.0078125, 1.0234375),
        (np.float16, -1, -0.999, -1, -0.9990234375),
    ],
)
def test_a_range_includes_low_and_not_high(dtype, low, high, least, greatest):
    held = np.dtype(np.int8 if dtype is jnp.int4 else dtype)
    whole, part = (
        generated((4096,), held, box, 0, 0, bounds_for(np.dtype(dtype), low, high))
        for box in (all_of((4096,)), ((7, 19),))
    )
    assert (float(whole.min()), float(whole.max())) == (least, greatest)
    assert part.tolist() == whole[7:19].tolist()


def backwards(mesh):
    return NamedSharding(Mesh(mesh.devices[::-1], ("x",)), P("x"))


@pytest.mark.parametrize(
    ("inputs", "in_specs", "expected"),
    [
        ((X,), None, "no input has a sharding"),
        ((X,), backwards, "or in another order"),
        ((X,), P(unreduced={"x"}), "needs explicit axes"),
        ((X,), P("data"), r"has no axis 'data'.*\{data: -1\}"),
        ((xrt.Generated((4,), np.int8, high=200),), P(), "int8 does not hold all values from 0 up to 200"),
        ((xrt.Generated((4,), np.int32, low=3, high=3),), P(), "has no value from 3 up to"),
        ((xrt.Generated((4,), bool, low=0),), P(), "for integers and real floats"),
        ((xrt.Generated((4.5,), np.int32),), P(), "input 0 cannot be generated"),
        ((xrt.Init(lambda: 1),), P(), "takes a function of one argument, the key"),
    ],
)
def test_a_mistake_in_the_sharded_names_its_line(inputs, in_specs, expected):
    def target(mesh):
        return xrt.Sharded(jnp.sum, inputs, in_specs(mesh) if callable(in_specs) else in_specs)

    line = target.__code__.co_firstlineno + 1
    with pytest.raises(xrt.InputError, match=rf"(?s){expected}.*made at \S*test_steps.py:{line}\."):
        xrt.verify(target)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"mesh": {"data": 4, "model": 2}},
            r'needs 8 devices, and this process has 4.*"jax_num_cpu_devices", 8',
        ),
        ({"mesh": {"data": -1, "model": 3}}, "data=-1,model=3 does not match the 4 devices"),
        ({"mesh": {"data": [2, 4]}}, "takes one mesh"),
        ({"axis_types": {"data": "explicit"}}, "axis_types names an unknown axis 'data'"),
        ({"comunication_limit": 1}, "Did you mean 'communication_limit'"),
    ],
)
def test_verify_refuses_bad_parameters(options, expected):
    with pytest.raises(xrt.InputError, match=expected):
        xrt.verify(steps.static_arguments, **options)


def test_verify_takes_some_of_the_devices_and_leaves_the_callers_mesh_alone():
    with jax.set_mesh(own := jax.make_mesh((4,), ("own",))):
        found = xrt.verify("steps:static_arguments", mesh=2)
        assert jax.sharding.get_mesh() == own
    assert str(found).startswith("PASSED: steps:static_arguments on 2 cpu devices")


def test_the_manuals_examples_do_what_it_says():
    page = (ROOT / "docs" / "training-steps.md").read_text()
    first, dropout = re.findall(r"(?s)```python\n(.*?)```", page)
    exec(first, scope := {})
    assert scope["verdict"].outputs.num_rows == 4
    exec(dropout, scope)
    assert xrt.verify(scope["build"], mesh={"data": 4})
    exec(compile(re.sub(r"key = jax.random.fold_in.*", "pass", dropout), "train.py", "exec"), scope)
    assert documented("training-steps.md", "text") in str(xrt.verify(scope["build"], mesh={"data": 4}))


def test_the_manuals_wrong_function_gets_the_report_that_it_shows(capsys):
    exec(compile(documented("verdicts.md", "python"), "check.py", "exec"), {"__name__": __name__})
    assert documented("verdicts.md", "text") in capsys.readouterr().out


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Holder:
    sums: dict


@pytest.mark.parametrize(("combine", "passed"), [(jax.lax.pmean, True), (jax.lax.psum, False)])
def test_an_update_deep_inside_an_object_is_compared(combine, passed):
    def step(holder, x):
        holder.sums["x"] = jax.shard_map(lambda x: combine(x.mean(0), "x"), in_specs=P("x"), out_specs=P())(x)
        return x.sum()

    assert (
        xrt.verify(lambda mesh: xrt.Sharded(step, (Holder({"x": X[0]}), X), (P(), P("x")))).passed == passed
    )


def test_an_update_that_only_the_reference_makes_does_not_pass():
    def reference(holder, x):
        holder.sums = {"x": x.mean(0)}
        return x.sum()

    sharded = xrt.Sharded(lambda _, x: x.sum(), (Holder({"x": X[0]}), X), (P(), P("x")), reference=reference)
    with pytest.raises(xrt.InputError, match=r"produces an updated input 0\.sums\.x, but fn does not modify"):
        xrt.verify(lambda mesh: sharded)


def test_int4_wraps_round_as_it_does_in_plain_jax():
    def doubled(reference):
        values = np.arange(-8, 8).astype(jnp.int4)
        return xrt.verify(lambda mesh: xrt.Sharded(lambda q: q + q, (values,), P("x"), reference=reference))

    assert doubled(lambda q: (2 * q.astype(int) + 8) % 16 - 8)
    assert not doubled(lambda q: 2 * q.astype(int))


def test_what_one_target_sets_does_not_reach_the_next():
    seen = []

    def target(mesh, sets):
        seen.append(jax.config.jax_enable_x64)
        jax.config.update("jax_enable_x64", sets)
        return xrt.Sharded(jnp.sum, (X,), P("x"))

    for sets in (True, False):
        seen.clear()
        assert xrt.verify(functools.partial(target, sets=sets))
    assert (any(seen), jax.config.jax_enable_x64) == (False, False)


def test_a_function_that_was_traced_with_no_mesh_says_so():
    assert "fn was traced with no mesh set, since" in str(
        xrt.verify(steps.linen_that_takes_no_mesh, **steps.GRID)
    )


def bias(weights, labels):
    return jnp.zeros((*labels.shape, 128), jnp.bfloat16) + weights.astype(jnp.bfloat16)


def embedding(weights, labels):
    return weights.astype(jnp.bfloat16)[None][labels * 0]


@pytest.mark.parametrize("layer", [bias, embedding])
@pytest.mark.parametrize("factor", [1, 4])
def test_a_gradient_that_is_summed_in_bfloat16_may_drift_but_not_be_scaled(layer, factor):
    def target(mesh):
        def loss(weights, labels):
            losses = optax.softmax_cross_entropy_with_integer_labels(
                layer(weights, labels).astype(float), labels
            )
            return losses.mean() * min(factor, mesh.size)

        inputs = xrt.Generated((128,), float, low=-0.1, high=0.1), xrt.Generated((8, 16), int, high=128)
        return xrt.Sharded(jax.grad(loss), inputs, (P(), P("x")))

    assert column(xrt.verify(target).findings, "kind") == ["wrong_result"] * (factor > 1)


def test_weights_that_a_warm_up_leaves_alone_are_not_counted_as_compared():
    adam = optax.adam(optax.linear_schedule(0, 1, 9))

    def step(state, x):
        updates, moments = adam.update(jax.grad(steps.loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    init = xrt.Init(lambda key: (weights := jax.random.normal(key, W.shape), adam.init(weights)))
    found = xrt.verify(lambda mesh: xrt.Sharded(step, (init, X), (P(), P("x"))))
    assert (found.passed, column(found.outputs, "passed")) == (True, [None, True, True, True, True])
    assert "Not compared: output 0: the step leaves it as it was" in str(found)
