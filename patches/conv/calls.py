"""One convolution's way to the decision, whether a layer or a function was called.

A result is laid out as torch would lay it out, unless the caller is known to take channels last.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from itertools import pairwise

import comfy.model_management
import torch
from torch import Tensor

from ...dispatch.candidates import Runner
from ...dispatch.decide import decision_for
from ...dispatch.scope import current_scope
from ...kernels.conv.problems import Conv
from ...kernels.gpu import Gpu, gpu_of
from ...ops.conv import CONV, DEPTHWISE_CONV, eager_conv, is_patch_embedding, torch_convolutions
from ...ops.op import Call, Op

# True inside a model whose every layer is known to take any layout.
any_layout: ContextVar[bool] = ContextVar("amd_kernels_any_layout", default=False)


def channels_last_after(x: Tensor) -> bool:
    if any_layout.get():
        return True
    last = x.ndim > 3 and x.stride(1) == 1 and not x.is_contiguous()
    return last and all(a >= b for a, b in pairwise(x.stride()[2:]))


@cache
def miopen_is_on(gpu: Gpu | None) -> bool:
    """As ComfyUI decides it, whatever another pack has done to torch's flag since."""
    older = getattr(comfy.model_management, "AMD_RDNA2_AND_OLDER_ARCH", ())
    by_default = gpu is not None and any(name in gpu.arch for name in older)
    return by_default or os.environ.get("COMFYUI_ENABLE_MIOPEN") == "1"


def op_for(groups: int, channels: int) -> Op:
    return DEPTHWISE_CONV if 1 < groups == channels else CONV


def _runner(call: Call) -> Runner | None:
    """None leaves the call to the caller's own code."""
    scope, embeds = current_scope(), is_patch_embedding(Conv(**call))
    # Such a layer is one GEMM, so waiting for a self-test would gain nothing.
    if not embeds or scope.setting.kernel_for(CONV.family) == "triton":
        call["miopen"] = miopen_is_on(gpu_of(call["x"].device))
        decision = decision_for(op_for(call["groups"], call["x"].shape[1]), call)
        return decision.run if embeds or decision.implementation != "eager" else None
    scope.served.setdefault(("patch embedding", "eager"), "one GEMM, since torch's convolution can crash on it")
    return eager_conv


def serve(x: Tensor, call: Call | str, stock: Callable[[], Tensor]) -> Tensor:
    """`call` holds the op's arguments, or says why we have none. `stock` computes the same through torch."""
    if comfy.model_management.in_training or torch.is_autocast_enabled(x.device.type):
        call = "training or autocast is on"
    if isinstance(call, str):
        current_scope().served.setdefault((CONV.name, "eager"), call)
    elif runner := _runner(call := call | {"channels_last": channels_last_after(x)}):
        return runner(**call)
    with torch_convolutions(miopen_is_on(gpu_of(x.device))):
        return stock()
