"""The findings that are based on libtpu's logs."""

from collections.abc import Sequence

from xrt.pod.evidence import Evidence
from xrt.pod.slice_logs import Quote
from xrt.results.tables import Finding
from xrt.runtime import tpu_logs
from xrt.wording import numbered


def corrupted_chips(evidence: Evidence) -> list[Finding]:
    """Chips that libtpu's corruption checker halted. That is a wrong result, whatever else failed."""
    for quotes in (evidence.libtpu.halts, _raised_halts(evidence)):
        if found := [at for at in quotes if tpu_logs.CORRUPTED.search(at.text)]:
            return [_of_chips(evidence, found, "corrupt_device", "failed libtpu's corruption check")]
    return []


def halted_chips(evidence: Evidence) -> list[Finding]:
    """A bad program halts the chips of every host, and a bad chip only itself."""
    if not (halts := evidence.libtpu.halts or _raised_halts(evidence)):
        return []
    hosts, chips = {at.host for at in halts}, {(at.host, at.coords) for at in halts}
    if hosts == set(evidence.called) and len(chips) > 1:
        message = f"chips of every host had a fatal error {evidence.doing}, so no host is blamed"
        return [Finding("aborted", f"{message}\n{halts[0]}")]
    kind = "crashed_host" if len(hosts) == 1 and None not in hosts else "crashed_gang"
    return [_of_chips(evidence, halts, kind, "had a fatal error")]


def _of_chips(evidence: Evidence, quotes: Sequence[Quote], kind: str, what: str) -> Finding:
    first, hosts = quotes[0], {at.host for at in quotes}
    if first.host is None or len(hosts) > 1:
        known = sorted(at for at in hosts if at is not None)
        where = numbered("host", known) if known else "an unknown host"
        return Finding(kind, f"on {where}, a chip {what} {evidence.doing}, so no host is blamed\n{first}")
    place = first.host, first.coords
    devices = [number for number, site in enumerate(evidence.sites) if (site.host, site.coords) == place]
    message = f"{evidence.names[first.host]} failed {evidence.doing}: {first.chip} {what}\n{first}"
    return Finding(kind, message, first.host, devices[0] if first.coords and len(devices) == 1 else None)


def missing_worker(evidence: Evidence) -> tuple[int, Quote] | None:
    """Requires exactly one missed worker, because a master that is cut off misses all of them."""
    (missed, quote), *others = evidence.libtpu.misses.items() or [(None, None)]
    return (missed, quote) if isinstance(missed, int) and quote and not others else None


def failed_slice(evidence: Evidence) -> Finding | None:
    """The finding for logs that show that the slice failed, but not which host caused it."""
    misses, failure = evidence.libtpu.misses, evidence.libtpu.failure
    if not failure:
        return None
    quote = next(iter(misses.values()), failure)
    missed = sorted(f"host {at}" if isinstance(at, int) else f"{at}, which is no known host" for at in misses)
    lead = f"\nThese workers missed a health check: {'; '.join(missed)}." * bool(missed)
    message = f"the slice failed {evidence.doing}, and libtpu's logs single out no host, so none is blamed"
    return Finding("crashed_gang", f"{message}{lead}\n{quote}")


def _raised_halts(evidence: Evidence) -> list[Quote]:
    """The halts that JAX's errors mention, for when libtpu's log folder is missing."""
    return [
        Quote(host, entry.text)
        for host, why in evidence.failures.items()
        for entry in tpu_logs.entries_of((why.traceback or evidence.logs.get(host, "")).splitlines())
        if tpu_logs.HALTED.search(entry.text)
    ]
