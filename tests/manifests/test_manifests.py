"""`xrt cluster kuberay` and `xrt cluster gce`. Nothing here reaches Kubernetes or a cloud."""

import copy
import json
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
import yaml
from groups import UPSTREAM_FILES
from ray._private.accelerators import tpu
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start as ray_start
from support import ROOT, XRT, assert_each_row_once, column, finish
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.config.hardware import generations
from xrt.config.load import load_config

pytestmark = pytest.mark.any_jax

PAGE = (ROOT / "cluster" / "README.md").read_text()
EXAMPLES = dict(re.findall(r"^\| \[(\w+\.yaml)\]\S+ \| `xrt cluster (.*?)` \|", PAGE, re.MULTILINE))
JOB = ("kuberay", "--out", "gs://b/run")
CLUSTER = ("kuberay", "--kind", "cluster")
GCE = ("gce", "--project", "p", "--zone", "us-east5-b")

# Accelerator, topology, hosts of a slice, chips of a host, GKE's machine type, and the slice's name in Ray.
SLICES = [
    ("v4", "2x2x1", 1, 4, "ct4p-hightpu-4t", "v4-8"),
    ("v4", "2x2x2", 2, 4, "ct4p-hightpu-4t", "v4-16"),
    ("v4", "2x4x4", 8, 4, "ct4p-hightpu-4t", "v4-64"),
    ("v4", "4x4x8", 32, 4, "ct4p-hightpu-4t", "v4-256"),
    ("v4", "12x12x16", 576, 4, "ct4p-hightpu-4t", "v4-4608"),
    ("v5e", "1x1", 1, 1, "ct5lp-hightpu-1t", "v5litepod-1"),
    ("v5e", "2x2", 1, 4, "ct5lp-hightpu-4t", "v5litepod-4"),
    ("v5e", "2x4", 1, 8, "ct5lp-hightpu-8t", "v5litepod-8"),
    ("v5e", "4x4", 4, 4, "ct5lp-hightpu-4t", "v5litepod-16"),
    ("v5e", "8x16", 32, 4, "ct5lp-hightpu-4t", "v5litepod-128"),
    ("v5p", "2x2x1", 1, 4, "ct5p-hightpu-4t", "v5p-8"),
    ("v5p", "2x2x4", 4, 4, "ct5p-hightpu-4t", "v5p-32"),
    ("v5p", "4x4x4", 16, 4, "ct5p-hightpu-4t", "v5p-128"),
    ("v5p", "16x16x24", 1536, 4, "ct5p-hightpu-4t", "v5p-12288"),
    ("v6e", "1x1", 1, 1, "ct6e-standard-1t", "v6e-1"),
    ("v6e", "2x2", 1, 4, "ct6e-standard-4t", "v6e-4"),
    ("v6e", "2x4", 1, 8, "ct6e-standard-8t", "v6e-8"),
    ("v6e", "4x4", 4, 4, "ct6e-standard-4t", "v6e-16"),
    ("v6e", "4x8", 8, 4, "ct6e-standard-4t", "v6e-32"),
    ("v6e", "8x8", 16, 4, "ct6e-standard-4t", "v6e-64"),
    ("v6e", "16x16", 64, 4, "ct6e-standard-4t", "v6e-256"),
    ("7x", "2x2x1", 1, 4, "tpu7x-standard-4t", "v7x-8"),
    ("7x", "2x2x2", 2, 4, "tpu7x-standard-4t", "v7x-16"),
    ("7x", "4x4x4", 16, 4, "tpu7x-standard-4t", "v7x-128"),
]
GKE_LABELS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "7x": "tpu7x",
}
RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
AWKWARD = [
    "two words",
    'it\'s "quoted"',
    "$HOME `touch struck` $(touch struck) $$ $$$(PATH) $",
    "; touch struck & | > struck #",
    "line\nbreak\r\n\ttab \\\n\u2028\x85\x1b",
    "{{ 7 * 7 }} {% raw %} {#",
    "a: [b], *c &d !e %f \\",
    "é 漢 🙂",
    " padded ",
]


def invoke(*arguments):
    return CliRunner().invoke(app, ["cluster", *map(str, arguments)])


