from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from benches import Tampering, counters, failed_devices, group, measure, spoiling
from jax import lax

import xrt
from xrt.harness import collectives
from xrt.harness.audit import Intent, audit, count_collectives
from xrt.harness.collectives import OPS, Operands
from xrt.harness.patterns import Keys
from xrt.stages import collective
from xrt.topology import meshes

FEW = {"runs": 2, "warmup": 1, "repeats": 3}
EVERY_OP = [(op, "sum") for op in OPS] + [("all_reduce", "max"), ("all_reduce", "min")]


def in_numpy(op, reduce, blocks):
    """What each rank should end with, from every rank's input."""
    count = len(blocks)
    return {
        "all_reduce": lambda: [getattr(np, reduce)(blocks, axis=0)] * count,
        "all_gather": lambda: [blocks] * count,
        "reduce_scatter": lambda: blocks.sum(axis=0),
        "all_to_all": lambda: blocks.swapaxes(0, 1),
        "ppermute": lambda: np.roll(blocks, 1, axis=0),
        "broadcast": lambda: [blocks[0]] * count,
    }[op]()


def for_each_rank(function, setting):
    ranks = np.arange(setting.members, dtype=np.uint32)
    each = jax.vmap(lambda rank, source: function(setting, Keys(np.uint32(7), rank, source)))
    return np.asarray(jax.jit(each)(ranks, np.roll(ranks, 1)))


@pytest.mark.parametrize(("op", "reduce"), EVERY_OP)
def test_the_closed_forms_are_what_numpy_gives(op, reduce):
    setting = Operands(("x",), 5, 256, "float32", reduce)
    blocks, expected = (for_each_rank(function, setting) for function in (OPS[op].given, OPS[op].expected))
    np.testing.assert_array_equal(expected, in_numpy(op, reduce, blocks))
    for rank in range(1 if op == "broadcast" else 5):
        mistaken = blocks.copy()
        mistaken[rank] = blocks[rank - 1]
        assert not np.array_equal(expected, in_numpy(op, reduce, mistaken)), "every rank must count"


@pytest.mark.parametrize("ranks", [2, 63, 64, 256, 2048])
def test_sums_stay_exact_in_bfloat16_on_any_pod_and_in_any_order(ranks):
    setting = Operands(("x",), ranks, 2048 + 3, "bfloat16", "sum")
    blocks = for_each_rank(OPS["all_reduce"].given, setting)
    assert blocks.any(axis=1).all(), "every rank must count towards the sum"
    assert max(blocks.clip(min=0).sum(axis=0).max(), -blocks.clip(max=0).sum(axis=0).min()) <= 256
    np.testing.assert_array_equal(blocks.sum(axis=0), setting.reduced(np.uint32(7)))


@pytest.mark.parametrize(("op", "reduce"), EVERY_OP)
def test_each_op_passes_and_one_wrong_bit_names_its_device(op, reduce):
    given = {"op": op, "reduce": reduce if op == "all_reduce" else None, "size": 10_001, **FEW}
    client = spoiling(launch=None)
    measured = measure("collective", client, **given)
    assert failed_devices(measured) == []
    assert len(measured.timings) == 8
    assert {(row["op"], row["bytes"], row["group_size"], row["repeats"]) for row in measured.timings} == {
        (op, 10_000, 4, 3)
    }
    assert [counters(measured)[f"timed_{name}"] for name in ("executions", "transfers_in")] == [2, 0]
    spoiled = measure("collective", spoiling(launch=2), **given)
    assert failed_devices(spoiled) == [1]
    assert "1 of " in next(row["detail"] for row in spoiled.checks if not row["passed"])


