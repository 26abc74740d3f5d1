"""The stage kinds, one file or folder each. They know nothing of Ray or storage."""

import pkgutil
from collections.abc import Iterator, Mapping

from xrt.harness import users_stage
from xrt.harness.bench import Bench
from xrt.harness.case import Case
from xrt.harness.stage import Stage

_HOMES = {
    "host_device": "host_device:HostDevice",
    "collective": "collective:Collective",
    "link": "link:Link",
    "memory": "memory:Memory",
    "matmul": "matmul:Matmul",
    "soak": "soak:Soak",
    "spmd": "spmd:Spmd",
    "fuzz": "fuzz:Fuzz",
    "function": "function:Function",
    "runtime": "runtime:Runtime",
    "resnet50": "resnet50:Resnet50",
    "llama_decode": "llama_decode:LlamaDecode",
    "pytest": "pytest:Pytest",
    "command": "command:Command",
}


class _Kinds(Mapping[str, type[Stage]]):
    """Imports a kind when it is first used, which shortens the start of every host."""

    def __getitem__(self, name: str) -> type[Stage]:
        kind: type[Stage] = pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}")
        return kind

    def __iter__(self) -> Iterator[str]:
        return iter(_HOMES)

    def __len__(self) -> int:
        return len(_HOMES)


KINDS = _Kinds()


def run_case(case: Case, bench: Bench) -> None:
    if users_stage.is_users(case.kind):
        users_stage.run(case.kind, case.params, bench)
    else:
        KINDS[case.kind](**case.params).run(bench)
