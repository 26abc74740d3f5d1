"""Chooses where a run is stored."""

import os
import secrets
import socket
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from xrt.config.paths import user_path
from xrt.errors import InputError
from xrt.pod.connection import in_ray_job
from xrt.results import layout
from xrt.results.claims import CLAIMS
from xrt.results.locations import child, is_uri, refusing_lost_slash
from xrt.results.run import Run

JOB_RUNS = "~/xrt-runs"
# Ray unpacks a job's working directory under a folder of this name, and deletes it later.
_JOB_FILES = "working_dir_files"
_KUBERAY_POD = "KUBERAY_GEN_RAY_START_CMD"  # The operator sets it in every Ray container.


def choose_destination(out: str | None, say: Callable[[str], None]) -> str:
    name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    if not in_ray_job():
        return out or f"runs/{name}"
    if out is not None and out.startswith("file://"):
        out = unquote(urlsplit(out).path)
    if out is not None and is_uri(out):
        return out

    path = user_path(refusing_lost_slash(out or name))
    parts = path.resolve().parts
    if path.is_absolute():
        if _JOB_FILES not in parts:
            return str(path)
        path = Path(*parts[parts.index(_JOB_FILES) + 2 :])
    if _KUBERAY_POD in os.environ:
        raise InputError(
            "out: this head is a Kubernetes pod, whose files are lost when it ends; "
            "give a bucket, or an absolute path on a mounted volume"
        )
    say(
        f"A Ray job's own folder is temporary, so this run goes under {JOB_RUNS} on {socket.gethostname()}. "
        "If that machine is temporary too, set out to a bucket or a mounted volume."
    )
    return str(Path(JOB_RUNS).expanduser() / path)


def outside_run(given: str, started_in: str | None = None) -> str | None:
    """Where a result folder is, or None if it goes inside the run, as a relative one does in a job."""
    if is_uri(given):
        return given
    path = user_path(given)
    was_job = _JOB_FILES in Path(started_in or "").parts
    return (
        None if (in_ray_job() or was_job) and not path.is_absolute() else str(Path(started_in or "") / path)
    )


def result_folder(run: Run, given: str) -> str:
    if outside := outside_run(given, run._started_in):
        return outside if is_uri(outside) else os.path.normpath(outside)
    parts = [part for part in Path(os.path.normpath(given)).parts if part != ".."]
    out = run._folder.address
    is_taken = bool(parts) and parts[0] in (*layout.FOLDER_SCHEMAS, layout.MANIFEST, layout.REPORT, CLAIMS)
    return child(out, "/".join(["results"] * is_taken + parts)) if parts else out