@pytest.mark.parametrize(
    ("op", "dtype", "size", "true_size"),
    [
        ("reduce_scatter", "bfloat16", 1001, 1000),
        ("all_reduce", "float16", 1, 2),
        ("all_to_all", "int32", 1, 16),
        ("all_gather", "bfloat16", 4099, 4096),
        ("all_gather", "float32", 20_000, 4 * 9 * 128 * 4),
    ],
)
def test_other_dtypes_on_ifrt_with_sizes_that_do_not_divide(op, dtype, size, true_size):
    measured = measure("collective", xrt.get_client("ifrt"), op=op, dtype=dtype, size=size, runs=1, repeats=1)
    assert failed_devices(measured) == []
    assert {row["bytes"] for row in measured.timings} == {true_size}


def test_the_last_rounds_result_is_wrong_in_the_next():
    kept = {}

    def replay(memory, number):
        for device, view in memory.items():
            view[...] = kept.setdefault(device, view.copy())

    assert failed_devices(measure("collective", Tampering(replay), size=256, **FEW)) == [0, 1, 2, 3]


def test_another_groups_result_is_wrong():
    def swap(memory, number):
        first, *_, last = memory.values()
        first[...], last[...] = last.copy(), first.copy()

    measured = measure("collective", Tampering(swap), mesh="2x2", axes="y", size=256, **FEW)
    assert failed_devices(measured) == [0, 3]


@pytest.mark.parametrize(
    ("params", "peers", "fabrics"),
    [
        ({}, [3, 0, 1, 2], ["TCP", "RAM", "TCP", "RAM"]),
        ({"mesh": "2x-1", "axes": "x"}, [2, 3, 0, 1], ["TCP"] * 4),
        ({"mesh": "2x1x2", "axes": "zx"}, [3, 0, 1, 2], ["TCP", "RAM", "TCP", "RAM"]),
        ({"scope": "within_host"}, [1, 0, 3, 2], ["RAM"] * 4),
        ({"scope": "across_hosts"}, [2, 3, 0, 1], ["TCP"] * 4),
        ({"scope": "within_slice"}, [1, 0, 3, 2], ["RAM"] * 4),
        ({"scope": "across_slices"}, [2, 3, 0, 1], ["TCP"] * 4),
    ],
)
def test_who_works_with_whom(params, peers, fabrics):
    on = group(hosts=2, slices=2)
    measured = measure("collective", on=on, op="ppermute", size=64, runs=1, repeats=1, **params)
    assert failed_devices(measured) == []
    rows = sorted(measured.timings, key=lambda row: row["device"])
    assert [(row["peer"], row["peer_host"], row["fabric"]) for row in rows] == [
        (peer, peer // 2, fabric) for peer, fabric in zip(peers, fabrics, strict=True)
    ]


@pytest.mark.parametrize("op", ["all_gather", "reduce_scatter", "all_to_all", "broadcast"])
def test_ranks_follow_the_mesh_over_several_axes(op):
    assert failed_devices(measure("collective", op=op, mesh="2x2", size=64, runs=1, repeats=1)) == []


def test_slices_go_on_the_first_axes():
    on = group(hosts=4, slices=4)
    mesh = meshes.of_mesh("2x2", "x", on.counts).mesh(on)
    assert [[on.ordinals[device] for device in row] for row in mesh.devices] == [[0, 1], [2, 3]]
    on = group(hosts=2, slices=2)
    mesh = meshes.of_mesh("1x2x2", "x", on.counts).mesh(on)
    assert [[on.site(device).slice for device in row] for row in mesh.devices[0]] == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("size", "fabric", "repeats"),
    [(1024, "ICI", 2048), (2**29, "ICI", 8), (2**30, "ICI", 1), (1024, "TCP", 16), (2**20, "TCP", 1)],
)
def test_small_sizes_repeat_inside_the_program(size, fabric, repeats):
    assert collectives.auto_repeats(size, fabric) == repeats


def compiled_text(function):
    mapped = jax.shard_map(
        function, mesh=group().mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False
    )
    return jax.jit(mapped).lower(jax.ShapeDtypeStruct((32,), np.float32)).compile().as_text()


