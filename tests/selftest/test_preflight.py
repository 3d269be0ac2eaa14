"""What the preflight says is missing, from the errors of the real tools, and what is supplied instead."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import triton

from comfyui_amd_kernels.dispatch import candidates
from comfyui_amd_kernels.kernels.gpu import triton_version
from comfyui_amd_kernels.kernels.plan import Launch
from comfyui_amd_kernels.selftest import toolchain
from comfyui_amd_kernels.selftest.toolchain import Trouble
from harness import GPU

pytestmark = pytest.mark.windows
WINDOWS = sys.platform == "win32"
on_linux = pytest.mark.skipif(WINDOWS, reason="Linux's toolchain")
on_windows = pytest.mark.skipif(not WINDOWS, reason="Windows's toolchain")
TRITON = Path(triton.__file__).parent
REGISTERED = rf"Software\Python\PythonCore\{sysconfig.get_python_version()}\InstallPath"


@pytest.fixture
def preflight(tmp_path):
    """Runs it in a process of its own, with an empty cache, and returns the trouble."""

    def run(*conditions, arch="gfx1151", python=sys.executable, **variables):
        unset = ("TRITON_INTERPRET", "TRITON_DEFAULT_BACKEND", "CC")
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        done = subprocess.run(
            [python, "-s", Path(__file__).with_name("rocm_stand_in.py"), arch, *conditions],
            cwd=tmp_path,
            env=environment | {"TRITON_CACHE_DIR": str(tmp_path / "cache")} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        trouble = json.loads(done.stdout.splitlines()[-1])
        return trouble and Trouble(*trouble)

    return run


def test_the_preflight_launches_a_kernel(launches):
    toolchain.preflight(GPU)
    assert [launch.kernel.__name__ for launch in launches] == ["double_kernel"]
    assert toolchain.known_trouble() is None


def test_a_launch_that_does_nothing_fails_it(monkeypatch):
    monkeypatch.setattr(Launch, "__call__", lambda *tensors: None)
    with pytest.raises(RuntimeError, match="wrong numbers"):
        toolchain.preflight(GPU)


@on_linux
def test_a_missing_compiler_is_named_and_all_is_well_after_the_repair(preflight, tmp_path):
    trouble = preflight(PATH=str(tmp_path))
    assert "no C compiler" in trouble.cause and "gcc" in trouble.remedy
    for program in ("gcc", "as", "ld"):
        (tmp_path / program).symlink_to(shutil.which(program))
    assert preflight(PATH=str(tmp_path)) is None
    if triton_version() < (3, 7):  # which needs the compiler again for each kernel, whatever its cache holds
        (tmp_path / "gcc").unlink()
        assert preflight(PATH=str(tmp_path)) == trouble


def test_a_compiler_that_the_user_named_is_kept_even_if_it_is_not_there(preflight):
    assert "that CC names, no-such-cc," in preflight(CC="no-such-cc").cause


@on_linux
def test_missing_python_headers_are_named(preflight):
    trouble = preflight("no Python.h")
    assert "Python's C headers" in trouble.cause and "-dev" in trouble.remedy


def test_hips_headers_come_from_the_rocm_wheels(preflight, tmp_path):
    assert "HIP's headers" in preflight("no HIP headers").cause
    shutil.copytree(TRITON / "backends/amd/include", tmp_path / "_rocm_sdk_core/include")
    assert preflight("no HIP headers") is None


@pytest.mark.skipif(triton_version() < (3, 7), reason="it asks torch, and so never finds two")
def test_an_nvidia_card_beside_the_amd_one_does_no_harm(preflight):
    assert "TRITON_DEFAULT_BACKEND=amd" in preflight("NVIDIA beside", "unsupplied").remedy
    assert preflight("NVIDIA beside") is None


def test_a_card_that_triton_does_not_know_is_named(preflight):
    assert preflight(arch="gfx1410").cause == "This Triton does not support gfx1410."


@on_linux
def test_a_full_disk_is_named():
    with pytest.raises(OSError) as full:
        Path("/dev/full").write_text("x")
    assert toolchain.diagnose(f"OSError: {full.value}").cause == "The disk is full."


def test_a_torch_that_is_not_rocms_is_known_at_once(monkeypatch):
    monkeypatch.setattr(toolchain, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "not a ROCm build" in toolchain.known_trouble().cause


def test_a_missing_triton_is_known_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.language", None)
    monkeypatch.setattr(toolchain, "triton_fault", candidates.triton_fault.__wrapped__)
    cause, remedy = toolchain.known_trouble()
    assert "Triton does not load" in cause and ("pip install" if WINDOWS else "index") in remedy


@pytest.mark.parametrize(("version", "old"), [("3.4.0.post21", True), ("3.5.1.post22", True), ("3.5.1.post23", False)])
def test_a_triton_windows_from_before_amd_is_known_at_once(version, old, tmp_path, monkeypatch):
    (record := tmp_path / f"triton_windows-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: triton-windows\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    trouble = toolchain.known_trouble()
    assert trouble.cause == f"triton-windows {version} cannot use an AMD card." if old else trouble is None


@pytest.fixture
def portable(tmp_path):
    """This Python as ComfyUI's portable build has it: with a `._pth` file, and with no include or libs folder."""
    home, version = tmp_path / "python_embeded", sysconfig.get_config_var("py_version_nodot")
    shutil.copytree(TRITON / "runtime/tcc", home / "Lib/site-packages/triton/runtime/tcc")
    for file in (*Path(sys.base_prefix).glob("*.dll"), Path(sys.base_prefix, "python.exe")):
        shutil.copy(file, home)
    for file in Path(sys.base_prefix, "Library/bin").glob("*.dll"):  # where conda keeps the rest
        shutil.copy(file, home)
    (home / f"python{version}._pth").write_text("\n".join(filter(None, sys.path)), encoding="utf-8")
    return home


@pytest.fixture
def no_other_python():
    import winreg

    for hive in (winreg.HKEY_CURRENT_USER, winreg.HKEY_LOCAL_MACHINE):
        with suppress(OSError), winreg.OpenKey(hive, REGISTERED):
            pytest.skip("a Python of this version is installed")
    return {"PATH": os.path.expandvars(r"%SystemRoot%\system32")}


@on_windows
def test_the_portable_build_borrows_the_headers_of_an_installed_python(preflight, portable, no_other_python):
    import winreg

    trouble = preflight(python=portable / "python.exe", **no_other_python)
    assert "Python's C headers" in trouble.cause and str(portable) in trouble.remedy
    winreg.SetValue(winreg.HKEY_CURRENT_USER, REGISTERED, winreg.REG_SZ, sys.base_prefix)
    try:
        assert preflight(python=portable / "python.exe", **no_other_python) is None
    finally:
        winreg.DeleteKey(winreg.HKEY_CURRENT_USER, REGISTERED)


@on_windows
def test_tinycc_stands_in_for_a_clang_cl_that_has_nothing_to_link_with(preflight, portable):
    clang = portable / "Lib/site-packages/_rocm_sdk_core/lib/llvm/bin/clang-cl.exe"
    clang.parent.mkdir(parents=True)
    clang.touch()
    python = {"python": portable / "python.exe", "PATH": sys.base_prefix}
    assert preflight("unsupplied", **python)
    assert preflight(**python) is None
