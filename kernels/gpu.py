"""The device that a kernel is planned for."""

import os
from dataclasses import dataclass, field
from functools import cache

import torch

from .tuning import INTEGRATED, LISTED, Tuning, tuning_for

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def triton_version() -> tuple[int, ...]:
    """Major and minor. This imports Triton, and so raises whatever a broken install does."""
    import triton.language

    return tuple(map(int, triton.__version__.split(".")[:2]))


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    arch: str  # "gfx1151", "sm_90" or "interpreter"
    tuning: Tuning = field(hash=False)  # it is slow to hash, and follows from the rest
    integrated: bool = False  # it shares the system's RAM, and may report only its own carve-out

    @classmethod
    def named(cls, device: torch.device, arch: str, integrated: bool = False) -> "Gpu":
        arch = arch.partition(":")[0]  # ROCm appends features, as in "gfx1151:xnack-"
        return cls(device, arch, tuning_for(arch), integrated or arch in INTEGRATED)

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def listed(self) -> bool:
        """Whether our kernels are known to compile for it. For any other card, Triton may abort the process."""
        return not self.amd or self.arch in LISTED


def is_zluda(name: str) -> bool:
    """ZLUDA passes an AMD card off as NVIDIA's. Nothing but its name says so, and nothing says which card it is."""
    return "ZLUDA" in name


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None where our kernels cannot run."""
    if INTERPRETED:
        return Gpu.named(device, "interpreter") if device.type in ("cpu", "cuda") else None
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    if is_zluda(card.name):
        return None
    arch = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Gpu.named(device, arch, bool(card.is_integrated))
