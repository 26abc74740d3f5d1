import json

import pytest
from benches import sweep

import xrt
from xrt.config.hardware import slice_shapes
from xrt.config.load import load_config, restore_config
from xrt.orchestrator.resumption import storable
from xrt.topology.axes import MeshAxes
from xrt.topology.stand_ins import stand_in_group


def meshes(*parameters):
    config = load_config(
        {"stages": {"function": {"target": "a:b"}}}, [f"stages.function.{at}" for at in parameters]
    )
    return [
        stage.own.mesh
        for stage in sweep(restore_config(json.loads(json.dumps(storable(config)))), "function")
    ]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{model: 2, data: -1}", ["model=2,data=-1"]),
        ("data=-1, model=2", ["data=-1,model=2"]),
        ("{x: 2, y: 4}", ["2x4"]),
        ("{data: -1, model: [1, 4]}", ["data=-1,model=1", "data=-1,model=4"]),
        ("[{data: 4}, 2x2]", ["data=4", "2x2"]),
        ("2x2,4", ["2x2", "4"]),
    ],
)
def test_a_mesh_keeps_its_names_in_order_through_a_stored_config(written, expected):
    assert list(map(str, meshes(f"mesh={written}"))) == expected


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("mesh={data: -1, model: -1}", "only one size may be -1"),
        ("mesh={data: 0}", "the axis data needs a size"),
        ("mesh={data: two}", "the axis data needs a size"),
        ("mesh={}", "expected a mapping such as"),
        ("mesh={1: 2}", "expected an axis name such as data"),
        ("mesh=data=2,data=2", "the axis data is named twice"),
        ("axis_types=manual", "unknown axis type 'manual'"),
        ("across_slices=data", "across_slices names an unknown axis 'data'"),
    ],
)
def test_a_bad_mesh_is_refused(parameter, expected):
    with pytest.raises(xrt.InputError, match=expected):
        meshes(parameter)


@pytest.mark.parametrize(("crossing", "along"), [(None, 0), ("data", 0), ("model", 1)])
def test_only_the_chosen_axis_crosses_slices(crossing, along):
    group = stand_in_group(*slice_shapes("v6e", "4x4"), slices=2)
    grid = MeshAxes.of("data=8,model=4", None, crossing).grid(group).swapaxes(0, along)
    assert [len({group.site(device).slice for device in row}) for row in grid] == [1] * len(grid)
    assert len(set(grid.flat)) == 32


def test_an_axis_that_the_slices_do_not_divide_cannot_cross_them():
    with pytest.raises(ValueError, match="model is to cross 2 slices, which do not divide its size, 1"):
        MeshAxes.of("data=-1,model=1", None, "model").fitted(xrt.GroupSize(8, 4, slices=2))
