"""Ops, and the table in which each is declared once."""

import ast
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from xrt.dispatch.snapshot import frozen
from xrt.runtime.errors import ArgumentError
from xrt.wording import unknown

Kernel = Callable[..., Any]
HOST, DEVICE = "host", "device"
_EXAMPLE = "such as 'scale(x, *, factor=2)'"


@dataclass(frozen=True)
class Schema:
    """Operands are positional, and parameters are keywords."""

    name: str
    operands: tuple[str, ...] = ()
    rest: str | None = None  # Takes any further operands.
    params: tuple[str, ...] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)

    @property
    def has_operands(self) -> bool:
        return bool(self.operands or self.rest)

    @property
    def is_factory(self) -> bool:
        return not self.has_operands and DEVICE in self.params


@dataclass(frozen=True, eq=False)
class Op:
    """A host kernel takes NumPy arrays, and a device kernel is a JAX function.

    A composite kernel takes the dispatcher's `ops` first, and serves any backend without one of its own.
    """

    schema: Schema
    kernels: Mapping[str, Kernel]
    composite: Kernel | None = None

    def serves(self, backend: str) -> bool:
        return backend in self.kernels or self.composite is not None


class Follower(Protocol):
    def refresh(self) -> None: ...


class Table:
    def __init__(self) -> None:
        self.ops: dict[str, Op] = {}
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()

    def register(
        self,
        schema: str,
        *,
        host: Kernel | None = None,
        device: Kernel | None = None,
        composite: Kernel | None = None,
    ) -> None:
        """Experimental. Declares an op, such as "scale(x, *, factor=2)". A bare name updates its kernels."""
        given = {HOST: host, DEVICE: device, "composite": composite}
        given = {role: kernel for role, kernel in given.items() if kernel is not None}
        if not given or not all(map(callable, given.values())):
            raise ArgumentError(f"{schema} needs a function as its host, device or composite kernel")
        known = self._declared(schema)
        kernels = {role: kernel for role, kernel in given.items() if kernel and role != "composite"}
        if kernels and not (known.schema.has_operands or known.schema.is_factory):
            raise ArgumentError(
                f"{schema} has no operand, so it needs a `device` parameter, or only a composite kernel"
            )
        op = replace(known, kernels={**known.kernels, **kernels}, composite=composite or known.composite)
        self.ops[op.schema.name] = op
        for follower in list(self.followers):
            follower.refresh()

    def _declared(self, text: str) -> Op:
        if isinstance(text, str) and text.isidentifier():
            if text not in self.ops:
                raise ArgumentError(f"{unknown('op', text, self.ops)} A new op needs a schema, {_EXAMPLE}.")
            return self.ops[text]
        schema = _parsed(text)
        known = self.ops.get(schema.name, Op(schema, {}))
        if known.schema != schema or frozen(known.schema.defaults) != frozen(schema.defaults):
            raise ArgumentError(f"{schema.name} is already declared, with other operands or parameters")
        return known


def _parsed(text: str) -> Schema:
    try:
        source = f"def {text}: pass"
        compile(source, "<schema>", "exec")  # Parsing alone accepts a name that is given twice.
        (function,) = ast.parse(source).body
        assert isinstance(function, ast.FunctionDef)
        given = function.args
        params = tuple(item.arg for item in given.kwonlyargs)
        defaults = zip(params, given.kw_defaults, strict=True)
        schema = Schema(
            function.name,
            tuple(item.arg for item in (*given.posonlyargs, *given.args)),
            given.vararg.arg if given.vararg else None,
            params,
            {name: ast.literal_eval(default) for name, default in defaults if default},
        )
    except (SyntaxError, ValueError):
        raise ArgumentError(f"expected a schema {_EXAMPLE}, with literal defaults; found {text!r}") from None
    names = schema.name, *schema.operands, schema.rest or "", *params
    if given.kwarg or given.defaults or any(name.startswith("_") for name in names):
        raise ArgumentError(
            f"{text}: a schema cannot have defaults for operands, **kwargs, or names that start with _"
        )
    if schema.has_operands and DEVICE in params:
        raise ArgumentError(
            f"{text}: its operands choose the backend, so it cannot have a `device` parameter"
        )
    return schema
