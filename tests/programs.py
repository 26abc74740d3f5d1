"""More programs whose verdict is known. Each takes the mesh, and whether to plant its bug."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from known_verdicts import ROWS, by_hand, normal, pmean, psum

import xrt

COLUMNS = P(None, "x")
BF16 = jnp.bfloat16
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def off(bug, by):
    """A factor that is 1 on one device."""
    return 1 + by * bug * (lax.axis_size("x") > 1)


def split_product(mesh, finish, dtype=np.float32, **options):
    inputs = normal(1, 96, 192, dtype=dtype), normal(2, 192, 48, scale=0.1, dtype=dtype)
    return by_hand(mesh, lambda x, w: finish(psum(x @ w)), inputs, (COLUMNS, ROWS), P(), **options)


@program
def long_sum(mesh, bug):
    x = jax.ShapeDtypeStruct((3 * 2**20,), np.float32)
    return by_hand(mesh, lambda x: psum(jnp.abs(x).sum()) * off(bug, 2e-5), (x,), ROWS, P())


@program
def long_vector_product(mesh, bug):
    inputs = normal(1, 3 * 2**15) + 1, normal(2, 3 * 2**15, 8) + 1
    return by_hand(mesh, lambda v, x: psum(v @ x) * off(bug, 2e-4), inputs, ROWS, P())


@program
def numpy_adds_in_one_chain(mesh, bug):
    def body(x):
        return pmean(x.mean(0)) * off(bug, 2e-4)

    return by_hand(mesh, body, (normal(1, 3 * 2**13, 8) + 3,), ROWS, P(), reference=lambda x: x.mean(0))


@program
def bfloat16_against_float64(mesh, bug):
    def reference(x, w):
        return np.mean(0.7 * np.tanh(x.astype(float) @ w.astype(float)) ** 2)

    def finish(y):
        return jnp.mean(0.7 * jnp.tanh(y) ** 2, dtype=np.float32) * off(bug, 0.03)

    return split_product(mesh, finish, BF16, reference=reference)


@program
def dot_algorithm_against_numpy(mesh, bug):
    def body(x, w):
        return psum(jnp.dot(x, w, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)) * off(bug, 0.03)

    inputs = normal(1, 96, 192), normal(2, 192, 48)
    return by_hand(mesh, body, inputs, (COLUMNS, ROWS), P(), reference=np.matmul)


@program
def added_mask(mesh, bug):
    return split_product(mesh, lambda y: y * off(bug, 1e-5) - 1e9 * np.tri(96, 48, 40, np.float32))


@program
def infinite_mask(mesh, bug):
    return split_product(mesh, lambda y: jnp.where(np.tri(96, 48, dtype=bool), -np.inf, y * off(bug, 1e-5)))


@program
def least_float_as_a_mask(mesh, bug):
    def finish(y):
        mask = jnp.where(np.tri(96, 48, dtype=bool), jnp.finfo(BF16).min, 0).astype(BF16)
        return jax.nn.softmax(y * off(bug, 0.15) + mask)

    return split_product(mesh, finish, BF16)


@program
def wholly_masked_rows(mesh, bug):
    is_padding = (np.arange(96) % 7 == 0)[:, None].astype(np.float32)

    def finish(y):
        def loss(y):
            return jnp.sin(jax.nn.softmax((y + is_padding * -1e30) / 3) @ y.T).sum()

        return jax.grad(jax.checkpoint(loss))(y) * off(bug, 1e-4)

    return split_product(mesh, finish)


@program
def one_element_beside_a_cancellation(mesh, bug):
    def finish(y):
        return y.at[0].set((y[0] + 1e5) * 1.1 - 1.1e5 - 1.1 * y[0]).at[50, 5].add((off(bug, 1) - 1) * 1e-3)

    return split_product(mesh, finish)


@program
def subnormal_gradients(mesh, bug):
    def body(w, x):
        return pmean(jax.grad(lambda w: jnp.mean((x @ w) ** 2))(w)) * off(bug, 0.5)

    inputs = normal(1, 32, 256, scale=0.01, dtype=np.float16), normal(2, 384, 32, scale=0.3, dtype=np.float16)
    return by_hand(mesh, body, inputs, (P(), ROWS), P())


@program
def mean_of_signs(mesh, bug):
    return by_hand(
        mesh, lambda x: pmean(x.mean(0)) * off(bug, 1e-4), (np.sign(normal(1, 36, 256)),), ROWS, P()
    )


@program
def saturated_against_float64(mesh, bug):
    def reference(x):
        return 1 / (1 + np.exp(-x.astype(float))) - 1

    inputs = (normal(1, 96, 32, scale=10),)
    return by_hand(
        mesh, lambda x: jax.nn.sigmoid(x) * off(bug, 1e-5) - 1, inputs, ROWS, ROWS, reference=reference
    )


@program
def gradient_of_a_saturated_gelu(mesh, bug):
    return split_product(
        mesh, lambda y: jax.grad(lambda y: jax.nn.gelu(100 * y).sum())(y) * off(bug, 0.1), BF16
    )


@program
def sum_over_an_axis_of_vmap(mesh, bug):
    def body(x):
        return jax.vmap(lambda row: row - lax.pmean(row, ("rows", "x")), axis_name="rows")(x) * off(bug, 1e-4)

    return by_hand(mesh, body, (normal(1, 96, 32),), ROWS, ROWS)


@program
def mutable_total(mesh, bug):
    def fn(x):
        total = jax.new_ref(jnp.zeros(32))
        total[...] += x.sum(0)
        return total[...] * (1 + 1e-4 * bug * (mesh.size > 1))

    return xrt.Sharded(fn, (normal(1, 96, 32),), ROWS, P())


@program
def mostly_zero(mesh, bug):
    return split_product(mesh, lambda y: jax.nn.relu(y - 4) * off(bug, 1e-4))


@program
def one_small_element_among_large_rows(mesh, bug):
    scales = np.logspace(-6, 6, 96, dtype=np.float32)[:, None]
    return split_product(mesh, lambda y: (y * scales).at[3, 5].multiply(off(bug, 1e-3)))


@program
def one_element_in_bfloat16(mesh, bug):
    return split_product(mesh, lambda y: y.at[3, 5].add(off(bug, 0.3) - 1), BF16)


@program
def mostly_copied(mesh, bug):
    def finish(y):
        return jnp.asarray(normal(3, 4096, 48, dtype=BF16)).at[:4].set(y[:4] * off(bug, 0.04))

    return split_product(mesh, finish, BF16)


@program
def parts_cast_before_their_sum(mesh, bug):
    def body(x, w):
        return psum(x @ w) * off(bug, 1e-5), psum((x @ w).astype(BF16))

    return by_hand(mesh, body, (normal(1, 96, 192), normal(2, 192, 48)), (COLUMNS, ROWS), P())


@program
def largest_few(mesh, bug):
    def finish(y):
        values, places = lax.top_k(y, 4)
        return values, y.argmax(-1), places + (off(bug, 1) - 1), (y > 0).sum(), y > 0

    return split_product(mesh, finish, BF16)


@program
def count_is_exact(mesh, bug):
    def body(x):
        return psum((x > 0).astype(np.float32).sum()) + (off(bug, 1) - 1)

    return by_hand(mesh, body, (normal(1, 3 * 2**10, 64),), ROWS, P())


@program
def whole_numbers_whose_parts_round(mesh, bug):
    def body(x, w):
        parts = lax.all_gather(lax.reduce_precision(x @ w, 8, 7), "x")
        return parts.astype(np.float32).sum(0) * off(bug, 0.05)

    inputs = (
        np.round(normal(seed, *shape, scale=8)).astype(BF16)
        for seed, shape in enumerate([(96, 192), (192, 48)])
    )
    return by_hand(mesh, body, tuple(inputs), (COLUMNS, ROWS), P())


@program
def expert_capacity(mesh, bug):
    def body(x):
        chosen = jax.nn.one_hot(lax.all_gather(x, "x", tiled=True).argmax(-1), 8)
        place = (jnp.cumsum(chosen, 0) * chosen).sum(-1)
        return jnp.where(place <= 10 + (off(bug, 1) - 1), jnp.floor(place / 3) + pmean(x.mean()), 0)

    return by_hand(mesh, body, (normal(1, 96, 8),), ROWS, P())


@program
def dropout(mesh, bug):
    def finish(y):
        key = jax.random.key(0)
        return (y * jax.random.bernoulli(key, 0.9, y.shape) + jax.random.normal(key, y.shape)).sum(0) * off(
            bug, 1e-4
        )

    return split_product(mesh, finish)


@program
def new_weights_after_a_small_step(mesh, bug):
    def body(w, x):
        return w - 1e-4 * (psum if bug else pmean)(jax.grad(lambda w: jnp.mean(jax.nn.relu(x @ w) ** 2))(w))

    return by_hand(mesh, body, (normal(1, 32, 64), normal(2, 96, 32)), (P(), ROWS), P())


@program
def loop_until_it_settles(mesh, bug):
    def body(a):
        def step(state):
            v = psum(a.T @ (a @ state[0]))
            return v / jnp.linalg.norm(v), state[0]

        v, _ = lax.while_loop(lambda at: abs(at[0] - at[1]).max() > 1e-4, step, (jnp.ones(8), jnp.zeros(8)))
        return lax.cond(v[0] > 0, lambda: v * off(bug, 1e-2), lambda: -v)

    return by_hand(mesh, body, (normal(1, 96, 8) + 0.5,), ROWS, P())


@program
def loop_until_nothing_changes(mesh, bug):
    def finish(y):
        def newton(state):
            return jnp.minimum(state[0], (state[0] + abs(y[:8]) / state[0]) / 2) * 1, state[0]

        start = jnp.full((8, 48), 9.0), jnp.zeros((8, 48))
        return lax.while_loop(lambda at: (at[0] != at[1]).any(), newton, start)[0] * off(bug, 1e-2)

    return split_product(mesh, finish)


@program
def solver_with_a_collective_inside(mesh, bug):
    def body(a, b):
        return jax.scipy.sparse.linalg.cg(lambda v: psum(a.T @ (a @ v)), b, tol=1e-7)[0] * off(bug, 1e-4)

    return by_hand(mesh, body, (normal(1, 96, 8), normal(2, 8)), (ROWS, P()), P())


@program
def factorisations(mesh, bug):
    def finish(y):
        gram = y.T @ y
        solved = jnp.linalg.solve(gram, y[0]) * off(bug, 1e-3)
        return jnp.linalg.cholesky(gram), jnp.linalg.eigh(gram), jnp.linalg.qr(y), solved

    return split_product(mesh, finish)


@program
def complex_numbers(mesh, bug):
    return split_product(
        mesh, lambda y: ((at := jnp.fft.fft(y)) * np.exp(1e-4j * (off(bug, 1) - 1)), at.imag)
    )


@program
def quantized(mesh, bug):
    def finish(y):
        scaled = y / abs(y).max() * 448
        return scaled.astype(jnp.float8_e4m3fn), jnp.round(scaled / 4 * off(bug, 0.02)).astype(np.int8)

    return split_product(mesh, finish)


@program
def half_precision(mesh, bug):
    return split_product(mesh, lambda y: jnp.exp(y - 10) * off(bug, 0.02), np.float16)


@program
def root_of_a_cancellation(mesh, bug):
    def body(x):
        return jnp.sqrt(jnp.maximum(pmean((x * x).mean(0)) - pmean(x.mean(0)) ** 2, 0)) * off(bug, 1e-2)

    return by_hand(mesh, body, (normal(1, 96, 32) * np.linspace(0, 1, 32, dtype="f") + 3,), ROWS, P())


@program
def convolution_and_pooling(mesh, bug):
    def loss(w, x):
        y = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME"))
        return jnp.mean(lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID") ** 2)

    def body(w, x):
        return pmean(jax.grad(loss)(w, x)) * off(bug, 1e-3)

    return by_hand(mesh, body, (normal(1, 8, 3, 3, 3), normal(2, 24, 3, 8, 8)), (P(), ROWS), P())


@program
def crowded_embedding_gradient(mesh, bug):
    def body(rows, ids):
        return psum(jax.ops.segment_sum(rows, ids, 512)) * off(bug, 0.3)

    ids = np.random.default_rng(0).zipf(1.5, 768).clip(0, 511).astype(np.int32)
    return by_hand(mesh, body, (normal(1, 768, 16, dtype=BF16), ids), ROWS, P())


@program
def checked_variance_and_constraints(mesh, bug):
    local = jax.shard_map(
        lambda x, w: psum(x @ w) * off(bug, 1e-4), mesh=mesh, in_specs=(COLUMNS, ROWS), out_specs=P()
    )

    @jax.jit
    def fn(x, w, rate):
        def loss(w):
            return jnp.sin(lax.with_sharding_constraint(local(x, w), NamedSharding(mesh, ROWS))).sum()

        return {"step": rate * jax.grad(jax.checkpoint(loss))(w), "none": None, "empty": x[:0], "fixed": 3.0}

    return xrt.Sharded(
        fn, (normal(1, 96, 192), normal(2, 192, 48, scale=0.1), 0.1), (COLUMNS, ROWS, P()), P()
    )


@program
def one_input_for_each_device(mesh, bug):
    parts = [normal(seed, 24, 4) for seed in range(mesh.size)]
    return by_hand(mesh, lambda parts: psum(sum(parts).sum(0)) * off(bug, 1e-4), (parts,), ROWS, P())
