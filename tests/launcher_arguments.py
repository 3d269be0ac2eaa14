"""A script that fails unless a `Launch` gives Triton's launcher what Triton's own call of the binary gives it."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "__init__.py"))["load_package"]()

import torch
import triton

from comfyui_amd_kernels.cli.compile_worker import stand_in
from comfyui_amd_kernels.kernels.problems import Rows
from comfyui_amd_kernels.kernels.rows import RowsPlan

calls, gpu = [], stand_in("gfx1151")
triton.runtime.driver.active.launcher_cls = lambda *_: lambda *arguments: calls.append(arguments)
torch.cuda.current_device = lambda: None  # as the stand-in's device has no index

x, codes, scales = torch.zeros(3, 64), torch.zeros(3, 64, dtype=torch.int8), torch.zeros(3, 1)
tensors = (x, *[None] * 5, codes, scales)
(launch,) = RowsPlan(gpu, Rows(x, levels=127)).launches
launch.compile()
launch(*tensors)
((grid, rest),) = launch._parts
launch.compiled[grid](*tensors, *rest)

ours, tritons = calls
hooks = slice(6, 9)
assert ours[hooks] == (None,) * 3 and ours[: hooks.start] == tritons[: hooks.start]
assert ours[hooks.stop :] == tuple(t.data_ptr() if torch.is_tensor(t) else t for t in tritons[hooks.stop :])
