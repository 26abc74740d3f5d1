"""A run as JUnit XML: a suite for each stage, a test for each case and for each of the user's tests on
each host. It is green only if the run passed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import pyarrow.compute as pc

from xrt.analysis.checks import digest_checks, unpassed_outputs
from xrt.report import outputs, text
from xrt.report.stage_tables import by_stage
from xrt.report.summary import described_cases
from xrt.results.run import Run
from xrt.wording import printable

Row = Mapping[str, Any]
_OUTCOMES = {"failed": "failure", "error": "error", "skipped": "skipped", "pending": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_FINDINGS_SHOWN = 50


def junit(run: Run) -> bytes:
    findings = defaultdict(list)
    for finding in run.findings.to_pylist():
        findings[finding["stage"], finding["case_id"]].append(finding)
    is_a_test, users_tests = pc.field("outcome").is_valid(), defaultdict(list)
    for row in run.checks.filter(is_a_test).to_pylist():
        users_tests[row["stage"], row["case_id"]].append(row)
    unchecked = run.checks.filter(pc.field("passed").is_null() & ~is_a_test).to_pylist()
    skipped = {(row["stage"], row["case_id"]): row["detail"] for row in unchecked}
    leaves = unpassed_outputs(run.outputs)
    devices = {key: checks.checked for key, checks in digest_checks(run).cases.items()}
    root = Element("testsuites", name="xrt")
    _verdict(_suite(root, "run", run), run, findings[None, None])
    for stage, cases in by_stage(described_cases(run)).items():
        suite = _suite(root, stage, run)
        for name, case in zip(_names(cases), cases, strict=True):
            key = stage, case["case_id"]
            test = _test(suite, name, None if users_tests[key] else case["wall_seconds"])
            if case["status"] != "passed":
                _outcome(
                    test,
                    _OUTCOMES[case["status"]],
                    case["reason"] or "not run",
                    findings[key],
                    outputs.as_text(leaves[key], devices.get(key, 0)),
                )
            elif key in skipped:
                _outcome(test, "skipped", skipped[key], [])
            for row in users_tests[key]:
                _users_test(suite, row, name if len(cases) > 1 else None)
    for parent in (*root, root):
        tests = list(parent.iter("testcase"))
        parent.set("tests", str(len(tests)))
        parent.attrib |= {name: str(len(list(parent.iter(tag)))) for name, tag in _COUNTS.items()}
        parent.set("time", f"{sum(float(test.attrib['time']) for test in tests):.3f}")
    ElementTree.indent(root)
    document = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{printable(document)}\n'.encode()


def _verdict(suite: Element, run: Run, findings: Sequence[Row]) -> None:
    """Adds a test for failures outside any case, such as a pipeline's gate or a failed reservation."""
    test = _test(suite, "verdict", None)
    if not run.passed:
        latest = max(findings, key=lambda finding: finding["attempt"], default=None)
        why = latest["message"].partition("\n")[0] if latest else f"the run's status is {run.status}"
        why = run.conclusion or why
        _outcome(test, "failure" if run.status == "failed" else "error", why, findings)


def _users_test(suite: Element, row: Row, case: str | None) -> None:
    """A host that only suffered from another's failure counts as skipped. The other host fails the test."""
    test = _test(
        suite, f"{row['check']} [host {row['host']}]" + f" of {case}" * bool(case), row["test_seconds"]
    )
    if not row["passed"]:
        tag = "failure" if row["passed"] is False else "skipped"
        SubElement(test, tag, message=row["detail"].partition("\n")[0]).text = row["detail"]


def _names(cases: Sequence[Row]) -> list[str]:
    """CI tools follow a test by its name, so the client and the host count are always in it."""
    settings = (filter(None, [case["params"]["client"], f"hosts={case['hosts']}"]) for case in cases)
    labels = text.labels_of(cases, client=None, hosts=None)
    return [
        f"{label or case['kind']} [{', '.join(own)}]"
        for label, case, own in zip(labels, cases, settings, strict=True)
    ]


def _suite(root: Element, name: str, run: Run) -> Element:
    suite = SubElement(root, "testsuite", name=name)
    properties = SubElement(suite, "properties")
    for key, value in {
        "platform": run.platform,
        **({"drill": run.drill} if run.drill else {}),
        **run.versions,
    }.items():
        SubElement(properties, "property", name=key, value=str(value))
    return suite


def _test(suite: Element, name: str, seconds: float | None) -> Element:
    classname = f"xrt.{suite.attrib['name']}"
    return SubElement(suite, "testcase", classname=classname, name=name, time=f"{seconds or 0:.3f}")


def _outcome(
    test: Element, tag: str, message: str, findings: Sequence[Row], details: Sequence[str] = ()
) -> None:
    outcome = SubElement(test, tag, message=message)
    if findings:
        lines = [f"{finding['kind']}: {finding['message']}" for finding in findings[:_FINDINGS_SHOWN]]
        more = [f"... and {len(findings) - len(lines)} more"] if len(findings) > len(lines) else []
        outcome.text = "\n".join([*lines, *more, *details])
        outcome.set("type", findings[0]["kind"])
