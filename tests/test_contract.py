import contract
import pytest
from support import live_gang, on_hosts


@pytest.fixture(scope="module")
def gang(processes, tmp_path_factory):
    with live_gang(tmp_path_factory.mktemp("gang") / "run", "pod.process_ids=[1,0]") as (gang, _):
        yield gang


@pytest.mark.processes
@pytest.mark.parametrize("promise", contract.PROMISES)
def test_in_one_process(promise, request):
    if "serialization" in promise:
        request.getfixturevalue("uncached")
    assert contract.on_both_clients(promise) == 1


@pytest.mark.parametrize("promise", contract.PROMISES)
def test_on_two_hosts(gang, promise):
    assert on_hosts(gang, lambda: contract.on_both_clients(promise)) == [2, 2]
