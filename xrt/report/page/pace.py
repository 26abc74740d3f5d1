"""Each device's rate over the course of a long case."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xrt.report.page.charts import GUIDE, Chart, Panel, axis, rounded
from xrt.report.stage_tables import case_names
from xrt.results.run import Run

_COLUMNS = ("stage", "case_id", "op", "host", "device", "iteration", "start", "seconds", "collective")
_MOST_LINES = 12


def pace(run: Run, summary: dict[str, Any]) -> Panel:
    names, charts = case_names(summary["cases"]), []
    for case in (at for at in summary["cases"] if at["traits"].get("judges_own_speed") and at["timings"]):
        own = (pc.field("stage") == case["stage"]) & (pc.field("case_id") == case["case_id"])
        batches = run._timings_in_batches(_COLUMNS)
        rows = pa.concat_tables(batch.filter(own & ~pc.field("collective")) for batch in batches)
        if rows.num_rows:
            charts.append(_chart(f"{case['stage']} {names[case['stage'], case['case_id']]}".strip(), rows))
    about = (
        "Each device's rate over time, relative to the pod's initial median. Collectives are left out. "
        f"At most {_MOST_LINES} devices are drawn: those that were slowest at the end."
    )
    return Panel("pace", "Rate over time", about, charts)


def _chart(title: str, rows: pa.Table) -> Chart:
    ops, laps, starts = (rows[name].to_numpy() for name in ("op", "iteration", "start"))
    logs = -np.log(rows["seconds"].to_numpy())
    for of_op in (ops == op for op in set(ops)):
        logs[of_op] -= np.median(logs[of_op & (laps == laps[of_op].min())])
    devices, firsts, device = np.unique(rows["device"].to_numpy(), return_index=True, return_inverse=True)
    _, began, lap = np.unique(laps, return_index=True, return_inverse=True)
    cells = device * len(began) + lap
    shares = np.exp(np.bincount(cells, logs) / np.bincount(cells)).reshape(len(devices), -1)
    x, hosts = rounded(starts[began] - starts.min(), 5), rows["host"].to_numpy()[firsts]
    ends = np.median(shares[:, -max(1, len(began) // 3) :], axis=1)
    traces = [
        {"name": f"host {hosts[at]} device {devices[at]}", "x": x, "y": rounded(shares[at])}
        for at in sorted(np.argsort(ends)[:_MOST_LINES])
    ]
    median = GUIDE | {"name": "median", "x": x, "y": rounded(np.median(shares, axis=0))}
    layout = {"xaxis": axis("seconds"), "yaxis": axis("rate", rangemode="tozero", tickformat=".0%")}
    return Chart(title, [*traces, median], layout)
