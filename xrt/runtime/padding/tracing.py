"""Traces a function of bounded arrays at a given length, or at a symbolic one."""

import functools
import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from xrt.runtime import unstable
from xrt.runtime.data import resized
from xrt.runtime.padding.sizes import Dimension, Symbolic, fitted
from xrt.runtime.padding.symbols import as_a_number
from xrt.runtime.sources import Source, is_machinery, source_of_error

_KEPT_TRACES = 32


class BoundedFunction:
    """`function` takes flat arrays and then the length. `axes` has the bounded axis of some of them."""

    def __init__(
        self, function: Callable[..., list[Any]], specs: Sequence[Any], axes: Mapping[int, int]
    ) -> None:
        self._function, self._specs, self.axes = function, specs, axes
        self.traced = functools.lru_cache(_KEPT_TRACES)(self._trace)

    def specs(self, length: Dimension) -> list[Any]:
        specs = list(self._specs)
        for at, axis in self.axes.items():
            sharding, shape = specs[at].sharding, resized(specs[at].shape, axis, length)
            if isinstance(sharding, NamedSharding) and len(sharding.spec) > axis:
                parts = specs[at].shape[axis] // sharding.shard_shape(specs[at].shape)[axis]
                if length % parts != 0:  # An explicit axis must divide it.
                    spec = [None if other == axis else names for other, names in enumerate(sharding.spec)]
                    sharding = sharding.update(spec=PartitionSpec(*spec))
            specs[at] = jax.ShapeDtypeStruct(shape, specs[at].dtype, sharding=sharding)
        return specs

    def error_at(self, length: int) -> Exception | None:
        try:
            self.traced(length)
        except Exception as error:  # The function is the user's, so it may raise anything.
            return error
        return None

    def reads_length(self, length: int) -> bool:
        jaxpr = self.traced(length).jaxpr
        return _reads(jaxpr, jaxpr.invars[-1])

    def symbolic(self, multiple: int, least: int, bound: int) -> tuple[Symbolic, Any]:
        limits = [f"length >= {least // multiple}", f"length <= {-(-max(bound, least) // multiple)}"]
        (symbol,) = jax.export.symbolic_shape("length", constraints=limits)
        with as_a_number(symbol):
            jaxpr = self._trace(multiple * symbol)
        is_explicit = any(map(_explicit_sharding, (*jaxpr.in_avals, *jaxpr.out_avals)))
        return Symbolic(multiple * symbol, multiple, least, is_explicit), jaxpr

    def cut_to(self, length: int, bucket: int) -> Callable[..., list[Any]]:
        """A function of padded arrays, for that length alone."""

        def run(*arguments: Any) -> list[Any]:
            closed = self.traced(length)
            outputs = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *_fitted(arguments, closed.in_avals))
            return _fitted(outputs, self.traced(bucket).out_avals)

        return run

    def _trace(self, length: Dimension) -> Any:
        return unstable.plain_jaxpr(jax.jit(self._function).trace(*self.specs(length)))


def _reads(jaxpr: Any, var: Any) -> bool:
    """A function under `jax.jit` hands on the length whether it reads it or not."""
    for eqn in jaxpr.eqns:
        for at in (at for at, operand in enumerate(eqn.invars) if operand is var):
            inner = eqn.params["jaxpr"].jaxpr if eqn.primitive.name == "jit" else None
            if inner is None or _reads(inner, inner.invars[at]):
                return True
    return any(output is var for output in jaxpr.outvars)


def _explicit_sharding(aval: Any) -> NamedSharding | None:
    sharding: NamedSharding = aval.sharding
    return sharding if sharding.mesh.explicit_axes else None


def as_typed(
    function: Callable[..., list[Any]], avals: Sequence[Any], *others: Any
) -> Callable[..., list[Any]]:
    """Leaves the shardings within `function` to the compiler, and gives its outputs those of `avals`."""
    if not (found := next(filter(None, map(_explicit_sharding, (*avals, *others))), None)):
        return function
    wanted = [_explicit_sharding(aval) or found.update(spec=PartitionSpec()) for aval in avals]

    def run(*arguments: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(found.mesh.abstract_mesh):
            return list(jax.sharding.auto_axes(function, out_sharding=wanted)(*arguments))

    return run


def _fitted(arrays: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    def fit(*arrays: Any) -> list[Any]:
        return [fitted(array, aval.shape) for array, aval in zip(arrays, avals, strict=True)]

    return as_typed(fit, avals)(*arrays)


def described(error: Exception) -> str:
    source = source_of_error(error)
    said = str(error).partition("\n")[0].rstrip(".:") or type(error).__name__
    if "_DimExpr" in said:  # JAX's class for a symbolic size.
        said = "Python or NumPy needs its value"
    if not source:
        return said
    frames = reversed(traceback.extract_tb(error.__traceback__))
    called = itertools.takewhile(lambda frame: is_machinery(frame.filename), frames)
    ops = [frame.name for frame in called if "/jax/" in frame.filename and frame.name in dir(jnp)]
    return f"{said}, in {ops[-1]} {placed(source)}" if ops else f"{said}, {placed(source)}"


def placed(source: Source) -> str:
    return f"at {source.place} ({source.code})" if source.code else f"at {source.place}"
