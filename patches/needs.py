"""Which ops a model will call, and in which dtypes, told before it is loaded.

A wrong guess costs only time: an op that was left out is tested on its first use, or before the next load.
"""

import sys
from collections.abc import Iterable
from functools import cache
from types import FunctionType
from typing import Any

import comfy.model_base
import comfy.model_management
import torch
from torch import nn

from .. import models
from ..dispatch.scope import Setting
from ..dispatch.table import OPS
from ..formats.int8 import INT8, TILED_INT8
from ..internals.of_comfyui import reorders_weights
from ..kernels.gpu import Gpu
from ..kernels.problems import FLOATS
from ..selftest.needs import ops_named
from ..selftest.task import Task
from .bytecode import names_in
from .conv.layers import ops_of
from .layer_ops import linear_ops, merge_ops

_VAE_OPS = ("conv", "image_norm", "vae_attention")
_ENCODER_OPS = ("fp8_linear", "bf16_weight_linear", "fp16_weight_linear")
_USUAL_OPS = (
    "attention", "apply_rope", "fused_rows", "fused_rope", "int8_linear", "fused_int8_product", "fp8_linear",
    "fused_rope_", "apply_rope1", "rms_rope", "adaln", "rms_adaln", "quantize_per_tensor_fp8",
)  # fmt: skip
_USUAL_MERGES = (
    "dequantize_per_tensor_fp8", "stochastic_rounding_fp8", "dequantize_int8_convrot_weight_dtype",
    "quantize_int8_convrot_weight",
)  # fmt: skip
_WHEN_TILED = {INT8.int8_linear: TILED_INT8.int8_linear, INT8.fused_gemm: TILED_INT8.fused_gemm}


def _tasks(gpu: Gpu, names: Iterable[str], dtype: torch.dtype | None, setting: Setting) -> list[Task]:
    if dtype is None or dtype not in FLOATS:
        return []
    ops = (op for op in ops_named(names) if setting.kernel_for(op.family) == "auto")
    return [Task(op, dtype) for op in ops]


@cache
def _ops_named_by(kind: type) -> frozenset[str]:
    """The rope, norm and row ops that a class's methods mention, or the functions of ComfyUI's that those mention."""
    found: set[str] = set()
    seen: set[FunctionType] = set()
    pending = [member for base in kind.__mro__ for member in vars(base).values()]
    while pending:
        member = pending.pop()
        function = getattr(member, "__wrapped__", member)
        if type(function) is not FunctionType or function in seen or function.__module__ not in sys.modules:
            continue
        seen.add(function)
        if not function.__module__.startswith("torch"):
            names = names_in(function.__code__)
            found |= names
            pending += map(function.__globals__.get, names)
    named = (name for name in found & OPS.keys() if OPS[name].family in ("rope", "adaln"))
    return frozenset((*named, *["fused_rows"] * ("linear_input_act" in found)))


def _has_tiled_int8(patcher: Any, gpu: Gpu, dtype: torch.dtype | None) -> bool:
    return gpu.arch.startswith("gfx12") and dtype == torch.bfloat16 and patcher.is_dynamic() and reorders_weights()


def tasks_of(patcher: Any, gpu: Gpu, setting: Setting) -> list[Task]:
    """For what ComfyUI is about to load: a diffusion model, a text encoder or a VAE."""
    network = patcher.model
    layers = dict(network.named_modules())
    convolutions = [layer for layer in layers.values() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    fused = models.ops_for(network) if setting.kernel_for("fusion") != "eager" else set()
    if getattr(patcher, "is_clip", False):
        names, dtype, fused = {"attention"}, torch.float32, set()
    elif isinstance(network, comfy.model_base.BaseModel):
        names, dtype = {"attention", *fused}, network.get_dtype_inference()
        names.update(*map(_ops_named_by, set(map(type, layers.values()))), ops_of(convolutions))
    elif convolutions and hasattr(convolutions[0], "comfy_cast_weights"):
        names, dtype = ops_of(convolutions) | fused, convolutions[0].weight.dtype
    else:
        return []
    names.update(*(linear_ops(layer, dtype, bool(fused) or "fused_rows" in names) for layer in layers.values()))
    if _has_tiled_int8(patcher, gpu, dtype):
        names |= {tiled for plain, tiled in _WHEN_TILED.items() if plain in names}
    patched = (layers.get(key.rpartition(".")[0]) for key in patcher.patches if isinstance(key, str))
    merges = set().union(*map(merge_ops, patched))
    # The older loader merges in a dtype of its own while it loads. Layers that are not resident merge as they run.
    merge_dtype = None if patcher.is_dynamic() else comfy.model_management.lora_compute_dtype(gpu.device)
    return _tasks(gpu, names | merges, dtype, setting) + _tasks(gpu, merges, merge_dtype, setting)


def decoder_tasks(gpu: Gpu) -> list[Task]:
    """What nearly every sampling is followed by."""
    dtype = comfy.model_management.vae_dtype(gpu.device, [torch.bfloat16, torch.float16, torch.float32])
    return _tasks(gpu, _VAE_OPS, dtype, Setting())


def usual_tasks(gpu: Gpu) -> list[Task]:
    """What most workflows need, the most common first."""
    host, auto = comfy.model_management, Setting()
    dtype = host.unet_dtype(gpu.device, supported_dtypes=[torch.bfloat16, torch.float16, torch.float32])
    return [
        *decoder_tasks(gpu),
        *_tasks(gpu, (*_USUAL_OPS, *_USUAL_MERGES), dtype, auto),
        *_tasks(gpu, (*_ENCODER_OPS, "attention"), torch.float32, auto),
        *_tasks(gpu, _USUAL_MERGES, host.lora_compute_dtype(gpu.device), auto),
    ]
