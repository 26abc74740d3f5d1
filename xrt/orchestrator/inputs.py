"""Makes a case's global arrays once, and cuts out for each host the parts that its devices hold."""

from collections.abc import Sequence

import numpy as np

from xrt.pod.gang import Gang
from xrt.runtime.shardings import Index, slices
from xrt.stages.arrays import GlobalArray, LocalParts
from xrt.stages.case import KINDS, Case


def shard_inputs(gang: Gang, case: Case, hosts: Sequence[int]) -> dict[int, dict[str, LocalParts]]:
    make_inputs = KINDS[case.kind].inputs
    if make_inputs is None:
        return {host: {} for host in hosts}
    arrays = make_inputs(case.typed_params(), len(hosts) * gang.devices_per_host, case.seed)
    # Only a host knows which parts JAX puts on its devices: its number says nothing about that.
    index_maps = gang.index_maps(hosts, {name: array.layout for name, array in arrays.items()})
    return {host: {name: cut(arrays[name], index_maps[host][name]) for name in arrays} for host in hosts}


def cut(array: GlobalArray, indices: set[Index]) -> LocalParts:
    parts = {index: np.array(array.values[slices(index)]) for index in indices}
    return LocalParts(array.layout, parts)
