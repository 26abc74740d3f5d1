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
    from xrt.runtime.client import ComputationClient
    from xrt.runtime.data import Data
    from xrt.runtime.dynamic import Bounded, DynamicProgram
    from xrt.runtime.errors import ArgumentError, HandleError, ProgramError
    from xrt.runtime.executable import Executable
    from xrt.runtime.hlo_sharding import from_hlo_sharding, from_op_sharding, to_hlo_sharding, to_op_sharding
    from xrt.runtime.program import Program
    from xrt.runtime.startup import get_client
    from xrt.stages.sharded.definition import Sharded

__version__ = VERSION
__all__ = [
    "ArgumentError",
    "Bounded",
    "ComputationClient",
    "Data",
    "DynamicProgram",
    "Executable",
    "HandleError",
    "InputError",
    "Program",
    "ProgramError",
    "Run",
    "Sharded",
    "StageResult",
    "Workflow",
    "from_hlo_sharding",
    "from_op_sharding",
    "get_client",
    "load_run",
    "run",
    "run_pipeline",
    "to_hlo_sharding",
    "to_op_sharding",
]

# Loaded on first use, so that reading results imports neither JAX nor Ray.
_HOMES = {
    "ArgumentError": "xrt.runtime.errors",
    "Bounded": "xrt.runtime.dynamic",
    "ComputationClient": "xrt.runtime.client",
    "Data": "xrt.runtime.data",
    "DynamicProgram": "xrt.runtime.dynamic",
    "Executable": "xrt.runtime.executable",
    "HandleError": "xrt.runtime.errors",
    "InputError": "xrt.errors",
    "Program": "xrt.runtime.program",
    "ProgramError": "xrt.runtime.errors",
    "Run": "xrt.results.run",
    "Sharded": "xrt.stages.sharded.definition",
    "StageResult": "xrt.orchestrator.workflow",
    "Workflow": "xrt.orchestrator.workflow",
    "from_hlo_sharding": "xrt.runtime.hlo_sharding",
    "from_op_sharding": "xrt.runtime.hlo_sharding",
    "get_client": "xrt.runtime.startup",
    "load_run": "xrt.results.run",
    "run": "xrt.api",
    "run_pipeline": "xrt.cli.main",
    "to_hlo_sharding": "xrt.runtime.hlo_sharding",
    "to_op_sharding": "xrt.runtime.hlo_sharding",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'xrt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
