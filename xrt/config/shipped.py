"""Finds the configs, pipelines and templates that ship with xrt."""

import hashlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds cluster/, conf/ and pipelines/ inside the package; a checkout holds them beside it.
_ROOT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent
CONF = _ROOT / "conf"
CLUSTER = _ROOT / "cluster"


def named_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONF.glob("*.yaml"))}


def named_flag_sets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONF / "flags").glob("*.yaml"))}


def named_pipelines() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "pipelines").glob("*.py"))}


def describe_config(path: Path) -> str:
    """A shipped config or flag set opens with a comment that says what it is for."""
    return path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def code_digest() -> str:
    """Equal for a checkout and a wheel of the same source, so the wheel's pipelines are left out."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE)
        if name.parts[0] != "pipelines":
            digest.update(name.as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:12]
