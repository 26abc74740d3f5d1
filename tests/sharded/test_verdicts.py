"""The rules of the verdict on a user's function, on four devices of this process."""

import functools
import re

import compiling
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from in_process import cpu_mesh, has_passed, judge
from jax import lax
from jax.sharding import PartitionSpec as P
from known_verdicts import ROWS, State, by_hand, normal, pmean, psum
from parallel_programs import halo_convolution, ring_matmul
from programs import COLUMNS, PROGRAMS, split_product
from verdicts import Program

import xrt
from xrt.sharded import noise, supplying, symptoms
from xrt.sharded.bound import Bound
from xrt.sharded.inputs.generated import Span, generated
from xrt.sharded.reference import Reference

pytestmark = pytest.mark.lengthy
X = normal(0, 64, 8) + 3


def rows(target, **settings):
    return judge(target, **settings).outputs


def against(fn, reference, values=X, **options):
    (row,) = rows(lambda mesh: xrt.Sharded(fn, (values,), ROWS, ROWS, reference, **options))
    return row


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_passes_and_its_bug_does_not(name):
    right, wrong = (rows(functools.partial(PROGRAMS[name], bug=bug)) for bug in (False, True))
    assert [row["passed"] for row in right] == [True] * len(right)
    assert any(row["passed"] is False and row["share"] for row in wrong)


