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
    """A cuboid of one slice, or whole slices: the TPU compiler aborts on lopsided subsets.

    `places` is indexed by host. A worker id is not a position, so the first hosts need not be wired together.
    """
    first_slice = [host for host, place in enumerate(places) if place.slice == 0]
    whole_slices = range(len(first_slice), len(places) + 1, len(first_slice))
    if count in whole_slices:
        return list(range(count))
    corners = np.array([places[host].corner or (host,) for host in first_slice])
    grid = np.stack([np.unique(axis, return_inverse=True)[1] for axis in corners.T], axis=1)
    cuboids = list(itertools.product(*(range(1, side + 2) for side in grid.max(axis=0))))
    fitting = [sides for sides in cuboids if math.prod(sides) == count]
    if not fitting:
        valid = sorted({math.prod(sides) for sides in cuboids} | set(whole_slices))
        raise InputError(f"this pod cannot give {count} hosts. It can give: {', '.join(map(str, valid))}.")
    most_compact = min(fitting, key=sum)
    return [host for host, position in zip(first_slice, grid, strict=True) if (position < most_compact).all()]
