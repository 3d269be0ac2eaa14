"""Whether Triton can build and launch a kernel on this machine, and if not, what is missing.

`import triton` proves little: its first kernel needs a helper in C, compiled against the headers of Python and HIP.
"""

import os
import platform
import re
import sys
import sysconfig
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from packaging.version import Version

from ..dispatch.candidates import triton_fault
from ..kernels.gpu import INTERPRETED, Gpu, is_zluda
from .supplies import supply

__all__ = ["Trouble", "diagnose", "get_triton", "known_trouble", "preflight", "supply"]

WINDOWS = sys.platform == "win32"
FIRST_FOR_AMD = Version("3.5.1.post23")  # earlier releases of triton-windows look for a Linux library
# From 3.7 it brings HIP's headers, and 3.9 drops RDNA2.
WINDOWS_TRITON = "triton-windows>=3.7,<3.9"


class Trouble(NamedTuple):
    """Both are whole sentences."""

    cause: str
    remedy: str


def preflight(gpu: Gpu) -> None:
    """Compiles, launches and checks a trivial kernel, or raises. It may also abort, so it belongs in a child."""
    import triton

    from ..kernels.preflight import doubling

    x = torch.arange(64, dtype=torch.int32, device=gpu.device)
    out = torch.zeros_like(x)
    launch = doubling(gpu, x, out)
    if not INTERPRETED:
        triton.runtime.driver.active.get_current_target()  # this builds the C helper that is worth keeping
        # Up to 3.6 each kernel has a C launcher of its own, so a cached one would hide a compiler that has gone.
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        empty = tempfile.TemporaryDirectory(dir=triton.knobs.cache.dir, ignore_cleanup_errors=True)
        with empty, triton.knobs.cache.scope():
            triton.knobs.cache.dir = empty.name
            launch.compile()
    launch(x, out)
    if out.tolist() != list(range(0, 128, 2)):
        raise RuntimeError("a trivial kernel gave wrong numbers")


def known_trouble() -> Trouble | None:
    """What can be told without compiling anything. With any of these, no kernel of ours runs on any card."""
    if not INTERPRETED and not torch.version.hip:
        if not torch.cuda.is_available():
            return _not_rocm(f"torch {torch.__version__} is not a ROCm build, and sees no GPU.")
        if all(is_zluda(torch.cuda.get_device_name(index)) for index in range(torch.cuda.device_count())):
            return _not_rocm("torch reaches the GPU through ZLUDA, which hides what kind of card it is.")
    if fault := triton_fault():
        return Trouble(f"{fault}.", get_triton())
    if torch.version.hip:
        with suppress(metadata.PackageNotFoundError):
            if (version := Version(metadata.version("triton-windows"))) < FIRST_FOR_AMD:
                return Trouble(f"triton-windows {version} cannot use an AMD card.", get_triton())
    return None


