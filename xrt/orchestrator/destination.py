"""Chooses where a run is stored."""

import secrets
import socket
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from xrt.config.paths import user_path
from xrt.pod.connection import in_ray_job
from xrt.results.folder import is_uri

JOB_RUNS = "~/xrt-runs"
# Ray unpacks a job's working directory under a folder of this name, and deletes it later.
_JOB_FILES = "working_dir_files"


def choose_destination(out: str | None, say: Callable[[str], None]) -> str:
    name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    if not in_ray_job():
        return out or f"runs/{name}"
    if out is not None and out.startswith("file://"):
        out = unquote(urlsplit(out).path)
    if out is not None and is_uri(out):
        return out

    path = user_path(out or name)
    parts = path.resolve().parts
    if path.is_absolute():
        if _JOB_FILES not in parts:
            return str(path)
        path = Path(*parts[parts.index(_JOB_FILES) + 2 :])
    say(
        f"A Ray job's own folder is temporary, so this run goes under {JOB_RUNS} on {socket.gethostname()}. "
        "If that machine is temporary too, set out to a bucket or a mounted volume."
    )
    return str(Path(JOB_RUNS).expanduser() / path)