def text_of(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.stderr or result.exception
    return result.stdout


def written(*arguments):
    return yaml.safe_load(text_of(*arguments))


def shaped(accelerator, topology, slices=1):
    return "--accelerator", accelerator, "--topology", topology, "--slices", slices


def as_kubernetes_expands(argument):
    """A container's arguments lose one $ of each $$, and $(NAME) becomes the variable."""
    return re.sub(r"\$\$|\$\(PATH\)", lambda found: "$" if found[0] == "$$" else "/bin", argument)


def words_of(job):
    """What KubeRay's submitter hands to `ray job submit`, by a real shell."""
    script = f"if true ; then printf '%s\\0' {job['spec']['entrypoint'].strip()} ; fi"
    ended = finish(
        ["bash", "-ce", "--", f"set -o pipefail; {{ {as_kubernetes_expands(script)} ; }} | od -An -vtx1"]
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    return bytes.fromhex(ended.stdout).decode().split("\0")[:-1]


def launched(*arguments):
    """The config as `ray up` holds it, once it has added its defaults and validated it."""
    config = prepare_config(written(*arguments))
    validate_config(config)
    return config


def test_every_generation_is_in_the_expectations():
    assert {row[0] for row in SLICES} == set(GKE_LABELS) == set(generations())


@pytest.mark.parametrize("slices", [1, 2, 5])
@pytest.mark.parametrize("row", SLICES, ids=lambda row: row[-1])
def test_kuberay_asks_for_the_slices_hosts_and_chips(row, slices):
    accelerator, topology, hosts, chips, machine, _ = row
    text = text_of(*CLUSTER, *shaped(accelerator, topology, slices))
    spec = yaml.safe_load(text)["spec"]
    (group,) = spec["workerGroupSpecs"]
    assert [group[key] for key in ("numOfHosts", "replicas", "minReplicas", "maxReplicas")] == [
        hosts,
        *[slices] * 3,
    ]
    pod = group["template"]["spec"]
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": GKE_LABELS[accelerator],
        "cloud.google.com/gke-tpu-topology": topology,
    }
    resources = pod["containers"][0]["resources"]
    assert resources["limits"] == {"google.com/tpu": str(chips)}
    assert resources["requests"]["google.com/tpu"] == str(chips)
    assert (
        written(*JOB, "--no-plan", *shaped(accelerator, topology, slices))["spec"]["rayClusterSpec"] == spec
    )

    # A slice of several hosts is a node pool of its own.
    pools = re.findall(r"--machine-type (\S+) --num-nodes (\d+)", text)
    assert pools == ([(machine, str(hosts))] * slices if hosts > 1 else [(machine, str(slices))])
    wiring = re.findall(r"--(tpu|accelerator)-topology (\S+)", text)
    assert set(wiring) == (
        {("accelerator" if accelerator == "7x" else "tpu", topology)} if hosts > 1 else set()
    )


@pytest.mark.processes
@pytest.mark.parametrize("accelerator", ["v5e", "v6e"])
def test_a_2x4_slice_can_be_two_hosts(accelerator):
    job = written(*JOB, *shaped(accelerator, "2x4", 3), "--chips-per-host", 4)
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert (group["numOfHosts"], group["replicas"]) == (2, 3)
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"] == {"google.com/tpu": "4"}
    assert "pod.hosts=6" in words_of(job)


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("row", [row for row in SLICES if row[0] in RUNTIMES], ids=lambda row: row[-1])
def test_the_launcher_asks_for_the_slices_and_their_chips(row, slices):
    accelerator, topology, _, chips, _, pod_type = row
    config = launched(*GCE, *shaped(accelerator, topology, slices))
    assert list(config["available_node_types"]) == [config["head_node_type"], "slice"]
    node = config["available_node_types"]["slice"]
    assert (config["max_workers"], node["min_workers"], node["max_workers"]) == (slices, slices, slices)
    assert node["resources"] == {"TPU": chips} == {"TPU": tpu.get_num_tpu_visible_chips_per_host(pod_type)}
    by_topology = {"acceleratorConfig": {"type": accelerator.upper(), "topology": topology}}
    kind = by_topology if topology.count("x") == 2 else {"acceleratorType": pod_type}
    assert node["node_config"] == {**kind, "runtimeVersion": RUNTIMES[accelerator]}


def test_rays_launcher_still_cannot_size_7x():
    """It calls this on every TPU node's type. Once that works, `xrt cluster gce` can write 7x."""
    with pytest.raises(ValueError, match="Invalid accelerator type"):
        tpu.get_tpu_cores_per_chip("tpu7x-16")


def test_the_launcher_takes_the_clouds_flags():
    config = launched(
        *("gce", "--project", "example.com:no", "--zone", "europe-west4-a", "--name", "null"),
        *("--capacity", "spot", "--runtime-version", "1.5"),
    )
    assert (config["cluster_name"], config["auth_mode"]) == ("null", "token")
    assert config["provider"] == {
        "type": "gcp",
        "project_id": "example.com:no",
        "region": "europe-west4",
        "availability_zone": "europe-west4-a",
    }
    node = config["available_node_types"]["slice"]["node_config"]
    assert (node["schedulingConfig"], node["runtimeVersion"]) == ({"spot": True}, "1.5")


@pytest.mark.processes
def test_the_launcher_inherits_no_command_and_never_stops_ray():
    own, config = written(*GCE), launched(*GCE)
    commands = {line for key in config if key.endswith("_commands") for line in config[key]}
    assert commands == {line for key in own if key.endswith("_commands") for line in own[key]}
    assert not re.search(r"ray stop|kill", text_of(*GCE) + json.dumps(config))
    for line in commands:
        assert finish(["bash", "-nc", line]).returncode == 0, line
    for role in ("head", "worker"):
        (line,) = config[f"{role}_start_ray_commands"]
        parsed = ray_start.make_context("start", shlex.split(line.partition("ray start")[2])).params
        assert (parsed["head"], parsed["address"]) == (
            (True, None) if role == "head" else (False, "$RAY_HEAD_IP:6379")
        )

    del own["worker_start_ray_commands"]
    assert "ray stop" in prepare_config(own)["worker_start_ray_commands"]


def test_rays_schema_can_refuse_a_launcher_file():
    misspelt = yaml.safe_load(text_of(*GCE).replace("min_workers", "min_worker"))
    with pytest.raises(jsonschema.ValidationError, match="min_worker"):
        validate_config(prepare_config(misspelt))


@pytest.mark.processes
def test_the_mounted_files_make_a_wheel_that_writes_the_examples(tmp_path):
    for remote, local in written(*GCE)["file_mounts"].items():
        target = tmp_path / remote.removeprefix("~/")
        target.parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / local).is_dir() else shutil.copy)(ROOT / local, target)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    built = finish([sys.executable, "-m", "pip", "wheel", *offline, "./xrt-source"], cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")

    script = "import xrt.cli.main as m; assert '/site/xrt/' in m.__file__; m.app()"
    for name in ("raycluster.yaml", "gce.yaml"):
        command = [sys.executable, "-c", script, "cluster", *shlex.split(EXAMPLES[name])]
        ended = finish(command, cwd=tmp_path / "site")
        assert ended.stdout == (ROOT / "cluster" / "examples" / name).read_text(), ended.stderr


def test_the_examples_are_what_the_page_says_writes_them(tmp_path):
    assert len(EXAMPLES) == 3
    for name, command in EXAMPLES.items():
        assert text_of(*shlex.split(command), "--to", tmp_path / name) == ""
    committed = {path.name: path.read_text() for path in (ROOT / "cluster" / "examples").iterdir()}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == committed


@pytest.mark.processes
def test_the_pages_commands_write_the_jobs_that_it_follows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"IMAGE": "r.example/p/xrt-pod:1", "BUCKET": "gs://b", "PROJECT": "p", "ZONE": "us-east5-b"}
    for line in re.findall("^xrt cluster (.*)", PAGE, re.MULTILINE):
        words = shlex.split(re.sub(r"\$(\w+)", lambda found: variables[found[1]], line))
        text_of(*words)
    applied = [yaml.safe_load(Path(file).read_text()) for file in re.findall(r"kubectl apply -f (\S+)", PAGE)]
    assert [job["metadata"]["name"] for job in applied] == re.findall(r"logs -f job/(\S+)", PAGE) != []
    assert Path("tpu.yaml").exists()


