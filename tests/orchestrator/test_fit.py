import pytest

import xrt
from xrt.orchestrator.planning.fit import roomiest
from xrt.pod.machine import Room

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize(("pools", "expected"), [("aaa", (4, 85, 99)), ("aab", (6, 115, 150))])
def test_a_host_is_roomier_only_on_a_roomier_machine(pools, expected):
    rooms = [Room(None, {pool: free}, 1, None) for pool, free in zip(pools, (100, 110, 120), strict=True)]
    assert roomiest(xrt.Footprint(0, per_host=10), rooms, [4, 5, 6]) == expected
