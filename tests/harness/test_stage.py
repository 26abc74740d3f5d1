"""`xrt.Stage`, `xrt.param` and `xrt.Bench`, in this process."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from benches import CONFIG, Corrupting, counters, failed_devices, group
from own_stages import Double, Sum

import xrt
from xrt.orchestrator.planning.sweeps import expand


def stages(kind, **params):
    return expand(CONFIG, ["mine:Kind"], params, lambda name: kind)["mine:Kind"].stages


def measured(run, client=None, runs=1, warmup=0):
    return xrt.Bench(client or xrt.get_client(), group(), 0, {}, runs=runs, warmup=warmup).measure(run)


class Typed(xrt.Stage):
    count: int
    axis: int = -1
    share: float | None = xrt.param("auto", minimum=0)
    is_causal: bool = False
    words: str = "a, b"
    dtype: str = xrt.param(["f32", "bf16"], choices=["float32", "bfloat16"])
    runs: int = xrt.param(3)

    def run(self, bench):
        pass


def test_annotations_give_the_parsers_and_the_order():
    first, second = stages(Typed, count="1e3", is_causal="yes", share="0.25")
    assert list(first.parameter_values().items()) == [
        *[("count", 1000), ("axis", -1), ("share", 0.25), ("is_causal", True), ("words", "a, b")],
        *[("dtype", "float32"), ("runs", 3), ("warmup", 2), ("client", "pjrt")],
    ]
    assert second == dataclasses.replace(first, dtype="bfloat16")
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.count = 1


def test_a_subclass_keeps_the_parameters_and_may_change_a_default():
    class Larger(Double):
        size = "2MiB"

    assert [(at.size, at.runs) for at in stages(Larger)] == [(2**21, 2)]
    assert [at.size for at in stages(Double, size={"start": "1KiB", "end": "4KiB", "multiplier": 4})] == [
        1024,
        4096,
    ]


def test_the_habits_of_dataclasses_are_harmless_or_refused():
    @dataclasses.dataclass(frozen=True)
    class Decorated(Double):
        tile: int = xrt.param(unit="bytes", minimum=4096)

    assert stages(Decorated, tile="4KiB")[0].tile == 4096
    with pytest.raises(xrt.InputError, match="at least 4096, found 1024"):
        stages(Decorated, tile="1KiB")
    with pytest.raises(TypeError, match="must itself be a subclass"):
        type("Mixed", (type("Sized", (), {"n": xrt.param(1)}), xrt.Stage), {})


def test_cases_that_settle_alike_are_one():
    assert [at.width for at in stages(Sum, width=[None, 8, 4])] == [8, 4]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, "count: it has no default, so give a value"),
        ({"count": 1.5}, "count: expected a whole number, found 1.5"),
        ({"count": 1, "share": -1}, "share: expected a number of at least 0, found -1"),
        ({"count": 1, "share": float("nan")}, "share: expected a number"),
        ({"count": 1, "words": 7}, "words: expected text, found 7; it may need quotes"),
        ({"count": 1, "dtype": "f16"}, "dtype: unknown dtype 'f16'"),
        ({"count": 1, "runs": 0}, "runs: expected a whole number of at least 1"),
        ({"cuont": 1}, "Did you mean 'count'?"),
    ],
)
def test_a_bad_value_is_named(params, expected):
    with pytest.raises(xrt.InputError, match=re.escape(expected)):
        stages(Typed, **params)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hosts: int = 2", "xrt uses the name hosts itself"),
        ("footprint: int = 2", "xrt uses the name footprint itself"),
        ("size: int = __import__('dataclasses').field(default=1)", "no dataclasses.field"),
        ("size = xrt.param(1)", "size needs a type"),
        ("shape: tuple = (1, 2)", "shape must be an int, a float, a bool or a str"),
        ("size: str = xrt.param('1MiB', unit='bytes')", "`unit` and `load` for an int"),
        ("size: int = xrt.param(1, unit='MiB')", "unit must be one of bytes"),
    ],
)
def test_a_bad_declaration_is_refused_when_the_class_is_made(line, expected):
    with pytest.raises((TypeError, ValueError), match=re.escape(expected)):
        exec(f"class Kind(xrt.Stage):\n    {line}", {"xrt": xrt})


@pytest.mark.parametrize("client", ["pjrt", "ifrt"])
def test_a_function_with_no_collective_is_timed_on_each_device_by_itself(client):
    found = measured(stages(Double)[0].run, xrt.get_client(client), runs=3, warmup=2)
    assert [
        (at["op"], at["iteration"], at["bytes"], at["group_size"], at["collective"]) for at in found.timings
    ] == [("double", run, 1024, 1, False) for run in range(3) for _ in range(4)]
    assert failed_devices(found) == []
    assert [counters(found)[name] for name in ("executions", "timed_executions", "timed_compiles")] == [
        5,
        3,
        0,
    ]


def test_the_work_of_a_function_with_a_collective_is_the_whole_groups():
    found = measured(stages(Sum)[0].run)
    assert {(at["work"], at["group_size"], at["collective"]) for at in found.timings} == {(20, 4, True)}
    assert failed_devices(found) == []


def test_a_spoilt_shard_fails_on_its_device_alone():
    found = measured(stages(Double)[0].run, Corrupting())
    assert failed_devices(found) == [1]
    assert "at [511] expected 1022.0, found 0.0" in found.checks[1]["detail"]


def test_an_array_on_one_device_is_that_devices_alone():
    found = measured(lambda bench: bench.check("a", jax.device_put(np.ones(2), jax.devices()[0]), [1, 2]))
    assert [(at["device"], at["passed"]) for at in found.checks] == [(1, False)]


def test_pytrees_constants_and_other_meshes_are_taken_as_jit_takes_them():
    def run(bench):
        grid = jax.sharding.Mesh(bench.mesh.devices.reshape(2, 2), ("a", "b"))
        x = jax.device_put(jnp.ones((2, 2), jnp.bfloat16), jax.NamedSharding(grid, jax.P("a", "b")))
        total = jax.shard_map(
            lambda x: jax.lax.psum(x, "a"), mesh=grid, in_specs=jax.P("a", "b"), out_specs=jax.P(None, "b")
        )
        y = bench.time(
            "a", lambda x, by: {"sum": total(x["x"]) * by, "bias": x["b"]}, {"x": x, "b": np.ones(3)}, 1.5
        )
        assert (y["sum"].dtype, y["bias"].dtype) == (jnp.bfloat16, jnp.float32)
        bench.check("sum", y["sum"], [[3, 3]])
        bench.check("sum", bench.time("from_put", total, bench.put(np.ones((4, 2)))), np.full((2, 2), 2))
        assert bench.time("weak", jnp.multiply, x, jnp.asarray(2.0)).dtype == jnp.bfloat16
        key = jax.random.key(1, impl="rbg")
        for name, at in (("local", key), ("global", jax.device_put(key, bench.group.sharding(())))):
            bench.check(
                "made", bench.time(name, lambda key: jax.random.bits(key, 3), at), jax.random.bits(key, 3)
            )
        bench.check("made", bench.time("b", lambda: jnp.arange(3)), [0, 1, 2])

    assert [at["passed"] for at in measured(run).checks] == [True] * 8


@pytest.mark.parametrize(
    ("found", "expected", "tolerance", "passes"),
    [
        (np.float32(0.1), 0.1, {}, True),
        (np.float32(0.1), 0.1000001, {}, False),
        (np.float32(100), 101, {"rtol": 0.01}, True),
        (np.float32(100), 102, {"rtol": 0.01}, False),
        (np.float32(100), 102, {"rtol": 0.01, "atol": 1}, True),
        (np.float32(1), np.inf, {"rtol": 0.5}, False),
        (np.float32(np.inf), np.inf, {"rtol": 0.5}, True),
        (np.float32(np.nan), np.nan, {"atol": 1}, False),
        (np.float16(np.inf), 1e6, {}, False),
        (np.float32(1), 1 + 1j, {}, False),
        (np.int32(2), 2.5, {}, False),
        (np.int32(1), 2**32 + 1, {}, False),
        (np.bool_(True), 2, {}, False),
        (jnp.bfloat16(1), 1.005, {"atol": 0.001}, False),
        (jnp.bfloat16(1), 1.005, {"atol": 0.01}, True),
    ],
)
def test_what_a_check_lets_pass(found, expected, tolerance, passes):
    def run(bench):
        bench.check("value", bench.put(np.full(4, found)), np.full(4, expected), **tolerance)

    assert [at["passed"] for at in measured(run).checks] == [passes] * 4


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda bench, x: bench.time(jnp.sin, x), "the first argument is a name"),
        (lambda bench, x: [bench.time("a", jnp.sin, x) for _ in range(2)], "the name a is taken"),
        (lambda bench, x: bench.time("a", lambda x: None, x), "a returns no array"),
        (lambda bench, x: bench.time("a", jnp.sin, x, bytes="1MiB"), "bytes must be a finite number"),
        (lambda bench, x: bench.check("a", x, 1), "has the shape [4], and is expected to have []"),
        (lambda bench, x: bench.check("a", x[:0], []), "is empty"),
        (lambda bench, x: bench.check("a", np.ones(4), np.ones(4)), "must be a jax.Array"),
        (lambda bench, x: bench.check("a", x, np.ones(4), atol=np.inf), "atol must be a finite number"),
        (lambda bench, x: bench.put(np.full(4, 2**40)), "int32 cannot hold"),
    ],
)
def test_a_call_that_could_show_nothing_is_refused(call, expected):
    with pytest.raises((TypeError, ValueError, xrt.ArgumentError), match=re.escape(expected)):
        measured(lambda bench: call(bench, bench.put(np.ones(4))))
