"""Functions as a user would write them, right and wrong."""

import os

import graphs
import jax
import jax.numpy as jnp
import known_verdicts
import numpy as np
from jax.sharding import PartitionSpec as P

import xrt

ROWS = np.arange(1, 97, dtype=np.float32).reshape(24, 4)
DRAWN = jax.ShapeDtypeStruct((24, 4), np.float32)
X = P("x")


def is_on_host(process):
    return jax.process_count() > 1 and jax.process_index() == process


def centred(x):
    return x - x.mean(0)


def plain(mesh):
    return xrt.Sharded(centred, (DRAWN,), X, X)


def too_large(mesh):
    return xrt.Sharded(centred, (jax.ShapeDtypeStruct((6 * 2**20, 2**20), np.float32),), X, X)


def by_hand(mesh):
    def own(x):
        return jax.lax.psum(x.sum(0), ("x", "y"))

    fn = jax.shard_map(own, mesh=mesh, in_specs=P(("x", "y")), out_specs=P())
    return xrt.Sharded(fn, (ROWS,), P(("x", "y")), P(), lambda x: x.sum(0), rtol=0)


def from_files(mesh):
    inputs = "a.npy", "b.parquet", "c.arrow"
    return xrt.Sharded(lambda a, b, c: (a - b + c)[::-1], inputs, X, X, lambda a, b, c: 3 * ROWS[::-1])


def from_a_file_by_hand(mesh):
    return known_verdicts.by_hand(mesh, lambda x: x / jax.lax.psum(x.sum(0), "x"), ("a.npy",), X, X)


def negated_when_sharded(mesh):
    return xrt.Sharded(lambda x: -x if mesh.size > 1 else x, (DRAWN,), X, X)


def reference_ends_its_process(mesh):
    return xrt.Sharded(centred, (ROWS,), X, X, lambda x: os._exit(7))


def forgets_its_psum(mesh):
    fn = jax.shard_map(lambda x: x.sum(0), mesh=mesh, in_specs=X, out_specs=P(), check_vma=False)
    return xrt.Sharded(fn, (ROWS,), X, P())


def slightly_off(mesh, **tolerance):
    return xrt.Sharded(lambda x: x * 1.01, (ROWS,), X, X, lambda x: x, **tolerance)


def slightly_off_by_leave(mesh):
    return slightly_off(mesh, rtol=0.02)


def nan_in_both(mesh):
    return xrt.Sharded(lambda x: jnp.sqrt(x - 2), (ROWS,), X, X)


def nan_in_the_result(mesh):
    return xrt.Sharded(lambda x: jnp.sqrt(x - 2), (ROWS,), X, X, lambda x: np.abs(x - 2) ** 0.5)


def nan_in_the_reference(mesh):
    return xrt.Sharded(lambda x: x, (ROWS,), X, X, lambda x: np.where(x == 1, np.nan, x))


def planted(fault, sharded):
    if is_on_host(0):
        import faults

        faults.mend()
        getattr(faults, fault)()
    return sharded


def corrupted_element(mesh):
    return planted("corrupt_results", plain(mesh))


def swapped_shards(mesh):
    return planted("swap_results", plain(mesh))


def differing_replica(mesh):
    return planted("nudge_results", xrt.Sharded(lambda x: x.sum(0), (DRAWN,), X, P()))


def differing_input(mesh):
    return xrt.Sharded(centred, (ROWS + is_on_host(0),), X, X)


def differing_constant(mesh):
    table = np.arange(4096, dtype=np.float32)  # Newer JAX leaves a large constant out of a program's text.
    table[2000] += is_on_host(0)
    return xrt.Sharded(lambda x: x * (table * x[0, 0]).sum(), (ROWS,), X, X)


def raises_on_one_host(mesh):
    if is_on_host(0):
        raise FileNotFoundError("no vocabulary")
    return plain(mesh)


def raises(mesh):
    return {}["missing"]


def raises_in_fn(mesh):
    return xrt.Sharded(lambda x: x @ x, (ROWS,), X, X)


