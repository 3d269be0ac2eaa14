"""Counting what Triton has compiled for us."""

import sys


def compiled_kernels() -> int:
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("comfyui_amd_kernels.kernels."))
    kernels = {id(value): value for module in modules for value in vars(module).values()}
    return sum(len(cache[0]) for kernel in kernels.values() for cache in getattr(kernel, "device_caches", {}).values())