@pytest.mark.processes
@pytest.mark.parametrize("out", ["gs://b/my run", "gs://b/run#2", "gs://b/größe"])
def test_a_prefix_may_hold_any_text(out):
    assert f"out={out}" in words_of(written("kuberay", "--out", out))


def test_a_pod_type_stands_for_accelerator_and_topology():
    named, spelt = ("--accelerator", "v5p-32"), ("--accelerator", "v5p", "--topology", "2x2x4")
    assert text_of("kuberay", "--kind", "cluster", *named) == text_of("kuberay", "--kind", "cluster", *spelt)


@pytest.mark.processes
def test_a_job_resumes_under_token_auth_on_the_images_ray():
    job = written(*JOB)
    spec, cluster = job["spec"], job["spec"]["rayClusterSpec"]
    assert (job["kind"], spec["backoffLimit"], spec["shutdownAfterJobFinishes"]) == ("RayJob", 2, True)
    assert {"out=gs://b/run", "resume=true"} <= set(words_of(job))
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().splitlines()


EVERY_FLAG = (
    *("kuberay", "--out", "a/b", "--volume", "true:/mnt/my disk", "--name", "no", "--namespace", "123"),
    *("--image", "localhost:5000/a_b/c:V1", "--service-account", "1.5", "--retries", 0),
    *("--node-selector", "cloud.google.com/gke-spot=true", "--node-selector", "on=010"),
)


