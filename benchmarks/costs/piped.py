"""Runs a measure as the pipeline of a real run."""

import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import xrt

current: Callable[[xrt.Workflow], None]


def as_pipeline(function: Callable[[xrt.Workflow], None], config: dict) -> None:
    global current
    current = function
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        pipeline, file = Path(scratch, "measure.py"), Path(scratch, "config.yaml")
        pipeline.write_text(f"from {__name__} import current as pipeline\n")
        file.write_text(json.dumps(config | {"pipeline": str(pipeline), "out": f"{scratch}/run"}))
        run = xrt.run(file)
        assert run.passed, run.findings.to_pylist()
