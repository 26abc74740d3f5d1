"""`xrt.run`."""

import os
from collections.abc import Sequence

from xrt.config.load import load_config
from xrt.errors import InputError
from xrt.report.progress import terminal_progress
from xrt.results.run import Run


def run(config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Run:
    """Runs a named config or a YAML file, with progress on standard error.

    Bad input raises InputError. A run that fails or cannot finish is returned, and its `status` says so.
    """
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list, such as [{overrides!r}]")
    loaded = load_config(os.fspath(config), overrides)
    # Only now, so that a mistake in the config is reported without waiting for Ray and JAX to import.
    from xrt.orchestrator.runner import run_config

    with terminal_progress() as progress:
        return run_config(loaded, progress)
