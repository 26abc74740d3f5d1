"""Runs every stage of the config on each host count of `scaling.hosts`, the most first, in one gang."""

import xrt


def pipeline(flow: xrt.Workflow) -> None:
    for hosts in flow.scaling_hosts:
        for stage in flow.stages:
            flow.run(stage, hosts=hosts, scaling=flow.config.scaling.mode)


plan_ahead = pipeline  # It only asks for cases, so a run may also call it to list them.

if __name__ == "__main__":
    xrt.run_pipeline(__file__, config="scaling")
