"""What an installer gets, and what it must leave alone."""

import importlib.metadata
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
import triton
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
NOT_SHIPPED = {"tests", "scripts", "build", "dist"}


def _python(*arguments, python=sys.executable, **options):
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, because a build leaves files beside its source."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "clone", ignore=ignored)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    _python("-I", "-c", "import sys, setuptools.build_meta as meta; meta.build_wheel(sys.argv[1])", folder, cwd=source)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder / "unpacked")
    return folder / "unpacked"


def _files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_the_wheel_holds_every_module_and_page_and_nothing_else(source, wheel):
    """A new package must be added to the list in pyproject.toml."""
    ours = (path for path in _files(source) if path.parts[0] not in NOT_SHIPPED)
    served = ("web/*", "example_workflows/*", "docs/*.md")
    wanted = {path for path in ours if any(fnmatch(path.as_posix(), pattern) for pattern in ("*.py", *served))}
    assert _files(wheel / "comfyui_amd_kernels") == wanted


def test_the_installed_package_runs_as_a_module(wheel, tmp_path):
    path = os.pathsep.join(filter(None, (str(wheel), os.environ.get("PYTHONPATH"))))
    assert "compile" in _python(
        "-m", "comfyui_amd_kernels", "--help", cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    )


def test_no_requirement_can_replace_torch_or_triton(wheel):
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    direct = [Requirement(line) for line in distribution.requires]
    assert "comfy-kitchen" in [each.name for each in direct]
    assert not any(each.specifier for each in direct)
    waiting, names = list(direct), set()
    while waiting:
        requirement = waiting.pop()
        if requirement.name not in names and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            names.add(requirement.name)
            waiting += map(Requirement, importlib.metadata.requires(requirement.name) or ())
    assert not [name for name in names if "torch" in name or "triton" in name]


def test_the_scripts_borrow_the_torch_and_triton_that_are_there(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    environment = runpy.run_path(str(ROOT / "scripts" / "environment.py"))
    wanted = environment["for_check"]()
    assert not [name for name in wanted if "torch" in name or "triton" in name]
    assert f"torch=={importlib.metadata.version('torch')}" in environment["pins"]()
    python = environment["prepare"](wanted, tmp_path)
    found = "from importlib.util import find_spec; print(find_spec('torch').origin); print(find_spec('triton').origin)"
    assert _python("-c", found, python=python, cwd=tmp_path).splitlines() == [torch.__file__, triton.__file__]