@pytest.mark.processes
def test_names_that_yaml_would_read_as_other_things_stay_text():
    job = written(*EVERY_FLAG)
    cluster = job["spec"]["rayClusterSpec"]
    head, worker = (
        group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    )
    assert (job["metadata"], job["spec"]["backoffLimit"]) == ({"name": "no", "namespace": "123"}, 0)
    for pod in (head, worker):
        assert (pod["serviceAccountName"], pod["containers"][0]["image"]) == (
            "1.5",
            "localhost:5000/a_b/c:V1",
        )
    assert worker["nodeSelector"].items() >= {"cloud.google.com/gke-spot": "true", "on": "010"}.items()
    assert head["volumes"] == [{"name": "results", "persistentVolumeClaim": {"claimName": "true"}}]
    assert head["containers"][0]["volumeMounts"] == [{"name": "results", "mountPath": "/mnt/my disk"}]
    assert "out=/mnt/my disk/a/b" in words_of(job)


@pytest.mark.processes
@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_text_reaches_the_job_unchanged(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, baseline = f"{text}.yaml", f"accept.baseline={text}"
    Path(config).write_text("stages: {host_device: {}}")
    job = written("kuberay", config, baseline, "--volume", "v", "--out", text)
    words = words_of(job)
    assert words[:7] == ["python", "-m", "xrt", "run", config, baseline, f"out=/results/{text}"]
    loaded = load_config(words[4], words[5:])
    assert (loaded.out, loaded.accept.baseline) == (f"/results/{text}", text)
    assert re.fullmatch("xrt(-[a-z0-9]+)*", job["metadata"]["name"])
    assert len(job["metadata"]["name"]) <= 47
    assert [path.name for path in tmp_path.iterdir()] == [config]


@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *((JOB, flag) for flag in ("--name", "--namespace", "--image", "--service-account", "--volume")),
        *((JOB, flag) for flag in ("--node-selector", "--kind")),
        *((GCE, flag) for flag in ("--name", "--project", "--zone", "--runtime-version", "--capacity")),
    ],
)
def test_awkward_text_is_no_name(command, flag, text):
    result = invoke(*command, flag, text)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"xrt: {flag}: ")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("arguments", "hosts", "devices"),
    [
        ((), 4, 4),
        (("scaling", "scaling.hosts=[4, 8]", *shaped("v5p", "2x2x4", 2)), 8, 4),
        (("validate", "pod={flags: [premapped]}", *shaped("7x", "2x2x2")), 2, 8),
        (("smoke", *shaped("v5e", "2x4")), 1, 8),
        (("smoke", *shaped("v5e", "2x4"), "--chips-per-host", 4), 2, 4),
    ],
)
def test_the_entrypoint_plans_for_the_manifests_pod(arguments, hosts, devices):
    planned = CliRunner().invoke(app, ["plan", "--json", *words_of(written(*JOB, *arguments))[4:]])
    plan = json.loads(planned.stdout)
    assert plan["pod"] == {"hosts": hosts, "devices_per_host": devices, "assumed": False}
    assert plan["cases"]


