"""The preflight on a card that is not there. Run as a script: rocm_stand_in.py ARCH [CONDITION...]

Triton's choice of driver, its C compiler and its kernel compiler are the real ones. Only HIP's runtime is played here.
It prints the trouble as JSON on its last line, or null.
"""

import ctypes
import json
import os
import runpy
import shutil
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import safetensors._safetensors_rust
import torch
from triton.backends.amd import driver as amd
from triton.backends.nvidia import driver as nvidia
from triton.runtime import build

runpy.run_path(str(Path(__file__).resolve().parents[2] / "__init__.py"))["load_package"]()

from comfyui_amd_kernels.kernels.gpu import Gpu  # noqa: E402
from comfyui_amd_kernels.selftest import toolchain  # noqa: E402

arch, *conditions = sys.argv[1:]
load_module = build._load_module_from_path


def load_helper(name, path):
    with suppress(RuntimeError):  # it loads, and then finds no HIP in the library that it was given
        load_module(name, path)
    properties = {"arch": arch, "warpSize": 32, "max_shared_mem": 65536}
    loaded = (None, 1, 0, 0, 1024)
    return mock.Mock(get_device_properties=lambda device: properties, load_binary=lambda *args: loaded)


def launch(self, *arguments):
    x, out = ((ctypes.c_int32 * arguments[-1]).from_address(address) for address in arguments[-3:-1])
    out[:] = [2 * value for value in x]


def play_a_card():
    library = Path("amdhip64.dll" if os.name == "nt" else "libamdhip64.so").resolve()
    shutil.copy(safetensors._safetensors_rust.__file__, library)  # any that loads
    os.environ["TRITON_LIBHIP_PATH"] = str(library)
    torch.version.hip = "7.2"
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: None  # as the CPU has no index
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    build._load_module_from_path, amd.HIPLauncher.__call__ = load_helper, launch
    if "NVIDIA beside" in conditions:
        nvidia.CudaDriver.is_active = staticmethod(lambda: True)
    if "no Python.h" in conditions:
        sysconfig.get_config_vars()["installed_base"] = os.getcwd()
    if "no HIP headers" in conditions:  # as in triton-windows 3.5 and 3.6
        amd.include_dirs.clear()
        sys.path.append(os.getcwd())


def attempt():
    """As the self-test does it, with what the compilers print."""
    with tempfile.TemporaryFile("a+b") as printed:
        streams = {number: os.dup(number) for number in (1, 2)}
        for number in streams:
            os.dup2(printed.fileno(), number)
        try:
            if "unsupplied" not in conditions:
                toolchain.supply()
            return toolchain.preflight(Gpu.named(torch.device("cpu"), arch))
        except Exception as error:
            sys.stdout.flush()
            printed.seek(0)
            text = f"{type(error).__name__}: {error}\n{printed.read().decode(errors='replace')}"
        finally:
            for number, stream in streams.items():
                os.dup2(stream, number)
    print(text)
    return toolchain.diagnose(text)


play_a_card()
print(json.dumps(attempt()))
