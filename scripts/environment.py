"""A virtual environment under .venvs/, one for each Python that asks. As a script, it prints that of the tests.

If that Python has torch, the environment sees its packages and adds only what is missing. So ComfyUI's Python lends
its ROCm torch and Triton, and is itself left as it was.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HAS_TORCH = importlib.util.find_spec("torch") is not None

# Large, and of no use to a server that only runs test graphs. comfy-kitchen comes unpinned, from our own list.
NOT_FOR_TESTS = ("comfy-kitchen", "comfyui-workflow-templates", "comfyui-embedded-docs", "kornia")

_FIND_COMFYUI = """
import json, runpy, sys
runpy.run_path(sys.argv[1])["load_package"]()
from comfyui_amd_kernels.testbed.comfyui import find_comfyui
print(json.dumps(str(find_comfyui() or "")))
"""
# The tests start hundreds of processes that import torch. Collecting garbage takes nearly half of each one's time.
_FEWER_COLLECTIONS = "import atexit, gc; gc.set_threshold(200_000); atexit.register(gc.freeze)\n"


def _requirements(path: Path) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def for_check() -> list[str]:
    missing = [] if HAS_TORCH else ["torch"]
    # ROCm's Triton goes by several names, so it is looked for as a module.
    if not (HAS_TORCH and importlib.util.find_spec("triton")):
        missing.append("triton-windows" if sys.platform == "win32" else "triton")
    return missing + _requirements(ROOT / "requirements.txt")


def pins() -> list[str]:
    """Holds what is here of torch and Triton, which a package that wants a later one would otherwise hide."""
    present = ((each.metadata["Name"] or "", each.version) for each in importlib.metadata.distributions())
    held = {name.lower(): version for name, version in reversed(list(present))}  # the first on the path wins
    return [f"{name}=={held[name]}" for name in held if re.fullmatch(r"torch(vision|audio)?|.*triton.*", name)]


def _run(*command: str | Path) -> None:
    if status := subprocess.call(command, stdout=sys.stderr):
        sys.exit(f"The set-up failed with status {status}: {' '.join(map(str, command))}")


def _packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "nt" if os.name == "nt" else "posix_prefix", {"base": str(folder)}))


def prepare(requirements: list[str], parent: Path = ROOT / ".venvs") -> Path:
    """Returns the environment's Python. Once it has the requirements, this needs no network."""
    if not importlib.util.find_spec("venv"):
        sys.exit(
            f'This Python cannot make a virtual environment. `check` needs none: "{sys.executable}" "{ROOT}" check'
        )
    folder = parent / hashlib.sha256(f"{sys.prefix} {sys.version}".encode()).hexdigest()[:8]
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    record = folder / "installed.txt"
    if not record.exists():
        _run(sys.executable, "-m", "venv", folder)
        # `--system-site-packages` would skip a virtual environment, which is where ComfyUI's torch usually is.
        lent = [path for path in (site.getusersitepackages(), *site.getsitepackages()) if path in sys.path]
        lending = f"import site; list(map(site.addsitedir, {lent!a}))\n"
        (_packages(folder) / "lent.pth").write_text(lending if HAS_TORCH else "")
        record.touch()
    installed = _requirements(record)
    if not set(requirements) <= set(installed):
        if "torch" in set(requirements) - set(installed):
            print(
                "This Python has no torch. PyPI's cannot use an AMD GPU: for that, use ComfyUI's Python.",
                file=sys.stderr,
            )
        (folder / "pins.txt").write_text("\n".join(pins() if HAS_TORCH else ()))
        _run(python, "-m", "pip", "install", "--no-compile", "--constraint", folder / "pins.txt", *requirements)
        record.write_text("\n".join(dict.fromkeys(installed + requirements)))
    return python


def prepare_for_tests() -> Path:
    """With ComfyUI's requirements and its Manager too, where the tests will find one."""
    python = prepare(for_check() + _requirements(ROOT / "requirements-dev.txt"))
    (_packages(python.parents[1]) / "fewer_collections.pth").write_text(_FEWER_COLLECTIONS)
    found = json.loads(subprocess.check_output([python, "-I", "-c", _FIND_COMFYUI, ROOT / "__init__.py"]))
    lists = [Path(found, name) for name in ("requirements.txt", "manager_requirements.txt")] if found else []
    theirs = [line for path in lists if path.exists() for line in _requirements(path)]
    return prepare([line for line in theirs if _name(line) not in NOT_FOR_TESTS])


def run(*command: str | Path, cwd: Path | None = None) -> int:
    try:
        return subprocess.call(command, cwd=cwd)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    print(prepare_for_tests())
