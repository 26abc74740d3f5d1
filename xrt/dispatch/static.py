"""Writes each op's entry point. For the static backends it calls the kernel without the dispatcher.

Its own names start with an underscore, which no name of a schema may.
"""

from collections.abc import Iterator, Sequence

from xrt.dispatch.table import DEVICE, HOST, Op, Schema

_TYPES = {HOST: "_ndarray", DEVICE: "_Data"}


def kernel_name(op: str, backend: str) -> str:
    return f"_{op}_{backend}"


def entry_source(op: Op, backends: Sequence[str]) -> str:
    schema = op.schema
    operands = [*schema.operands, *([f"*{schema.rest}"] if schema.rest else [])]
    keywords = ["*"] * bool(schema.params and not schema.rest) + [
        f"{name}={schema.defaults[name]!r}" if name in schema.defaults else name for name in schema.params
    ]
    arguments = ", ".join([*operands, *(f"{name}={name}" for name in schema.params)])
    lines = [f"def {schema.name}({', '.join(operands + keywords)}):"]
    if backends and not (schema.has_operands or schema.is_factory):
        return f"{lines[0]}\n    return {kernel_name(schema.name, HOST)}({arguments})\n"
    for backend in filter(op.serves, backends):
        lines += _branch(schema, backend, f"return {kernel_name(schema.name, backend)}({arguments})")
    packed = ", ".join(operands) + "," * (len(operands) == 1)
    params = ", ".join(f"{name!r}: {name}" for name in schema.params)
    lines.append(f"    return _dispatch(_{schema.name}_op, ({packed}), {{{params}}})")
    return "\n".join(lines) + "\n"


def _branch(schema: Schema, backend: str, call: str) -> Iterator[str]:
    kind = _TYPES[backend]
    tests = [f"_type({name}) is {kind}" for name in schema.operands]
    if schema.is_factory:
        tests = [f"device == {backend!r}" + (" or _isinstance(device, _Places)" if backend == DEVICE else "")]
    elif schema.rest:
        tests.append(f"{{*_map(_type, {schema.rest})}} == {{{kind}}}")
    yield f"    if {' and '.join(tests)}:"
    yield f"        {call}"