@pytest.mark.parametrize("name", ["added_mask", "largest_few", "one_element_in_bfloat16"])
def test_the_fewest_runs_still_tell_them_apart(monkeypatch, name):
    monkeypatch.setattr(noise, "pairs_for", lambda work: 4)
    assert [has_passed(judge(functools.partial(PROGRAMS[name], bug=bug))) for bug in (False, True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("tolerance", "passes"),
    [
        ({"atol": 0.5}, True),
        ({"atol": 0.49}, False),
        ({"rtol": 0.5}, True),
        ({"rtol": 0.49}, False),
        ({"rtol": 0.25, "atol": 0.25}, True),
        ({"rtol": 0}, False),
    ],
)
def test_a_users_tolerance_is_all_that_is_allowed(tolerance, passes):
    values = np.arange(1, 65, dtype=np.float32)
    assert against(lambda x: x + 0.5, lambda x: x, values, **tolerance)["passed"] is passes


def test_an_rtol_alone_allows_nothing_at_zero():
    assert not against(lambda x: x + 1e-20, lambda x: x, np.arange(64, dtype=np.float32), rtol=0.1)["passed"]


def test_what_underflows_in_the_reference_alone_is_right():
    row = against(lambda x: jnp.exp(-25 * x), lambda x: np.exp(-25 * x.astype(float)))
    assert row["passed"]


@pytest.mark.parametrize("options", [{}, {"rtol": 0.1}], ids=str)
@pytest.mark.parametrize(
    ("fn", "why"),
    [
        (lambda x: jnp.sqrt(x - 4), r"8\d% of it is NaN in the reference too; choose inputs"),
        (lambda x: x / 0, "none of it is finite"),
        (lambda x: x[:0], "every output is empty"),
    ],
)
def test_what_shows_nothing_does_not_pass(fn, why, options):
    measured = judge(lambda mesh: xrt.Sharded(fn, (X,), ROWS, ROWS, **options))
    (row,) = measured.outputs
    assert (row["passed"], row["share"], has_passed(measured)) == (False, None, False)
    assert re.search(why, row["detail"])


@pytest.mark.parametrize(
    ("beside", "is_excused"),
    [
        (lambda x, w: x.mean(), True),
        (lambda x, w: w * 2, False),
        (lambda x, w: (x > 3).sum(), False),
        (lambda x, w: x[0] * 0, False),
        (lambda x, w: (x - x.mean()).mean(), False),
    ],
    ids=["sharded float", "replicated", "integer", "zeros", "drowned too"],
)
def test_only_a_float_of_sharded_data_excuses_a_drowned_leaf(beside, is_excused):
    def target(mesh):
        return xrt.Sharded(lambda x, w: ((x - x.mean(0)).mean(0), beside(x, w)), (X, X), (ROWS, P()), P())

    measured = judge(target)
    assert (measured.outputs[0]["passed"], has_passed(measured)) == (
        None if is_excused else False,
        is_excused,
    )


def test_a_drowned_leaf_can_still_be_wrong():
    def body(x):
        return pmean((x - pmean(x.mean())).mean()) + 1e-3 * (lax.axis_size("x") - 1), pmean(x.mean())

    assert [row["passed"] for row in rows(lambda mesh: by_hand(mesh, body, (X,), ROWS, P()))] == [False, True]


def test_a_users_reference_gets_the_static_fields_of_one_device():
    def target(mesh):
        apply = jax.shard_map(lambda x: psum(x.mean(0)), mesh=mesh, in_specs=ROWS, out_specs=P())

        def call(state):
            return state.apply(state.weights)

        return xrt.Sharded(call, (State(X, apply),), ROWS, P(), reference=call)

    assert rows(target)[0]["symptom"] == "4 times the reference, the size of axis x"


def test_a_reference_that_the_whole_pod_cannot_hold_fails_the_case(monkeypatch):
    monkeypatch.setattr(supplying, "DRIVER_BYTES", 0)
    (row,) = rows("targets:plain", pod_bytes=1000)
    assert row["passed"] is False
    shortage = "host 0 has 1000 B, and all hosts together have too little memory; check a smaller size"
    assert shortage in row["detail"]


@pytest.mark.parametrize(
    "name", ["parts_cast_before_their_sum", "sum_over_an_axis_of_vmap", "checked_variance_and_constraints"]
)
def test_a_reference_on_the_pod_sees_a_bug_that_every_mesh_has(name):
    targets = (functools.partial(PROGRAMS[name], bug=bug) for bug in (False, True))
    assert [has_passed(judge(target, reference_limit=1, mesh="2x2")) for target in targets] == [True, False]


def ids(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


TABLE = normal(1, 1536, 12)


def xorshift(_, bits):
    bits ^= bits << 13
    return bits ^ (bits >> 17) + bits * 31


def in_a_shard(table, at):
    return psum(jnp.where((at // len(table) == lax.axis_index("x"))[:, None], table[at % len(table)], 0))


@pytest.mark.parametrize(
    ("fn", "inputs", "spans"),
    [
        (lambda table, at: table[at], [ids(8)], {1: 1536}),
        (lambda table, at: jnp.take_along_axis(table[:8], at, 1), [ids(8, 1)], {1: 12}),
        (lambda table, row, column: table[row, column], [ids(8), ids(8)], {1: 1536, 2: 12}),
        (lambda table, at: jax.nn.one_hot(at, 1536) @ table, [ids(8)], {1: 1536}),
        (lambda table, at: (at[:, None] == np.arange(1536)) @ table, [ids(8)], {1: 1536}),
        (lambda table, at: jax.ops.segment_sum(table, at, 500), [ids(1536)], {1: 500}),
        (lambda table, at: lax.dynamic_slice_in_dim(table, at, 36), [ids()], {1: 1501}),
        (lambda table, at: table[at // 4], [ids(8)], {1: 4 * 1536}),
        (lambda table, at: table[at] + table[:5][at % 5], [ids(8)], {1: 1536}),
        (lambda table, at: table[at] + table[:500][at], [ids(8)], {1: 500}),
        (lambda table, at: lax.map(lambda each: table[each], at), [ids(8)], {1: 1536}),
        (lambda table, at: table[at], [ids(8, dtype=np.uint8)], {1: 256}),
        (lambda table, at: table[at >> 2], [ids(8)], {1: 4 * 1536}),
        (lambda table, at: jnp.take(table, at + 1, 0), [ids(8)], {1: 1535}),
        (lambda table, at: jnp.take(table, at + jnp.arange(36), 0), [ids()], {1: 1501}),
        (lambda table, row, column: jnp.take(table, row * 12 + column), [ids(8), ids(8)], {1: 1536, 2: 12}),
        (lambda table, at: table[at] + jnp.take(table[:5], at, 0, mode="clip"), [ids(8)], {1: 1536}),
        (lambda table, at: table[at[:, 0]] + table[:7][at[:, 1]], [ids(8, 2)], {1: (7, {(1, 0): 1536})}),
        (
            lambda table, at: lax.fori_loop(0, 3, lambda _, own: (own[0] + 1, table[own[0]]), (at, table[0])),
            [ids()],
            {1: 1535},
        ),
        (lambda table, at: table[lax.fori_loop(0, 9, xorshift, at) % 1536], [ids(8)], {1: 1536}),
        (lambda table, at: table * at, [ids(12)], {}),
        (lambda table, at, of: table[of[at]], [ids(8), ids(300)], {1: 300, 2: 1536}),
    ],
)
def test_a_generated_index_spans_what_it_indexes(monkeypatch, fn, inputs, spans):
    def target(mesh):
        return xrt.Sharded(fn, (TABLE, *inputs), P(), P())

    assert spans_of(target, monkeypatch) == spans


@pytest.mark.parametrize("reference", [None, lambda table, at: table[at]])
def test_an_index_into_shards_spans_them_all(monkeypatch, reference):
    def target(mesh):
        return by_hand(mesh, in_a_shard, (TABLE, ids(64)), (ROWS, P()), P(), reference=reference)

    assert spans_of(target, monkeypatch) == {1: 1536}


def test_a_slice_that_starts_at_the_axis_index_does_not_offset_its_values(monkeypatch):
    def body(table, at):
        return table[lax.dynamic_slice_in_dim(at, 16 * lax.axis_index("x"), 16)]

    def target(mesh):
        return by_hand(mesh, body, (TABLE, ids(64)), P(), ROWS, reference=lambda table, at: table[at])

    assert spans_of(target, monkeypatch) == {1: 1536}


def test_a_column_of_indices_has_its_own_span_in_every_part():
    def make(part):
        return generated((4000, 3), np.dtype(np.int32), part, 0, 0, Span(7, {(1, 1): 1536}))

    whole = make(((0, 4000), (0, 3)))
    assert (whole.min(0).tolist(), whole.max(0).tolist()) == ([0, 0, 0], [6, 1535, 6])
    assert make(((5, 90), (1, 3))).tolist() == whole[5:90, 1:].tolist()


def test_generated_indices_meet_the_edges_of_shards():
    def target(mesh, is_off):
        def body(table, at):
            first = lax.axis_index("x") * len(table)
            is_mine = (at >= first) & (at < first + len(table) + is_off)
            return psum(jnp.where(is_mine[:, None], table[at - first], 0))

        return by_hand(mesh, body, (normal(1, 49152, 2), ids(1024)), (ROWS, P()), P())

    assert [has_passed(judge(functools.partial(target, is_off=at))) for at in (0, 1)] == [True, False]


def spans_of(target, monkeypatch):
    monkeypatch.setitem(globals(), "indexing", target)
    ranges = Reference(f"{__name__}:indexing", Bound(target(cpu_mesh((4,))), cpu_mesh((4,)))).ranges
    return {number: (at.length, at.columns) if at.columns else at.length for number, at in ranges.items()}


def shifted(x, by=1):
    return lax.ppermute(x, "x", [(at, (at + by) % lax.axis_size("x")) for at in range(lax.axis_size("x"))])


@pytest.mark.parametrize(
    ("body", "out", "symptom", "devices"),
    [
        (lambda x: psum(x.mean(0)), P(), "4 times the reference, the size of axis x", [0, 1, 2, 3]),
        (lambda x: pmean(x.sum(0)), P(), "1/4 of the reference, one over the size of axis x", [0, 1, 2, 3]),
        (lambda x: jnp.cumsum(x, 0), ROWS, "right on the first shard only", [1, 2, 3]),
        (lambda x: x * (lax.axis_index("x") < 3), ROWS, "zero; wrong on the last shard only", [3]),
        (lambda x: x + jnp.roll(x, 1, 0), ROWS, "wrong at the shards' edges along dimension 0", [0, 1, 2, 3]),
        (
            lambda x: lax.all_gather(x + jnp.roll(x, 1, 0), "x", tiled=True),
            P(),
            "wrong at the shards' edges along dimension 0",
            [0, 1, 2, 3],
        ),
        (lambda x: x.max(0), P(), "replicas differ", [0, 1, 2, 3]),
        (
            shifted,
            ROWS,
            "shards in the wrong places: the one at [0, 0] holds the one at [48, 0]",
            [0, 1, 2, 3],
        ),
        (lambda x: x + lax.axis_size("x"), ROWS, "the reference plus 3", [0, 1, 2, 3]),
        (
            lambda x: x if lax.axis_size("x") == 1 else lax.reduce_precision(x, 8, 7),
            ROWS,
            "about as large as a rounding to bfloat16",
            [0, 1, 2, 3],
        ),
    ],
)
def test_an_error_with_a_shape_is_described(body, out, symptom, devices):
    (row,) = rows(lambda mesh: by_hand(mesh, body, (X,), ROWS, out))
    assert (row["symptom"], row["devices"]) == (symptom, devices)


def test_each_leaf_lists_its_own_collectives():
    def body(x):
        def turn(carry, _):
            return (carry[1], shifted(carry[0])), None

        late = lax.scan(turn, (x, x), length=2)[0][0]
        return psum(x.sum(0)), lax.pmax(late.max(0), "x")

    sources = [row["sources"] for row in rows(lambda mesh: by_hand(mesh, body, (X,), ROWS, P()))]
    assert [[source.partition(" at ")[0] for source in own] for own in sources] == [
        ["psum over x", "shard_map"],
        ["pmax over x", "ppermute over x", "shard_map"],
    ]
    assert "test_verdicts.py:" in sources[1][0]


def test_the_fingerprints_of_parts_add_up_and_see_a_swap():
    values = normal(0, 6, 300, 400)
    whole = symptoms.fingerprint(values, (0, 0, 0))
    parts = symptoms.fingerprint(values[:, :100], (0, 0, 0)) + symptoms.fingerprint(
        values[:, 100:], (0, 100, 0)
    )
    assert parts == pytest.approx(whole)
    assert np.linalg.norm(symptoms.fingerprint(values[::-1], (0, 0, 0)) - whole) > 100


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-4, "atol": 1e-4}], ids=str)
@pytest.mark.parametrize(
    ("as_tpu", "error", "passes"), [(True, 0, True), (True, 0.03, False), (False, 0, False)]
)
def test_timed_runs_on_a_tpu_are_judged_by_the_noise_of_its_passes(as_tpu, error, passes, options):
    def target(mesh):
        def body(x, w):
            if jax.config.jax_default_matmul_precision == "highest" or mesh.size == 1:
                return psum(x @ w)
            return psum(lax.reduce_precision(x, 8, 7) @ lax.reduce_precision(w, 8, 7)) * (1 + error)

        return by_hand(mesh, body, (normal(1, 96, 192), normal(2, 192, 48)), (COLUMNS, ROWS), P(), **options)

    (row,) = rows(target, as_tpu=as_tpu, runs=1)
    assert row["passed"] is passes
    assert passes or row["detail"].startswith("in the timed runs, ")


def test_the_check_on_a_tpu_is_not_loosened_by_the_timed_runs():
    def target(mesh):
        return split_product(mesh, lambda y: y * (1 + 1e-4 * (mesh.size > 1)))

    assert not has_passed(judge(target, as_tpu=True, runs=1))


def test_a_total_near_zero_may_be_off_by_a_step_of_its_parts():
    assert has_passed(judge(Program(ring_matmul, "bfloat16", (4,), 1408593841), seed=1408593841))


def test_a_tanh_may_saturate_in_one_program_and_not_in_the_other():
    with compiling.as_users_do():
        assert has_passed(judge(Program(halo_convolution, "float32", (4,), 527356303), seed=527356303))


@pytest.mark.parametrize(("error", "passes"), [(0, True), (0.01, False)])
def test_the_tanh_of_a_tpu_may_saturate_later_than_the_references(error, passes):
    x = np.linspace(-300, 300, 4096, dtype=np.float32)

    def target(mesh):
        def gelu(x):
            inner = 0.8 * (x + 0.045 * x**3)
            short = (mesh.size > 1) * 2.0**-22 * (abs(inner) < 12)
            return x * (1 + jnp.tanh(inner) * (1 - short)) / 2

        def fn(x):
            return gelu(x), jax.grad(lambda x: gelu(x).sum())(x) * (1 + error * (mesh.size > 1) * (x > 50))

        return xrt.Sharded(fn, (x,), ROWS, ROWS)

    assert [row["passed"] for row in rows(target, as_tpu=True)] == [True, passes]


def test_a_sign_at_a_tie_may_go_either_way():
    halves = normal(0, 24, 512)
    cancelling = np.stack([halves, -halves], 1).reshape(48, 512)

    def target(mesh):
        def fn(x):  # In pairs the total is exactly zero. In another order it is not.
            return jnp.sign((x if mesh.size == 1 else x[np.argsort(halves.reshape(-1)[:48])]).sum(0)), x

        return xrt.Sharded(fn, (cancelling,), ROWS, (P(), ROWS))

    measured = judge(target)
    assert (has_passed(measured), measured.outputs[0]["error"]) == (True, 1)
