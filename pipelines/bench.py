"""Runs every stage of the config once, in order, on the whole pod."""

import xrt


def pipeline(flow: xrt.Workflow) -> None:
    for stage in flow.stages:
        flow.run(stage)


plan_ahead = pipeline  # It only asks for cases, so a run may also call it to list them.

if __name__ == "__main__":
    xrt.run_pipeline(__file__, config="smoke")
