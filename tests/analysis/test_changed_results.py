"""What a comparison says of outputs, checks, tests, collectives and known faults."""

import json

import jax
import jax.numpy as jnp
import pytest
import stored_runs
from jax.sharding import PartitionSpec as P
from stored_sides import case, store

import xrt
from xrt.analysis.comparison.verdict import compare


def compared(tmp_path, base, new, **of_new):
    runs = (
        store(tmp_path / "base", case(runs=0, **base)),
        store(tmp_path / "new", case(runs=0, **new), **of_new),
    )
    return compare(*([xrt.load_run(run)] for run in runs))


def said(found):
    return [(at["what"], at["name"], at["change"]) for at in found["changes"]]


def outputs(mesh=4, dtype=jnp.float32, scale=1.0, nudge=0, swap=False, **tolerance):
    def fn(x, w):
        y = jnp.tanh(x @ w / 16)
        top = jnp.argmax(x, axis=1).at[3].add(nudge)
        return {"loss": (y * y).sum(), "scaled": y * scale, "top": top, "y": y[::-1] if swap else y}

    def build(mesh):
        inputs = jax.ShapeDtypeStruct((64, 512), dtype), jax.ShapeDtypeStruct((512, 32), dtype)
        return xrt.Sharded(fn, inputs, (P(None, "x"), P("x")), **tolerance)

    return {
        "tables": {
            "outputs": xrt.verify(build, mesh={"x": mesh})
            .outputs.drop_columns(["stage", "case_id"])
            .to_pylist()
        }
    }


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("both", "new", "changed"),
    [
        ({}, {"mesh": 2}, []),
        ({"dtype": jnp.bfloat16}, {"mesh": 2}, []),
        ({}, {"scale": 1.0001, "nudge": 1, "swap": True}, ["scaled", "top", "y"]),
        ({"rtol": 0.01, "atol": 1e-5}, {"scale": 1.03, "mesh": 2}, ["scaled"]),
    ],
)
def test_another_order_of_summing_is_no_change_and_a_slight_real_one_is(tmp_path, both, new, changed):
    before, after = outputs(**both), outputs(**both, **new)
    assert before["tables"]["outputs"] != after["tables"]["outputs"]
    found = compared(tmp_path, before, after)
    assert [name for _, name, _ in said(found)] == [f"output {leaf}" for leaf in changed]
    assert (found["verdict"], found["leaves_compared"]) == ("regression" if changed else "no_regression", 4)


def leaf(value, noise=0.001, **row):
    return {
        "tables": {
            "outputs": [{"leaf": "y", "fingerprint": value and [value] * 8, "fingerprint_noise": noise}]
        }
    } | row


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("new", "manifest", "verdict", "change"),
    [
        (leaf(2), {}, "regression", "changed"),
        (
            leaf(2, traits=stored_runs.traits()[:-1] + ', "target": "other:build"}'),
            {},
            "no_regression",
            "changed",
        ),
        (leaf(2, input_shapes=json.dumps([[8]])), {}, "no_regression", "changed"),
        (leaf(2), {"config": {"seed": 1}}, "no_regression", "changed"),
        (leaf(None), {}, "undecided", "not compared"),
        ({}, {}, "undecided", "not compared"),
        (leaf(2, noise=None), {}, "undecided", "not compared"),
    ],
)
def test_a_changed_output_fails_unless_it_had_to_change(tmp_path, new, manifest, verdict, change):
    found = compared(tmp_path, leaf(1), new, **manifest)
    assert (found["verdict"], said(found)) == (verdict, [("output", "y", change)])


@pytest.mark.any_jax
def test_checks_tests_collectives_and_known_faults_that_are_new_or_gone(tmp_path):
    def side(version, check, test, op, size, fault):
        checks = [{"check": check, "passed": True}, {"check": test, "passed": True, "outcome": "passed"}]
        sent = [
            {
                "op": name,
                "axes": ["data"],
                "dtype": "float32",
                "bytes": at,
                "count": 1,
                "source": f"a.py:{version}",
            }
            for name, at in ((op, 1024), ("all_reduce", size), ("ppermute", 8))
        ]
        faults = [
            {"kind": "known_fault", "message": f"JAX {version} can {at}\nSeen"} for at in ("abort", fault)
        ]
        return {"tables": {"checks": checks, "collectives": sent, "findings": faults}}

    found = compared(
        tmp_path,
        side(10, "c1", "t1", "all_gather", 1024, "hang"),
        side(12, "c2", "t2", "all_to_all", 2048, "err"),
    )
    assert found["verdict"] == "no_regression"
    assert sorted(said(found)) == [
        ("check", "c1", "gone"),
        ("check", "c2", "new"),
        ("collective", "all_gather of float32 over data", "gone"),
        ("collective", "all_reduce of float32 over data", "changed"),
        ("collective", "all_to_all of float32 over data", "new"),
        ("known fault", "JAX can err", "new"),
        ("known fault", "JAX can hang", "gone"),
        ("test", "t1", "gone"),
        ("test", "t2", "new"),
    ]
    details = {at["detail"] for at in found["changes"]}
    assert {"from 1 KiB in 1 call to 2 KiB in 1 call", "1 KiB in 1 call, at a.py:12"} <= details