@pytest.mark.processes
def test_the_entrypoint_runs_as_a_ray_job_and_a_retry_carries_on(tmp_path):
    folder = 'it\'s a "run"; $HOME $(PATH) $$ {{ x }}\né'
    stages = "stages={host_device: {size: [1KiB, 2KiB], runs: 2}}"
    flags = "--topology", "2x2", "--volume", f"v:{tmp_path}", "--out", folder
    job = written("kuberay", "smoke", "pod.platform=cpu", stages, *flags)
    submit = as_kubernetes_expands(f"ray job submit -- {job['spec']['entrypoint']}")
    script = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH ; {submit} ; echo AGAIN ; {submit}"
    ended = finish([*XRT, "cluster", "sim", "--topology", "2x2", "--", "bash", "-ce", script], cwd=tmp_path)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ["is finished, so nothing is run" in part for part in ended.stdout.split("AGAIN")] == [False, True]
    run = xrt.load_run(tmp_path / folder)
    assert (run.status, column(run.cases, "status")) == ("passed", ["passed"] * 2)
    assert_each_row_once(run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("kuberay",), "need a bucket or a volume"),
        (("kuberay", "--out", "runs/first"), "need a bucket or a volume"),
        (("kuberay", "--out", "/results/first"), "need a bucket or a volume"),
        (("kuberay", "--volume", "v"), "need a bucket or a volume"),
        (("kuberay", "--out", "file:///tmp/run"), "expected a bucket"),
        (("kuberay", "--out", "gs:///run"), "expected a bucket"),
        (("kuberay", "--out", "abfs://b/run"), "expected a bucket"),
        (("kuberay", "--out", "s3://KEY:SECRET@b/run"), "would see these keys"),
        (("kuberay", "--out", "gs://b/${seed}"), "as a reference to a config key"),
        (("kuberay", "--volume", "v", "--out", "${seed}"), "reference to a config key"),
        (("kuberay", "--volume", "v", "--out", "../run"), "not a folder inside the volume"),
        (("kuberay", "--volume", "v", "--out", "/results2/run"), "not a folder inside the volume"),
        (("kuberay", "--volume", "v", "--out", "/results/"), "not a folder inside the volume"),
        (("kuberay", "--volume", "v", "--out", ""), "not a folder inside the volume"),
        (("kuberay", "--volume", "v", "--out", "caf\udce9"), "not UTF-8"),
        (("kuberay", "--volume", "v:mnt", "--out", "run"), "CLAIM:/ABSOLUTE/PATH"),
        (("kuberay", "--volume", "v:/", "--out", "run"), "CLAIM:/ABSOLUTE/PATH"),
        ((*JOB, "acept"), "Did you mean 'accept'"),
        ((*JOB, "accept", "sead=1"), "Did you mean 'seed'"),
        ((*JOB, "accept", "stages.link.size=big"), "stages.link.size"),
        ((*JOB, "scaling", "scaling.hosts=[8]"), "scaling.hosts"),
        ((*JOB, "accept", "pod.kind=local"), "pod.kind is local"),
        ((*JOB, "accept", "out=elsewhere"), "use --out"),
        ((*JOB, "accept", "resume=false"), "always resumes"),
        ((*JOB, "accept", "pod.slices=2"), "use --slices"),
        ((*JOB, "accept", "pod={accelerator: v5e}"), "pod.accelerator v5e, but --accelerator is v6e"),
        ((*JOB, "--no-plan", "accept", "smoke"), "expected an override"),
        ((*JOB, "--", "-x.yaml"), "for an option"),
        ((*JOB, ROOT / "conf" / "smoke.yaml"), "its image holds only the files of the clone"),
        ((*JOB, "--name", "a" * 48), "the limit is 47"),
        ((*JOB, "--name", "1st"), "starting with a letter"),
        ((*JOB, "--name", "xrt\n"), "--name: expected"),
        ((*JOB, "--image", ""), "--image: expected"),
        ((*JOB, "--node-selector", "cloud.google.com/gke-tpu-topology=2x2"), "is already 4x4"),
        ((*JOB, "--topology", "3x3"), "there is no v6e 3x3 slice"),
        ((*JOB, "--accelerator", "v9"), "unknown accelerator"),
        ((*JOB, "--chips-per-host", 8), "hold 4 chips"),
        ((*JOB, "--slices", 0), "--slices"),
        ((*CLUSTER, "--name", "a" * 54), "the limit is 53"),
        ((*CLUSTER, "accept"), "runs no job"),
        ((*CLUSTER, "--out", "gs://b/run"), "runs no job"),
        (("gce", "--zone", "us-east5-b"), "--project"),
        ((*GCE, "--zone", "us-east5"), "expected a zone"),
        ((*GCE, "--name", "a" * 38), "the limit is 37"),
        ((*GCE, *shaped("7x", "2x2x2")), "cannot start 7x"),
        ((*GCE, "--topology", "2x4", "--chips-per-host", 4), "one host of 8 chips"),
        ((*GCE, "--to", ROOT), "--to: cannot write"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.processes
def test_what_is_left_to_do_is_said_apart_from_the_manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("stages: {host_device: {}}")
    assert invoke(*JOB, "--image", "r.example/x:1").stderr == ""
    assert "give --image" in invoke(*JOB).stderr
    assert "reads mine.yaml from its image" in invoke(*JOB, "mine.yaml").stderr
    assert "only for multi-host slices" in invoke(*CLUSTER, *shaped("v6e", "2x2", 2)).stderr
    assert "/results/mine.yaml" in words_of(written(*JOB, "/results/mine.yaml", "--no-plan"))


@pytest.mark.processes
@pytest.mark.parametrize("arguments", [("kuberay", "--help"), ("gce", "--help"), CLUSTER, GCE])
def test_only_planning_a_job_needs_jax_or_ray(arguments):
    ended = finish([sys.executable, "-X", "importtime", "-m", "xrt", "cluster", *arguments])
    imported = set(re.findall(r"\| +(\w+)", ended.stderr))
    assert (ended.returncode, imported & {"typer", "jax", "ray"}) == (0, {"typer"})


def closed(schema):
    """A resource definition lets unknown fields through, which Kubernetes would then drop or refuse."""
    schema = dict(schema)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    if "properties" in schema:
        schema["properties"] = {name: closed(part) for name, part in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    return schema


@pytest.fixture(scope="module")
def complaints():
    definition = UPSTREAM_FILES / "kuberay" / "ray.io_rayjobs.yaml"
    versions = yaml.load(definition.read_bytes(), yaml.CSafeLoader)["spec"]["versions"]
    (job,) = (closed(version["schema"]["openAPIV3Schema"]) for version in versions if version["name"] == "v1")
    cluster = copy.deepcopy(job)
    cluster["properties"]["spec"] = job["properties"]["spec"]["properties"]["rayClusterSpec"]

    def of(text):
        manifest = yaml.safe_load(text)
        schema = {"ray.io/v1 RayJob": job, "ray.io/v1 RayCluster": cluster}[
            f"{manifest['apiVersion']} {manifest['kind']}"
        ]
        return [error.message for error in jsonschema.Draft4Validator(schema).iter_errors(manifest)]

    return of


@pytest.mark.upstream
def test_kuberays_schema_takes_the_examples_and_every_shape(complaints):
    texts = [path.read_text() for path in (ROOT / "cluster" / "examples").glob("ray*.yaml")]
    texts += [text_of(*JOB, "--no-plan", *shaped(*row[:2], 2)) for row in SLICES]
    texts.append(text_of(*EVERY_FLAG))
    assert list(map(complaints, texts)) == [[]] * (len(SLICES) + 3)


@pytest.mark.upstream
@pytest.mark.parametrize("example", ["rayjob.yaml", "raycluster.yaml"])
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("numOfHosts:", "numOfHost:", "'numOfHost' was unexpected"),
        ("limits:", "limit:", "'limit' was unexpected"),
        ("mode: token", "mode: tokens", "'tokens' is not one of"),
        ('num-cpus: "0"', "num-cpus: 0", "0 is not of type 'string'"),
    ],
)
def test_kuberays_schema_can_refuse_a_manifest(complaints, example, right, wrong, message):
    text = (ROOT / "cluster" / "examples" / example).read_text()
    assert message in " ".join(complaints(text.replace(right, wrong)))
