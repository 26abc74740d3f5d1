"""The catalogue of sharded programs, each with an independent NumPy reference."""

from xrt.stages.spmd.checks import collectives, control, indexing, layers, layouts, numerics, randomness
from xrt.stages.spmd.checks.fixture import Check

CHECKS: dict[str, Check] = {
    name: check
    for module in (collectives, layouts, indexing, layers, control, randomness, numerics)
    for name, check in vars(module).items()
    if isinstance(check, Check)
}
TAGS: dict[str, list[str]] = {
    tag: [name for name in CHECKS if tag in CHECKS[name].tags]
    for check in CHECKS.values()
    for tag in check.tags
}
