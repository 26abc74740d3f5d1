"""What a host needs to know of the Ray worker that it runs in, or under."""

from dataclasses import dataclass
from typing import Self

import ray

from xrt.pod import unstable

# Methods in this group answer while the host is busy with a case.
WATCH_GROUP = "watch"


@dataclass(frozen=True)
class RayWorker:
    log: str  # Where its standard error goes.
    has_working_dir: bool  # In a job, it stands in the host's own copy of the working directory.

    @classmethod
    def here(cls) -> Self:
        return cls(unstable.error_log(), bool(ray.get_runtime_context().runtime_env.working_dir()))
