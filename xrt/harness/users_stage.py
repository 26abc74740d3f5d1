"""A stage kind of the user's. The hosts import it; the driver has a proxy, and imports none of their code."""

import functools
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import jax

from xrt.harness.agreement import CaseStopError, agree
from xrt.harness.bench import CALL, Bench
from xrt.harness.parameters import Parameter, When
from xrt.harness.provenance import Provenance, code_provenance, recording_reads
from xrt.harness.sandbox import Sandboxes
from xrt.harness.stage import Assessment, Footprint, Stage
from xrt.harness.user_code import UserError, find, imported_later, own_settings, users_code
from xrt.topology.group import GroupSize


def is_users(kind: str) -> bool:
    return ":" in kind


def load(kind: str) -> type[Stage]:
    found = find(kind, "class")
    if not (isinstance(found, type) and issubclass(found, Stage)):
        hint = f"; for a function, write kind: function, target: {kind}" * inspect.isfunction(found)
        raise UserError(f"{kind} must be a subclass of xrt.Stage{hint}")
    if inspect.isabstract(found):
        raise UserError(f"{kind} must define {', '.join(sorted(found.__abstractmethods__))}(self, bench)")
    return found


def run(kind: str, params: dict[str, Any], bench: Bench) -> None:
    """An error of the devices, or a lack of memory, is no mistake of the user's."""
    with own_settings(kind), users_code(kind, CaseStopError, jax.errors.JaxRuntimeError, MemoryError):
        load(kind)(**params).run(bench)
    # A host that left a call out would otherwise leave the others waiting.
    agree(bench.group, {CALL: "none, since `run` has ended"})


class StageServer:
    """Answers for the class, in a sandbox."""

    def __init__(self) -> None:
        self._imported: dict[str, tuple[type[Stage], Provenance]] = {}

    def describe(self, kind: str) -> dict[str, Any]:
        """Its attributes, less the functions, which stay here."""
        found = self._load(kind)
        parameters = {
            name: replace(at, parse=None, when=at.when and When(at.when.words, bool))
            for name, at in found.parameters.items()
        }
        return {"__doc__": found.__doc__, "is_timed": found.is_timed, "parameters": parameters}

    def parse(self, kind: str, name: str, value: object) -> Any:
        try:
            return self._load(kind).parameters[name].parsed(value)
        except ValueError as error:
            raise UserError(str(error)) from None

    def applies(self, kind: str, name: str, params: dict[str, Any]) -> bool:
        with users_code(kind):
            stage = self._load(kind)(**params)
            return bool((when := stage.parameters[name].when) and when.holds(stage))

    def settle(self, kind: str, params: dict[str, Any]) -> dict[str, Any]:
        with users_code(kind):
            if not isinstance(settled := self._load(kind)(**params).settle(), Stage):
                raise UserError(f"{kind}.settle must return the stage, found {settled!r}")
            given = settled.parameter_values()  # It may hold NumPy's numbers, or worse.
            return {
                at: None if given[at] is None else settled.parameters[at].parsed(given[at]) for at in given
            }

    def assess(self, kind: str, params: dict[str, Any], size: GroupSize) -> Assessment:
        with users_code(kind):
            stage = self._load(kind)(**params)
            why, footprint = stage.why_skip(size), stage.footprint(size)
            if not isinstance(footprint, Footprint):
                raise UserError(f"{kind}.footprint must return an xrt.Footprint, found {footprint!r}")
            footprint = Footprint(int(footprint.per_device), int(footprint.per_host))
            return Assessment(str(why) if why else None, footprint, stage.traits(), self._imported[kind][1])

    def _load(self, kind: str) -> type[Stage]:
        if kind not in self._imported:
            with recording_reads(read := list[Path]()):
                found = load(kind)
            with users_code(f"reading the code of {kind}"):
                self._imported[kind] = found, code_provenance(kind, read, imported_later(kind))
        return self._imported[kind][0]


def proxy(kind: str, sandboxes: Sandboxes) -> type[Stage]:
    """Importing the module could start a backend, and so take a chip."""

    def ask(question: str, *arguments: object) -> Any:
        return sandboxes.ask(StageServer, kind, 1, question, kind, *arguments)

    def forwarding(name: str, parameter: Parameter) -> Parameter:
        def holds(stage: Stage) -> object:
            return ask("applies", name, stage.parameter_values())

        when = parameter.when and When(parameter.when.words, holds)
        return replace(parameter, parse=functools.partial(ask, "parse", name), when=when)

    class Proxy(Stage):
        def run(self, bench: Bench) -> None:
            raise AssertionError("only a host runs a stage")

        def settle(self) -> Self:
            return replace(self, **ask("settle", self.parameter_values()))

        def assess(self, size: GroupSize, sandboxes: Sandboxes) -> Assessment:
            assessment: Assessment = ask("assess", self.parameter_values(), size)
            return assessment

    attributes = ask("describe")
    fields = {name: forwarding(name, at) for name, at in attributes.pop("parameters").items()}
    return type(kind, (Proxy,), attributes | fields | {"__annotations__": dict.fromkeys(fields, object)})
