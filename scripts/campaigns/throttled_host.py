"""Runs `xrt run accept` on four Ray nodes in network namespaces, one of them throttled by `tc`.

Usage: python scripts/campaigns/throttled_host.py. It needs iproute2, and root or user namespaces. It moves
into namespaces of its own first, so it reaches no network, and all that it starts ends with it.
"""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import driving

import xrt

HOSTS = 4
HEAD = "10.77.0.1"
RATE = "100mbit"
# Each trial's host, and the way that is throttled.
TRIALS = [(2, "sends"), (0, "receives")]
_INSIDE = "--inside"


def sh(line: str) -> None:
    subprocess.run(line, shell=True, check=True, stdout=subprocess.DEVNULL)


def address(host: int) -> str:
    return f"10.77.0.{10 + host}"


def build_network(scratch: Path) -> None:
    # gloo advertises the address that a host's name resolves to.
    names = [f"{address(host)} host{host}" for host in range(HOSTS)]
    (scratch / "hosts").write_text("\n".join(["127.0.0.1 localhost", f"{HEAD} head", *names, ""]))
    sh(f"hostname head && mount --bind {scratch}/hosts /etc/hosts && mount -t tmpfs none /run")
    sh("ip link set lo up && ip link add pod up type bridge")
    sh(f"ip addr add {HEAD}/24 dev pod")
    for host in range(HOSTS):
        sh(f"ip netns add host{host} && ip link add to{host} type veth peer name eth0 netns host{host}")
        sh(f"ip link set to{host} master pod up && ip -n host{host} addr add {address(host)}/24 dev eth0")
        sh(f"ip -n host{host} link set lo up && ip -n host{host} link set eth0 up")


def start_ray(scratch: Path) -> None:
    # With this file in its home, Ray asks no metadata server. Here it could reach none.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(scratch), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ADDRESS=f"{HEAD}:6379", RAY_TMPDIR=str(scratch))
    # Ray warns that it finds no route out of these namespaces, and then uses the hosts' names.
    start = f"{Path(sys.executable).with_name('ray')} start --object-store-memory {2**28}"
    sh(f"{start} --head --num-cpus 0 --node-ip-address {HEAD} --include-dashboard false")
    for host in range(HOSTS):
        node = f"{start} --address {HEAD}:6379 --num-cpus 1 --node-ip-address {address(host)}"
        sh(f"ip netns exec host{host} unshare --uts sh -c {shlex.quote(f'hostname host{host} && {node}')}")


def trial(host: int, way: str, out: Path) -> bool:
    tc, device = (f"tc -n host{host}", "eth0") if way == "sends" else ("tc", f"to{host}")
    sh(f"{tc} qdisc add dev {device} root tbf rate {RATE} burst 64kb latency 100ms")
    code = driving.start("run", "accept", "pod.kind=nodes", "pod.platform=cpu", f"out={out}").wait()
    sh(f"{tc} qdisc del dev {device} root")
    run = xrt.load_run(out)
    print(f"host {host} {way} at {RATE}: exit {code}. {run.conclusion}", flush=True)
    for message in run.findings["message"].to_pylist():
        print(f"  {message}", flush=True)
    is_named = driving.verdicts(run) == [("slow_host", host)]
    return code == 1 and is_named and f"host {host} {way} at" in str(run.conclusion)


def main() -> bool:
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        build_network(Path(folder))
        start_ray(Path(folder))
        outcomes = [trial(host, way, Path(folder, way)) for host, way in TRIALS]
    return all(outcomes)


if __name__ == "__main__":
    if _INSIDE in sys.argv:
        sys.exit(not main())
    private = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    private += ["--map-root-user"] if os.geteuid() else []
    # The shell stays as process 1, to reap orphans.
    os.execvp(
        "unshare", ["unshare", *private, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, __file__, _INSIDE]
    )
