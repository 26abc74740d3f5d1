"""Gives each output of the user's function one verdict, from the shards that every host holds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from xrt.harness.agreement import digest
from xrt.harness.arrays import origin_of
from xrt.harness.bench import Bench
from xrt.harness.compare import Verdict
from xrt.harness.samples import Row
from xrt.runtime import shardings
from xrt.runtime.shardings import Index
from xrt.sharded import symptoms
from xrt.sharded.bits import raw
from xrt.sharded.bound import Bound
from xrt.sharded.checker import Checker, Parts, Result
from xrt.sharded.inputs.dtypes import is_inexact
from xrt.sharded.lineage import Lineage
from xrt.sharded.specs import Array
from xrt.sharded.symptoms import Mismatch
from xrt.sharded.tally import Comparison, Sums, Tally, Tolerance, is_drowned

_NOT_NUMBERS = "choose inputs that give finite results, such as real weights and optimizer state"
_DROWNED = "drowned in rounding noise: twice its value would pass too, so a bug would go unseen"
_IDLE = (
    "the step leaves it as it was, so a bug in its update would go unseen; "
    "if the learning rate starts at 0, start from a later step"
)


@dataclass(frozen=True)
class Expectation:
    """The expected values and the tolerance of an output's shards on one host."""

    expected: Parts
    deviations: Parts | None
    tolerance: Tolerance


