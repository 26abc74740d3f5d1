"""However a config is saved or typed, it plans the same cases, or is refused with its file, key and cause."""

import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from xrt.config import hardware, limits, strict_yaml, sweeps, values
from xrt.config.load import load_config, naming_the_file
from xrt.errors import InputError
from xrt.orchestrator.planning.preview import describe_plan

pytestmark = pytest.mark.any_jax

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

CLEAN = """\
seed: 1000
pod: {accelerator: v5e, topology: 4x4}
stages:
  größe🚀:
    kind: collective
    op: all_reduce
    size: [1MiB, 16MiB]
    dtype: bfloat16
    mesh: 4x4
    runs: 10
  link: {size: [1MiB, 16MiB], dtype: bfloat16, runs: 10}
"""
MERGED = """\
seed: 1e3
pod: {accelerator: v5litepod-16}
stages:
  größe🚀:
    <<: &shared {size: [1MiB, 16MiB], dtype: bfloat16, runs: 10}
    kind: collective
    op: all_reduce
    mesh: 4x4
  link: *shared
"""


def planned(path, *overrides):
    config = load_config(path, overrides)
    with naming_the_file(path, overrides):
        return describe_plan(config)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="my config.yml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def clean(saved):
    plan = planned(saved(CLEAN, "clean.yaml"))
    assert [case["params"]["size"] for case in plan["cases"]] == [2**20, 2**24] * 2
    return plan


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r"),
        f"---\n# naïve\n{CLEAN}...\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        json.dumps(yaml.safe_load(CLEAN), separators=(",", ":"), ensure_ascii=False).encode("utf-8-sig"),
        MERGED,
    ],
)
def test_files_as_they_are_saved(saved, clean, content):
    assert planned(saved(content)) == clean


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        *(
            ("16MiB", size)
            for size in ("16 mib", "16M", "16777216", "'16777216'", "1.6777216e7", "16\xa0MiB")
        ),
        *(("1000", seed) for seed in ("1e3", "'1000'", "1000.0", "'1E+3'", "1_000")),
        *(("runs: 10", f"runs: {runs}") for runs in ("'10'", "1e1", "10.0")),
        *(("bfloat16", dtype) for dtype in ("bf16", "BF16")),
        *(("4x4", sides) for sides in ("4X4", "4 x 4", "4\N{MULTIPLICATION SIGN}4")),
        *(("all_reduce", op) for op in ("all-reduce", "psum", "AllReduce")),
        ("v5e", "v5litepod"),
        ("v5e", "v5e-16"),
        ("v5e, topology: 4x4", "V5E-16"),
        ("    size: [1MiB, 16MiB]", "    size: 1MiB,16MiB"),
        ("    size: [1MiB, 16MiB]", "    size: 1MiB, 16MiB,"),
        ("    size: [1MiB, 16MiB]", "    cases: [{size: 1MiB}, {size: 16MiB, runs: 3}]"),
    ],
)
def test_values_as_they_are_typed(saved, clean, usual, other):
    assert planned(saved(CLEAN.replace(usual, other))) == clean


def test_unquoted_lists_on_the_command_line(saved, clean):
    assert planned(saved(CLEAN), "stages.link.size=1MiB,16MiB") == clean
    config = load_config(
        "smoke", ["pod.process_ids=1,0", "pod.flags=premapped,no_sparse_core", "scaling.hosts=1,2"]
    )
    assert (config.pod.process_ids, config.scaling.hosts) == ([1, 0], [1, 2])
    assert config.pod.flags == ["premapped", "no_sparse_core"]
    assert sweeps.expand("prompt", values.text, "Paris, France") == ["Paris, France"]


