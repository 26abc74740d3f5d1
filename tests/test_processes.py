import subprocess

import pytest


def test_a_test_without_the_marker_cannot_start_a_process():
    with pytest.raises(pytest.fail.Exception, match=r"starts \['true'\] needs the marker `processes`"):
        subprocess.run(["true"], check=True)


@pytest.fixture
def ended(processes):
    return subprocess.run(["true"], check=False)


def test_a_fixture_that_starts_a_process_marks_its_tests(ended, request):
    assert (ended.returncode, request.node.get_closest_marker("processes").name) == (0, "processes")
