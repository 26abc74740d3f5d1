"""A case: one stage with one value for every parameter."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xrt.stages import (
    call_overhead,
    collective,
    function,
    fuzz,
    host_device,
    link,
    llama_decode,
    matmul,
    memory,
    resnet50,
    spmd,
)
from xrt.stages.kind import StageKind

KINDS: dict[str, StageKind[Any]] = {
    module.KIND.name: module.KIND
    for module in (
        *(host_device, collective, link, memory, matmul),
        *(spmd, fuzz, function, call_overhead, resnet50, llama_decode),
    )
}


def _typed(kind: str, params: dict[str, Any]) -> Any:
    return KINDS[kind].params(**{name: params[name] for name in params if name != "client"})


def target_of(kind: str, params: dict[str, Any]) -> str | None:
    """The user's own function or check, if such a case runs one."""
    hook = KINDS[kind].target
    return hook(_typed(kind, params)) if hook else None


@dataclass(frozen=True)
class Case:
    stage: str
    kind: str
    params: dict[str, Any]  # Resolved, with `client` among them.
    hosts: int
    seed: int
    repeat: int = 0
    scaling: str | None = None
    base_params: dict[str, Any] | None = None  # Before they were scaled to the host count.
    sources: str | None = None  # A digest of the user's code and files.
    trace: bool = False  # Even where the run has no traces.

    @cached_property
    def id(self) -> str:
        """Leaves out the stage's name, versions and hardware, so that runs can be matched case by case.

        It also leaves out null parameters, so one that is added with that default changes no id.
        """
        given = {name: value for name, value in self.params.items() if value is not None}
        sources = [self.sources] if self.sources else []
        identity = json.dumps(
            [self.kind, given, self.hosts, self.seed, self.repeat, *sources], sort_keys=True
        )
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    @property
    def key(self) -> tuple[str, str]:
        return self.stage, self.id

    @property
    def client(self) -> str:
        return str(self.params["client"])

    def typed_params(self) -> Any:
        return _typed(self.kind, self.params)

    def row(self) -> dict[str, Any]:
        """The columns of `cases` that are known before it runs."""
        return {
            "case_id": self.id,
            "stage": self.stage,
            "kind": self.kind,
            "hosts": self.hosts,
            "repeat": self.repeat,
            "params": json.dumps(self.params),
            "scaling": self.scaling,
            "base_params": self.base_params and json.dumps(self.base_params),
        }
