"""Computes a target's reference and its noise on this process's CPU, from the whole inputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from xrt.graph.nodes import Graph
from xrt.harness.user_code import UserError, users_code
from xrt.runtime import shardings, unstable
from xrt.sharded import costs, flow, indices, noise, rounding
from xrt.sharded.bound import Bound
from xrt.sharded.call import HIGHEST
from xrt.sharded.expected import check_shapes, expected_by
from xrt.sharded.inlined import Inlined
from xrt.sharded.inputs.generated import Span
from xrt.sharded.noise import Noise, Spread
from xrt.sharded.one_device import OneDevice, first_device, holds_code
from xrt.sharded.perturbed import DIALS, Meshes, perturbed
from xrt.sharded.specs import explicit_axes
from xrt.sharded.target import NoReferenceError
from xrt.wording import first_line

_ON_ONE_DEVICE = "the default reference, which is the target on a mesh of one device,"
_LITTLE_WORK = 2**20  # Below this, LLVM's passes take longer than they save.


@dataclass(frozen=True)
class Computed:
    expected: Sequence[np.ndarray]
    # By the precision that it is for, with an entry for each output.
    spreads: Mapping[str | None, Sequence[Spread]]

    @cached_property
    def noises(self) -> dict[str | None, list[Noise]]:
        return {at: list(map(Noise.of, self.expected, spreads)) for at, spreads in self.spreads.items()}


class Reference:
    """The noise is that of the target on one device. With the user's own reference there may be no such
    thing, and it is that of the sharded function."""

    def __init__(self, name: str, bound: Bound) -> None:
        self._name, self._bound, self._own = name, bound, bound.sharded.reference
        self._graphs: dict[str | None, Graph] = {}

    @cached_property
    def ranges(self) -> dict[int, Span]:
        """Of the generated integer inputs that index something."""
        integers = [at for at, item in enumerate(self._bound.inputs) if item.leaf.may_be_an_index]
        return indices.index_ranges(self._graph(HIGHEST), integers, self._mesh.shape) if integers else {}

    def bytes_needed(self, precisions: int) -> int:
        """With the noise of that many precisions."""
        bound, graph = self._bound, self._graph(HIGHEST)
        inputs = sum(item.array.size_bytes for item in bound.inputs)
        outputs = sum(array.size_bytes for array in bound.outputs)
        if self._own and not precisions:
            return 2 * (inputs + outputs)
        if self._mesh.size > 1:  # Then each device has a copy of what is replicated.
            inputs = sum(item.array.shard_bytes(bound.mesh.shape) for item in bound.inputs) * bound.mesh.size
        tracks = sum(
            at.size * (1 + (2 + precisions) * noise.noise_dtype(at.dtype).itemsize) for at in bound.outputs
        )
        return inputs + outputs + costs.peak_bytes(graph) + (2 * outputs + tracks if precisions else 0)

    def compute(
        self, inputs: list[Any], seed: int, is_tpu: bool, precisions: Sequence[str | None]
    ) -> Computed:
        """Each of the `inputs` is replaced by its copy on the devices, which frees it."""
        whole = [rounding.are_whole_numbers(np.asarray(at)) for at in inputs]
        if self._own:  # It may write to its inputs.
            expected = self._users(
                [at.copy() if precisions and isinstance(at, np.ndarray) else at for at in inputs]
            )
        else:
            expected = self._on_one_device(inputs)
        setting, spreads = rounding.Setting(dict(self._bound.mesh.shape), is_tpu, bool(self._own)), {}
        for precision in precisions:
            with _measuring():
                graph = self._graph(precision)
                spreads[precision] = self._spreads(graph, rounding.model(graph, setting, whole), inputs, seed)
        return Computed(expected, spreads)

    def _users(self, inputs: list[Any]) -> list[np.ndarray]:
        assert self._own is not None
        call = self._alone.call if holds_code(self._bound.tree) else self._bound.call
        with jax.default_matmul_precision(HIGHEST):
            return expected_by(self._own, call.arguments(inputs), self._bound)

    def _on_one_device(self, inputs: list[Any]) -> list[np.ndarray]:
        """Compiled as the hosts compile, or its tanh would saturate elsewhere."""
        graph = self._graph(HIGHEST)
        maps = (node.eqn.params for node in graph.walk() if node.op == "shard_map")
        # JAX 0.10 cannot lower such a `shard_map` for one device.
        is_inlined = any(spec.unreduced for params in maps for spec in params["out_specs"])
        self._place(inputs, on_mesh=not is_inlined)
        with _as_the_default(), jax.set_mesh(None if is_inlined else self._mesh), users_code("fn"):
            if not is_inlined:
                return _fetched(self._traced.lower().compile()(*inputs))
            still = (np.zeros((), dial.dtype) for dial in DIALS)
            return _fetched(jax.jit(perturbed(graph, rounding.Model({}, ()), Inlined()))(*still, *inputs))

    def _place(self, inputs: list[Any], *, on_mesh: bool) -> None:
        for number, item in enumerate(self._bound.inputs):
            place = item.array.on(self._mesh) if on_mesh else shardings.on_device(self._mesh.devices.flat[0])
            inputs[number] = jax.block_until_ready(jax.device_put(inputs[number], place))

    def _spreads(self, graph: Graph, model: rounding.Model, inputs: list[Any], seed: int) -> list[Spread]:
        # Explicit axes would refuse the arithmetic that is added, such as on an unreduced value.
        needs_mesh = bool(flow.in_shard_maps(graph)) and (
            self._mesh.size > 1 or not explicit_axes(self._mesh)
        )
        self._place(inputs, on_mesh=needs_mesh)
        function = perturbed(graph, model, Meshes() if needs_mesh else Inlined())
        jitted, pairs = jax.jit(function, compiler_options=self._options), noise.pairs_for(costs.work(graph))
        with jax.set_mesh(self._mesh if needs_mesh else None):
            return noise.measure(lambda *at: _fetched(jitted(*at, *inputs)), model.is_narrowed, pairs, seed)

    @cached_property
    def _mesh(self) -> Mesh:
        """A function that the compiler alone partitions can run on one device as it is."""
        is_by_hand = self._own and flow.in_shard_maps(self._graph(HIGHEST))
        return self._bound.mesh if is_by_hand else first_device(self._bound.mesh)

    @cached_property
    def _options(self) -> dict[str, Any]:
        is_small = costs.work(self._graph(HIGHEST)) < _LITTLE_WORK
        return {"xla_backend_optimization_level": 0} if is_small else {}

    @cached_property
    def _alone(self) -> OneDevice:
        with _as_the_default() if not self._own else contextlib.nullcontext():
            return OneDevice(self._name, self._bound)

    @cached_property
    def _traced(self) -> jax.stages.Traced:
        alone = self._alone
        with _as_the_default():
            traced = alone.trace(HIGHEST)
        check_shapes(self._bound, alone.call.any_trace.out_info, _ON_ONE_DEVICE)
        return traced

    def _graph(self, precision: str | None) -> Graph:
        if precision not in self._graphs:
            if self._own:
                traced = self._bound.trace(precision)
            else:
                traced = self._traced if precision == HIGHEST else self._alone.trace(precision)
            self._graphs[precision] = flow.opened(unstable.plain_jaxpr(traced))
        return self._graphs[precision]


def _fetched(outputs: Any) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(outputs)]


@contextlib.contextmanager
def _as_the_default() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{_ON_ONE_DEVICE} failed; give Sharded a `reference`. {error}") from None


@contextlib.contextmanager
def _measuring() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The function may hold any primitive, and call anything back.
        raise NoReferenceError(
            f"its rounding noise could not be measured ({type(error).__name__}: {first_line(error)}); "
            "give Sharded an `rtol` or an `atol`"
        ) from error
