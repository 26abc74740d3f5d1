"""A pytest plugin that keeps `make quick` in one process.

A test that starts Ray or any other process has the marker `processes`, or a fixture that asks for the fixture
of that name. Any other test fails when it tries to start one.
"""

import subprocess

import pytest

MARKER = "processes"


@pytest.fixture(scope="session")
def processes():
    """Marks the tests of the fixture that asks for it."""


def pytest_configure(config):
    config.addinivalue_line(
        "markers", f"{MARKER}: starts Ray or another process, so `make quick` leaves it out"
    )


def pytest_itemcollected(item):
    if MARKER in item.fixturenames:
        item.add_marker(MARKER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    def refuse(process, args, *more, **options):
        pytest.fail(f"a test that starts {args} needs the marker `{MARKER}`")

    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker(MARKER):
            patch.setattr(subprocess.Popen, "__init__", refuse)
        return (yield)
