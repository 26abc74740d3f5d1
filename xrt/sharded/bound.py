"""A `Sharded` on its mesh: checked, flattened into arrays, and lowered."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.graph.support import Support
from xrt.graph.tracing import Operand, Traced
from xrt.harness.agreement import digest
from xrt.harness.user_code import UserError, users_code
from xrt.runtime.data import device_dtype
from xrt.runtime.errors import ArgumentError
from xrt.runtime.program import Program
from xrt.runtime.shardings import Index, Shape, placement
from xrt.sharded.bits import raw
from xrt.sharded.definition import Sharded
from xrt.sharded.inputs.dtypes import MisfitError, as_input, fitted, narrowed
from xrt.sharded.inputs.files import open_array
from xrt.sharded.specs import Array, as_tuple, check_spec, flat_specs
from xrt.wording import plural

HIGHEST = "highest"
# Gives the shape and dtype of a file, from the input's name and the path.
Probe = Callable[[str, str], tuple[Shape, np.dtype[Any]]]


@dataclass(frozen=True, eq=False)
class Input:
    """One with neither values nor a path is generated."""

    array: Array
    given_dtype: np.dtype[Any]
    values: np.ndarray | None = None
    path: str | None = None
    is_weak: bool = False  # A Python number, which takes on the dtype of what it meets.

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.array.shape, self.array.dtype, weak_type=self.is_weak)

    @property
    def is_generated_integer(self) -> bool:
        return self.values is None and not self.path and self.array.dtype.kind in "iu"


@contextlib.contextmanager
def as_target_errors() -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise UserError(f"fn cannot be run: {error}") from None


@contextlib.contextmanager
def tracing(mesh: Mesh, precision: str | None) -> Iterator[None]:
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        jax.default_matmul_precision(precision or jax.config.values["jax_default_matmul_precision"]),
        users_code("tracing fn"),
        as_target_errors(),
    ):
        yield


def probe_file(name: str, path: str) -> tuple[Shape, np.dtype[Any]]:
    file = open_array(path)
    return file.shape, file.dtype


class Bound:
    """Raises UserError for whatever is wrong with the `Sharded`."""

    def __init__(self, sharded: Sharded, mesh: Mesh, probe: Probe = probe_file, donate: Sequence[int] = ()):
        _check_fields(sharded)
        self.sharded, self.mesh, self._donate = sharded, mesh, donate
        self._traces: dict[str | None, jax.stages.Traced] = {}
        given = tuple(sharded.inputs)
        self.tree: Any
        named, self.tree = jax.tree.flatten_with_path(given, is_leaf=_is_list_of_numbers)
        specs = flat_specs("in_specs", sharded.in_specs, self.tree, "inputs")
        self.inputs = [
            self._input(_name("input", path), leaf, spec, probe)
            for (path, leaf), spec in zip(named, specs, strict=True)
        ]

    @cached_property
    def _result(self) -> Any:
        return self.trace(HIGHEST).out_info

    def trace(self, precision: str | None) -> jax.stages.Traced:
        if precision not in self._traces:
            with tracing(self.mesh, precision):
                self._traces[precision] = jax.jit(self._fresh_function()).trace(*self._specs)
        return self._traces[precision]

    @cached_property
    def outputs(self) -> list[Array]:
        named, tree = jax.tree.flatten_with_path(as_tuple(self._result))
        if not named:
            raise UserError("fn returns no array, so there is nothing to check")
        specs = flat_specs("out_specs", self.sharded.out_specs, tree, "outputs")
        return [
            self._checked(Array(_name("output", path), leaf.shape, leaf.dtype, spec))
            for (path, leaf), spec in zip(named, specs, strict=True)
        ]

    @cached_property
    def program(self) -> Program:
        """A TPU's default precision rounds the operands of a float32 matmul to bfloat16."""
        return self._lowered(HIGHEST)

    @cached_property
    def as_written(self) -> Program:
        return self._lowered(None)

    def traced(self, support: Support, precision: str | None = None) -> Traced:
        operands = [
            Operand(item.array.name, spec) for item, spec in zip(self.inputs, self._specs, strict=True)
        ]
        places, home = list(map(self.sharding, self.outputs)), NamedSharding(self.mesh, PartitionSpec())
        with tracing(self.mesh, precision):
            return Traced(self._fresh_function(), operands, home, support, places)

    def sharding(self, array: Array) -> NamedSharding:
        return NamedSharding(self.mesh, array.spec)

    def first_held(self, array: Array) -> list[Index]:
        """This host's parts that no earlier device has a copy of. Over all hosts, each part is there once."""
        sharding, firsts = self.sharding(array), dict[Index, Any]()
        held = placement(array.shape, sharding)
        for device in self.mesh.devices.flat:
            firsts.setdefault(held[device], device)
        return [part for part, device in firsts.items() if device in sharding.addressable_devices]

    def arguments(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(jax.tree.unflatten(self.tree, leaves))

    @property
    def fingerprint(self) -> dict[str, str]:
        """Of the inputs. The client sees to the program."""
        listed = {"the inputs": "\n".join(str(item.array) for item in self.inputs)}
        return listed | {
            f"the values of {item.array.name}": f"digest {digest(raw(item.values))}\n{item.values}"
            for item in self.inputs
            if item.values is not None
        }

    def check_shapes(self, result: Any, source: str) -> None:
        leaves = jax.tree.leaves_with_path(result)
        if len(leaves) != len(self.outputs):
            gives = plural(len(leaves), "array")
            raise UserError(f"{source} gives {gives}, and fn gives {len(self.outputs)}")
        paths = [path for path, _ in jax.tree.leaves_with_path(self._result)]
        for (path, leaf), own_path, output in zip(leaves, paths, self.outputs, strict=True):
            if _keys(path) != _keys(own_path):  # JAX sorts a dict, so position would pair the wrong arrays.
                raise UserError(f"{source} gives {_name('output', path)} where fn gives {output.name}")
            if np.shape(leaf) != output.shape:
                raise UserError(
                    f"{source} gives {output.name} the shape {list(np.shape(leaf))}, "
                    f"and fn gives it {list(output.shape)}"
                )

    def expected(self, result: Any, source: str) -> list[np.ndarray]:
        """A reference's result, as one array for each output."""
        self.check_shapes(result, source)
        return [
            _as_expected(f"{output.name} of {source}", np.asarray(leaf), output.dtype)
            for leaf, output in zip(jax.tree.leaves(result), self.outputs, strict=True)
        ]

    @property
    def _specs(self) -> list[jax.ShapeDtypeStruct]:
        return [item.spec.update(sharding=self.sharding(item.array)) for item in self.inputs]

    def _fresh_function(self) -> Callable[..., Any]:
        """A new one each time, since JAX would reuse the trace of an old one."""
        return lambda *leaves: self.sharded.fn(*self.arguments(leaves))

    def _lowered(self, precision: str | None) -> Program:
        places = [self.sharding(output) for output in self.outputs]
        with tracing(self.mesh, precision):
            return Program.from_function(
                self._fresh_function(), *self._specs, out_shardings=places, donate=self._donate
            )

    def _input(self, name: str, leaf: Any, spec: PartitionSpec, probe: Probe) -> Input:
        values = path = None
        if isinstance(leaf, str | os.PathLike):
            shape, dtype = probe(name, path := os.fspath(leaf))
        elif isinstance(leaf, jax.ShapeDtypeStruct):
            shape, dtype = leaf.shape, leaf.dtype
        elif isinstance(leaf, np.ndarray | np.generic | numbers.Number | jax.Array):
            with users_code(f"reading {name}"):
                values = np.asarray(leaf)
            shape, dtype = values.shape, values.dtype
        else:
            raise UserError(
                f"{name} must be a NumPy array, a jax.ShapeDtypeStruct or a file's path, "
                f"found {type(leaf).__name__}"
            )
        array = self._checked(Array(name, shape, narrowed(dtype), spec))
        if type(leaf) in (int, float, complex):
            return Input(array, array.dtype, as_input(name, np.asarray(leaf), array.dtype), is_weak=True)
        return Input(array, dtype, None if values is None else as_input(name, values, array.dtype), path)

    def _checked(self, array: Array) -> Array:
        try:
            device_dtype(array.name, array.dtype)
        except ArgumentError as error:
            raise UserError(str(error)) from None
        check_spec(array, self.mesh)
        return array


def _as_expected(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    try:
        return fitted(name, values, dtype)
    except MisfitError:  # Then the function overflows, which is a wrong result and not bad input.
        return values


def _keys(path: Sequence[Any]) -> list[Any]:
    return [step.key for step in path if isinstance(step, jax.tree_util.DictKey)]


def _check_fields(sharded: Sharded) -> None:
    for name in ("fn", "reference") if sharded.reference is not None else ("fn",):
        if not callable(found := getattr(sharded, name)):
            raise UserError(f"{name} must be a function, found {type(found).__name__}")
    if not isinstance(sharded.inputs, tuple | list):
        found = type(sharded.inputs).__name__
        raise UserError(f"inputs must be a tuple, with a comma after a lone input; found {found}")
    for name in ("rtol", "atol", "work"):
        value, least = getattr(sharded, name), "above 0" if name == "work" else "0 or more"
        is_valid = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        if value is not None and not (is_valid and (value or name != "work")):
            raise UserError(f"{name} must be a finite number, {least}; found {value!r}")
    if not (isinstance(sharded.work_unit, str) and sharded.work_unit):
        raise UserError(f"work_unit must be a word such as 'tokens', found {sharded.work_unit!r}")


def _is_list_of_numbers(item: object) -> bool:
    """As a pytree it would be many scalars, which is hardly what was meant."""
    return isinstance(item, list) and bool(item) and all(isinstance(each, int | float) for each in item)


def _name(role: str, path: Sequence[Any]) -> str:
    return f"{role} {jax.tree_util.keystr(tuple(path), simple=True, separator='.')}".strip()
