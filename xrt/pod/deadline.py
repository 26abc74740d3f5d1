"""A time limit that starts when it is made."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Deadline:
    seconds: float
    name: str = ""  # What messages call it, such as its config key.
    began: float = field(default_factory=time.monotonic)

    @property
    def left(self) -> float:
        return max(0.0, self.began + self.seconds - time.monotonic())
