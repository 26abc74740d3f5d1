"""Random sharded programs. One follows from the seed, its number and the count of devices."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh, PartitionSpec

from xrt.harness.arrays import all_of
from xrt.runtime.data import written
from xrt.runtime.shardings import Shape
from xrt.sharded.definition import Sharded
from xrt.sharded.inputs.generated import generated
from xrt.stages.fuzz.random_ops import LARGEST, OPS, WRAP, Dice, Step
from xrt.topology import meshes
from xrt.topology.group import Group

_MOST_ELEMENTS = 2**18
_LONGEST = 2**14


@dataclass(frozen=True)
class RandomProgram:
    sharded: Sharded
    mesh: Mesh
    text: str


def random_program(group: Group, seed: int, number: int) -> RandomProgram:
    rolls = random.Random(f"{seed}/{number}")
    dice = Dice(rolls, _mesh(rolls, group))
    dtype = np.dtype(rolls.choice(["float32", "int32"]))
    inputs: list[np.ndarray] = []
    specs: list[PartitionSpec] = []

    def new_input(shape: Shape) -> str:
        drawn = generated(shape, np.dtype(np.int32), all_of(shape), rolls.getrandbits(32), 0)
        inputs.append((drawn % (2 * LARGEST + 1) - LARGEST).astype(dtype))
        specs.append(dice.spec(len(shape), shape))
        return f"{written(shape, dtype)} {specs[-1]}"

    while not _is_modest(shape := tuple(dice.size() for _ in range(rolls.randint(1, 3)))):
        pass
    texts, steps, value = [new_input(shape)], list[Step](), inputs[0]
    for _ in range(rolls.randint(3, 8)):
        step = rolls.choice(OPS)(dice, value.shape)
        if not all(map(_is_modest, step.others)):
            continue
        if not _is_modest(step.in_numpy(value, *(np.zeros(other, dtype) for other in step.others)).shape):
            continue
        texts.append(" with ".join([step.text, *map(new_input, step.others)]))
        steps.append(step)
        value = step.in_numpy(value, *inputs[len(inputs) - len(step.others) :]).astype(dtype)
        if np.abs(value).max() > LARGEST:
            steps.append(WRAP)
            value = WRAP.in_numpy(value)

    def chain(library: str) -> Any:
        def call(value: Any, *others: Any) -> Any:
            waiting = iter(others)
            for step in steps:
                value = getattr(step, library)(value, *(next(waiting) for _ in step.others))
            return value

        return call

    out_spec = dice.spec(value.ndim, value.shape)
    text = f"on the mesh {dict(dice.mesh.shape)}: {'; '.join(texts)}; out {out_spec}"
    return RandomProgram(
        Sharded(chain("in_jax"), inputs, specs, out_spec, chain("in_numpy")), dice.mesh, text
    )


def _is_modest(shape: Shape) -> bool:
    return math.prod(shape) <= _MOST_ELEMENTS and max(shape) <= _LONGEST


def _mesh(rolls: random.Random, group: Group) -> Mesh:
    sides = [1] * rolls.randint(1, 3)
    for factor in meshes.prime_factors(group.size):
        sides[rolls.randrange(len(sides))] *= factor
    mesh = meshes.laid_out("x".join(map(str, sides)), group)
    order = rolls.sample(range(group.size), group.size)
    # Across slices the TPU compiler needs each axis to treat the slices alike.
    if rolls.random() < 0.3 and group.counts.slices == 1:
        return Mesh(mesh.devices.reshape(-1)[order].reshape(sides), mesh.axis_names)
    return mesh
