"""What the orchestrator tells whoever is watching."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class Progress(Protocol):
    def say(self, message: str) -> None: ...

    def stage_started(self, cases: Sequence[Mapping[str, Any]]) -> None:
        """A case is a row of `cases`."""

    def case_started(self, case: Mapping[str, Any], done: int, planned: int) -> None: ...

    def case_ended(self, case: Mapping[str, Any], done: int, planned: int) -> None: ...

    def round_ended(self, comparison: Mapping[str, Any]) -> None:
        """Of `xrt ab`, with the comparison so far."""
