"""Arguments are treated as by `jax.jit`, and nothing that is compiled in goes stale."""

import collections
import dataclasses
import enum
import functools
import logging
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import flipped

import xrt
from xrt.dispatch.dispatcher import Dispatcher
from xrt.dispatch.ops import built_in_ops

CLIENT = xrt.get_client()
ONES = np.ones(2, np.float32)
X = jnp.asarray(ONES)


class Settings:
    def __init__(self, gain=2):
        self.gain = gain

    def __call__(self, x):
        return x * self.gain

    step = xrt.compile(__call__, static_argnums=0)


class HashedByName(Settings):
    def __eq__(self, other):
        return isinstance(other, HashedByName)

    def __hash__(self):
        return 0


class Slotted:
    __slots__ = ("__gain", "unset")
    gain = property(lambda self: self.__gain, lambda self, gain: setattr(self, "_Slotted__gain", gain))


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: object
    settings: object = dataclasses.field(metadata={"static": True})


def scaled(x, s):
    return x * s.gain


def compiles(call):
    before = CLIENT.metrics.snapshot()
    call()
    return CLIENT.metrics.since(before)["compiles"]


@pytest.mark.parametrize("mode", ["fused", "op_by_op"])
def test_200_learning_rates_compile_nothing_after_the_first(mode):
    step, rates = xrt.compile(lambda x, rate: flipped(x) * rate, mode=mode), np.linspace(0, 1, 200).tolist()
    step(X, 0.5)
    found = []
    assert compiles(lambda: found.extend(np.asarray(step(X, rate))[0] for rate in rates)) == 0
    np.testing.assert_array_equal(found, np.float32(rates))


@pytest.mark.parametrize("number", [3, 2.5, True, 1j, enum.IntEnum("Level", "LOW").LOW])
def test_a_python_number_is_typed_as_by_jit(number):
    def function(x, number):
        return x * number, number

    found, expected = (at(function)(np.int8([1, 2]), number=number) for at in (xrt.compile, jax.jit))
    assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))
    assert jax.tree.all(jax.tree.map(np.array_equal, found, expected))


@pytest.mark.parametrize(
    "static", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "count"}], ids=str
)
def test_a_static_argument_is_found_by_position_or_by_name(static):
    def head(x, count):
        return flipped(x)[:count]

    compiled = xrt.compile(head, **static)
    assert (compiled(X, 1).shape, compiled(X, count=2).shape) == ((1,), (2,))
    assert compiled.first_difference(X, count=1) is None
    for explained in (compiled.explain(X, 1), xrt.explain(head, X, count=1, **static)):
        assert explained.partitions[0].outputs == ["float32[1]"]


@pytest.mark.parametrize("kind", [Settings, HashedByName, Slotted])
def test_a_static_object_is_read_at_each_call(kind):
    traces, s = [], kind()
    compiled = xrt.compile(lambda x, s: traces.append(1) or scaled(x, s), static_argnums=1)
    for s.gain in (2, 5, 5, 2):
        assert compiled(X, s)[0] == s.gain
    assert len(traces) == 2


def closing_over(s):
    return lambda: s.gain


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: {"a": [2]}, lambda at: at["a"][0], lambda at: at["a"].insert(0, 5)),
        (lambda: np.float32([2, 2]), lambda at: at, lambda at: at.fill(5)),
        (lambda: [X * 2], lambda at: at[0], lambda at: at.insert(0, X * 5)),
        (lambda: collections.deque([2]), lambda at: at[0], lambda at: at.appendleft(5)),
        (
            lambda: type("Config", (), {"gain": 2})(),
            lambda at: at.gain,
            lambda at: setattr(type(at), "gain", 5),
        ),
        (lambda: types.ModuleType("own"), lambda at: vars(at).get("a", 2), lambda at: setattr(at, "a", 5)),
        (
            lambda: closing_over(Settings()),
            lambda at: at(),
            lambda at: setattr(at.__closure__[0].cell_contents, "gain", 5),
        ),
    ],
)
def test_a_change_is_seen_however_deep(make, read, change):
    compiled, s = xrt.compile(lambda x, s: x * read(s.gain), static_argnums=1), Settings(make())
    s.itself, s.lock, s.log, s.mesh = s, threading.Lock(), logging.getLogger(), jax.make_mesh((1,), ("x",))
    assert compiled(X, s)[0] == 2
    change(s.gain)
    assert compiled(X, s)[0] == 5


