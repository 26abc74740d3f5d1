"""Chooses the hosts for a case that uses fewer than all of them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xrt.errors import InputError


@dataclass(frozen=True)
class Place:
    slice: int
    corner: tuple[int, ...] | None  # The lowest coordinates among the host's chips; None on CPU.


def choose_hosts(places: Sequence[Place], count: int) -> list[int]:
    """Whole slices, or a part of one. `places` is indexed by host."""
    per_slice = sum(place.slice == 0 for place in places)
    choices = {hosts: list(range(hosts)) for hosts in range(per_slice, len(places) + 1, per_slice)}
    if places[0].corner is None:
        choices |= {hosts: list(range(hosts)) for hosts in range(1, per_slice)}
    elif per_slice == len(places):  # In a pod of several slices, the TPU compiler fails on a part of one.
        choices |= _cuboids(np.array([place.corner for place in places]))
    if count not in choices:
        valid = ", ".join(map(str, sorted(choices)))
        raise InputError(f"this pod cannot give {count} hosts. It can give: {valid}.")
    return choices[count]


def _cuboids(corners: np.ndarray) -> dict[int, list[int]]:
    """The most compact cuboid of each size. A worker id is not a position, so only coordinates count.

    The TPU compiler fails on many subsets that hold device 0, and can abort when a side does not divide
    the slice's. So cuboids start from the far corner, and their sides divide.
    """
    from_far_corner = np.stack([np.unique(-axis, return_inverse=True)[1] for axis in corners.T], axis=1)
    lengths = from_far_corner.max(axis=0) + 1
    divisors = [[side for side in range(1, length + 1) if length % side == 0] for length in lengths]
    most_compact_last = sorted(itertools.product(*divisors), key=sum, reverse=True)
    return {
        math.prod(sides): np.flatnonzero((from_far_corner < sides).all(axis=1)).tolist()
        for sides in most_compact_last
    }
