"""Checks a config's stages against their kinds, and expands their sweeps."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xrt.config import sweeps, values
from xrt.config.limits import check_case_count
from xrt.config.schema import Config
from xrt.errors import InputError
from xrt.harness.stage import Stage
from xrt.harness.user_code import target_text
from xrt.harness.users_stage import is_users
from xrt.stages import KINDS
from xrt.wording import unknown


@dataclass(frozen=True)
class ExpandedStage:
    """A stage of the config, with one instance of its kind for each case. The last value varies fastest."""

    kind: str
    stages: list[Stage]


@dataclass(frozen=True)
class _Product:
    """The values of each parameter."""

    key: str
    axes: dict[str, list[Any]]
    set_at: dict[str, str]  # The key of each parameter that the user gave.

    def stages(self, kind: type[Stage]) -> Iterator[Stage]:
        for chosen in itertools.product(*self.axes.values()):
            yield kind(**dict(zip(self.axes, chosen, strict=True)))


def expand(
    config: Config, names: Sequence[str], overrides: Mapping[str, Any], load: Callable[[str], type[Stage]]
) -> dict[str, ExpandedStage]:
    """A name is a stage of the config, or a kind. All cases are counted before any is made."""
    found, total = [], 0
    for name in names:
        kind_name, given = _kind_and_parameters(config, name, overrides)
        kind, own = values.parse(f"stages.{name}.kind", load, kind_name), list[_Product]()
        for product in _products(config, f"stages.{name}", kind, given):
            check_case_count(product.key, count := math.prod(map(len, product.axes.values())))
            check_case_count("stages", total := total + count)
            own.append(product)
        _refuse_unused(kind, own, overrides)
        found.append((name, kind_name, kind, own))
    return {
        name: ExpandedStage(kind_name, _settled(config, kind, own)) for name, kind_name, kind, own in found
    }


def kind_text(value: object) -> str:
    if is_users(str(value)):
        return target_text(value, "MODULE:CLASS, such as my_module:Gelu")
    return values.choice("stage kind", KINDS)(value)


def _kind_and_parameters(
    config: Config, name: str, overrides: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    key = f"stages.{name}"
    if name not in config.stages and name not in KINDS and not is_users(str(name)):
        raise InputError(unknown("stage", name, dict.fromkeys([*config.stages, *KINDS])))
    configured = config.stages.get(name)
    if not isinstance(configured, Mapping | None):
        raise InputError(f"{key}: expected a mapping of parameters, found {configured!r}")
    given = {**(configured or {}), **overrides}
    if "kind" not in given and not is_users(name) and values.folded(name) not in map(values.folded, KINDS):
        raise InputError(f"{key} has no `kind`, and its name is an {unknown('stage kind', name, KINDS)}")
    return values.parse(f"{key}.kind", kind_text, given.pop("kind", name)), given


def _products(config: Config, key: str, kind: type[Stage], given: dict[str, Any]) -> Iterator[_Product]:
    """One for each item of `cases`. What stands beside `cases` wins, as an override must."""
    declared = kind.parameters
    defaults = {name: at.default for name, at in declared.items()}
    defaults["client"] = defaults["client"] or config.runtime.client

    def axes(key: str, parameters: Mapping[str, Any]) -> dict[str, list[Any]]:
        for name in parameters:
            if name not in declared:
                raise InputError(f"{key}: {unknown('parameter', name, [*declared, 'kind', 'cases'])}")
        return {
            name: sweeps.expand(f"{key}.{name}", declared[name].parsed, at, declared[name].takes_mapping)
            for name, at in parameters.items()
        }

    def without_nulls(parameters: Mapping[str, Any]) -> dict[str, Any]:
        """So that an override can take back a parameter that no longer applies."""
        conditional = [name for name, item in declared.items() if item.when]
        return {name: at for name, at in parameters.items() if at is not None or name not in conditional}

    listed = given.pop("cases", None)
    shared = axes(key, without_nulls(given))
    if listed is not None and not (
        listed and isinstance(listed, list) and all(isinstance(item, Mapping) for item in listed)
    ):
        raise InputError(f"{key}.cases: expected a list of mappings of parameters, found {listed!r}")
    items: list[Mapping[str, Any]] = listed or [{}]
    for number, item in enumerate(items):
        own = f"{key}.cases.{number}" if listed else key
        its_own = axes(
            own, without_nulls({name: at for name, at in item.items() if name in shared or name not in given})
        )
        rest = axes(key, {name: at for name, at in defaults.items() if name not in its_own | shared})
        merged = rest | its_own | shared
        set_at = {name: f"{own}.{name}" for name in its_own} | {name: f"{key}.{name}" for name in shared}
        yield _Product(own, {name: merged[name] for name in declared}, set_at)


def _refuse_unused(kind: type[Stage], products: Sequence[_Product], overrides: Mapping[str, Any]) -> None:
    """A pipeline that replaces some parameters answers for those alone."""
    for name, parameter in kind.parameters.items():
        if (when := parameter.when) and (name in overrides or not overrides):
            for key in dict.fromkeys(at.set_at[name] for at in products if name in at.set_at):
                own = (at for at in products if at.set_at.get(name) == key)
                if not any(when.holds(stage) for product in own for stage in product.stages(kind)):
                    raise InputError(
                        f"{key} applies only {when.words}, so no case would use it. "
                        "Remove it, or set it to null"
                    )


def _settled(config: Config, kind: type[Stage], products: Sequence[_Product]) -> list[Stage]:
    stages: dict[Stage, None] = {}
    for product in products:
        stages |= dict.fromkeys(values.parse(product.key, kind.settle, at) for at in product.stages(kind))
        for name in (name for name, at in kind.parameters.items() if at.is_duration):
            if (seconds := max(at or 0 for at in product.axes[name])) >= config.timeouts.case:
                raise InputError(
                    f"{product.key}.{name}: {seconds} s would outlast timeouts.case; raise that too"
                )
    return list(stages)
