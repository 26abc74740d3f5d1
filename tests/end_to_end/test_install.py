"""Installs xrt away from the checkout. Its dependencies are borrowed, so the tests need no network."""

import shutil
import sys
import sysconfig
import venv
import zipfile

import pytest
from support import ROOT, finish, last_line

pytestmark = [pytest.mark.any_jax, pytest.mark.processes]

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def succeed(command, **options):
    result = finish(command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    venv.create(folder / "env", symlinks=True)
    (site,) = (folder / "env").glob("lib/*/site-packages")
    # Python does not read the .pth files of a folder added this way, so the checkout stays out of reach.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    programs = folder / "env" / "bin"
    succeed(
        [programs / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement], cwd=folder
    )
    where = succeed([programs / "python", "-c", "import xrt; print(xrt.__file__)"], cwd=folder)
    assert where.startswith(str(site))
    return programs


def test_a_wheel_runs_smoke_as_a_simulations_command(tmp_path):
    succeed([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT])
    (wheel,) = tmp_path.glob("xrt_pod-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"xrt"}
    programs = install(tmp_path, wheel)

    command = ["sh", "-c", "xrt run smoke pod.platform=cpu && exit 7"]
    result = finish([programs / "xrt", "cluster", "sim", "--topology", "2x2", "--", *command], cwd=tmp_path)
    assert result.returncode == 7, result.stdout + result.stderr
    assert "on 1 host, 2 cpu devices (1 x v6e 2x2)" in result.stdout
    assert last_line(result.stdout)["status"] == "passed"


def test_a_git_url_runs_smoke(tmp_path):
    repository = tmp_path / "repository"
    for name in ("xrt", "conf", "pipelines", "cluster"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        succeed([*git, *arguments], cwd=repository)
    programs = install(tmp_path, f"git+{repository.as_uri()}")
    command = [programs / "xrt", "run", "smoke", "pod.hosts=1"]
    assert last_line(succeed(command, cwd=tmp_path))["status"] == "passed"
