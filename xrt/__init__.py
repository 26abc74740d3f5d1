"""Measure and check a multi-host TPU pod from one Ray job."""

from importlib import import_module
from typing import TYPE_CHECKING

from xrt.version import VERSION

if TYPE_CHECKING:
    from xrt.analysis.acceptance import Judgement
    from xrt.api import resume, run
    from xrt.cli.main import run_pipeline
    from xrt.dispatch.dispatcher import get_dispatcher
    from xrt.dispatch.ops import register_op
    from xrt.errors import InputError
    from xrt.graph.compiled import Compiled, compile, explain
    from xrt.graph.explanation import Explanation
    from xrt.graph.markers import host_op, to_host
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
    "Compiled",
    "ComputationClient",
    "Data",
    "DynamicProgram",
    "Executable",
    "Explanation",
    "HandleError",
    "InputError",
    "Judgement",
    "Program",
    "ProgramError",
    "Run",
    "Sharded",
    "StageResult",
    "Workflow",
    "compile",
    "explain",
    "from_hlo_sharding",
    "from_op_sharding",
    "get_client",
    "get_dispatcher",
    "host_op",
    "load_run",
    "register_op",
    "resume",
    "run",
    "run_pipeline",
    "to_hlo_sharding",
    "to_host",
    "to_op_sharding",
]

# Loaded on first use, so that reading results imports neither JAX nor Ray.
_HOMES = {
    "ArgumentError": "xrt.runtime.errors",
    "Bounded": "xrt.runtime.dynamic",
    "Compiled": "xrt.graph.compiled",
    "ComputationClient": "xrt.runtime.client",
    "Data": "xrt.runtime.data",
    "DynamicProgram": "xrt.runtime.dynamic",
    "Executable": "xrt.runtime.executable",
    "Explanation": "xrt.graph.explanation",
    "HandleError": "xrt.runtime.errors",
    "InputError": "xrt.errors",
    "Judgement": "xrt.analysis.acceptance",
    "Program": "xrt.runtime.program",
    "ProgramError": "xrt.runtime.errors",
    "Run": "xrt.results.run",
    "Sharded": "xrt.stages.sharded.definition",
    "StageResult": "xrt.orchestrator.workflow",
    "Workflow": "xrt.orchestrator.workflow",
    "compile": "xrt.graph.compiled",
    "explain": "xrt.graph.compiled",
    "from_hlo_sharding": "xrt.runtime.hlo_sharding",
    "from_op_sharding": "xrt.runtime.hlo_sharding",
    "get_client": "xrt.runtime.startup",
    "get_dispatcher": "xrt.dispatch.dispatcher",
    "host_op": "xrt.graph.markers",
    "load_run": "xrt.results.run",
    "register_op": "xrt.dispatch.ops",
    "resume": "xrt.api",
    "run": "xrt.api",
    "run_pipeline": "xrt.cli.main",
    "to_hlo_sharding": "xrt.runtime.hlo_sharding",
    "to_host": "xrt.graph.markers",
    "to_op_sharding": "xrt.runtime.hlo_sharding",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'xrt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
