"""Runs the tests marked `windows` on a real Windows Python under Wine. Arguments go to pytest.

It needs `wine`, `micromamba` and `lld-link` on the path. The first run sets up .venvs/wine; delete that to start over.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from environment import ROOT

HOME = ROOT / ".venvs" / "wine"
PYTHON, PREFIX = HOME / "python", HOME / "prefix"
VERSION = "3.12"  # the portable build's
PROGRAMS = {"wine": "wine and wine64", "micromamba": "micromamba", "lld-link": "lld"}

# pip reads environment markers for the Python that runs it, and would look for torch's Linux dependencies.
WITHOUT_DEPENDENCIES = ("torch", "comfy-kitchen")
PACKAGES = (
    *("filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"),  # torch's
    "numpy==2.1.3",  # later ones call functions that Wine's C library lacks
    *("triton-windows<3.9", "packaging", "psutil", "safetensors", "tqdm"),
    *("colorama", "gguf", "hypothesis", "pytest"),
)

# Settings for this system's Python and compiler are wrong there. Without bytecode, each child takes a minute to start.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "CC" and not name.startswith("PYTHON")} | {
    "PYTHONUNBUFFERED": "1",
    "WINEPREFIX": str(PREFIX),
    "WINEDEBUG": "-all",
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP aborts on Wine's list of processors
    "OMP_NUM_THREADS": "1",
    "CONDA_OVERRIDE_WIN": "10",
}


def _run(*command: str | Path) -> None:
    if status := subprocess.call(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit(f"The set-up failed with status {status}: {' '.join(map(str, command))}")


def _set_up_wine() -> None:
    _run("wine", "winecfg", "-v", "win10")
    # Rust's extensions, such as safetensors, take random numbers from a library that Wine 8 lacks.
    library = PREFIX / "drive_c/windows/system32/bcryptprimitives.dll"
    if not library.exists():
        empty = HOME / "empty.obj"
        empty.write_bytes(b"\x64\x86".ljust(20, b"\0"))  # the header of an x86-64 object: the linker wants an input
        forward = "/export:ProcessPrng=advapi32.SystemFunction036"
        _run("lld-link", "/dll", "/noentry", forward, f"/out:{library}", empty)


def _set_up_python() -> None:
    _run("micromamba", "create", "-qy", "-p", PYTHON, "--platform", "win-64", "-c", "conda-forge", f"python={VERSION}")
    packages = PYTHON / "Lib" / "site-packages"
    # Wine has stubs for both, which end the process. Python does without them where they are absent.
    (PYTHON / "DLLs" / "_wmi.pyd").unlink()
    (packages / "sitecustomize.py").write_text("import _winapi\n\ndel _winapi.CopyFile2\n")
    pip = (sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--upgrade", "--target", packages)
    windows = ("--platform", "win_amd64", "--python-version", VERSION, "--only-binary", ":all:")
    _run(*pip, *windows, *PACKAGES)
    _run(*pip, *windows, "--no-deps", *WITHOUT_DEPENDENCIES)


def set_up() -> None:
    for program, package in PROGRAMS.items():
        if not shutil.which(program):
            sys.exit(f"There is no {program} on the path. Install {package}.")
    record, wanted = HOME / "installed.txt", "\n".join((VERSION, *WITHOUT_DEPENDENCIES, *PACKAGES))
    if not record.exists() or record.read_text() != wanted:
        shutil.rmtree(HOME, ignore_errors=True)
        HOME.mkdir(parents=True)
        _set_up_wine()
        _set_up_python()
        record.write_text(wanted)


def main() -> int:
    set_up()
    pytest = ("wine", PYTHON / "python.exe", "-s", "-m", "pytest", "-m", "windows", "-p", "no:cacheprovider")
    # Python under Wine cannot start on a terminal's or a file's handles, so all it gets is a pipe.
    with subprocess.Popen(
        [*pytest, *sys.argv[1:]],
        cwd=ROOT,
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as tests:
        assert tests.stdout
        while output := os.read(tests.stdout.fileno(), 4096):
            os.write(sys.stdout.fileno(), output)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
