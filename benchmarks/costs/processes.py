"""Whole processes, as a user starts them."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from xrt.results.run import Run, load_run


def finish(*command: object, **variables: str) -> None:
    ended = subprocess.run(
        list(map(str, command)), env=os.environ | variables, capture_output=True, text=True
    )
    if ended.returncode:
        raise RuntimeError(f"{command} ended with {ended.returncode}:\n{ended.stdout}{ended.stderr}")


@contextlib.contextmanager
def _finished(config: dict, variables: dict[str, str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "config.yaml")
        file.write_text(json.dumps(config | {"out": f"{scratch}/run"}))
        finish(sys.executable, "-m", "xrt", "run", file, **variables)
        yield f"{scratch}/run"


def run_xrt(config: dict, **variables: str) -> None:
    with _finished(config, variables):
        pass


@contextlib.contextmanager
def stored_run(config: dict) -> Iterator[Run]:
    with _finished(config, {}) as out:
        yield load_run(out)