def test_an_override_of_an_alias_leaves_its_anchor(saved):
    path = saved("stages: {link: &both {runs: 3}, memory: *both}")
    assert load_config(path, ["stages.memory.runs=4"]).stages == {"link": {"runs": 3}, "memory": {"runs": 4}}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v6e-8", ("v6e", "2x4")),
        ("v6e-256", ("v6e", "16x16")),
        ("v4-8", ("v4", "2x2x1")),
        ("v4-256", ("v4", "4x4x8")),
        ("v5p-1024", ("v5p", "8x8x8")),
        ("tpu7x-128", ("7x", "4x4x4")),
    ],
)
def test_a_pod_type_gives_the_topology(name, expected):
    assert hardware.slice_named(name, None) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "stages:\n  link:\n    runs: 1\n    runs: 2",
            "line 4: found duplicate key runs, which is also on line 3",
        ),
        ('{"seed": 1, "seed": 2}', "duplicate key seed"),
        ("stages:\n  link:\n\truns: 1", "line 3: this line is indented with a tab"),
        ("stages: {link: {runs: [1, 010]}}", "or quote it as text (at stages.link.runs.1)"),
        ("seed:\xa01\nstages: {}", "line 1 has a no-break space"),
        ("```yaml\nseed: 1", "in '```yaml'"),
        ("timeouts:\n  case: 1:30", "(at timeouts.case)"),
        ("stages: {link: {size: 0}}", "stages.link.size: a size must be at least 1 byte"),
        ("stages: {link: {size: -1MiB}}", "stages.link.size: a size must be at least 1 byte"),
        ("stages: {link: {size: '1,024'}}", "stages.link.size: 1,024 could be one number or a list"),
        ("stages: {link: {size: '1,5MiB'}}", "stages.link.size: 1,5MiB could be one number or a list"),
        (
            "stages: {link: {size: {start: 1, end: 9, step: 0}}}",
            "stages.link.size.step: a step of 0 never reaches",
        ),
        ("stages: {link: {size: {start: 1, end: 9, multiplier: 0.5}}}", "so the range never ends"),
        (
            "stages: {link: {warmup: {start: 0, end: 9, multiplier: 2}}}",
            "multiplying 0 never reaches the end",
        ),
        ("stages: {link: {size: {start: 1, end: .inf, step: 1}}}", "stages.link.size.end: expected a size"),
        (
            "stages: {link: {runs: '${.warmup}', warmup: '${stages.link.runs}'}}",
            "stages.link.runs -> stages.link.warmup -> stages.link.runs",
        ),
        ("stages: {link: {runs: '${stages}'}}", "stages.link.runs: Recursive interpolation"),
        ("stages: &self {link: *self}", "*self refers to no complete anchor"),
        ("seed: 1\n---\nseed: 2", "line 2: a second document"),
        ("stages: {no: {kind: link}}", "read a stage's name as False"),
        ("stages: {link: {cases: [{sise: 1}]}}", "stages.link.cases.0: unknown parameter 'sise'"),
        ("stages: {link: {cases: 3}}", "stages.link.cases: expected a list of mappings"),
        ("seed: !!python/name:os.system", "is not supported"),
        ("pod: {accelerator: v6e-12}", "pod.accelerator: there is no v6e-12 slice"),
        ("pod: {accelerator: v6e-16, topology: 2x4}", "v6e-16 has 16 chips, but the topology 2x4 has 8"),
        ("size: 1\nstages: {link: {size: 2}}", "such as stages.link.size"),
    ],
)
def test_what_is_ambiguous_is_refused_by_file_key_and_cause(saved, content, expected):
    path = saved(content)
    with pytest.raises(InputError) as refusal:
        planned(path)
    assert str(refusal.value).startswith(str(path))
    assert expected in str(refusal.value)


def test_the_file_is_not_blamed_for_an_override(saved):
    with pytest.raises(InputError, match=r"^stages\.link\.size: a size must"):
        planned(saved(CLEAN), "stages.link.size=0")


def doubling(line):
    return "stages:\n  link:\n    a0: &a0 [1, 1]\n" + "".join(line.format(n=n, m=n - 1) for n in range(1, 29))


WIDE = "{start: 1, end: 300, step: 1}"
COMMAS = ",".join(map(str, range(1, 60_001)))
BEYOND = {
    "values (at b.": f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 500}]",
    "120,000 cases": f"stages: {{link: {{runs: ['${{seed}}', 2], size: '{COMMAS}'}}}}",
    "larger than the limit of 4 MiB": "#" * (limits.MAX_FILE_BYTES + 1),
    "nested more than 32 deep": "[" * 10**6,
    "more than 250,000 values": doubling("    a{n}: &a{n} [*a{m}, *a{m}]\n"),
    "may copy 10,000 values": doubling("    a{n}: ['${{..a{m}}}', '${{..a{m}}}']\n"),
    "the list has more than 100,000 values": f"stages: {{link: {{size: {list(range(1, 100_002))}}}}}",
    "27,000,000 cases": f"stages: {{matmul: {{m: {WIDE}, k: {WIDE}, n: {WIDE}}}}}",
    "stages: 180,000 cases": f"stages: {{matmul: &a {{m: {WIDE}, k: {WIDE}, kind: matmul}}, more: *a}}",
}


