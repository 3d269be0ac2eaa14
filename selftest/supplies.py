"""Points Triton at what it needs but would not find by itself. Nothing is downloaded or written."""

import importlib.util
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from ..dispatch.candidates import triton_fault


@cache
def supply() -> None:
    """To be called before Triton compiles anything. Only fills gaps: whatever the user has set stays."""
    if triton_fault():
        return
    from triton.backends import backends

    backend = "amd" if torch.version.hip else "nvidia"
    if backend not in backends:
        return
    include_dirs = getattr(sys.modules[backends[backend].driver.__module__], "include_dirs", [])
    _supply_header(include_dirs, "Python.h", _python_includes())
    if torch.version.hip:
        # Triton 3.8 counts an NVIDIA card that this torch cannot use, and then refuses to choose.
        os.environ.setdefault("TRITON_DEFAULT_BACKEND", "amd")
        _supply_header(include_dirs, "hip/hip_runtime.h", _rocm_includes())
    if sys.platform == "win32" and "CC" not in os.environ:
        _supply_compiler()


def _supply_header(include_dirs: list[str], header: str, folders: Iterator[Path]) -> None:
    """Adds to the list that Triton's driver compiles with, so that no other program inherits it."""
    searched = (*include_dirs, sysconfig.get_path("include"))
    if any(os.path.isfile(os.path.join(folder, header)) for folder in searched):
        return
    for folder in folders:
        if os.path.isfile(folder / header):
            include_dirs.append(str(folder))
            return


def _rocm_includes() -> Iterator[Path]:
    """Of the wheels that come with ROCm's torch. triton-windows 3.5 and 3.6 have no HIP headers of their own."""
    for package in ("_rocm_sdk_core", "_rocm_sdk_devel"):
        if spec := importlib.util.find_spec(package):
            yield from (Path(folder, "include") for folder in spec.submodule_search_locations or ())


def _python_includes() -> Iterator[Path]:
    """Of other installs of this minor version, whose ABI is ours. The portable build's own Python has no headers."""
    if sys.platform != "win32":
        return
    import winreg

    # The installer of python.org registers here (PEP 514). 32-bit and free-threaded builds have other tags.
    tag = sysconfig.get_python_version()
    for hive in (winreg.HKEY_CURRENT_USER, winreg.HKEY_LOCAL_MACHINE):
        with suppress(OSError):
            yield Path(winreg.QueryValue(hive, rf"Software\Python\PythonCore\{tag}\InstallPath"), "include")
    for folder in os.get_exec_path():
        if os.path.isfile(os.path.join(folder, f"python{tag.replace('.', '')}.dll")):
            yield Path(folder, "include")


def _supply_compiler() -> None:
    """triton-windows prefers ROCm's clang-cl to its own TinyCC, even where clang-cl has nothing to work with."""
    build = importlib.import_module("triton.runtime.build")
    tcc = Path(build.__file__ or "").with_name("tcc") / "tcc.exe"
    clang = Path(sysconfig.get_path("platlib"), "_rocm_sdk_core/lib/llvm/bin/clang-cl.exe")
    if not (tcc.is_file() and clang.is_file()):
        return
    from triton.windows_utils import find_msvc, find_python, find_winsdk

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each tells the user to install what TinyCC does without
        if find_python() and find_msvc(env_only=False)[0] and find_winsdk(env_only=False)[0]:
            return
    os.environ["CC"] = str(tcc)
    for chooser in ("get_cc", "_find_compiler"):  # another pack may have asked already
        if hasattr(build, chooser):
            getattr(build, chooser).cache_clear()