def raises_in_the_reference(mesh):
    return xrt.Sharded(centred, (ROWS,), X, X, lambda x: 1 / 0)


def exits(mesh):
    os._exit(7)


def returns_a_tuple(mesh):
    return centred, (ROWS,), X, X


def does_not_divide(mesh):
    return xrt.Sharded(centred, (ROWS[:5],), X, X)


def output_does_not_divide(mesh):
    return xrt.Sharded(lambda x: x[:5], (ROWS,), X, X)


def unknown_axis(mesh):
    return xrt.Sharded(centred, (ROWS,), P("data"), X)


def no_comma(mesh):
    return xrt.Sharded(centred, (ROWS), X, X)


def too_many_specs(mesh):
    return xrt.Sharded(centred, (ROWS,), (X, X), X)


def reference_of_another_shape(mesh):
    return xrt.Sharded(centred, (ROWS,), X, X, lambda x: x[0])


def missing_file(mesh):
    return xrt.Sharded(centred, ("absent.npy",), X, X)


def underflows(mesh):
    return xrt.Sharded(centred, (np.where(ROWS == 7, 1e-40, ROWS.astype(float)),), X, X)


def number_underflows(mesh):
    return xrt.Sharded(jnp.add, (ROWS, 1e-50), (X, P()), X)


def state_of_other_leaves(mesh):
    state = known_verdicts.State([ROWS] * mesh.size, sum)
    return xrt.Sharded(lambda state: state.apply(state.weights), (state,), X, X)


def takes_nothing():
    pass


def miscounts(mesh):
    def fn(x):
        return x * 2, (x > 0).sum() + 1

    return xrt.Sharded(fn, (ROWS,), X, (X, P()), lambda x: (x * 2, x.size), rtol=0.1, atol=2)


def cancels(mesh):
    return xrt.Sharded(lambda x: centred(x).mean(0), (DRAWN,), X, P())


def tiny_and_off(mesh):
    return xrt.Sharded(lambda x: x * 1.01e-9, (DRAWN,), X, X, lambda x: x * 1e-9)


def overflows(mesh):
    rows = (100 * ROWS).astype(np.float16)
    return xrt.Sharded(lambda x: x.sum(0), (rows,), X, P(), lambda x: x.astype(np.float32).sum(0))


def steps_by_a_number(mesh):
    def fn(weights, rate):
        return jax.lax.fori_loop(0, 2, lambda _, at: at - rate * at, weights)

    return xrt.Sharded(fn, (DRAWN.update(dtype=jnp.bfloat16), 0.1), (X, P()), X)


def wrong_as_timed(mesh):
    def fn(x):
        return x + (jax.config.jax_default_matmul_precision != "highest")

    return xrt.Sharded(fn, (ROWS,), X, X)


def depends_on_the_mesh(mesh):
    return xrt.Sharded(lambda x: x / mesh.size, (ROWS,), X, X)


def reference_with_other_keys(mesh):
    return xrt.Sharded(lambda x: {"low": x - 1, "high": x + 1}, (ROWS,), X, X, lambda x: (x - 1, x + 1))


def rounds_otherwise_on_the_driver(mesh):
    return xrt.Sharded(centred, (ROWS if jax.process_count() > 1 else np.nextafter(ROWS, 0),), X, X)


def unseeded(mesh):
    return xrt.Sharded(centred, (np.random.default_rng().random((24, 4)),), X, X)


def partly_on_the_host(mesh):
    def fn(x):
        def step(state, _):
            return state / graphs.radius(state.T @ state / 24), state[0]

        scaled, firsts = jax.lax.scan(step, x * 2, length=2)
        return graphs.flipped(scaled), scaled + 1, xrt.to_host(firsts) * 2, x

    return xrt.Sharded(fn, (DRAWN,), X, (X, X, P(), P()))


def differing_host_constant(mesh):
    return xrt.Sharded(lambda x: xrt.host_op(np.add)(x, ROWS + is_on_host(0)), (ROWS,), X, X)


def uses_numpy(mesh):
    return xrt.Sharded(lambda x: np.sort(x), (ROWS,), X, X)
