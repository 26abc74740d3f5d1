"""Tries a target on every mesh that a slice allows, and puts them in order."""

import contextlib
import itertools
import math
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from xrt.config.hardware import SliceShape
from xrt.harness.sandbox import Sandboxes
from xrt.harness.user_code import UserError
from xrt.sharded.communication.study import Study, StudyServer
from xrt.topology.axes import MeshAxes
from xrt.topology.group import GroupSize

FITS = ("yes", "maybe", "no")
_PROCESSES = 2  # Each takes about half a GiB for a large model.
_SECONDS = 1800

Outcome = Study | UserError


def candidates(axes: MeshAxes, free: Sequence[str], size: GroupSize) -> Iterator[MeshAxes]:
    """Every way to share the devices among the `free` axes."""
    divisors = [at for at in range(size.devices, 0, -1) if not size.devices % at]
    choices = [divisors if name in free else [own] for name, own in axes.shape.items()]
    for sizes in itertools.product(*choices):
        mesh = replace(axes, sizes=sizes)
        if math.prod(sizes) == size.devices and not mesh.shape.get(axes.across_slices or "", 0) % size.slices:
            yield mesh


def study_all(
    name: str, meshes: Sequence[MeshAxes], shape: SliceShape | None, slices: int, say: Callable[[str], None]
) -> dict[MeshAxes, Outcome]:
    """In sandboxes, since XLA aborts on some meshes."""
    idle, outcomes = queue.SimpleQueue[Sandboxes](), dict[MeshAxes, Outcome]()

    def study(mesh: MeshAxes) -> Outcome:
        sandboxes = idle.get()
        try:
            found: Study = sandboxes.ask(StudyServer, name, mesh.devices, "study", name, mesh, shape, slices)
        except UserError as error:
            return error
        finally:
            idle.put(sandboxes)
        return found

    # On an interrupt the sandboxes end first, which frees the threads that wait for them.
    with ThreadPoolExecutor(_PROCESSES) as threads, contextlib.ExitStack() as running:
        for _ in range(_PROCESSES):
            idle.put(running.enter_context(contextlib.closing(Sandboxes(_SECONDS))))
        running.callback(threads.shutdown, wait=False, cancel_futures=True)
        for mesh, outcome in zip(meshes, threads.map(study, meshes), strict=True):
            outcomes[mesh] = outcome
            if len(meshes) > 1:
                say(f"[{len(outcomes)}/{len(meshes)}] {mesh}")
    return outcomes


def ranked(outcomes: Mapping[MeshAxes, Outcome], shape: SliceShape) -> dict[MeshAxes, dict[str, Any]]:
    """The best first. Meshes that the target cannot run on come last."""
    studies = {mesh: at for mesh, at in outcomes.items() if isinstance(at, Study)}
    rows = {mesh: _row(mesh, study, shape) for mesh, study in studies.items()}

    def order(mesh: MeshAxes) -> tuple[float, ...]:
        row, work = rows[mesh], studies[mesh].work or 1
        # Where compute bounds several alike, the one with less traffic to hide is the better.
        least, traffic = float(f"{row['least_seconds'] / work:.2g}"), sum(row["traffic_seconds"].values())
        return FITS.index(row["fits"]), least, traffic / work

    failures = {
        mesh: {"mesh": mesh.shape, "error": str(at)} for mesh, at in outcomes.items() if mesh not in rows
    }
    return {mesh: rows[mesh] for mesh in sorted(rows, key=order)} | failures


def _row(mesh: MeshAxes, study: Study, shape: SliceShape) -> dict[str, Any]:
    memory, room = study.memory_bytes, shape.generation.device_bytes
    sure, compute = memory["inputs"] + memory["outputs"], study.compute_seconds or 0
    return {
        "mesh": mesh.shape,
        "fits": FITS[(sure + memory["temporaries"] > room) + (sure > room)],
        "memory_bytes": memory,
        "work": study.work,
        "compute_seconds": compute,
        "traffic_seconds": study.traffic_seconds,
        "least_seconds": max([compute, *study.traffic_seconds.values()]),
    }
