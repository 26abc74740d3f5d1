"""What `xrt list` prints."""

from typing import Any

from xrt.config.shipped import describe_config, named_configs, named_flag_sets
from xrt.stages.case import KINDS
from xrt.stages.checks import CHECKS


def describe_catalogue() -> dict[str, Any]:
    return {
        "configs": {name: describe_config(path) for name, path in named_configs().items()},
        "flag_sets": {name: describe_config(path) for name, path in named_flag_sets().items()},
        "kinds": {
            kind.name: {
                "about": kind.about,
                "parameters": {
                    name: {"default": item.default, "about": item.about}
                    for name, item in kind.parameters.items()
                },
            }
            for kind in KINDS.values()
        },
        "checks": {name: {"tags": check.tags, "about": check.about} for name, check in CHECKS.items()},
    }