def test_the_audit_counts_through_nested_loops():
    def nested(block):
        def outer(_, carried):
            return lax.fori_loop(0, 5, lambda _, inner: lax.psum(inner, "x"), lax.pmax(carried, "x"))

        return lax.all_gather(lax.fori_loop(0, 3, outer, block), "x")

    assert count_collectives(compiled_text(nested)) == {"all-reduce": 18, "all-gather": 1}
    with pytest.raises(ValueError, match="a form that xrt cannot read"):
        audit("something else", Intent("all-reduce", 1))


FUSED = """HloModule jit_program

%all-reduce-scatter.3 (input: f32[32,128]) -> f32[8,128] {
  %input = f32[32,128]{1,0:T(8,128)} parameter(0)
  BODY
}

%body (carried: (s32[], f32[32,128], f32[8,128])) -> (s32[], f32[32,128], f32[8,128]) {
  %fusion.3 = f32[8,128]{1,0:T(8,128)S(1)} fusion(%block), kind=kCustom, calls=%all-reduce-scatter.3
}

ENTRY %main (block: f32[32,128]) -> f32[8,128] {
  %while = (s32[], f32[32,128]{1,0}, f32[8,128]{1,0}) while(%start), body=%body, COUNT
}
""".replace("COUNT", 'backend_config={"known_trip_count":{"n":"8"}}')


@pytest.mark.parametrize(
    "body",
    [
        "%all-reduce.2 = f32[32,128]{1,0} all-reduce(%input), to_apply=%add\n"
        "  ROOT %slice = f32[8,128]{1,0} dynamic-slice(%all-reduce.2, %row, %zero)",
        "ROOT %result = f32[8,128]{1,0} custom-call(%input)",
    ],
)
def test_the_audit_knows_a_tpus_fused_reduce_scatter(body):
    """The fusion's line has the form that XLA's manual shows. Its body is not published."""
    audited = audit(hlo := FUSED.replace("BODY", body), Intent("reduce-scatter", 8))
    assert (audited.ran, audited.verdict.passed, audited.verdict.detail) == ("reduce-scatter", True, None)
    assert "it runs 8 of 9 times" in audit(hlo, Intent("reduce-scatter", 9)).verdict.detail


def deleted(block):
    lax.psum(block, "x")
    return block


def hoisted(block):
    total = lax.psum(block, "x")
    return lax.fori_loop(0, 3, lambda _, carried: jnp.maximum(carried, total), total)


@pytest.mark.parametrize(
    ("function", "detail"),
    [
        (deleted, "the compiler deleted the all-reduce"),
        (hoisted, "the compiler hoisted the all-reduce: it runs 1 of 3 times"),
    ],
)
def test_a_collective_that_was_optimized_away_fails_its_case(monkeypatch, function, detail):
    def unguarded(pattern, _, intent):
        return collectives.Planned(pattern.on_each_block(function, *pattern.input_specs), intent)

    monkeypatch.setattr(collective, "repeated", unguarded)
    measured = measure("collective", size=64, **FEW)
    assert {(row["passed"], row["detail"]) for row in measured.checks if row["check"] == "audit"} == {
        (False, detail)
    }


def test_what_really_ran_is_recorded():
    measured = measure("collective", op="broadcast", size=64, **FEW)
    assert measured.ran == ["all-reduce"]
    assert {row["detail"] for row in measured.checks} == {None, "collective-broadcast ran as all-reduce"}


def test_a_pairwise_pattern_leaves_idle_devices_out_and_never_passes_them():
    pattern = replace(
        OPS["ppermute"].pattern(group().mesh, Operands(("x",), 4, 128, "int32")), is_pairwise=True
    )
    # Device 0 sends to device 1. Each row is a salt, a rank, a source, and whether the device sends.
    keys = np.array([[7, 0, 0, 1], [7, 1, 0, 0], [7, 2, 2, 0], [7, 3, 3, 0]], np.uint32).ravel()
    (blocks,) = pattern.fill.lowered.compile()(keys)
    assert np.asarray(blocks).any(axis=1).tolist() == [True, False, False, False]
    (differs,) = pattern.check.lowered.compile()(keys, np.roll(blocks, 1, axis=0))
    assert np.asarray(differs).tolist() == [True, False, True, True]
