"""What `xrt list` prints."""

import contextlib
from collections.abc import Sequence
from typing import Any

from xrt.config import values
from xrt.config.schema import Timeouts
from xrt.config.shipped import describe_config, named_configs, named_flag_sets
from xrt.harness.sandbox import Sandboxes
from xrt.orchestrator.planning.planner import kind_on_driver
from xrt.orchestrator.planning.sweeps import kind_text
from xrt.stages import KINDS


def describe_catalogue(names: Sequence[str]) -> dict[str, Any]:
    """With `names`, those kinds alone."""
    with contextlib.closing(Sandboxes(Timeouts().case)) as sandboxes:
        kinds = {
            name: values.parse("KIND", lambda given: kind_on_driver(sandboxes, kind_text(given)), name)
            for name in names or KINDS
        }
    shipped = {} if names else {"config": named_configs(), "flag set": named_flag_sets()}
    return {
        "shipped": {
            what: {at: describe_config(paths[at]) for at in paths} for what, paths in shipped.items()
        },
        "kinds": {
            name: {
                "about": str(kind.__doc__).strip().partition("\n")[0],
                "parameters": {
                    at: (it.default, it.about) for at, it in kind.parameters.items() if at != "client"
                },
                "appendix": kind.appendix(),
            }
            for name, kind in kinds.items()
        },
    }
