"""Everything that a verdict depends on. When any of it changes, the ops are tested afresh."""

import hashlib
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from ..kernels.gpu import Gpu
from .candidates import triton_fault

ROOT = Path(__file__).resolve().parents[1]
_TRITON_BUILDS = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm")
_DISPLAY_DRIVERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


def fingerprint(gpu: Gpu) -> dict[str, str]:
    return _card(gpu) | versions()


def versions() -> dict[str, str]:
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return {
        "driver": ", ".join(_drivers()),
        "torch": f"{torch.__version__}, {runtime}",
        "triton": _triton(),
        "kitchen": _installed("comfy-kitchen"),
        "kernels": _source_hash(),
    }


def _card(gpu: Gpu) -> dict[str, str]:
    if gpu.device.type != "cuda":
        return {"gpu": "none", "arch": gpu.arch, "slot": "0"}
    card = torch.cuda.get_device_properties(gpu.device)
    # Unlike its index, a card's slot does not change with the flags that hide other cards.
    slot = [getattr(card, f"pci_{part}_id", gpu.device.index) for part in ("domain", "bus", "device")]
    return {"gpu": card.name, "arch": gpu.arch, "slot": ":".join(map(str, slot))}


def _drivers() -> Iterator[str]:
    if sys.platform == "win32":
        import winreg

        yield f"Windows {platform.version()}"
        for adapter in range(16):
            path = rf"{_DISPLAY_DRIVERS}\{adapter:04}"
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                yield str(winreg.QueryValueEx(key, "DriverVersion")[0])
    else:
        yield f"{platform.system()} {platform.release()}"  # an amdgpu that came with the kernel has no other version
        for module in ("amdgpu", "nvidia"):
            with suppress(OSError):
                yield f"{module} {Path('/sys/module', module, 'version').read_text().strip()}"


def _triton() -> str:
    if triton_fault():
        return "no usable Triton"
    return _installed(*_TRITON_BUILDS) or f"triton {sys.modules['triton'].__version__}"


def _installed(*distributions: str) -> str:
    found = []
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def _source_hash() -> str:
    """The kernels, their cases, and what judges them."""
    digest = hashlib.sha256()
    patterns = (
        "kernels/**/*.py",
        "formats/*.py",
        "ops/**/*.py",
        "dispatch/**/*.py",
        "selftest/judge.py",
        "selftest/timing.py",
    )
    for path in sorted(path for pattern in patterns for path in ROOT.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
