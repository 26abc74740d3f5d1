"""How a pod fails."""

from collections.abc import Mapping

from xrt.results.tables import Finding


class PodError(Exception):
    """The pod could not be had, or could not go on. Commands exit with 3."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(finding.message for finding in findings))
        self.findings = findings


class GangError(PodError):
    """A gang failed, and another might not."""

    def __init__(
        self, *findings: Finding, lost_nodes: bool = False, logs: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(*findings)
        self.logs = logs or {}  # What libtpu wrote, by the name of a file for the run to keep.
        self.lost_nodes = lost_nodes  # Then the case that was running is surely not the cause.
