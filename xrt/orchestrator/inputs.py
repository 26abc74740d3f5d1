"""Reads a case's global arrays a block at a time, and sends each host the parts that its devices hold."""

from collections.abc import Mapping, Sequence

from xrt.harness.arrays import GlobalArray
from xrt.pod.gang import Gang


def shard_inputs(gang: Gang, arrays: Mapping[str, GlobalArray], hosts: Sequence[int]) -> None:
    if not arrays:
        return
    # Only a host knows which parts JAX puts on its devices: its number says nothing about that.
    wanted = gang.expect(hosts, {name: array.layout for name, array in arrays.items()})
    for name, array in arrays.items():
        held = {host: wanted[host][name] for host in hosts}
        parts = set().union(*held.values())
        for block in array.blocks():
            gang.deliver(name, {part: piece for part in parts if (piece := block.within(part))}, held)
