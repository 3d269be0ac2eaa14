"""`comfy.ops.linear_input_act`: an activation, a linear and on newer ComfyUI a residual, in blocks that are not fused.

Stock folds the activation into an int8 layer's quantizer, and leaves the other formats to several passes of torch's.
"""

from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ..dispatch.backend import takes
from ..dispatch.scope import current_scope
from ..fusion.kind import is_altered
from ..fusion.linear import add_gated, gemm_is_ours, project
from ..fusion.steps import Input, Steps, raw, rms
from ..kernels.plan import Declined
from ..kernels.problems import Rows
from ..kernels.tuning import SMALL_ROWS
from ..ops.shared import activated
from .borrow import is_dense, is_emulated, is_plain_linear
from .context import no_fallback
from .origin import is_stock
from .undo import Patches
from .weights import stored_weight


def _is_wanted(x: Any) -> bool:
    """With a few rows, as in text generation, a launch of ours takes longer than the passes that it saves."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or comfy.model_management.in_training:
        return False
    if type(x) is not Tensor or not takes({"x": x}) or torch.is_autocast_enabled(x.device.type):
        return False
    return current_scope().setting.kernel_for("fusion") != "eager" and x.shape[:-1].numel() > SMALL_ROWS


def _is_left_to_stock(linear: Any, x: Tensor) -> bool:
    """Where stock may skip the layer's own code, or has a kernel that does all of it and that ours has not beaten."""
    if not isinstance(linear, nn.Module) or is_altered(linear):
        return True
    if not isinstance(linear.weight, QuantizedTensor):
        fast = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
        return fast and x.dtype == torch.float16 and is_dense(linear)
    if not is_plain_linear(linear) or (weight := stored_weight(linear.weight)) is None:
        return True
    return bool(weight.format.int8_linear) and (is_emulated(linear) or not gemm_is_ours(weight, Input(x)))


def _steps(x: Tensor, name: str | None, weight: Any, eps: float) -> Steps:
    if not is_stock(comfy.ops.INPUT_ACT_EAGER.get(name, abs)):
        raise Declined(f"another pack has replaced {name}")
    if name == "rms_norm" and isinstance(weight, nn.Module):
        return {"x": x, **rms(weight, x)}
    rows = activated(x, name, None if weight is None else raw(weight, x), eps, 0, 0)
    fields = zip(Rows._fields, rows, Rows(x), strict=True)
    return {field: value for field, value, default in fields if isinstance(value, Tensor) or value != default}


def _fused(
    linear: Any,
    x: Tensor,
    input_act: str | None,
    act_weight: Any = None,
    act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor | None:
    if not _is_wanted(x) or _is_left_to_stock(linear, x):
        return None
    rows = Input(**_steps(x, input_act, act_weight, act_eps))
    if residual is None:
        return project(linear, rows)
    if residual_scale is None:
        raise Declined("a residual without its scale")
    alike = residual.dtype == residual_scale.dtype == x.dtype and residual.shape[:-1] == x.shape[:-1]
    if alike and is_plain_linear(linear):  # stock would call another pack's layer again, if our last step declined
        return add_gated(linear, rows, residual, residual_scale)
    y = project(linear, rows)
    with no_fallback():
        return torch.addcmul(residual, y, residual_scale)


def _linear_input_act(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    result = None
    try:
        result = _fused(*args, **kwargs) if is_stock(original) else None
    except (Declined, TypeError, ValueError, AttributeError) as error:  # stock has its own errors for a bad call
        if no_fallback.raised(error):
            raise
        current_scope().served.setdefault(("linear_input_act", "stock"), str(error))
    if result is None:
        return original(*args, **kwargs)
    current_scope().served.setdefault(("linear_input_act", "fused"), "its layer is known")
    return result


def install(patches: Patches) -> None:
    if hasattr(comfy.ops, "linear_input_act"):  # ComfyUI 0.28 lacks it
        patches.wrap(comfy.ops, "linear_input_act", _linear_input_act)
