"""ifrt against pjrt on both models. Exits with 1 if they make different numbers of copies."""

import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from alone import one_host
from interleaved import interleave, ratio

import xrt
from xrt.harness.bench import Bench
from xrt.stages.llama_decode import Decoding, LlamaDecode
from xrt.stages.resnet50 import Resnet50, Training

ROUNDS = 40
COPIES = ("transfers_in", "transfers_out", "copies")


def training(bench: Bench) -> Callable[[], xrt.Data]:
    params = Resnet50(runs=0, warmup=0, batch=2, image_size=64, dtype="float32", weights="generated")
    return Training(params, bench).step


def decoding(bench: Bench) -> Callable[[], xrt.Data]:
    sizes: dict[str, Any] = {"batch": 1, "prompt_tokens": 4, "tokens": 16, "prompt": None, "expect": None}
    model = Decoding(LlamaDecode(runs=0, warmup=0, model="135m", dtype="float32", **sizes), bench)

    def generate() -> xrt.Data:
        model.prefill()
        return model.decode()

    return generate


def waiting(name: str, workload: Callable[[Bench], Callable[[], xrt.Data]]) -> Callable[[], None]:
    client = xrt.get_client(name)
    group = one_host()
    launch = workload(Bench(client, group, 0, {}))
    return lambda: client.wait(launch())


def copies_so_far() -> np.ndarray:
    snapshots = [xrt.get_client(name).metrics.snapshot() for name in ("pjrt", "ifrt")]
    return np.array([sum(snapshot[counter] for counter in COPIES) for snapshot in snapshots])


def main() -> int:
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
    jax.config.update("jax_num_cpu_devices", 2)
    where = f"{jax.device_count()} {jax.default_backend()} devices"
    print(f"JAX {jax.__version__} on {where}; medians of {ROUNDS} rounds, with 95% intervals\n")
    print("| Workload | pjrt, s | ifrt / pjrt | Copies to set up, pjrt and ifrt | While timed |")
    print("|---|---|---|---|---|")
    for title, workload in [("ResNet-50 step", training), ("Llama 135m, 16 tokens", decoding)]:
        at_start = copies_so_far()
        rivals = {name: waiting(name, workload) for name in ("pjrt", "ifrt")}
        when_ready = copies_so_far()
        seconds = interleave(rivals, ROUNDS)
        copies = [when_ready - at_start, copies_so_far() - when_ready]
        cells = [f"{np.median(seconds['pjrt']):.2f}", ratio(seconds["ifrt"], seconds["pjrt"])[1]]
        print(f"| {title} | {' | '.join([*cells, *(f'{pjrt}, {ifrt}' for pjrt, ifrt in copies)])} |")
        if any(pjrt != ifrt for pjrt, ifrt in copies):
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
