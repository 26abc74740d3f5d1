"""What a call through each client costs, against `jax.jit`."""

import itertools
import os
from collections.abc import Callable

import jax
import numpy as np
from interleaved import interleave, ratio
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import xrt

TARGET = 1.15
ROUNDS = 200
VALUES = np.zeros(8, np.float32)


def add_one(*arrays: jax.Array) -> list[jax.Array]:
    return [array + 1 for array in arrays]


def through_jit(sharding: NamedSharding, arrays: int, calls: int) -> Callable[[], None]:
    jitted, start = jax.jit(add_one), [jax.device_put(VALUES.copy(), sharding) for _ in range(arrays)]

    def chain() -> None:
        state = start
        for _ in range(calls):
            state = jitted(*state)
        state[-1].block_until_ready()

    return chain


def through_client(name: str, sharding: NamedSharding, arrays: int, calls: int) -> Callable[[], None]:
    client = xrt.get_client(name)
    start = [client.transfer_to_device(VALUES, sharding) for _ in range(arrays)]
    executable = client.compile(xrt.Program.from_function(add_one, *(data.spec for data in start)))

    def chain() -> None:
        state = start
        for _ in range(calls):
            state = client.execute_replicated(executable, state)
        client.wait(state[-1])

    return chain


def main() -> None:
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
    jax.config.update("jax_num_cpu_devices", 4)
    print(
        f"JAX {jax.__version__} on {jax.default_backend()}; medians of {ROUNDS} rounds, with 95% intervals\n"
    )
    print("| Devices | Arrays | `jit`, µs | pjrt / `jit` | ifrt / `jit` |\n|---|---|---|---|---|")
    missed = []
    for devices, (arrays, calls) in itertools.product(
        sorted({1, 2, jax.device_count()}), [(1, 200), (300, 5)]
    ):
        sharding = NamedSharding(Mesh(np.array(jax.devices()[:devices]), ("x",)), PartitionSpec("x"))
        rivals = {name: through_client(name, sharding, arrays, calls) for name in ("pjrt", "ifrt")}
        seconds = interleave({"jit": through_jit(sharding, arrays, calls), **rivals}, ROUNDS)
        medians, texts = zip(*(ratio(seconds[name], seconds["jit"]) for name in rivals), strict=True)
        print(
            f"| {devices} | {arrays} | {np.median(seconds['jit']) / calls * 1e6:.0f} | {' | '.join(texts)} |"
        )
        missed += [
            f"{name}, {devices} x {arrays}" for name, at in zip(rivals, medians, strict=True) if at > TARGET
        ]
    print(f"\nOver the target of {TARGET}: {'; '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
