"""`xrt plan` of ten small functions, against one."""

import json
import sys
import tempfile
from pathlib import Path

from interleaved import interleave

from costs.processes import finish
from costs.rows import print_times

ROUNDS, MANY = 7, 10
TARGET = """
import jax
import xrt

def build(mesh):
    rows = jax.sharding.PartitionSpec("x")
    block = jax.ShapeDtypeStruct((8 * mesh.size, 8), "float32")
    return xrt.Sharded(lambda x: x * {}, (block,), (rows,), rows)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def plan(count: int) -> None:
            stages = {f"step{at}": {"kind": "function", "target": f"step{at}:build"} for at in range(count)}
            (file := Path(scratch, "config.yaml")).write_text(json.dumps({"stages": stages}))
            finish(sys.executable, "-m", "xrt", "plan", file, PYTHONPATH=scratch)

        for number in range(MANY):
            Path(scratch, f"step{number}.py").write_text(TARGET.format(number + 2))
        seconds = interleave({"many": lambda: plan(MANY), "one": lambda: plan(1)}, ROUNDS)
    print_times("`xrt plan` of ten functions, against one", seconds["many"], seconds["one"], 2)


if __name__ == "__main__":
    main()
