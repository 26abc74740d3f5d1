"""Runs any program once on each host."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from xrt import param
from xrt.config import values
from xrt.harness.launching import SCRATCH, Launch, LaunchingStage, Processes, words_of
from xrt.harness.scorecard import Scorecard
from xrt.stages.command.exits import enter_exits
from xrt.stages.command.junit_files import JUNIT, enter_tests
from xrt.stages.command.waiting import await_endings

_PLACEHOLDER = re.compile(r"\{(host|hosts|coordinator|junit)\}")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
# A line that begins with a dash can only be more options.
_CHAINING = re.compile(r"(?<!\S)(&&|\|\|?)(?!\S)|;(?!\S)|\n(?!\s*-)")


def _command(value: object) -> str:
    if not words_of(text := values.text(value).replace("\\\n", "").strip()):
        raise ValueError("it names no program")
    if chaining := _CHAINING.search(_QUOTED.sub("_", text)):
        raise ValueError(
            "xrt runs the command without a shell, "
            f"so what follows {chaining[0].strip() or 'a line break'} would never run. "
            "Use sh -c '...' to run several programs. For a single program, write the command on one line, "
            "and quote any argument that looks like a shell operator"
        )
    return text


class Command(LaunchingStage):
    """Any program, once on each host"""

    command: str = param(
        parse=_command,
        label="heading",
        about="run without a shell, with {host}, {hosts}, {coordinator} and {junit} filled in",
    )

    def sources(self) -> Sequence[Path]:
        """Only the command's scripts, since any other file that it names may be an output."""
        words = shlex.split(self.command)
        scripts = (
            word for word in words if word.endswith((".py", ".sh")) or (word == words[0] and "/" in word)
        )
        return [Path(word) for word in scripts if os.path.isfile(word)]  # noqa: PTH113 - pathlib can raise.

    def conduct(self, processes: Processes, card: Scorecard) -> None:
        card.clear()
        hosts, coordinator = processes.hosts, processes.free_endpoint(processes.hosts[0])
        shared = {"hosts": str(len(hosts)), "coordinator": coordinator, "junit": f"{SCRATCH}/{JUNIT}"}
        processes.start({host: self._launch(shared | {"host": str(at)}) for at, host in enumerate(hosts)})
        endings, stragglers = await_endings(processes)
        remains = processes.stop()
        for host, own in remains.items():
            card.keep_log(host, own.log)
        culprits = enter_exits(card, hosts, endings, stragglers)
        tests = enter_tests(card, {host: own.files for host, own in remains.items()}, culprits)
        if tests is not None:
            card.ran = card.tally(tests, hosts)
            card.demand_a_pass(tests, "in the command's JUnit files")
        elif "{junit}" in self.command:
            card.ran = "The command wrote no JUnit file, so only its exit status was judged."

    def _launch(self, filling: Mapping[str, str]) -> Launch:
        return Launch(
            [_PLACEHOLDER.sub(lambda at: filling[at[1]], word) for word in shlex.split(self.command)]
        )
