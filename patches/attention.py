"""Our attention kernel for every diffusion model, through the override that ComfyUI offers for this."""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.modules import attention as host_attention
from torch import Tensor

from ..dispatch.backend import takes
from ..dispatch.decide import decision_for
from ..dispatch.scope import current_scope
from ..dispatch.table import OPS
from ..internals.of_comfyui import APPLY_MODEL, INSIDE_OVERRIDE
from ..internals.of_torch import children_of, is_compiled, submodules
from ..ops.peers import TIMED_ATTENTION
from .context import no_fallback
from .origin import is_stock
from .runs import run_state
from .undo import Patches

OVERRIDE = "optimized_attention_override"

_HARMLESS = {"transformer_options", INSIDE_OVERRIDE, "enable_gqa", "low_precision_attention"}


def _sdpa_is_torchs() -> bool:
    own = type(torch.nn.functional.scaled_dot_product_attention) is BuiltinFunctionType
    return own and is_stock(comfy.ops.scaled_dot_product_attention)


def _may_replace(host: Callable[..., Any]) -> bool:
    setting = current_scope().setting
    kernel = setting.kernel_for("attention")
    if not setting.enabled or kernel == "eager" or not is_stock(host):
        return False
    return kernel == "triton" or (host.__name__ in TIMED_ATTENTION and _sdpa_is_torchs())


def _ours(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor | None:
    """None where the host's should run."""
    op, call = OPS["attention"], {"q": q, "k": k, "v": v, "scale": scale}
    if q.dtype not in (torch.float16, torch.bfloat16) or not takes(call):
        return None
    try:
        decision = decision_for(op, call)
    except ValueError:  # SDPA broadcasts more than we do, and has its own errors for the rest
        return None
    return decision.run(**call) if decision.implementation in op.plans else None


def by_head(x: Tensor, channels: int) -> Tensor:
    """[batch, tokens, width] as [batch, heads, tokens, channels], in one call where the usual way takes two."""
    (batch, tokens, width), (outer, inner, last) = x.shape, x.stride()
    return x.as_strided((batch, width // channels, tokens, channels), (outer, channels * last, inner, last))


def _by_token(out: Tensor) -> Tensor:
    """The reverse, for our kernel's result, which lies token by token."""
    batch, heads, tokens, channels = out.shape
    return out.as_strided((batch, tokens, heads * channels), (tokens * heads * channels, heads * channels, 1))


def _plain_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,  # our scores are always fp32
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *more: Any,
    scale: float | None = None,
    **options: Any,
) -> Tensor | None:
    if mask is not None or more or any(v is not None for name, v in options.items() if name not in _HARMLESS):
        current_scope().served.setdefault(("attention", "eager"), "a mask or an option that our kernel lacks")
        return None
    if not skip_reshape:
        channels = q.shape[-1] // heads
        if any(x.ndim != 3 or x.shape[-1] % channels for x in (q, k, v)):
            return None
        q, k, v = by_head(q, channels), by_head(k, channels), by_head(v, channels)
    out = _ours(q, k, v, scale)
    return out if out is None or skip_output_reshape else _by_token(out)


def override(host: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and _may_replace(host) and (out := _plain_call(*args, **kwargs)) is not None:
        return out
    return host(*args, **kwargs)


def has_foreign_override(options: dict[str, Any]) -> bool:
    return options.get(OVERRIDE, override) is not override


def attend_as_stock(host: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a fused block that makes the stock block's very call, with a result of [batch, tokens, width]."""
    if current_scope().withheld is None:
        with no_fallback():
            return host(q, k, v, *args, **kwargs)
    if _may_replace(host):
        _plain_call(q, k, v, *args, **kwargs)
    return q.new_empty(q.shape if q.ndim == 3 else (len(q), q.shape[2], q.shape[1] * q.shape[3]))


def attend(
    host: Callable[..., Any], qkv: list[Tensor], options: dict[str, Any], owner: Any, mask: Tensor | None = None
) -> Tensor:
    """For a fused block: [batch, heads, tokens, channels] to [batch, tokens, width].

    k and v are repeated only for a kernel that cannot share them, and `qkv` is emptied so that the originals are then
    freed. On newer ComfyUI, the module that is their `owner` may name a kernel.
    """
    q, k, v = qkv
    qkv.clear()
    ours = mask is None and options.get(OVERRIDE) is override and _may_replace(host)
    if ours and (out := _ours(q, k, v)) is not None:
        return _by_token(out)
    if current_scope().withheld is not None:
        return q.new_empty(len(q), q.shape[2], q.shape[1] * q.shape[3])
    preferred = children_of(owner).get("comfy_attention")
    extra: dict[str, Any] = {}
    if k.shape[1] != q.shape[1]:
        chosen = has_foreign_override(options) or getattr(preferred, "function", None)
        sdpa = host is host_attention.attention_pytorch and not chosen
        # Where flash cannot share them, SDPA would drop to its math fallback.
        if (
            sdpa
            and _sdpa_is_torchs()
            and torch.backends.cuda.can_use_flash_attention(
                torch.backends.cuda.SDPAParams(q, k, v, mask, 0.0, False, True)
            )
        ):
            extra["enable_gqa"] = True
        else:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    heads = q.shape[1]
    if preferred is not None:
        extra["preferred_attention"] = preferred
        q, k, v = map(host_attention.AttentionTensorContainer, (q, k, v))
    with no_fallback():
        return host(q, k, v, heads, mask=mask, skip_reshape=True, transformer_options=options, **extra)


def _names_its_own_kernel(model: Any) -> bool:
    """On newer ComfyUI a checkpoint can, and any override would displace that choice."""
    state, key = run_state(), f"attention of {id(model)}"
    state = {} if state is None else state
    if key not in state:
        state[key] = [module for module in submodules(model) if type(module).__name__ == "ComfyAttention"]
    return any(choice.function for choice in state[key])


def _why_not_ours(model: Any, options: Any) -> str | None:
    if is_compiled(model.diffusion_model):
        return "the model runs under torch.compile"
    if not isinstance(options, dict):
        return "the model is called without transformer options"
    if not _may_replace(host_attention.optimized_attention):
        return "you or another pack chose another kernel"
    if has_foreign_override(options):
        return "another pack's attention override"
    if _names_its_own_kernel(model):
        return "the checkpoint names its own kernel"
    return "the model is training" if comfy.model_management.in_training else None


def _apply_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    scope = None if torch.compiler.is_compiling() else current_scope()
    if scope and scope.setting.enabled and scope.setting.kernel_for("attention") != "eager":
        if reason := _why_not_ours(model, args[5] if len(args) > 5 else None):
            scope.served.setdefault(("attention", "eager"), reason)
        else:
            args = (*args[:5], args[5] | {OVERRIDE: override}, *args[6:])
    return original(model, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(comfy.model_base.BaseModel, APPLY_MODEL, _apply_model)