def diagnose(error: str) -> Trouble:
    """`error` is the text of what `preflight` raised, and all that its process printed. Compilers only print."""

    def says(pattern: str) -> re.Match[str] | None:
        return re.search(pattern, error, re.IGNORECASE)

    if says(r"Errno (28|122)\]|WinError 112\]|No space left on device|Disk quota exceeded"):
        cache = os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton")
        return Trouble("The disk is full.", f"Free some space for {cache} and {tempfile.gettempdir()}.")
    if says(r"MemoryError|out of memory|Cannot allocate memory|bad_alloc|WinError 1455\]"):
        return Trouble("There was not enough memory.", "Close other programs, or wait until they have finished.")
    if says(_missing(r"Python\.h") + "|" + _missing(r"pyconfig\.h")):
        return Trouble("Python's C headers are missing, and Triton needs them.", _get_python_headers())
    if says(r"(open|find).{0,20}python3\d+t?\.lib|library 'python3\d+t?' not found"):
        remedy = f"Copy the libs folder of any Python {sysconfig.get_python_version()} into {sys.base_prefix}."
        return Trouble("Python's libs folder is missing, and Triton links against it.", remedy)
    if says(_missing(r"hip[/\\]hip_runtime\.h")):
        return Trouble("This Triton comes without HIP's headers.", get_triton())
    if says(r"Failed to find C compiler"):
        return Trouble("There is no C compiler, and Triton needs one.", _get_compiler())
    if says(_missing(r"(std(lib|io|int|def)|assert|limits|windows)\.h")):
        cause = "clang-cl finds no MSVC and Windows SDK" if says("clang-cl") else "The C library's headers are missing"
        return Trouble(f"{cause}, so Triton cannot compile its C helper.", _get_compiler())
    if (compiler := os.environ.get("CC")) and says(rf"Errno (2|13)\].*{re.escape(repr(compiler))}|WinError 2\]"):
        return Trouble(f"The C compiler that CC names, {compiler}, cannot be started.", "Correct CC, or unset it.")
    if says(r"ROCm linker .* not found|ld\.lld: error: unknown abi version"):
        remedy = "Install Triton 3.5 or later, or name the ld.lld of LLVM 19 or later in TRITON_HIP_LLD_PATH."
        return Trouble("This Triton finds no linker that is new enough for AMD.", remedy)
    if card := says(r"unsupported target: '(gfx\w+)'|'(gfx\w+)' is not a recognized processor"):
        return _unsupported(card[1] or card[2])
    if says(r"2 active drivers"):
        return Trouble("Triton sees an NVIDIA card beside the AMD one.", "Set TRITON_DEFAULT_BACKEND=amd.")
    if known := known_trouble():
        return known
    if says(r"cannot locate (lib)?amdhip64|Unknown backend device 'amd'|0 active drivers"):
        return Trouble("Triton does not find ROCm.", get_triton())
    if denied := says(r"(Errno (13|30)|WinError 5)\] .*"):
        cause = f"Triton may not use one of its files ({denied[0].partition('] ')[2].strip()})."
        return Trouble(cause, "Set TRITON_CACHE_DIR to a folder that you can write to.")
    lines = [line.strip() for line in error.splitlines() if line.strip()] or ["no message"]
    telling = next((line for line in lines if re.search(r"\berror: ", line)), lines[0])
    return Trouble(f"Triton cannot run a trivial kernel ({telling[:300]}).", get_triton())


def _missing(header: str) -> str:
    """As gcc, clang, TinyCC and MSVC say it."""
    return rf"{header}'?(: No such file| file not found| not found)"


def _pip(requirement: str) -> str:
    return f'"{sys.executable}" -m pip install "{requirement}"'


def _not_rocm(cause: str) -> Trouble:
    return Trouble(cause, 'Install the ROCm build of torch, as ComfyUI\'s README says under "AMD GPUs".')


def _unsupported(arch: str) -> Trouble:
    cause = f"This Triton does not support {arch}."
    if not arch.startswith("gfx10"):
        return Trouble(cause, "Install a later Triton, once one supports this card.")
    return Trouble(cause, get_triton() if WINDOWS else "Install a torch that comes with Triton 3.8 or earlier.")


def get_triton() -> str:
    if WINDOWS:
        return f"Run: {_pip(WINDOWS_TRITON)}"
    build = " (a ROCm build: triton-rocm or pytorch-triton-rocm)" if torch.version.hip else ""
    return f"Install the Triton that matches your torch, from the same package index as torch{build}."


def _get_python_headers() -> str:
    version = sysconfig.get_python_version()
    if WINDOWS:
        return (
            f"Install 64-bit Python {version} from python.org and restart ComfyUI, which will then find them there. "
            f"Or copy the include and libs folders of any Python {version} into {sys.base_prefix}."
        )
    return _install_package(debian=f"python{version}-dev", fedora=f"python{version}-devel", suse="python3-devel")


def _get_compiler() -> str:
    if not WINDOWS:
        return _install_package(debian="gcc libc6-dev", fedora="gcc", suse="gcc", arch="gcc")
    if os.environ.get("CC"):
        return "Unset CC, so that the compiler that comes with triton-windows is used."
    return 'Install the Visual Studio Build Tools, with "Desktop development with C++".'


def _install_package(**packages: str) -> str:
    """`packages` has its name in each family of Linux distributions."""
    commands = {"debian": "apt install", "fedora": "dnf install", "suse": "zypper install", "arch": "pacman -S"}
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        for family in (release["ID"], *release.get("ID_LIKE", "").split()):
            if family in packages:
                return f"Run: sudo {commands[family]} {packages[family]}"
    return f"Install what Debian calls {packages['debian']}, with your system's package manager."