class Outputs:
    """Every host of the group makes the same calls."""

    def __init__(
        self,
        bench: Bench,
        checker: Checker,
        bound: Bound,
        lineages: Sequence[Lineage],
        reference: str | None,
        idle: Sequence[str],
    ) -> None:
        self._bench, self._checker, self._bound, self._reference = bench, checker, bound, reference
        self._lineages = {array.name: own for array, own in zip(bound.outputs, lineages, strict=True)}
        self._arrays = {array.name: array for array in bound.outputs}
        self._starts = {
            array.name: sorted(
                set(map(origin_of, shardings.placement(array.shape, bound.sharding(array)).values()))
            )
            for array in bound.outputs
        }
        self._idle = idle
        self.rows: dict[str, Row] = {}

    def refuse(self, why: str) -> None:
        self._record([self._not_compared(name, why) for name in self._arrays])

    def judge(
        self, results: Sequence[Result], standards: Sequence[Expectation], *, is_timed: bool = False
    ) -> None:
        """The timed run can only turn a row into a failure, since an output may drown at its precision."""
        parts = sum(map(len, self._starts.values()))
        seen = {
            name: _Shards(array, self._bound, standard, parts)
            for (name, array), standard in zip(self._arrays.items(), standards, strict=True)
        }
        odd = self._checker.verify(results, lambda result, *shard: seen[result.name].judge(*shard))
        for (device, name), detail in odd.items():
            seen[name].odd[device] = detail
        rows = self._bench.group.host_reduce({name: own.said() for name, own in seen.items()}, self._rows)
        if is_timed:
            wrong = [row for row in rows if row["share"] is not None and not row["passed"]]
            rows = [
                row | {"detail": f"in the timed runs, {row['detail']}"}
                for row in wrong
                if self.rows[row["leaf"]]["passed"] is not False
            ]
        self._record(rows)

    def _record(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.rows[row["leaf"]] = row
            if row["passed"] is False and row["share"] is None:
                self._checker.fail_everywhere(f"{row['leaf']} was not compared: {row['detail']}")
        self._bench.outputs[:] = self.rows.values() if self._bench.is_first_host else ()

    def _rows(self, hosts: list[Any]) -> list[Row]:
        tallies = {name: _added([host[name]["tally"] for host in hosts]) for name in self._arrays}
        rows = [self._row(name, tallies[name], [host[name] for host in hosts]) for name in self._arrays]
        has_evidence = any(
            row["share"] is not None
            and tallies[name].nonzero
            and is_inexact(self._arrays[name].dtype)
            and self._lineages[name].has_sharded_data
            for name, row in zip(self._arrays, rows, strict=True)
        )
        for row in rows:
            if row["detail"] in (_DROWNED, _IDLE) and has_evidence:
                row.update(passed=None, devices=[])
            elif row["detail"] == _DROWNED:
                row["detail"] += (
                    "; return a float that depends on sharded data as well, or give Sharded an `atol`"
                )
        if not any(tally.every.count for tally in tallies.values()):
            return [
                self._not_compared(name, "every output is empty; return some values") for name in self._arrays
            ]
        return rows

    def _row(self, name: str, tally: Tally, hosts: list[Any]) -> Row:
        copies = [copy for host in hosts for copy in host["wrong"]]
        row = self._blank(name) | {
            "fingerprint": np.sum([host["fingerprint"] for host in hosts], axis=0).tolist(),
            # An error that passes is rounding too, such as a sign that has flipped.
            "fingerprint_noise": math.sqrt(max(tally.rounding, 0 if copies else tally.every.error)),
        }
        odd = {int(device): detail for host in hosts for device, detail in host["odd"].items()}
        if copies or odd:
            return row | _figures(tally.differing) | self._wrong(name, copies, odd)
        row |= _figures(tally.differing if tally.differing.count else tally.every)
        if why := _IDLE if name in self._idle else _why_not_compared(tally):
            return row | self._not_compared(name, why)
        return row | {"passed": True, "share": 0.0}

    def _wrong(self, name: str, copies: list[Any], odd: Mapping[int, str]) -> Row:
        devices = sorted({*odd, *(at for copy in copies for at in copy["devices"])})
        row: Row = {"passed": False, "devices": devices}
        if not copies:
            return row | {"share": 0.0, "symptom": "replicas differ", "detail": f"it {odd[devices[0]]}"}
        by_part = defaultdict(list)
        for copy in sorted(copies, key=lambda copy: (copy["evidence"]["start"], copy["devices"])):
            by_part[tuple(copy["evidence"]["start"])].append(copy)
        worst = [max(own, key=lambda copy: copy["sums"]["count"]) for own in by_part.values()]
        replicas = self._bench.group.size // len(self._starts[name])
        do_replicas_differ = odd or any(
            len({copy["digest"] for copy in own}) > 1 or sum(len(copy["devices"]) for copy in own) < replicas
            for own in by_part.values()
        )
        evidence = [Mismatch(**copy["evidence"]) for copy in worst]
        seen = symptoms.symptoms(evidence, self._starts[name], self._bound.mesh.shape, self._lineages[name])
        sums = Sums(**_sum([copy["sums"] for copy in worst]))
        symptom = "; ".join([*seen, "replicas differ"] if do_replicas_differ else seen) or None
        share = sums.count / self._arrays[name].size
        return row | _figures(sums) | {"share": share, "symptom": symptom, "detail": evidence[0].first}

    def _blank(self, name: str) -> Row:
        sources = list(self._lineages[name].sources)
        return {"leaf": name, "reference": self._reference, "sources": sources, "devices": [], "detail": None}

    def _not_compared(self, name: str, why: str) -> Row:
        devices = sorted(self._bench.group.ordinals.values())
        return self._blank(name) | {"passed": False, "share": None, "devices": devices, "detail": why}


class _Shards:
    """One output's shards on this host. Equal copies of a part are compared once."""

    def __init__(self, array: Array, bound: Bound, standard: Expectation, parts: int) -> None:
        self._array, self._standard, self._parts = array, standard, parts
        self._sizes = bound.mesh.devices.shape
        self._uncounted = set(bound.first_held(array))
        self._verdicts: dict[tuple[Index, str], Verdict] = {}
        self._wrong: dict[tuple[Index, str], dict[str, Any]] = {}
        self._tallies, self._fingerprint = [asdict(Tally())], symptoms.fingerprint(np.zeros(0), (0,))
        self.odd: dict[int, str] = {}

    def judge(self, device: int, part: Index, found: np.ndarray) -> Verdict:
        key = part, digest(raw(found))
        if key not in self._verdicts:
            self._verdicts[key] = self._compare(key, found)
        if key in self._wrong:
            self._wrong[key]["devices"].append(device)
        return self._verdicts[key]

    def said(self) -> dict[str, Any]:
        wrong, fingerprint = list(self._wrong.values()), self._fingerprint.tolist()
        return {"tally": _sum(self._tallies), "fingerprint": fingerprint, "wrong": wrong, "odd": self.odd}

    def _compare(self, key: tuple[Index, str], found: np.ndarray) -> Verdict:
        (part, bits), array, standard = key, self._array, self._standard
        expected = standard.expected[part]
        deviations = standard.deviations[part] if standard.deviations else None
        comparison = Comparison(found, expected, deviations, standard.tolerance, array.size, self._parts)
        if part in self._uncounted:
            self._uncounted.remove(part)
            self._tallies.append(asdict(comparison.tally))
            self._fingerprint += symptoms.fingerprint(found, origin_of(part))
        if comparison.is_right:
            return Verdict(True, comparison.max_error)
        is_wrong, sums = comparison.wrong_elements()
        seen = symptoms.evidence(found, expected, is_wrong, part, array.shape, self._sizes)
        self._wrong[key] = {"devices": [], "digest": bits, "sums": asdict(sums), "evidence": asdict(seen)}
        detail = f"{array.name}: {seen.count} of {found.size} elements are wrong; {seen.first}"
        return Verdict(False, comparison.max_error, detail)


def _sum(items: Sequence[Any]) -> Any:
    """Of numbers, or of like mappings of them."""
    if isinstance(items[0], Mapping):
        return {name: _sum([item[name] for item in items]) for name in items[0]}
    return sum(items)


def _added(tallies: Sequence[Any]) -> Tally:
    total = _sum(tallies)
    return Tally(**total | {name: Sums(**total[name]) for name in ("every", "differing")})


def _figures(sums: Sums) -> Row:
    error, noise = (math.sqrt(squares / max(1, sums.count)) for squares in (sums.error, sums.noise))
    ratio = error / noise if noise and error < math.inf else math.inf if error else 0.0
    return {"error": error, "noise": noise, "ratio": ratio}


def _why_not_compared(tally: Tally) -> str | None:
    if 2 * tally.not_numbers > (count := tally.every.count):
        return f"{tally.not_numbers / count:.0%} of it is NaN in the reference too; {_NOT_NUMBERS}"
    if count and not tally.finite:
        return f"none of it is finite, here or in the reference; {_NOT_NUMBERS}"
    if 2 * (tally.unmeasured + tally.not_numbers) > count:
        return (
            "its noise cannot be measured, since a tiny change in rounding turns most of it into NaN; "
            "give Sharded an `rtol` or an `atol`"
        )
    return _DROWNED if is_drowned(tally) else None
