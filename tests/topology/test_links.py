import itertools

import pytest
from benches import failed_devices, group, measure, spoiling

from xrt.topology import pairs
from xrt.topology.wiring import Site, Wiring

pytestmark = pytest.mark.any_jax

ONCE = {"size": 1001, "runs": 1, "warmup": 0, "repeats": 2}


def ends(measured):
    return [(row["peer"], row["device"]) for row in measured.timings]


@pytest.mark.parametrize("count", range(2, 12))
def test_every_two_ends_meet_once_in_the_fewest_rounds(count):
    rounds = pairs.round_robin(count)
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(count), 2))
    assert len(rounds) == count - 1 + count % 2
    assert all(len(set(itertools.chain(*each))) == 2 * len(each) for each in rounds)


@pytest.mark.parametrize(("direction", "launches"), [("one_way", 6), ("both", 3)])
def test_every_ordered_pair_of_devices(direction, launches):
    measured = measure("link", on=group(hosts=2), scope="device", direction=direction, **ONCE)
    assert failed_devices(measured) == []
    assert sorted(ends(measured)) == list(itertools.permutations(range(4), 2))
    assert len({row["start"] for row in measured.timings}) == launches
    assert {(row["op"], row["bytes"], row["repeats"]) for row in measured.timings} == {("receive", 1000, 2)}
    for row in measured.timings:
        assert (row["peer_host"], row["hops"]) == (row["peer"] // 2, None)
        assert row["fabric"] == ("RAM" if row["peer"] // 2 == row["device"] // 2 else "TCP")


def test_hosts_are_paired_through_one_device_each():
    assert ends(measure("link", on=group(hosts=2), **ONCE)) == [(0, 2), (2, 0)]


def test_listed_pairs_run_only_as_listed():
    assert ends(measure("link", scope="device", pairs="3-1 + 3-0", **ONCE)) == [(3, 1), (3, 0)]
    both = measure("link", scope="device", pairs="3-1+1-3", direction="both", **ONCE)
    assert sorted(ends(both)) == [(1, 3), (3, 1)]


def test_a_wrong_transfer_names_both_ends():
    measured = measure("link", spoiling(launch=0), group(hosts=4), pairs="3-1", **ONCE)
    (row,) = (row for row in measured.checks if not row["passed"])
    assert row["device"] == 1
    assert row["detail"].startswith("from host 3, device 3, 1 of 250 elements differ; at [249]")


@pytest.mark.parametrize(
    ("sides", "hops"),
    [((4, 4, 1), 6), ((8, 16, 1), 8), ((16, 16, 1), 2), ((2, 4, 4), 7), ((4, 4, 8), 3)],
)
def test_hops_between_opposite_corners_use_the_wrap_where_there_is_one(sides, hops):
    wiring = Wiring([Site(0, 0, coords) for coords in itertools.product(*map(range, sides))])
    assert wiring.hops(0, len(wiring.sites) - 1) == hops
