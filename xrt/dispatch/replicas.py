"""Checks that what each host has computed for itself is the same, before it counts as replicated."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.runtime import shardings
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data
from xrt.runtime.errors import ProgramError

_AXIS = "devices"


def check_same(
    name: str,
    arrays: Sequence[Any],
    home: Sharding,
    client: ComputationClient,
    download: Callable[[Data], np.ndarray],
) -> None:
    """Every host of `home` calls it, and all raise or none does. Only a digest for each device travels."""
    digest, devices = hashlib.sha256(), shardings.device_order(home)
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    own = np.tile(np.frombuffer(digest.digest()[:8], np.uint32), (len(devices), 1))
    rows = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))
    with jax.set_mesh(None):
        digests = download(client.transfer_to_device(own, rows))
    differs = (digests != digests[0]).any(1)
    if others := sorted({devices[at].process_index for at in np.flatnonzero(differs)}):
        raise ProgramError(
            f"{name} gave another result on process {', '.join(map(str, others))} than on process "
            f"{devices[0].process_index}, so it cannot be replicated. Every host runs it: seed its random "
            "numbers, and pass what differs between hosts as a sharded array"
        )
