"""Finds which ops a target platform can run, by lowering for it. The platform need not be present."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from xrt.config import hardware, values
from xrt.graph import equations, markers
from xrt.graph.importing import CONTROL
from xrt.graph.tpu_compiler import Compiler, asking
from xrt.runtime.errors import ArgumentError, ProgramError
from xrt.runtime.sources import source_of

# A TPU has no 64-bit floats: its compiler refuses some ops, and emulates the rest with fewer bits.
EXCLUDED_DTYPES = {"tpu": ("float64", "complex128"), "cuda": (), "cpu": ()}


def parsed_target(target: object, compiler: object) -> tuple[str, str | None]:
    platform = parsed("target", values.choice("target", EXCLUDED_DTYPES, {"gpu": "cuda"}), target)
    if compiler is not None and platform != "tpu":
        raise ArgumentError(f"compiler applies only to the target tpu, not {platform}")
    return platform, None if compiler is None else parsed("compiler", hardware.accelerator, compiler)


def parsed(name: str, parser: Callable[[object], str], value: object) -> str:
    try:
        return parser(value)
    except ValueError as error:
        raise ArgumentError(f"{name}: {error}") from None


@contextlib.contextmanager
def support_for(target: object, compiler: object) -> Iterator["Support"]:
    platform, accelerator = parsed_target(target, compiler)
    with asking(accelerator) if accelerator else contextlib.nullcontext() as ask:
        yield Support(platform, ask)


class Support:
    """With `calls_back`, a callback stays in its program, as under `jax.jit`."""

    def __init__(self, target: str, compiler: Compiler | None = None, *, calls_back: bool = False) -> None:
        self.target, self._compiler, self._calls_back = target, compiler, calls_back
        self._excluded = set(map(np.dtype, EXCLUDED_DTYPES[target]))
        self._answers: dict[Hashable, str | None] = {}
        self._all_lowers = False

    def try_whole(self, traced: jax.stages.Traced, jaxpr: Any) -> None:
        """Most functions lower in one piece, and then no node has to be tried separately."""
        if self._compiler or equations.callbacks_in(jaxpr):
            return
        try:
            traced.lower(lowering_platforms=(self.target,))
        except Exception:  # The node at fault is then found and named.
            return
        self._all_lowers = True

    def calling_back(self) -> "Support":
        return Support(self.target, self._compiler, calls_back=True)

    def excludes(self, aval: Any) -> bool:
        return getattr(aval, "dtype", None) in self._excluded

    def opens(self, eqn: Any) -> bool:
        """Whether control flow holds anything that a partition cannot."""
        if eqn.primitive.name not in CONTROL:
            return False
        inside = list(equations.nested(eqn))
        is_hosted = any(map(markers.is_to_host, inside))
        is_excluded = any(self.excludes(var.aval) for at in inside for var in at.outvars)
        return is_hosted or is_excluded or bool(self.why_fallback(eqn))

    def why_fallback(self, eqn: Any) -> str | None:
        for inner in equations.nested(eqn):
            if inner.primitive.name in equations.CALLBACKS:
                name = markers.host_op_name(inner)
                what = f"the host_op {name}" if name else "a callback"
                return None if self._calls_back else f"it {'is' if inner is eqn else 'holds'} {what}"
        avals = tuple(var.aval for var in eqn.invars)
        is_of_arrays = all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars))
        if self._all_lowers or eqn.primitive.name in equations.PLACEMENTS or not is_of_arrays:
            return None
        key = eqn.primitive, avals, tuple(eqn.params.items())  # JAX has parameters be hashable.
        if key not in self._answers:
            self._answers[key] = self._ask(eqn, avals)
        return self._answers[key]

    def _ask(self, eqn: Any, avals: tuple[Any, ...]) -> str | None:
        try:
            if equations.needs_mesh(eqn):
                self._lowered(lambda *operands: equations.bind(eqn, operands), avals)
                return None
            specs = [jax.ShapeDtypeStruct(at.shape, at.dtype, weak_type=at.weak_type) for at in avals]
            with equations.no_mesh():
                lowered = self._lowered(lambda *operands: equations.bind_alone(eqn, operands), specs)
        except NotImplementedError:
            return f"it has no lowering for {self.target}"
        except Exception as error:
            where = f"{eqn.primitive.name} at {source_of(eqn).place}"
            raise ProgramError(f"{where} cannot be lowered for {self.target}: {error}") from error
        # One of an excluded dtype goes to the host anyway, and is no fallback.
        if self._compiler is None or any(self.excludes(var.aval) for var in (*eqn.invars, *eqn.outvars)):
            return None
        return self._compiler(lowered.as_text())

    def _lowered(self, function: Callable[..., Any], specs: Any) -> Any:
        return jax.jit(function).trace(*specs).lower(lowering_platforms=(self.target,))
