"""`xrt.run` and `xrt.resume`."""

import functools
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xrt.config.load import load_config, naming_the_file
from xrt.errors import InputError, StoreError
from xrt.orchestrator import callers_code
from xrt.report.progress import terminal_progress
from xrt.results.run import Run


def run(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Run:
    """Runs a named config, a YAML file or a dict, with progress on standard error.

    In a dict, a stage's `target` may be the function itself.
    Bad input raises InputError. A run that fails or cannot finish is returned, and its `status` says so.
    """
    functions: dict[str, Any] = {}
    source = callers_code.with_names(config, functions) if isinstance(config, Mapping) else os.fspath(config)
    loaded = load_config(source, _listed(overrides))
    # Only now, so that a mistake in the config is reported without waiting for Ray and JAX to import.
    from xrt.orchestrator.destination import outside_run
    from xrt.orchestrator.runner import run_config

    with (
        naming_the_file(source, overrides),
        callers_code.carrying(loaded.stages, functions),
        terminal_progress() as progress,
    ):
        if loaded.imported:
            from xrt.report.microbenchmarks.files import check_folders

            check_folders(loaded.imported, outside_run)
        return _with_its_files(run_config(loaded, progress), progress.say)


def resume(run: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Run:
    """Runs a stored run's pending and errored cases. Only `timeouts` and `retry` may be overridden."""
    from xrt.orchestrator.runner import resume_run

    with terminal_progress() as progress:
        return _with_its_files(resume_run(os.fspath(run), _listed(overrides), progress), progress.say)


def _with_its_files(run: Run, say: Callable[[str], None]) -> Run:
    say(_reported(run))
    if run.config.get("imported"):
        from xrt.orchestrator.destination import result_folder
        from xrt.report.microbenchmarks.files import write_result_files

        write_result_files(run, functools.partial(result_folder, run), say)
    return run


def _reported(run: Run) -> str:
    """The verdict is stored, and stands whatever becomes of the page."""
    try:
        from xrt.report.page.document import write_page

        return f"Report: {write_page(run)}"
    except (InputError, StoreError) as error:
        return f"No report: {error}"
    except KeyboardInterrupt:
        return "No report: it was told to stop. `xrt report` writes one."
    except Exception:
        return f"No report: a bug in xrt\n{traceback.format_exc()}"


def _listed(overrides: Sequence[str]) -> Sequence[str]:
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list, such as [{overrides!r}]")
    return overrides
