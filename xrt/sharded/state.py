"""Runs a target's `Init`s on the hosts' devices. The reference then starts from the very same bits."""

import numpy as np

from xrt.harness.agreement import together
from xrt.harness.bench import Bench
from xrt.harness.compare import Verdict
from xrt.harness.user_code import UserError
from xrt.runtime import shardings
from xrt.sharded.bound import Bound
from xrt.sharded.checker import Checker, Result


def make_state(bench: Bench, bound: Bound, checker: Checker) -> None:
    """Leaves each array's parts in `bench.kept`. Only its replicas can say whether it is right."""
    client = bench.client
    for number, (program, arrays) in enumerate(together(bench.group, lambda: bound.initialisers, UserError)):
        (seed,) = np.random.SeedSequence([bench.seed, number]).generate_state(1)
        given = client.transfer_to_device(
            np.asarray(seed), program.signature.inputs[0].sharding, compare=False
        )
        made = client.execute_replicated(bench.compile(program), [given])
        results = [Result(array.name, data, None) for array, data in zip(arrays, made, strict=True)]
        checker.verify(results, lambda *shard: Verdict(True))
        for array in arrays:
            held = shardings.local_placement(array.shape, bound.sharding(array))
            bench.kept[array.name] = {part: checker.held[array.name, device] for device, part in held.items()}
