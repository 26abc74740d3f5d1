"""A pytest plugin for the marked groups of tests that need what `make setup` does not install.

None is ever skipped. A group is left out and reported, or it runs, and then fails if it lacks what it needs.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from xrt.runtime.compile_only import has_compiler

UPSTREAM_FILES = Path(__file__).parents[2] / "shared" / "data"
# .ci/run makes both environments.
OTHER_PYTHON = (
    Path(__file__).parents[1] / (".venv-newest" if sys.version_info < (3, 12) else ".venv") / "bin/python"
)


@dataclass(frozen=True)
class Group:
    needs: str
    is_at_hand: Callable[[], bool]
    # Such a group runs without being selected, wherever it can.
    is_default: bool = False


GROUPS = {
    "libtpu": Group("the TPU compiler, which only xrt's `tpu` extra installs", has_compiler),
    # Only a download can tell, and it fails with its own cause.
    "hub": Group("to download real weights from the Hugging Face Hub", lambda: True),
    "upstream": Group(
        f"other projects' files in {UPSTREAM_FILES}, which xrt does not ship",
        lambda: UPSTREAM_FILES.is_dir(),
        is_default=True,
    ),
    "two_pythons": Group(
        f"a second environment, with another Python and another JAX, at {OTHER_PYTHON}",
        lambda: OTHER_PYTHON.exists() and OTHER_PYTHON.parents[1] != Path(sys.prefix),
        is_default=True,
    ),
}


def is_held_back(name, config):
    """A `-m` that does not name a group, such as `-m 'not hub'` for libtpu, does not let it in."""
    is_named = name in re.findall(r"\w+", config.option.markexpr)
    return not (is_named or (GROUPS[name].is_default and GROUPS[name].is_at_hand()))


def pytest_configure(config):
    for name, group in GROUPS.items():
        config.addinivalue_line("markers", f"{name}: needs {group.needs}")


def pytest_collection_modifyitems(config, items):
    held = {name for name in GROUPS if is_held_back(name, config)}
    left_out = {item for item in items if any(map(item.get_closest_marker, held))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for name, group in GROUPS.items():
        if item.get_closest_marker(name):
            # Reports carry this from xdist's workers.
            item.user_properties.append(("group", name))
            if not group.is_at_hand():
                pytest.fail(f"the group {name} needs {group.needs}", pytrace=False)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    yield  # So that this follows the list of failures.
    reports = [
        at for each in terminalreporter.stats.values() for at in each if isinstance(at, pytest.TestReport)
    ]
    ran = {value for report in reports for key, value in report.user_properties if key == "group"}
    left_out = [name for name in GROUPS if name not in ran]
    terminalreporter.section("groups left out" if left_out else "no group was left out")
    for name in left_out:
        if is_held_back(name, config):
            terminalreporter.line(f"{name}: it needs {GROUPS[name].needs}. Select it with `-m {name}`.")
        else:
            terminalreporter.line(f"{name}: none of its tests was selected.")
