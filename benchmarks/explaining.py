"""Times `xrt explain` as it ranks the meshes of a 7-billion-parameter step, and watches its memory.

    python benchmarks/explaining.py

The step is xrt/examples/large.py, as written with a scan over its layers, and with all 32 unrolled.
"""

import subprocess
import sys
import time
from pathlib import Path

import jax
import psutil

import xrt
from xrt.examples import large

ROUNDS = 3
CASES = {
    "scanned, v6e 16x16": ["xrt.examples.large:build", "--accelerator=v6e", "--topology=16x16"],
    "unrolled, v6e 16x16": ["explaining:unrolled", "--accelerator=v6e", "--topology=16x16"],
    "scanned, v5p 8x8x16": ["xrt.examples.large:build", "--accelerator=v5p", "--topology=8x8x16"],
}


def unrolled(mesh):
    """Each layer has weights of its own."""

    def apart(weights):
        def own(array):
            sharding = array.sharding.update(spec=jax.P(*array.sharding.spec[1:]))
            return jax.ShapeDtypeStruct(array.shape[1:], array.dtype, sharding=sharding)

        return weights | {"layers": [jax.tree.map(own, weights["layers"]) for _ in range(large.LAYERS)]}

    def loop(layer, x, layers):
        for weights in layers:
            x, _ = large.layer(x, weights)
        return x, None

    jax.lax.scan = loop
    *state, tokens = large.build(mesh).inputs
    return xrt.Sharded(large.step, (*map(apart, state), tokens))


def resident_bytes(process):
    try:
        return sum(at.memory_info().rss for at in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:  # One has just ended.
        return 0


def measure(arguments):
    command, began, peak = [sys.executable, "-m", "xrt", "explain", "--mesh=data,model"], time.monotonic(), 0
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with psutil.Popen([*command, *arguments], cwd=Path(__file__).parent, **quiet) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.05)
    assert process.returncode == 0, arguments
    return time.monotonic() - began, peak / 2**30


if __name__ == "__main__":
    rounds = [{name: measure(arguments) for name, arguments in CASES.items()} for _ in range(ROUNDS)]
    for name in CASES:
        seconds, sizes = zip(*(at[name] for at in rounds), strict=True)
        print(f"{name}: {min(seconds):.0f} to {max(seconds):.0f} s, at most {max(sizes):.2f} GiB together")
