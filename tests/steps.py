"""Right programs as people write them, each with the settings of the stage that it needs."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import io_callback
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xrt

GRID, EXPLICIT = {"mesh": {"data": -1, "model": 2}}, {"axis_types": "explicit"}
RIGHT = {}
X = np.random.default_rng(0).normal(size=(24, 8)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(8, 12)).astype(np.float32)


def right(*settings):
    def listed(target):
        RIGHT[target.__name__] = {name: value for own in settings for name, value in own.items()}
        return target

    return listed


def floats(mesh, shape, *spec, **memory):
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P(*spec), **memory))


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


@right(GRID)
def shardings_for_specs(mesh):
    rows, columns = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "model"))
    return xrt.Sharded(jax.grad(loss), (W, X), (columns, rows), columns)


@right(GRID)
def shardings_of_the_inputs(mesh):
    return xrt.Sharded(jnp.matmul, (floats(mesh, (24, 8), "data"), floats(mesh, (8, 12), None, "model")))


@right(GRID)
def an_array_on_the_devices(mesh):
    return xrt.Sharded(jax.grad(loss), (W, jax.device_put(X, NamedSharding(mesh, P("data")))))


@right(GRID)
def shardings_of_the_jit(mesh):
    rows, columns = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "model"))
    step = jax.jit(lambda w, x: w - jax.grad(loss)(w, x), in_shardings=(columns, rows), donate_argnums=0)
    return xrt.Sharded(step, (W, X))


@right(GRID)
def bare_specs_in_the_jit(mesh):
    def fn(w, x):
        return jax.grad(loss)(jax.device_put(w, P(None, "model")), x)

    return xrt.Sharded(jax.jit(fn, in_shardings=(P(), P("data")), out_shardings=P()), (W, X))


@right()
def names_that_collide(mesh):
    like = jnp.asarray(X)
    inputs = {"a": {"b": jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=like.sharding)}, "a.b": X}
    return xrt.Sharded(functools.partial(jax.tree.map, jnp.cumsum), (inputs,), P("x"))


@right()
def specs_of_the_shard_map(mesh):
    total = jax.shard_map(lambda x: jax.lax.psum(x.sum(0), "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
    return xrt.Sharded(total, (X,))


@right()
def static_arguments(mesh):
    step = jax.jit(lambda x, power: (x**power).sum(0), static_argnames="power", donate_argnames="x")
    return xrt.Sharded(functools.partial(step, power=2), (X,), P("x"))


@right({"mesh": dict(zip("abcdef", [1, -1, 1, 1, 2, 1], strict=True))})
def six_axes(mesh):
    return xrt.Sharded(lambda x: x.T @ x, (X,), P(("a", "b"), ("e", "f")))


@right(GRID, EXPLICIT)
def explicit_axes(mesh):
    def fn(w, x):
        assert jax.typeof(x).sharding.spec == P("data", None)
        return jax.grad(lambda w: jnp.tanh(jnp.dot(x, w, out_sharding=P("data"))).mean())(w)

    return xrt.Sharded(fn, (W, X), (P("model"), P("data")))


@right(GRID, {"axis_types": {"data": "explicit"}})
def mixed_axis_types(mesh):
    assert mesh.axis_types == (AxisType.Explicit, AxisType.Auto)
    return xrt.Sharded(jax.grad(loss), (W, X), (P(None, "model"), P("data")))


@right(EXPLICIT)
def a_shard_map_on_explicit_axes(mesh):
    fn = jax.shard_map(lambda x: jax.lax.pmean(jnp.exp(x).mean(0), "x"), out_specs=P())
    return xrt.Sharded(fn, (X,), P("x"))


@right()
def a_mesh_of_its_own(mesh):
    devices = mesh.devices.reshape(-1, min(2, mesh.size))
    own = Mesh(devices, ("rows", "columns"), axis_types=(AxisType.Explicit,) * 2)
    inputs = floats(own, (24, 8), "rows", "columns"), floats(own, (8, 12), "columns")
    return xrt.Sharded(functools.partial(jnp.dot, out_sharding=P("rows")), inputs)


@right(GRID, EXPLICIT)
def unreduced_output(mesh):
    partial_sums = P("data", unreduced={"model"})
    fn = functools.partial(jnp.dot, out_sharding=partial_sums)
    return xrt.Sharded(fn, (X, W), (P("data", "model"), P("model")), partial_sums)


@right(EXPLICIT)
def unreduced_by_hand(mesh):
    def body(x):
        return jax.lax.pcast(x.T @ x, "x", to="unreduced")

    return xrt.Sharded(jax.shard_map(body, out_specs=P(unreduced={"x"})), (X,), P("x"))


@right(EXPLICIT)
def gradient_of_a_reduced_input(mesh):
    return xrt.Sharded(jax.grad(loss), (W, X), (P(reduced={"x"}), P("x")))


@right()
def host_memory(mesh):
    def fn(moment, x):
        moment = 0.9 * jax.device_put(moment, jax.memory.Space.Device) + x
        return jax.device_put(moment, jax.memory.Space.Host), moment.sum(0)

    return xrt.Sharded(
        fn, (floats(mesh, (24, 8), "x", memory_kind="pinned_host"), floats(mesh, (24, 8), "x"))
    )


@right()
def keys_in_and_out(mesh):
    def fn(key, keys, x):
        noise = jax.vmap(lambda own: jax.random.normal(own, (8,)))(keys)
        return jax.random.split(key, 24), (x + noise).sum(0)

    keys = jax.ShapeDtypeStruct((24,), jax.random.key(0).dtype)
    return xrt.Sharded(fn, (jax.random.key(7), keys, X), (P(), P("x"), P("x")), (P("x"), P()))


@right()
def a_key_for_the_reference(mesh):
    def fn(key, x):
        return jax.random.fold_in(key, 1), x * jax.random.bernoulli(key, 0.5, x.shape)

    return xrt.Sharded(fn, (jax.random.key(7), X), (P(), P("x")), reference=fn)


@right()
def float0(mesh):
    def fn(table, ids, tangent):
        return jax.grad(lambda *at: (at[0][at[1]] ** 2).sum(), (0, 1), allow_int=True)(table, ids), tangent

    ids = xrt.Generated((24,), np.int32, high=len(W))
    return xrt.Sharded(fn, (W, ids, np.zeros(24, jax.dtypes.float0)), (P(), P("x"), P("x")))


@right()
def int4(mesh):
    def fn(weights, given, x):
        return x @ (weights.astype(np.float32) + given.astype(np.float32)), weights.T

    inputs = jax.ShapeDtypeStruct((8, 12), jnp.int4), np.ones((8, 12), jnp.uint4), X
    return xrt.Sharded(fn, inputs, (P(None, "x"), P(), P("x")))


@right()
def generated_ranges(mesh):
    variance = xrt.Generated((24, 8), jnp.bfloat16, low=1e-3, high=2)
    return xrt.Sharded(lambda v: jax.lax.rsqrt(v.astype(np.float32)).sum(0), (variance,), P("x"))


@right()
def optax_state(mesh):
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 9)))

    def init(key):
        w = jax.lax.with_sharding_constraint(jax.random.normal(key, W.shape), P(None, "x"))
        return w, adam.init(w)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        updates, moments = adam.update(jax.grad(loss)(state[0], x), state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    return xrt.Sharded(step, (xrt.Init(init), X), (None, P("x")))


@right()
def linen_with_batch_statistics(mesh):
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=False)])
    step = functools.partial(model.apply, mutable="batch_stats")
    return xrt.Sharded(step, (xrt.Init(lambda key: model.init(key, X)), X), (P(), P("x")))


def nnx_step(mesh, combine):
    def init(key):
        rngs = nnx.Rngs(key)
        model = nnx.Sequential(nnx.Linear(8, 4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs))
        return model, nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)

    @nnx.jit
    def step(state, x):
        model, optimizer = state
        value, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, jax.shard_map(combine, in_specs=P(), out_specs=P(), check_vma=False)(grads))
        return value

    return xrt.Sharded(step, (xrt.Init(init), X), (P(), P("x")))


@right(GRID)
def nnx_with_its_own_specs(mesh):
    def init(key):
        kernel = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        return nnx.Linear(8, 4, kernel_init=kernel, rngs=nnx.Rngs(key))

    with jax.set_mesh(mesh):
        layout = nnx.get_partition_spec(nnx.state(nnx.eval_shape(init, jax.random.key(0))))
    return xrt.Sharded(nnx.grad(lambda model, x: model(x).var()), (xrt.Init(init), X), (layout, P("data")))


@right(GRID)
def linen_that_takes_no_mesh(mesh):
    kernel = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model", None))
    model = nn.DenseGeneral((2, 3), kernel_init=kernel)
    return xrt.Sharded(model.apply, (xrt.Init(lambda key: model.init(key, X)), X), (P(), P("data")))


@right()
def nnx_in_place(mesh):
    return nnx_step(mesh, lambda grads: jax.lax.pmean(grads, "x"))


@right()
def nnx_split(mesh):
    def step(state, x):
        model = nnx.merge(*state)
        return nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)

    init = xrt.Init(lambda key: nnx.split(nnx.Linear(8, 4, rngs=nnx.Rngs(key))))
    return xrt.Sharded(step, (init, X), (P(), P("x")))


@right()
def prints(mesh):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(w, x):
        jax.debug.print("the loss is {}", loss(w, x))
        return w - jax.grad(loss)(w, x)

    return xrt.Sharded(step, (W, X), (P(), P("x")))


@right()
def calls_back_in_a_shard_map(mesh):
    def body(x):
        jax.debug.print("shard {} of {}", jax.lax.axis_index("x"), jax.lax.axis_size("x"))
        io_callback(lambda x: None, None, x)
        return jax.lax.psum(jax.pure_callback(np.sin, x, x).sum(0), "x")

    return xrt.Sharded(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False), (X,))


def dropout(mesh, key_of_shard, has_reference=True):
    def dropped(key, x):
        return x * jax.random.bernoulli(key, 0.9, x.shape)

    def body(key, x):
        return jax.lax.psum(dropped(key_of_shard(key), x).sum(0), "x")

    def reference(key, x):
        shards = enumerate(np.split(x, mesh.size))
        return sum(dropped(jax.random.fold_in(key, number), rows).sum(0) for number, rows in shards)

    fn = jax.shard_map(body, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    return xrt.Sharded(fn, (jax.random.key(0), X), reference=reference if has_reference else None)


@right()
def dropout_by_shard(mesh, **options):
    return dropout(mesh, lambda key: jax.random.fold_in(key, jax.lax.axis_index("x")), **options)


def same_key_on_every_shard(mesh):
    return dropout(mesh, lambda key: key)


def nnx_with_a_psum(mesh):
    return nnx_step(mesh, lambda grads: jax.lax.psum(grads, "x"))


def gathers_its_weights(mesh):
    """The constraint is a slip, meant for another layer."""

    def fn(w, x):
        return (x @ jax.lax.with_sharding_constraint(w, P())).sum()

    return xrt.Sharded(fn, (W, X), (P(None, "model"), P("data")))
