"""Measure and check a multi-host TPU pod from one Ray job."""

from importlib import import_module
from typing import TYPE_CHECKING

from xrt.version import VERSION

if TYPE_CHECKING:
    from xrt.api import run
    from xrt.cli.main import run_pipeline
    from xrt.errors import InputError
    from xrt.orchestrator.workflow import StageResult, Workflow
    from xrt.results.run import Run, load_run

__version__ = VERSION
__all__ = ["InputError", "Run", "StageResult", "Workflow", "load_run", "run", "run_pipeline"]

# Loaded on first use, so that reading results imports neither JAX nor Ray.
_HOMES = {
    "InputError": "xrt.errors",
    "Run": "xrt.results.run",
    "StageResult": "xrt.orchestrator.workflow",
    "Workflow": "xrt.orchestrator.workflow",
    "load_run": "xrt.results.run",
    "run": "xrt.api",
    "run_pipeline": "xrt.cli.main",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'xrt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
