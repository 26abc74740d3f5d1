"""Runs that are stored without a pod."""

import json

from benches import CONFIG, sweep
from support import ROOT

from xrt.results.store import RunStore
from xrt.results.tables import make_table

FORMAT_1 = ROOT / "tests" / "runs" / "format-1"
# It is a formula, markup for rich, HTML, Plotly and XML, and steers a terminal.
ODD = '=1+1,"[red]</script><img src=x onerror=alert(1)><a href="http://x.invalid">a</a>&amp;%{y}]]>\x1b[2J'
ODD_AS_SHOWN = ODD.replace("\x1b", "?")


def traits(kind="host_device", **params):
    """As a case of that kind stores them."""
    return json.dumps(sweep(CONFIG, kind, **params)[0].traits())


def with_odd_names(folder):
    """Every name and message is `ODD`. Its two passed cases differ in their client, and a third failed."""
    with RunStore.create(str(folder), config={ODD: ODD}, versions={ODD: ODD}) as store:
        store.describe(platform="cpu", pod={"kind": "local", "hosts": 1, "slices": 1}, conclusion=ODD)
        store.append("hosts", [{"host": 0, "hostname": ODD, "flags": json.dumps({ODD: ODD})}])
        store.append("devices", [{"host": 0, "device": 0, "kind": ODD}])
        for at, (client, status) in enumerate([("pjrt", "passed"), ("ifrt", "passed"), (ODD, "failed")]):
            params = json.dumps({"target": ODD, "client": client})
            case = {"stage": ODD, "case_id": str(at), "hosts": 1, "host": 0, "device": 0, "attempt": 1}
            rows = {
                "timings": [{"op": "h2d", "clock": "host", "bytes": 4096, "start": at, "seconds": 0.5}],
                "checks": [{"check": ODD, "passed": status == "passed", "detail": ODD}],
                "findings": [{"kind": ODD, "message": f"{ODD}\n{ODD}"}] * (status == "failed"),
                "events": [{"name": "case", "time": at, "seconds": 0.9}],
            }
            about = {"kind": "function", "repeat": 0, "params": params, "status": status, "reason": ODD}
            about["traits"] = traits("function", target="a:b")
            store.commit(case | about, {name: make_table(name, rows[name], **case) for name in rows})
        store.finish("failed")
    return folder


def with_cases(folder, *cases, hosts=4):
    """A case is its row, with `params` as a mapping, and the rows of its `timings`. A host has one device."""
    with RunStore.create(str(folder), config={}, versions={}) as store:
        store.describe(platform="cpu", pod={"kind": "local", "hosts": hosts, "slices": 1})
        store.append("hosts", [{"host": at, "hostname": "h"} for at in range(hosts)])
        for at, case in enumerate(cases):
            row = {"stage": "s", "kind": "k", "case_id": str(at), "hosts": hosts, "repeat": 0, "attempt": 1}
            row |= {"status": "passed", "traits": traits()} | case | {"params": json.dumps(case["params"])}
            shared = row | {"clock": "host", "start": at, "group_size": 1}
            timings = [{"device": sample["host"]} | sample for sample in case["timings"]]
            store.commit(row, {"timings": make_table("timings", timings, **shared)})
        store.finish("passed")
    return folder


def samples(op, size, seconds, **more):
    """One for each host."""
    return [{"op": op, "bytes": size, "host": host, "seconds": at} | more for host, at in enumerate(seconds)]
