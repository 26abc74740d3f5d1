"""What the orchestrator tells whoever is watching."""

from collections.abc import Mapping
from typing import Any, Protocol


class Progress(Protocol):
    def say(self, message: str) -> None: ...

    def case_started(self, case: Mapping[str, Any], done: int, planned: int) -> None:
        """`case` is a row of `cases`."""

    def case_ended(self, case: Mapping[str, Any], done: int, planned: int) -> None: ...
