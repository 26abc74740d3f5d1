"""Runs a stage in this process, on four devices."""

import functools

import jax

import xrt
from xrt.config.load import load_config
from xrt.orchestrator.inputs import cut
from xrt.orchestrator.plan import resolve_stage
from xrt.runtime.pjrt import PjrtClient
from xrt.stages.case import KINDS
from xrt.stages.group import Group
from xrt.stages.loop import Bench

CONFIG = load_config("smoke")


def group(order=(2, 0, 3, 1), barrier=lambda: None):
    return Group({jax.devices()[index]: ordinal for ordinal, index in enumerate(order)}, barrier)


def typed(stage, **params):
    (case,) = resolve_stage(CONFIG, stage, params).cases(hosts=1)
    return case.typed_params()


def measure(stage, client=None, on=None, **params):
    on = on or group()
    kind, given = KINDS[stage], typed(stage, **params)
    arrays = kind.inputs(given, on.size, 0) if kind.inputs else {}
    inputs = {name: cut(array, set(on.index_map(array.layout).values())) for name, array in arrays.items()}
    return Bench(client or xrt.get_client("pjrt"), on, 0, inputs).measure(functools.partial(kind.run, given))


def failed_devices(measured, check=None):
    rows = [row for row in measured.checks if check in (None, row["check"])]
    assert {row["device"] for row in rows} == {0, 1, 2, 3}
    return sorted({row["device"] for row in rows if not row["passed"]})


def counters(measured):
    return {row["name"]: row["value"] for row in measured.metrics}


class Corrupting(PjrtClient):
    """Spoils the last element of one fetch from the device whose ordinal is 1."""

    def __init__(self, fetch=0):
        super().__init__()
        self.countdown = fetch

    def _download(self, data, parts):
        array = super()._download(data, parts)
        if data.sharding.device_set == {jax.devices()[0]}:
            if self.countdown == 0:
                array.reshape(-1)[-1] = 1 if array.reshape(-1)[-1] == 0 else 0
            self.countdown -= 1
        return array
