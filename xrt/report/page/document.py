"""Puts the page together, with its script and its data inside it."""

import base64
import hashlib
import json
import shlex
from importlib import resources
from pathlib import Path

import jinja2
import yaml

from xrt.report.page import curves, facts, maps
from xrt.report.page.pace import pace
from xrt.report.page.timeline import timeline
from xrt.report.stage_tables import stage_views
from xrt.report.summary import ON_CPU, caveats, summarize, tally
from xrt.results import layout
from xrt.results.folder import write_file
from xrt.results.locations import child, without_keys
from xrt.results.run import Run, refuse_own_files
from xrt.version import VERSION
from xrt.wording import printable

_HERE = Path(__file__).parent


def write_page(run: Run, to: str | None = None) -> str:
    """Returns where it wrote."""
    where = child(run._folder.address, layout.REPORT) if to is None else to
    refuse_own_files(run, where)
    write_file(where, page(run))
    return without_keys(where)


def page(run: Run) -> bytes:
    summary = summarize(run)
    offered = (
        *(curves.bandwidth(summary), maps.devices(run, summary), maps.links(run, summary)),
        *(curves.scaling(summary), curves.clients(summary), pace(run, summary), timeline(run, summary)),
    )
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
    body = environment.get_template("page.html").render(
        run=run,
        version=VERSION,
        tally=tally(summary),
        caveats=[at for at in caveats(run, summary) if at != ON_CPU],
        resume=f"xrt resume {shlex.quote(run.out)}",
        findings=facts.findings(summary),
        stages=list(stage_views(summary)),
        panels=panels,
        has_untrusted=any(case["timings"] and case["status"] != "passed" for case in summary["cases"]),
        checks=facts.check_counts(run.checks),
        failures=facts.failed_checks(run, summary),
        hosts=facts.hosts(run),
        setup=facts.setup(run),
        config=yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True),
        # No `<` is left that could end the element which holds it.
        charts=json.dumps(charts, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        allowed=" ".join(
            f"'sha256-{base64.b64encode(hashlib.sha256(at).digest()).decode()}'" for at in scripts
        ),
    )
    tail = [b"<script>%b</script>\n" % script for script in scripts]
    return b"".join([printable(body).encode(), b"\n", *tail, b"</body>\n</html>\n"])
