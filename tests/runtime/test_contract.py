import contract
import jax
import numpy as np
import pytest
from support import live_gang, on_hosts

import xrt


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


def test_copies_of_a_shard_that_differ_between_hosts_are_refused_on_every_host(gang):
    def upload():
        own = contract.VALUES + (contract.VALUES == 95) * np.float32(jax.process_index())
        for client in map(xrt.get_client, ("pjrt", "ifrt")):
            with pytest.raises(
                xrt.ArgumentError, match="array has other values on process 1 than on process 0"
            ):
                client.transfer_to_device(own, contract.line())
            with pytest.raises(xrt.ArgumentError, match=r"arrays\[1\] has other values"):
                client.transfer_many_to_device([contract.VALUES, own], contract.line())
            contract.holds(client, client.transfer_to_device(own, contract.line("x")), own)
            contract.holds(client, client.transfer_to_device(own, contract.line(), compare=False), own)
        return "all refused"

    assert on_hosts(gang, upload) == ["all refused"] * 2
