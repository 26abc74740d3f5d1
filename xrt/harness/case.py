"""A case: one stage with one value for every parameter."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Case:
    stage: str
    kind: str
    params: dict[str, Any]
    hosts: int
    seed: int
    repeat: int = 0
    scaling: str | None = None
    base_params: dict[str, Any] | None = None  # Before they were scaled to the host count.
    sources: str | None = None  # A digest of the user's code and files.
    trace: bool = False  # Even where the run has no traces.
    side: str | None = None  # These two are of `xrt ab`.
    round: int | None = None

    @cached_property
    def id(self) -> str:
        """Leaves out the stage's name, versions and hardware, so that runs can be matched case by case.

        It also leaves out null parameters, so one that is added with that default changes no id.
        """
        given = {name: value for name, value in self.params.items() if value is not None}
        sources = [self.sources] if self.sources else []
        turn = [self.side, self.round] if self.side else []
        identity = json.dumps(
            [self.kind, given, self.hosts, self.seed, self.repeat, *sources, *turn], sort_keys=True
        )
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    @property
    def key(self) -> tuple[str, str]:
        return self.stage, self.id

    @property
    def client(self) -> str:
        return str(self.params["client"])
