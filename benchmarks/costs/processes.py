"""Whole processes, as a user starts them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def finish(*command: object, **variables: str) -> None:
    ended = subprocess.run(
        list(map(str, command)), env=os.environ | variables, capture_output=True, text=True
    )
    if ended.returncode:
        raise RuntimeError(f"{command} ended with {ended.returncode}:\n{ended.stdout}{ended.stderr}")


def run_xrt(config: dict) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "config.yaml")
        file.write_text(json.dumps(config | {"out": f"{scratch}/run"}))
        finish(sys.executable, "-m", "xrt", "run", file)