@pytest.mark.processes
@pytest.mark.parametrize("expected", BEYOND)
def test_past_a_limit_nothing_is_expanded_or_imported(saved, expected):
    command = [sys.executable, "-X", "importtime", "-m", "xrt", "plan", saved(BEYOND[expected])]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    *imports, message = ended.stderr.splitlines()
    assert (ended.returncode, expected in message) == (2, True), message
    assert not {"jax", "ray"} & {line.split("|")[-1].strip() for line in imports}


@pytest.mark.parametrize("runs", ["2", "'${seed}'"])
def test_many_stages_are_read(saved, runs):
    stages = "".join(f"  s{at}: {{kind: link, size: {at + 1}, runs: {runs}}}\n" for at in range(1500))
    assert len(load_config(saved(f"seed: 2\nstages:\n{stages}")).stages) == 1500


def test_the_limit_itself_is_allowed(saved):
    config = load_config(saved(f"stages: {{link: {{size: {list(range(1, 100_001))}}}}}"))
    assert len(config.stages["link"]["size"]) == limits.MAX_CASES


@seeded
@given(st.integers(1, 2**20), st.sampled_from("KMGT"), st.sampled_from(["", "i", "iB", "B"]), st.data())
def test_any_size_in_any_case(count, prefix, suffix, data):
    unit = "".join(data.draw(st.sampled_from([letter.lower(), letter.upper()])) for letter in prefix + suffix)
    base = 1000 if suffix == "B" else 1024
    text = f"{count}{data.draw(st.sampled_from(['', ' ']))}{unit}"
    assert values.size(text) == count * base ** ("KMGT".index(prefix) + 1)


@seeded
@given(st.integers(1, 500), st.integers(0, 5000), st.integers(2, 50), st.booleans())
def test_a_range_is_the_loop_that_it_stands_for(start, span, by, multiplies):
    expected, value = [], start
    while value <= start + span:
        expected.append(value)
        value = value * by if multiplies else value + by
    written = {"start": start, "end": start + span, "multiplier" if multiplies else "step": by}
    assert sweeps.expand("size", values.size, written) == expected


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(max_codepoint=0x2000)),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text("abc é", max_size=9), inner, max_size=4)
    ),
    max_leaves=12,
)


@seeded
@given(plain_data)
def test_any_json_reads_back(data):
    assert strict_yaml.parse(json.dumps(data, indent="\t")) == data


@seeded
@given(plain_data, st.booleans())
def test_any_yaml_reads_as_pyyaml_reads_it(data, is_flow):
    shared = yaml.safe_dump({"a": data, "b": [data]}, default_flow_style=is_flow)  # With an alias.
    assert strict_yaml.parse(shared) == yaml.safe_load(shared)


def test_merges_follow_yamls_order():
    text = "[&a {x: 1, y: 1}, &b {y: 2, z: 2}, {z: 3, <<: [*a, *b]}, {'<<': *a}]"
    assert strict_yaml.parse(text) == yaml.safe_load(text)


FRAGMENTS = [
    *"[]{}:,-&*!'\"\t\n #?|>%",
    "a",
    "0",
    "1e3",
    "${seed}",
    "${",
    "<<",
    "null",
    "MiB",
    "!!int",
    "0x",
    "é",
]
KEYS = [
    "seed",
    "pod",
    "pod.hosts",
    "pod.flags",
    "pod.process_ids",
    "pod.accelerator",
    "stages",
    "stages.link",
]
KEYS += ["stages.link.size", "stages.link.cases", "stages.link.size.start", "scaling.hosts", "accept.floors"]


@seeded
@given(st.sampled_from(KEYS), st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
def test_any_override_plans_or_is_refused_in_one_line(key, text):
    try:
        assert planned("chips", f"{key}={text}")["cases"]
    except InputError as error:
        assert "\n" not in str(error).replace(text, "")
