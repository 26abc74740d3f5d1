"""A pipeline that keeps its hosts in collectives until it has lost a gang, so that no signal comes late."""

import itertools


def pipeline(flow):
    first, *busy, last = flow.stages
    flow.run(first)
    for attempt, stage in enumerate(busy, start=1):
        for repeat in itertools.count():
            if flow.run(stage, repeat=repeat).cases["attempt"][0].as_py() > attempt:
                break
    flow.run(last)
