"""The verdicts that rest on libtpu's logs."""

from collections.abc import Mapping

from xrt.pod.evidence import Evidence
from xrt.pod.slice_logs import Quote
from xrt.results.tables import Finding
from xrt.runtime import tpu_logs
from xrt.wording import numbered


def halted_chips(evidence: Evidence) -> list[Finding]:
    """A bad program halts the chips of many hosts, and a bad chip only itself."""
    halts, doing = evidence.libtpu.halts or _raised_halts(evidence), evidence.doing
    corrupted = {host: at for host, at in halts.items() if tpu_logs.CORRUPTED.search(at.text)}
    if not (halts := corrupted or halts):
        return []
    (host, quote), *others = sorted(halts.items(), key=lambda item: -1 if item[0] is None else item[0])
    what = "failed libtpu's corruption check" if corrupted else "had a fatal error"
    if host is not None and not others:
        devices = [
            at for at, site in enumerate(evidence.sites) if (site.host, site.coords) == (host, quote.coords)
        ]
        device = devices[0] if quote.coords and len(devices) == 1 else None
        message = f"{evidence.names[host]} failed {doing}: {quote.chip} {what}\n{quote}"
        return [Finding("corrupt_device" if corrupted else "crashed_host", message, host, device)]
    hosts = [at for at in halts if at is not None]
    is_everywhere = len(hosts) == len(evidence.called)
    where = "every host" if is_everywhere else numbered("host", sorted(hosts)) if hosts else "an unknown host"
    kind = "corrupt_device" if corrupted else "aborted" if is_everywhere else "crashed_gang"
    return [Finding(kind, f"on {where}, a chip {what} {doing}, so no host is accused\n{quote}")]


def missing_worker(evidence: Evidence) -> tuple[int, Quote] | None:
    """A master that is cut off misses everyone, so it takes exactly one."""
    (missed, quote), *others = evidence.libtpu.misses.items() or [(None, None)]
    return (missed, quote) if isinstance(missed, int) and quote and not others else None


def failed_slice(evidence: Evidence) -> Finding | None:
    """For when the logs show that the slice failed, and not through whom."""
    misses, failure = evidence.libtpu.misses, evidence.libtpu.failure
    if not (quote := next(iter(misses.values()), failure)):
        return None
    missed = sorted(f"host {at}" if isinstance(at, int) else f"{at}, which is no known host" for at in misses)
    lead = f"\nThese missed a health check: {'; '.join(missed)}." * bool(missed)
    message = f"the slice failed {evidence.doing}, and libtpu's logs single out no host, so none is accused"
    return Finding("crashed_gang", f"{message}{lead}\n{quote}")


def _raised_halts(evidence: Evidence) -> Mapping[int | None, Quote]:
    """With no log folder, JAX's error is all there is."""
    return {
        host: Quote(host, entry.text)
        for host, why in evidence.failures.items()
        for entry in tpu_logs.entries_of((why.traceback or evidence.logs.get(host, "")).splitlines())
        if tpu_logs.HALTED.search(entry.text)
    }
