"""What the architecture page promises of the source, where import-linter cannot see it."""

import ast
from collections import Counter

import pytest
from support import ROOT

from xrt.stages import KINDS

pytestmark = pytest.mark.any_jax

PACKAGE = ROOT / "xrt"


def nodes(paths, kind):
    trees = ((path, ast.parse(path.read_bytes())) for path in paths)
    return [(path, node) for path, tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def test_memory_is_written_with_the_harness_and_the_public_names_alone():
    modules = {node.module for _, node in nodes([PACKAGE / "stages" / "memory.py"], ast.ImportFrom)}
    assert {".".join(at.split(".")[:2]) for at in modules if at.startswith("xrt")} == {"xrt", "xrt.harness"}


def test_the_stages_folder_holds_the_registered_kinds_and_their_models():
    assert {path.stem for path in (PACKAGE / "stages").glob("[a-z]*")} == {*KINDS, "models"}


def test_no_layer_above_the_kinds_compares_anything_with_a_kind_an_op_or_a_parameter():
    """The files of accelerator-microbenchmarks are a foreign format, with names of its own."""
    names = {*KINDS, *(name for kind in KINDS.values() for name in (*kind.ops, *kind.parameters))}
    # These are also columns, or come with every kind.
    names -= {"op", "check", "client", "runs", "warmup", "devices", "target", "count"}
    layers = ("cli", "report", "orchestrator", "pod", "analysis")
    paths = [
        at for layer in layers for at in (PACKAGE / layer).rglob("*.py") if "microbenchmarks" not in at.parts
    ]
    found = [
        (path.name, part.value)
        for path, node in nodes(paths, ast.Compare)
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and part.value in names
    ]
    assert found == []


def test_each_class_name_has_one_meaning():
    counts = Counter(node.name for _, node in nodes(PACKAGE.rglob("*.py"), ast.ClassDef))
    assert [name for name in counts if counts[name] > 1] == []


def test_the_tests_mirror_the_package():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"examples"}
    assert {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")} == {*packages, "end_to_end"}
