"""Reads the JUnit files that a command wrote."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree

from xrt.config import values
from xrt.harness.scorecard import Outcome, Scorecard, failures_of, storable, victim_of
from xrt.results.tables import Finding
from xrt.runtime import crashes
from xrt.stages.command.exits import EXIT

JUNIT = "junit.xml"
_RANKS = ("skipped", "passed", "failed")


def enter_tests(
    card: Scorecard, files: Mapping[int, Mapping[str, bytes]], culprits: Sequence[int]
) -> list[str] | None:
    """`files` are each host's. Returns the tests' names, or None if there is no file."""
    tests: defaultdict[str, dict[int, Outcome]] = defaultdict(dict)
    found = [
        (host, name, data)
        for host, own in files.items()
        for name, data in own.items()
        # A program may add to the name that it is given.
        if name.endswith(".xml") or "/" not in name
    ]
    for host, name, data in found:
        try:
            for test, outcome in _outcomes(ElementTree.fromstring(data)):
                own_name = test + " (a test)" * (test == EXIT)
                kept = tests[own_name].get(host, outcome)  # A test that is there twice has its worse outcome.
                tests[own_name][host] = max(kept, outcome, key=lambda at: _RANKS.index(at.state))
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            if not culprits:  # Otherwise it may have been stopped as it wrote.
                message = f"cannot read {name}, which the command wrote on host {host}, as JUnit: {error}"
                card.findings.append(Finding("failed_command", message, host))
    for test, outcomes in tests.items():
        failed = {host: str(at.text) for host, at in outcomes.items() if at.state == "failed"}
        own = {host: text for host, text in failed.items() if not crashes.PEER_TROUBLE.search(text)}
        blamed = list(own) or [host for host in culprits if host not in failed]
        victims = {
            host: victim_of(blamed, text) for host, text in failed.items() if blamed and host not in own
        }
        texts = {host: text for host, text in failed.items() if host not in victims}
        card.enter(test, outcomes | victims, failures_of("failed_test", test, "failed", texts, len(files)))
    return list(tests) if found else None


def _outcomes(root: ElementTree.Element) -> Iterator[tuple[str, Outcome]]:
    if root.tag.rpartition("}")[2] not in ("testsuites", "testsuite"):
        raise ValueError(f"it begins with <{root.tag}>, and not with <testsuites> or <testsuite>")
    for case in root.iterfind(".//{*}testcase"):
        name = ".".join(filter(None, [case.get("classname"), case.get("name")])) or "a test with no name"
        seconds = _seconds(case.get("time", ""))
        marks = {case.get(at, "").lower() for at in ("status", "result")}
        if problems := [*case.iterfind("{*}failure"), *case.iterfind("{*}error")]:
            yield name, Outcome("failed", storable("\n".join(map(_text, problems))), seconds)
        elif skips := case.findall("{*}skipped"):
            yield name, Outcome("skipped", storable(f"skipped: {_text(skips[0])}"), seconds)
        # absltest, GoogleTest and CTest may give only an attribute.
        elif marked := marks & {"fail", "failed", "failure", "error"}:
            yield name, Outcome("failed", f"it is marked as {min(marked)}", seconds)
        elif marks & {"notrun", "skipped", "suppressed", "disabled"}:
            yield name, Outcome("skipped", "skipped", seconds)
        else:
            yield name, Outcome("passed", None, seconds)
    # An error in a module's set-up may belong to no test.
    for suite in (root, *root.iterfind(".//{*}testsuite")):
        problems = [*suite.iterfind("{*}failure"), *suite.iterfind("{*}error")]
        counted = any(values.number(suite.get(name, "")) for name in ("failures", "errors"))
        if problems or (counted and suite.find(".//{*}failure") is suite.find(".//{*}error") is None):
            text = (
                "\n".join(map(_text, problems)) or "the suite's totals count a failure, but no test has one"
            )
            yield suite.get("name") or "the suite", Outcome("failed", storable(text))


def _seconds(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d{1,15}(\.\d*)?(e-\d+)?", text, re.IGNORECASE) else None


def _text(element: ElementTree.Element) -> str:
    parts = element.get("message", "").strip(), "".join(element.itertext()).strip()
    return "\n".join(dict.fromkeys(filter(None, parts))) or element.get("type") or "no reason was given"
