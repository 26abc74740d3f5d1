"""Functions that do not all run on a TPU, and seeded random ones."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xrt
from xrt.dispatch.dispatcher import Dispatcher
from xrt.dispatch.table import Table

MATRIX = np.random.default_rng(0).uniform(-1, 1, (4, 4)).astype(np.float32)


def radius(x):
    """A TPU has no lowering for eig."""
    return jnp.abs(jnp.linalg.eigvals(x)).max()


@xrt.host_op
def flipped(x):
    return x[::-1]


def around_a_fallback(x):
    return flipped(x * 2) * 3


def head(x, rate, count, how):
    return getattr(x[:count] * rate, how)()


def smooth_radius(x):
    """The gradient of a maximum looks for it by equality, which fusion can break: jit then gives NaN."""
    return jnp.abs(jnp.linalg.eigvals(x)).mean()


def in_scan(x, reverse=False, radius=radius):
    def step(state, row):
        return jnp.tanh(state + row) / radius(state + x), state.sum(0) * row

    return lax.scan(step, x, x[:3], reverse=reverse)


def in_while(x):
    def step(state):
        return state[0] + 1, state[1] / 2 + x / radius(state[1]) / 100

    return lax.while_loop(lambda state: radius(state[1]) > 1, step, (0, x * 9))


def in_cond(x, index):
    return lax.switch(index, [lambda: x * 2, lambda: x / radius(x), lambda: flipped(x)]) + 1


def nested(x):
    def step(state, index):
        return in_cond(state, index), in_while(state)[0]

    return lax.scan(step, x, jnp.arange(3))


@jax.custom_vjp
def with_own_gradient(x):
    return x * radius(x)


with_own_gradient.defvjp(lambda x: (x * radius(x), x), lambda x, grad: (grad * flipped(x),))

_STEPS = [
    lambda a, b: a + b,
    lambda a, b: jnp.tanh(a @ b),
    lambda a, b: jnp.where(a.T > 2, b, jnp.sin(a)),
    lambda a, b: jnp.concatenate([a[:1], b[1:]]) - a.mean(0),
    lambda a, b: flipped(a),
    lambda a, b: a / (1 + radius(b + b.T)),
    lambda a, b: xrt.to_host(a) * 0.5,
    lambda a, b: a[xrt.to_host(jnp.arange(4)[::-1])],
    lambda a, b: jax.checkpoint(lambda: jax.nn.relu(flipped(b)))() - a,
    lambda a, b: lax.scan(lambda state, row: (flipped(state) / 2 + row, state[0] * b[1]), a, b)[1],
    lambda a, b: lax.cond(a[0, 0] > 7, flipped, jnp.cos, b),
    lambda a, b: lax.fori_loop(0, 2, lambda _, state: state / 2 + b, a),
]


def random_function(seed):
    rolls = random.Random(seed)
    steps = [
        (rolls.choice(_STEPS), rolls.randrange(2 + at), rolls.randrange(1 + at // 2, 2 + at))
        for at in range(7)
    ]

    def function(*values):
        for step, first, second in steps:
            values += (step(values[second], values[first]),)
        return values[-3:]

    return function


def refusals_of_hosts_that_differ():
    """Runs on every host of a job. The last host's results and numbers differ."""
    client, is_last = xrt.get_client(), jax.process_index() == jax.process_count() - 1
    everywhere = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P())
    x, dispatcher = client.transfer_to_device(MATRIX, everywhere), Dispatcher(client, Table())

    def shifted(x):
        return x + is_last

    dispatcher.table.register("shifted(x)", host=shifted)
    dispatcher.table.register("add(x, y)", device=jnp.add)
    dispatcher.ops.add(x, 0.0)  # Only the last host meets a new number below.
    refusals = []
    for call in (
        xrt.compile(xrt.host_op(shifted)),
        dispatcher.ops.shifted,
        lambda x: xrt.compile(lambda x, rate: x * rate)(x, float(is_last)),
        lambda x: dispatcher.ops.add(x, float(is_last)),
    ):
        try:
            call(x)
        except xrt.ArgumentError as error:
            refusals.append(str(error))
    with jax.set_mesh(everywhere.mesh):
        agreed = client.transfer_from_device(xrt.compile(flipped)(x))
    return refusals, np.array_equal(agreed, MATRIX[::-1])
