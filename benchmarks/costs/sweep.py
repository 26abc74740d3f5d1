"""A scaling sweep on one gang, against a run with a gang of its own for each host count."""

from interleaved import interleave

from costs.processes import run_xrt
from costs.rows import print_times

ROUNDS = 3
COUNTS = [1, 2, 4, 8]
STAGES = {"collective": {"op": "all_reduce", "size": "1MiB"}}


def one_gang() -> None:
    run_xrt(
        {"pipeline": "scaling", "pod": {"hosts": max(COUNTS)}, "scaling": {"hosts": COUNTS}, "stages": STAGES}
    )


def fresh_gangs() -> None:
    for hosts in COUNTS:
        run_xrt({"pod": {"hosts": hosts}, "stages": STAGES})


if __name__ == "__main__":
    seconds = interleave({"one": one_gang, "fresh": fresh_gangs}, ROUNDS, warm_up=False)
    print_times("A sweep over 1, 2, 4 and 8 hosts", seconds["one"], seconds["fresh"], 0.5)
