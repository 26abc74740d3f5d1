"""`xrt.run` and `xrt.resume`."""

import functools
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xrt.config.load import load_config, naming_the_file
from xrt.config.paths import user_path
from xrt.config.schema import Config
from xrt.config.shipped import named_configs
from xrt.config.sides import load_sides
from xrt.errors import InputError, StoreError
from xrt.orchestrator import callers_code
from xrt.report.progress import terminal_progress
from xrt.results.locations import is_uri
from xrt.results.run import Run, load_run


def run(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Run:
    """Runs a named config, a YAML file or a dict, with progress on standard error.

    In a dict, a stage's `target` may be the function itself.
    Bad input raises InputError. A run that fails or cannot finish is returned, and its `status` says so.
    """
    return _start(config, _listed(overrides), {})


def ab(
    config: str | os.PathLike[str] | Mapping[str, Any],
    a: Sequence[str] = (),
    b: Sequence[str] = (),
    overrides: Sequence[str] = (),
) -> Run:
    """Runs a config with the overrides `a` and with the overrides `b`, in turns, and compares the two.

    `config` is as for `run`, or a stored run, whose config is taken. The run has not passed if B regresses.
    """
    return _start(config, _listed(overrides), {"a": _listed(a), "b": _listed(b)})


def _start(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str],
    given: Mapping[str, Sequence[str]],
) -> Run:
    functions: dict[str, Any] = {}
    source = callers_code.with_names(config, functions) if isinstance(config, Mapping) else os.fspath(config)
    load: Callable[[Sequence[str]], Config] = functools.partial(load_config, source)
    if given and isinstance(source, str) and _is_stored(source):
        from xrt.orchestrator import resumption

        load, source = functools.partial(resumption.to_run_again, load_run(source)), {}
    sides = load_sides(load, overrides, given) if given else {}
    configs = [at.config for at in sides.values()] or [load(overrides)]
    # Only now, so that a mistake in the config is reported without waiting for Ray and JAX to import.
    from xrt.orchestrator.destination import outside_run
    from xrt.orchestrator.runner import run_config

    with (
        naming_the_file(source, [*overrides, *(at for own in given.values() for at in own)]),
        callers_code.carrying([at.stages for at in configs], functions),
        terminal_progress() as progress,
    ):
        if configs[0].imported and not sides:
            from xrt.report.microbenchmarks.files import check_folders

            check_folders(configs[0].imported, outside_run)
        return _with_its_files(run_config(configs[0], sides, progress), progress.say)


def _is_stored(source: str) -> bool:
    return source not in named_configs() and (is_uri(source) or user_path(source).is_dir())


def resume(run: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Run:
    """Runs a stored run's pending and errored cases. Only `timeouts`, `retry` and `ab.budget` may change."""
    from xrt.orchestrator.runner import resume_run

    with terminal_progress() as progress:
        return _with_its_files(resume_run(os.fspath(run), _listed(overrides), progress), progress.say)


def _with_its_files(run: Run, say: Callable[[str], None]) -> Run:
    say(_reported(run))
    if run.config.get("imported") and not run.sides:
        from xrt.orchestrator.destination import result_folder
        from xrt.report.microbenchmarks.files import write_result_files

        write_result_files(run, functools.partial(result_folder, run), say)
    return run


def _reported(run: Run) -> str:
    """Writes the page, and returns a line to print. A failure here must not change the run's result."""
    try:
        from xrt.report.page.document import write_page

        return f"Report: {write_page(run)}"
    except (InputError, StoreError) as error:
        return f"No report: {error}"
    except KeyboardInterrupt:
        return "No report: xrt was interrupted while writing it. `xrt report` writes one."
    except Exception:
        return f"No report: a bug in xrt\n{traceback.format_exc()}"


def _listed(overrides: Sequence[str]) -> Sequence[str]:
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list, such as [{overrides!r}]")
    return overrides