def test_self_and_whatever_else_is_bound_are_read_at_each_call():
    s, inner = Settings(), jax.jit(scaled, static_argnums=1)
    calls = [
        s.step,
        *map(xrt.compile, (s, s.__call__, functools.partial(scaled, s=s))),
        lambda x, at=xrt.compile(lambda layer: scaled(layer.weights, layer.settings)): at(Layer(x, s)),  # noqa: B008
        functools.partial(xrt.compile(lambda x, s: inner(x, s), static_argnums=1), s=s),
    ]
    for s.gain in (2, 5):
        assert [call(X)[0] for call in calls] == [s.gain] * len(calls)
    assert (s.step.explain(X).partitions[0].ops, s.step.first_difference(X)) == (["mul"], None)


def test_equal_objects_share_a_trace_until_the_one_that_it_holds_changes():
    traces, first = [], HashedByName()
    compiled = xrt.compile(lambda x, s: traces.append(1) or xrt.host_op(scaled)(x, s), static_argnums=1)
    assert (compiled(X, first)[0], compiled(X, HashedByName())[0], len(traces)) == (2, 2, 1)
    first.gain = 5
    assert compiled(X, HashedByName())[0] == 2


@pytest.mark.parametrize("wrap", [lambda at: at, lambda at: frozenset([at]), Frozen])
def test_statics_that_are_equal_but_differ_are_told_apart(wrap):
    traced, given = [], [wrap(at) for at in (1, 1.0, True, np.float32(1), 0.0, -0.0)]
    compiled = xrt.compile(lambda x, s: traced.append(s) or x, static_argnums=1)
    for static in given * 2:
        compiled(X, static)
    assert repr(traced) == repr(given)


def test_keys_of_a_dict_that_are_equal_but_differ_are_told_apart():
    compiled = xrt.compile(lambda tree: tree)
    assert [type(*compiled({key: X})) for key in (1, True, 1.0)] == [int, bool, float]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: jnp.zeros(n),
        lambda x, n: sum(x for _ in range(n)),
        lambda x, n: x if n > 1 else -x,
        lambda x, n: x[:n],
        lambda x, n: x.sum(n - 1),
        lambda x, n: np.sort(x[:n]),
    ],
)
def test_a_number_that_must_be_static_is_named(use):
    with pytest.raises(xrt.ProgramError, match=r"value of argument 2 \(n\).*static_argnums=2") as caught:
        xrt.compile(lambda x, rate, n: use(x * rate, n))(X, 0.5, 1)
    assert "rate" not in str(caught.value).splitlines()[-1]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: xrt.compile(scaled)(X, Settings()), r"argument 1 \(s\) is a Settings.*static_argnums=1"),
        (lambda: xrt.explain(scaled, X, s="a"), "argument s is a str.*static_argnames='s'"),
        (lambda: xrt.compile(scaled)(X, [X, "a"]), r"argument 2 \(s\[1\]\) is a str.*argument of its own"),
        (lambda: xrt.compile(lambda x, *, n: x[:n])(X, n=1), "value of argument n.*static_argnames='n'"),
        (
            lambda: xrt.compile(scaled, static_argnums=1)(X, [1]),
            r"argument 1 \(s\) is static.*hashable.*list",
        ),
        (lambda: xrt.compile(scaled, static_argnums=0)(X, 1), r"argument 0 \(x\) is static.*hashable"),
        (
            lambda: xrt.compile(scaled, static_argnums=1)(X, Settings(at for at in "a")),
            r"argument 1 \(s\) .* holds a generator, whose state cannot be read",
        ),
        (lambda: xrt.compile(scaled, static_argnums=2), "static_argnums has 2, but .* 2 positional"),
        (lambda: xrt.compile(scaled, static_argnums=-3), "static_argnums has -3"),
        (lambda: xrt.compile(lambda *xs: xs, static_argnums=-2)(X), "static_argnums has -2"),
        (lambda: xrt.compile(scaled, static_argnums="s"), "static_argnums must be"),
        (lambda: xrt.compile(scaled, static_argnames=1), "static_argnames must be"),
        (lambda: xrt.compile(scaled, static_argnames="t"), "static_argnames has 't'"),
        (lambda: xrt.compile(jnp.add)(X, 2**31), "argument 1.* has 2147483648, which int32 cannot hold"),
        (lambda: xrt.compile(lambda rows: rows)(np.int64([1, 2**40])), r"\(rows\) has 1099511627776"),
    ],
)
def test_a_bad_argument_is_named(call, expected):
    with pytest.raises(xrt.ArgumentError, match=expected):
        call()


