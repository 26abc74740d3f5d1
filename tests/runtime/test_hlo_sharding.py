import math
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from contract import grid, line
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xrt
from xrt.runtime import hlo_sharding
from xrt.runtime.unstable import HloSharding

DEVICES = jax.devices()


@pytest.mark.parametrize(
    ("sharding", "text"),
    [
        (line(), "{replicated}"),
        (line("x"), "{devices=[4,1]0,1,2,3}"),
        (grid("b", "a"), "{devices=[2,2]0,2,1,3}"),
        (grid(None, "b"), "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"),
        (line(None, "x", order=(2, 0, 3, 1)), "{devices=[1,4]2,0,3,1}"),
        (jax.sharding.make_single_device_sharding(DEVICES[2]), "{maximal device=2}"),
    ],
)
def test_shardings_worked_by_hand(sharding, text):
    assert xrt.to_hlo_sharding(sharding, 2, DEVICES) == HloSharding.from_string(text)
    proto = xrt.to_op_sharding(sharding, 2, DEVICES)
    for back in (xrt.from_hlo_sharding(text, DEVICES), xrt.from_op_sharding(proto, DEVICES)):
        assert back.devices_indices_map((4, 4)) == sharding.devices_indices_map((4, 4))


@st.composite
def layouts(draw, sizes):
    """A mesh's sizes, and a spec of three dimensions on it."""
    shape = draw(sizes)
    names = draw(st.permutations([f"m{axis}" for axis in range(len(shape))]))
    dimensions = [draw(st.integers(0, 3)) for _ in names]
    used = [tuple(name for name, at in zip(names, dimensions, strict=True) if at == d) for d in range(3)]
    return shape, P(*(axes or None for axes in used))


@settings(deadline=None, database=None, derandomize=True)
@given(layouts(st.sampled_from([(4,), (2, 2), (1, 2, 2), (4, 1)])), st.permutations(DEVICES))
def test_any_sharding_comes_back_and_agrees_with_jax(layout, order):
    sizes, spec = layout
    sharding = NamedSharding(
        Mesh(np.array(order).reshape(sizes), [f"m{at}" for at in range(len(sizes))]), spec
    )
    assert xrt.to_hlo_sharding(sharding, 3, order) == sharding._to_xla_hlo_sharding(3)
    back = xrt.from_hlo_sharding(xrt.to_hlo_sharding(sharding, 3, DEVICES), DEVICES)
    assert back.devices_indices_map((4, 4, 4)) == sharding.devices_indices_map((4, 4, 4))
    assert xrt.from_hlo_sharding(sharding._to_xla_hlo_sharding(3), sharding.mesh).mesh == sharding.mesh


@dataclass(frozen=True)
class Chip:
    id: int


@settings(deadline=None, database=None, derandomize=True)
@given(layouts(st.lists(st.sampled_from([2, 3, 4, 8]), min_size=1, max_size=4)))
def test_a_pods_shardings_keep_the_order_of_its_devices(layout):
    sizes, spec = layout
    axes = jax.sharding.AbstractMesh(tuple(sizes), tuple(f"m{at}" for at in range(len(sizes))))
    hlo, chips = NamedSharding(axes, spec)._to_xla_hlo_sharding(3), list(map(Chip, range(math.prod(sizes))))
    back = hlo_sharding.from_hlo_sharding(hlo, chips)
    assert list(back.mesh.devices.flat) == chips
    assert (
        NamedSharding(
            jax.sharding.AbstractMesh(back.mesh.axis_sizes, back.mesh.axis_names), back.spec
        )._to_xla_hlo_sharding(3)
        == hlo
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{devices=[2,1]0,1}", "does not name each of the 4 devices once"),
        ("{devices=[4,1]0,1,2,7}", "does not name each"),
        ("{maximal device=4}", "beyond the 4 given"),
        ("{manual}", "does not say which part"),
        ("{unknown}", "does not say which part"),
        ("{{replicated}, {replicated}}", "is not an HloSharding of one array"),
        (HloSharding.from_string("{{replicated}, {replicated}}"), "does not say which part"),
        # XLA's own parser aborts on these.
        ("{devices=[4]<=[2]}", "its tiles and its devices do not match"),
        ("{devices=[4]<=[2,2]T(0,0)}", "do not match"),
        ("{devices=[0]<=[0]}", "do not match"),
        ("{devices=[2,2]<=[4] last_tile_dims={manual}}", "does not say which part"),
        ("rows", "is not an HloSharding"),
        (None, "is not an HloSharding"),
    ],
)
def test_hlo_shardings_that_are_refused(text, message):
    with pytest.raises(xrt.ArgumentError, match=message):
        xrt.from_hlo_sharding(text, DEVICES)


def test_devices_that_are_not_the_shardings():
    with pytest.raises(xrt.ArgumentError, match="devices are not those of the sharding"):
        xrt.to_hlo_sharding(line("x"), 1, DEVICES[:3])
    with pytest.raises(xrt.ArgumentError, match="none twice"):
        xrt.from_hlo_sharding("{replicated}", DEVICES[:1] * 2)


def test_a_proto_that_would_abort_xla():
    proto = HloSharding.from_string("{devices=[2,2]<=[2,2]T(1,0)}").to_proto()
    assert xrt.from_op_sharding(proto, grid().mesh) == grid("b", "a")
    proto.iota_transpose_perm = [0, 7]
    with pytest.raises(xrt.ArgumentError, match="proto is not an HloSharding"):
        xrt.from_op_sharding(proto, DEVICES)


def test_tiles_of_one_device():
    assert xrt.from_hlo_sharding("{devices=[1,1]<=[1]}", DEVICES[1:2]).device_set == {DEVICES[1]}
