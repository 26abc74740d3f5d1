"""What a function's graph takes to run, as told from its shapes. Fusion makes both figures smaller."""

import math

from xrt.graph.nodes import Graph, Node, Value
from xrt.sharded import flow

_PRODUCTS_AN_ELEMENT = 64  # A matrix product does this many multiplications in the time of one perturbed op.
_TURNS_OF_A_WHILE = 16
_OPS_AN_OUTPUT = 8  # What it takes NumPy to keep track of it.


def peak_bytes(graph: Graph) -> int:
    """The most that its own arrays take at once, without its inputs. A CPU works in 32 bits at least."""

    def size(value: Value) -> int:
        return flow.elements(value) * max(4, flow.dtype_of(value).itemsize)

    last_read = {value: node for node in graph.nodes for value in node.reads}
    kept, live, held, peak = set(graph.outputs), set[Value](), 0, 0
    for node in graph.nodes:
        if node.op not in ("broadcast_in_dim", "iota"):  # These are never stored.
            live.update(node.outputs)
            held += sum(map(size, node.outputs))
        peak = max(peak, held + _copies(node) * max(map(peak_bytes, node.blocks), default=0))
        ended = {at for at in node.reads if last_read[at] is node} | (set(node.outputs) - last_read.keys())
        held -= sum(map(size, (ended := ended & live - kept)))
        live -= ended
    return peak


def work(graph: Graph) -> float:
    """Of one perturbed run, in elements that are computed."""
    return _work(graph) + _OPS_AN_OUTPUT * sum(map(flow.elements, graph.outputs))


def _work(graph: Graph) -> float:
    def own(node: Node) -> float:
        if node.blocks:
            turns = {"scan": node.eqn.params.get("length"), "while": _TURNS_OF_A_WHILE}.get(node.op) or 1
            return turns * _copies(node) * sum(map(_work, node.blocks))
        sizes = [flow.elements(value) for value in (*node.inputs, *node.outputs)]
        products = math.sqrt(math.prod(sizes)) if node.op in ("dot_general", "conv_general_dilated") else 0
        return max(sizes, default=0) + products / _PRODUCTS_AN_ELEMENT

    return sum(map(own, graph.nodes))


def _copies(node: Node) -> int:
    return int(node.eqn.params["mesh"].size) if node.op == "shard_map" else 1
