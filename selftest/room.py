"""Whether the GPU has memory to spare for the self-test's child."""

import psutil
import torch

from ..kernels.gpu import Gpu

MEMORY = 2 * 2**30  # of the GPU's, with the child's own context
TOO_FULL = f"less than {MEMORY // 2**30} GiB of GPU memory is free"


def free_memory(gpu: Gpu, wanted: float = MEMORY) -> float:
    """Bytes. Torch's cache is given back only if that makes the difference."""
    if gpu.device.type != "cuda":
        return torch.inf
    if gpu.integrated:  # its carve-out may be 512 MiB, and the driver takes the rest from the system's RAM
        return max(torch.cuda.mem_get_info(gpu.device)[0], psutil.virtual_memory().available - MEMORY)
    free = torch.cuda.mem_get_info(gpu.device)[0]
    if free < wanted <= free + torch.cuda.memory_reserved(gpu.device) - torch.cuda.memory_allocated(gpu.device):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(gpu.device)[0]
    return free


def has_room(gpu: Gpu, promised: float = 0) -> bool:
    """`promised` is what the host still counts on."""
    return free_memory(gpu, MEMORY + promised) >= MEMORY + promised


def is_mostly_anothers(gpu: Gpu, held: float) -> bool:
    """A game or a language model that is waiting for its user may want the rest at any moment.

    `held` is what this program has outside torch's allocator.
    """
    if gpu.device.type != "cuda" or gpu.integrated:
        return False
    free, total = torch.cuda.mem_get_info(gpu.device)
    return bool(total - free - held - torch.cuda.memory_reserved(gpu.device) > total / 2)
