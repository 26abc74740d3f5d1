"""Runs the user's pytest suite on every host in step."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from xrt import param
from xrt.config import values
from xrt.config.paths import user_path
from xrt.harness.launching import LaunchingStage, Processes, words_of
from xrt.harness.sandbox import Sandboxes
from xrt.harness.scorecard import Scorecard
from xrt.stages.pytest.session import SuiteSession


def _options(value: object) -> str:
    return shlex.join(words_of(values.text(value)))


class Pytest(LaunchingStage):
    """Your pytest suite, on every host in step"""

    path: str = param("tests", label="always", about="a folder, a file, or FILE::TEST")
    options: str | None = param(
        None, parse=values.optional(_options), about="options for pytest, such as -k sharding"
    )

    def import_users_code(self, sandboxes: Sandboxes) -> None:
        if not self._on_disk.exists():
            raise ValueError(f"the path {self._on_disk} does not exist")

    def sources(self) -> Sequence[Path]:
        return sorted(_python_files(self._on_disk))

    def conduct(self, processes: Processes, card: Scorecard) -> None:
        # The path comes first, so that no option can take it for its value.
        path = str(self._on_disk) + "".join(self.path.partition("::")[1:])
        session = SuiteSession(processes, card, [path, *shlex.split(self.options or "")])
        if (collected := session.open()) is None:
            return
        waiting = [test for test in collected.tests if test not in card.tests]
        for test, following in itertools.zip_longest(waiting, waiting[1:]):
            has_failed_enough = collected.most_failures and card.failed >= collected.most_failures
            if has_failed_enough or not (session.is_open or session.open()):
                break
            session.run(test, following)
        session.close()
        left = sum(test not in card.tests for test in collected.tests)
        card.ran = card.tally(list(card.tests), processes.hosts) + f"; {left} more did not run" * bool(left)
        if not card.obstacles:
            card.demand_a_pass(list(card.tests), self.path)

    @property
    def _on_disk(self) -> Path:
        return user_path(self.path.partition("::")[0])


def _python_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "pyvenv.cfg").exists():
        for child in path.iterdir():
            if not child.name.startswith(".") and (child.suffix == ".py" or not child.is_file()):
                yield from () if child.is_symlink() and child.is_dir() else _python_files(child)
