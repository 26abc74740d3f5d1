"""Puts the page together, with its script and its data inside it."""

import base64
import contextlib
import hashlib
import json
import shlex
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml

from xrt.analysis.digest import SpooledSeries, spooled_series
from xrt.analysis.spool import Spool
from xrt.report.comparison_sections import ON_CPU
from xrt.report.page import curves, facts, history, maps, sides
from xrt.report.page.charts import Panel
from xrt.report.page.pace import pace
from xrt.report.page.timeline import timeline
from xrt.report.stage_tables import stage_views
from xrt.report.summary import caveats, summarize, tally
from xrt.results import layout
from xrt.results.folder import Folder, write_file
from xrt.results.history import load_runs
from xrt.results.locations import child, without_keys
from xrt.results.run import Run, refuse_own_files
from xrt.version import VERSION
from xrt.wording import printable

_HERE = Path(__file__).parent


def write_page(run: Run, to: str | None = None) -> str:
    """Returns the page's location."""
    where = child(run._folder.address, layout.REPORT) if to is None else to
    refuse_own_files(run, where)
    write_file(where, page(run))
    return without_keys(where)


def write_history(folder: str, to: str | None = None) -> str:
    """Writes the history page of the runs in a folder, and returns its location."""
    runs, where = load_runs(folder), child(Folder(folder).address, layout.REPORT) if to is None else to
    for run in runs:
        refuse_own_files(run, where)
    told = history.of_runs(runs)
    write_file(where, _rendered("history.html", [told.panel], history=told, folder=without_keys(folder)))
    return without_keys(where)


def page(run: Run) -> bytes:
    with contextlib.closing(Spool()) as spool:
        series = spooled_series(run, spool)  # First, because the summary reuses this pass over the samples.
        summary = summarize(run)
        found = summary.get("comparison")
        # The other charts would pool the two sides.
        offered = [sides.rounds(found)] if found else _panels(run, summary, series, spool)
        offered.append(timeline(run, summary, series, spool))
    return _rendered(
        "page.html",
        offered,
        run=run,
        tally=tally(summary),
        comparison=found and sides.in_words(found),
        caveats=[at for at in caveats(run, summary) if at != ON_CPU],
        resume=f"xrt resume {shlex.quote(run.out)}",
        findings=facts.findings(summary),
        stages=[] if found else list(stage_views(summary)),
        has_untrusted=not found
        and any(at["timings"] and at["status"] != "passed" for at in summary["cases"]),
        checks=facts.check_counts(run),
        failures=facts.failed_checks(run, summary),
        hosts=facts.hosts(run),
        setup=facts.setup(run),
        config=yaml.safe_dump(run.sides or run.config, sort_keys=False, allow_unicode=True),
    )


def _panels(run: Run, summary: dict[str, Any], series: Sequence[SpooledSeries], spool: Spool) -> list[Panel]:
    return [
        *(curves.bandwidth(summary), maps.devices(series, summary, spool), maps.links(series, summary)),
        *(curves.scaling(summary), curves.clients(summary), pace(run, summary)),
    ]


def _rendered(template: str, offered: Sequence[Panel], **values: Any) -> bytes:
    panels = {panel.id: panel for panel in offered if panel.charts}
    charts = {
        name: [vars(at) | {"title": printable(at.title)} for at in panel.charts]
        for name, panel in panels.items()
    }
    scripts = [
        (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes(),
        (_HERE / "page.js").read_bytes(),
    ]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    body = environment.get_template(template).render(
        **values,
        version=VERSION,
        panels=panels,
        # No `<` is left that could end the element which holds it.
        charts=json.dumps(charts, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        allowed=" ".join(
            f"'sha256-{base64.b64encode(hashlib.sha256(at).digest()).decode()}'" for at in scripts
        ),
    )
    tail = [b"<script>%b</script>\n" % script for script in scripts]
    return b"".join([printable(body).encode(), b"\n", *tail, b"</body>\n</html>\n"])
