"""Gets a placement group with one bundle for each host. This is all that the kinds of pod differ in."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.tpu import slice_placement_group

from xrt.config.hardware import SliceShape
from xrt.config.schema import PodConfig
from xrt.errors import InputError
from xrt.pod import slices
from xrt.pod.connection import LOCAL_HOST_RESOURCE
from xrt.pod.deadline import Deadline
from xrt.pod.errors import GangError, PodError
from xrt.pod.nodes import POD_TYPE, SLICE_NAME, TOPOLOGY, RayNode, live_nodes
from xrt.pod.rollcall import short_of_chips
from xrt.results.tables import Finding
from xrt.wording import plural

_POLL_SECONDS = 1  # Ray waits for a placement group only in whole seconds.
_SETTLE_SECONDS = 10


@dataclass(frozen=True)
class Seat:
    """Where one host runs."""

    host: int
    slice: int
    bundle: int
    node: RayNode

    def __str__(self) -> str:
        return f"host {self.host} ({self.node.hostname}, {self.node.address})"


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    bundle: dict[str, float]  # What each host holds.
    seats: tuple[Seat, ...]
    platform: str
    shape: SliceShape | None = None

    @property
    def gone(self) -> frozenset[int]:
        """The hosts whose nodes Ray has given up."""
        alive = {node.node_id for node in live_nodes()}
        return frozenset(seat.host for seat in self.seats if seat.node.node_id not in alive)


class _Wait:
    """One deadline for the whole placement, which says what was wanted and found when it passes."""

    def __init__(self, seconds: float, say: Callable[[str], None], last_slices: Collection[str]) -> None:
        self.limit = Deadline(seconds)
        self.last_slices = last_slices
        self._say = say
        self._said: str | None = None

    def announce(self, wanted: str, found: str) -> None:
        if self._said != found:
            self._say(f"Waiting up to {self.limit.left:.0f} s for {wanted}; found {found}")
            self._said = found

    def go_on(self, wanted: str, found: str) -> None:
        if not self.limit.left:
            raise self.failure(wanted, found)
        self.announce(wanted, found)

    def failure(self, wanted: str, found: str) -> PodError:
        message = f"wanted {wanted}; after {self.limit.seconds:g} s (timeouts.placement) found {found}"
        return PodError(Finding("no_pod", message))


@contextlib.contextmanager
def reserve(
    pod: PodConfig, timeout: float, say: Callable[[str], None], last: Sequence[Seat] = ()
) -> Iterator[Reservation]:
    """`last` are the seats of the reservation before, whose slices are preferred while they are whole."""
    last_slices = {seat.node.slice_name for seat in last if seat.node.slice_name}
    reserver = {"local": _reserve_local, "slice": _reserve_slices, "nodes": _reserve_nodes}[pod.kind]
    with contextlib.ExitStack() as cleanup:
        yield reserver(pod, _Wait(timeout, say, last_slices), cleanup)


def _reserve_local(pod: PodConfig, wait: _Wait, cleanup: contextlib.ExitStack) -> Reservation:
    bundle = {LOCAL_HOST_RESOURCE: 1.0}
    group = ray.util.placement_group([bundle] * (pod.hosts or 1))
    cleanup.callback(ray.util.remove_placement_group, group)
    while not group.wait(_POLL_SECONDS):
        wait.go_on(f"{pod.hosts} local hosts", "Ray still starting")
    return Reservation(group, bundle, _seats(group), pod.platform)


def _reserve_nodes(pod: PodConfig, wait: _Wait, cleanup: contextlib.ExitStack) -> Reservation:
    on_tpu = pod.platform == "tpu" or (pod.platform == "auto" and any(node.tpus for node in live_nodes()))
    # A node without CPUs is Ray's way to say "run nothing here", as on many heads.
    resource = "TPU" if on_tpu else "CPU"

    def able() -> list[RayNode]:
        return [node for node in live_nodes() if node.resources.get(resource, 0) >= 1]

    def go_on(count: int, bundle: dict[str, float]) -> None:
        nodes = able()
        free = sum(node.has_free(bundle) for node in nodes)
        wait.go_on(
            f"{plural(count, 'node')} with {'all TPUs' if on_tpu else 'a CPU'} free",
            f"{len(nodes)} with {resource}s among {plural(len(live_nodes()), 'node')}, {free} of them free",
        )

    while not (nodes := able()) and on_tpu:
        go_on(pod.hosts or 1, {})
        time.sleep(_POLL_SECONDS)
    count = pod.hosts or max(1, len(nodes))
    if on_tpu and (len({node.slice_name for node in nodes}) > 1 or count < len(nodes)):
        raise InputError("TPU hosts start only as whole slices; use pod.kind=slice, or pod.platform=cpu")
    if on_tpu and slices.find_slices(nodes):  # Its labels say how many hosts must be waited for.
        return _reserve_slices(replace(pod, platform="tpu"), wait, cleanup)
    bundle = {resource: float(max(node.tpus for node in nodes) if on_tpu else 1)}
    most = int(bundle[resource])
    if short := [at for at in nodes if on_tpu and at.tpus < most]:
        raise PodError(*(short_of_chips(f"node {at.hostname}", at.tpus, most, None) for at in short))
    group = ray.util.placement_group([bundle] * count, strategy="STRICT_SPREAD")
    cleanup.callback(ray.util.remove_placement_group, group)
    while not group.wait(_POLL_SECONDS):
        go_on(count, bundle)
    return Reservation(group, bundle, _seats(group), "tpu" if on_tpu else "cpu")


def _reserve_slices(pod: PodConfig, wait: _Wait, cleanup: contextlib.ExitStack) -> Reservation:
    while (shape := slices.choose_shape(pod, slices.find_slices(live_nodes()))) is None:
        wait.go_on(slices.describe_wanted(pod, None), slices.describe_found(live_nodes()))
        time.sleep(_POLL_SECONDS)
    while (reservation := _ask_for_slices(pod, shape, wait, cleanup)) is None:
        pass
    return reservation


def _ask_for_slices(
    pod: PodConfig, shape: SliceShape, wait: _Wait, cleanup: contextlib.ExitStack
) -> Reservation | None:
    """Asks even for slices that are not there, since an autoscaler may add them.

    Returns None when Ray is waiting on one slice while another has come free.
    """

    def candidates() -> list[slices.Slice]:
        alike = [item for item in slices.find_slices(live_nodes()) if item.shape == shape]
        return sorted(alike, key=lambda item: item.name not in wait.last_slices)

    # Ray shows what the last gang gave back as free only a moment later.
    settling = Deadline(min(_SETTLE_SECONDS, wait.limit.left))
    while settling.left and any(
        at.name in wait.last_slices and at.busy and not at.missing for at in candidates()
    ):
        time.sleep(_POLL_SECONDS / 10)

    wanted, seen = slices.describe_wanted(pod, shape), candidates()
    _refuse_short_slices(seen, pod.slices)
    if sum(item.is_usable for item in seen) < pod.slices:
        wait.announce(wanted, slices.describe_found(live_nodes()))
    selectors = _selectors(shape, pod.slices, seen)
    try:
        placed = slice_placement_group(
            shape.topology,
            shape.generation.ray_name,
            # A host needs no CPU of Ray's, so CPU tasks on its node cannot hold the slice up.
            resources_per_bundle={"CPU": 0},
            num_slices=pod.slices,
            chips_per_vm=shape.chips_per_host,
            # Some clusters count each core of a 7x chip as one TPU.
            tpu_resource_per_chip=seen[0].tpus_due // shape.chips_per_host if seen else None,
            bundle_label_selector=selectors,
            head_reservation_timeout_s=wait.limit.left,
        )
    except TimeoutError:
        raise wait.failure(wanted, slices.describe_found(live_nodes())) from None
    cleanup.callback(placed.shutdown)
    group = placed.slice_placement_group
    assert group is not None
    # With a host short, Ray leaves the group pending for ever.
    while not group.wait(_POLL_SECONDS):
        _refuse_short_slices(candidates(), pod.slices)
        wait.go_on(wanted, slices.describe_found(live_nodes()))
        fresh = _selectors(shape, pod.slices, candidates())
        if fresh != selectors and SLICE_NAME in fresh[0]:
            placed.shutdown()
            return None
    # Other Ray jobs choose a slice by this marker, which Ray does not take for a slice asked for by name.
    for name in {selector[SLICE_NAME] for selector in selectors if SLICE_NAME in selector}:
        marker = ray.util.placement_group(
            [{f"TPU-{shape.pod_type}-head": 1}], bundle_label_selector=[{SLICE_NAME: name}]
        )
        cleanup.callback(ray.util.remove_placement_group, marker)
    return Reservation(group, placed.bundle_resources, _seats(group, shape.hosts), pod.platform, shape)


def _refuse_short_slices(candidates: Sequence[slices.Slice], count: int) -> None:
    """A chip does not come back, and Ray would wait for it for ever. Other slices may be enough."""
    if sum(not item.short for item in candidates) >= count:
        return
    findings = []
    for number, item in enumerate(candidates):
        for node in item.short:
            seat = Seat(number % count * item.shape.hosts + (node.worker_id or 0), number, 0, node)
            name = f"{seat} of slice '{item.name}'"
            findings.append(short_of_chips(name, item.chips_of(node), item.shape.chips_per_host, seat.host))
    if findings:
        raise PodError(*findings)


def _selectors(shape: SliceShape, count: int, candidates: Sequence[slices.Slice]) -> list[dict[str, str]]:
    if shape.hosts == 1:
        # Ray gives single-host shapes no selector, so they could land on another generation.
        return [{POD_TYPE: shape.pod_type}] * count
    usable = [item for item in candidates if item.is_usable]
    if len(usable) < count:
        return [{TOPOLOGY: shape.topology}] * count * shape.hosts
    # Ray would take any slice with this many chips whose first host is free, even a broken one.
    return [{SLICE_NAME: item.name} for item in usable[:count] for _ in range(shape.hosts)]


def _seats(group: PlacementGroup, hosts_per_slice: int | None = None) -> tuple[Seat, ...]:
    """Numbers the hosts by their nodes' own labels, and not by the order of the bundles."""
    nodes = {node.node_id: node for node in live_nodes()}
    placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
    if gone := set(placed.values()) - nodes.keys():
        lost = Finding("lost_host", f"node {min(gone)} was lost just after it was reserved")
        raise GangError(lost, lost_nodes=True)

    def order(bundle: int) -> tuple[str, int, str, str, int]:
        node = nodes[placed[bundle]]
        return node.slice_name or "", node.worker_id or 0, node.address, node.node_id, bundle

    return tuple(
        Seat(host, host // hosts_per_slice if hosts_per_slice else 0, bundle, nodes[placed[bundle]])
        for host, bundle in enumerate(sorted(placed, key=order))
    )
