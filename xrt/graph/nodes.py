"""A small graph of our own, since the details of a jaxpr differ between JAX versions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xrt.graph import equations, markers
from xrt.runtime.data import written
from xrt.runtime.sources import Source, source_of


@dataclass(eq=False)
class Value:
    aval: Any
    constant: Any = None  # A constant is compiled into whatever reads it, so it lives nowhere.
    name: str = "a constant"

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    def __str__(self) -> str:
        return written(self.aval.shape, self.aval.dtype) if hasattr(self.aval, "shape") else str(self.aval)


@dataclass(eq=False)
class Node:
    eqn: Any
    inputs: list[Value]
    outputs: list[Value]
    origin: Any  # The equation whose traceback has the user's line.
    # Of control flow or a `shard_map` that was opened. They read the outer graph's values directly.
    blocks: Sequence["Graph"] = ()

    @property
    def op(self) -> str:
        return str(self.eqn.primitive.name)

    @cached_property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects) or any(map(markers.may_have_effects, equations.nested(self.eqn)))

    @cached_property
    def source(self) -> Source:
        return source_of(self.origin)

    @cached_property
    def reads(self) -> list[Value]:
        """Its inputs and what its blocks take from outside, without constants."""
        values = [*self.inputs, *(value for block in self.blocks for value in block.captured)]
        return [value for value in dict.fromkeys(values) if not value.is_constant]


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def own(self) -> set[Value]:
        return {*self.inputs, *(value for node in self.nodes for value in node.outputs)}

    @property
    def captured(self) -> list[Value]:
        own = self.own
        return [
            at for at in (*(at for node in self.nodes for at in node.reads), *self.outputs) if at not in own
        ]

    def walk(self) -> Iterator[Node]:
        """Every node, each after those of its blocks."""
        for node in self.nodes:
            for block in node.blocks:
                yield from block.walk()
            yield node
