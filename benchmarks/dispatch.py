"""Static against dynamic dispatch, and the generated executor against `jax.core.eval_jaxpr`."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from interleaved import interleave, ratio

import xrt
from xrt.dispatch.dispatcher import Dispatcher
from xrt.dispatch.ops import built_in_ops

TARGET = 2
ROUNDS, CALLS, LAYERS = 200, 200, 30
VALUES = np.ones(8, np.float32)
CLIENT = xrt.get_client()


def dispatched(op: str, operand: Any, static: list[str]) -> Callable[[], None]:
    dispatcher = Dispatcher(CLIENT, built_in_ops())
    dispatcher.table.register("first(x, y)", host=lambda x, y: x)
    dispatcher.static_backends = static
    function = getattr(dispatcher.ops, op)

    def chain() -> None:
        state = operand
        for _ in range(CALLS):
            state = function(state, operand)
        if isinstance(state, xrt.Data):
            CLIENT.wait(state)

    return chain


def layers(x: jax.Array) -> jax.Array:
    for _ in range(LAYERS):
        x = jnp.tanh(x * x + x)
    return x


def with_fallbacks(x: jax.Array) -> jax.Array:
    return layers(xrt.host_op(np.flip)(layers(x)))


def executed(function: Callable[..., Any], mode: str) -> dict[str, Callable[[], object]]:
    x, compiled = jnp.asarray(VALUES), xrt.compile(function, mode=mode)
    traced = jax.make_jaxpr(function)(x)
    return {
        "slow": lambda: jax.block_until_ready(jax.core.eval_jaxpr(traced.jaxpr, traced.consts, x)),
        "fast": lambda: jax.block_until_ready(compiled(x)),
    }


def row(name: str, rivals: dict[str, Callable[[], object]], calls: int) -> float:
    seconds = interleave(rivals, ROUNDS)
    median, text = ratio(seconds["slow"], seconds["fast"])
    slow, fast = (np.median(seconds[at]) / calls * 1e6 for at in ("slow", "fast"))
    print(f"| {name} | {slow:.3g} | {fast:.3g} | {text} |")
    return median


def main() -> None:
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
    print(f"JAX {jax.__version__} on {jax.default_backend()}; medians of {ROUNDS} rounds, with 95% intervals")
    print("\n| Kernel | Dynamic, µs | Static, µs | Dynamic / static |\n|---|---|---|---|")
    handle = CLIENT.transfer_to_device(VALUES, jax.devices()[0])
    kernels = {"Empty": ("first", VALUES), "NumPy": ("add", VALUES), "Device": ("add", handle)}
    alone, *_ = [
        row(name, {"slow": dispatched(*call, []), "fast": dispatched(*call, ["host", "device"])}, CALLS)
        for name, call in kernels.items()
    ]
    print("\n| Graph | `eval_jaxpr`, µs | Generated, µs | `eval_jaxpr` / generated |\n|---|---|---|---|")
    row("On the host", executed(lambda x: layers(xrt.to_host(x)), "fused"), 1)
    row("On the device, op by op", executed(layers, "op_by_op"), 1)
    row("Two partitions and a fallback", executed(with_fallbacks, "fused"), 1)
    print(f"\nThe dispatch alone {'meets' if alone >= TARGET else 'misses'} the target of {TARGET}.")


if __name__ == "__main__":
    main()