@pytest.fixture(params=["host", "device"])
def backend(request):
    """A dispatcher, an operand for that backend, and what reads a result."""
    dispatcher = Dispatcher(CLIENT, built_in_ops())
    if request.param == "host":
        return dispatcher, ONES, np.asarray
    return dispatcher, CLIENT.transfer_to_device(ONES, jax.devices()[0]), CLIENT.transfer_from_device


def test_what_an_op_compiles_in_is_read_at_each_call(backend):
    (dispatcher, x, read), s = backend, Settings()
    dispatcher.table.register("scaled(x, *, s)", device=scaled)
    dispatcher.table.register("bound(x)", device=s.__call__)
    ops, call = dispatcher.ops, dispatcher.call
    for s.gain in (2, 5):
        found = [ops.scaled(x, s=s), ops.bound(x), call(scaled, x, s), call(s, x)]
        assert [read(at)[0] for at in found] == [s.gain] * 4
    assert [read(call(HashedByName(gain), x))[0] for gain in (2, 5)] == [2, 5]
    assert [np.signbit(read(ops.scaled(x, s=Frozen(at)))[0]) for at in (0.0, -0.0)] == [False, True]


def test_a_host_kernel_does_not_trace_a_new_shape_with_an_earlier_calls_parameter():
    call, gains = Dispatcher(CLIENT, built_in_ops()).call, [2]

    def first(x, *, gains):
        return x * gains[0]

    call(first, ONES, gains=gains)
    gains[0] = 5
    assert call(first, ONES[:1], gains=[2]) == 2


def test_an_ops_number_operands_are_traced(backend):
    (dispatcher, x, read), traces = backend, []

    def times(x, by):
        traces.append(1)
        return x.astype(jnp.float16) * by

    dispatcher.table.register("times(x, by)", device=times)
    for by in range(20):
        found = [dispatcher.ops.times(x, by), dispatcher.call(times, x, by / 2)]
        np.testing.assert_array_equal([read(at)[0] for at in found], np.float16([by, by / 2]), strict=True)
    assert len(traces) == 2
    dispatcher.table.register("head(x, count)", device=lambda x, count: x[:count])
    with pytest.raises(xrt.ProgramError, match=r"value of operand 1.*as a parameter"):
        dispatcher.ops.head(x, 1)


def test_a_schema_whose_default_is_equal_but_differs_is_another():
    table = built_in_ops()
    table.register("times(x, *, by=1)", host=np.multiply)
    with pytest.raises(xrt.ArgumentError, match="already declared"):
        table.register("times(x, *, by=1.0)", host=np.multiply)
