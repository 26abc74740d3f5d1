"""A pipeline that keeps its hosts in collectives until it has lost a gang, so that no signal comes late."""

import itertools


def pipeline(flow):
    flow.run("first")
    for repeat in itertools.count():
        if flow.run("busy", repeat=repeat).cases["attempt"][0].as_py() > 1:
            break
    flow.run("last")
