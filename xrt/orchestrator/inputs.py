"""Reads a case's global arrays a block at a time, to send them to the hosts or fetch them from there."""

from collections.abc import Iterator, Mapping, Sequence

from xrt.harness.arrays import Block, GlobalArray, shape_of
from xrt.pod.gang import Gang
from xrt.sharded.inputs.blocks import BLOCK_BYTES, boxes

_WIDEST_BYTES = 8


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


def kept_blocks(gang: Gang, hosts: Sequence[int], name: str) -> Iterator[Block]:
    for part, host in gang.kept_parts(hosts, name).items():
        for box in boxes(shape_of(part), BLOCK_BYTES // _WIDEST_BYTES):
            yield gang.kept_block(host, name, part, box)
