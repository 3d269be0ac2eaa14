"""Our attention kernel inside ComfyUI's attention functions, and so for every model, text encoder and vision tower.

Models import those functions by name, and many pass no `transformer_options`, which an override needs. But each is a
wrapper that looks for an override or a checkpoint's own kernel, and then calls the function that it encloses. We stand
in for that inner function, so every choice made before it still holds.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.modules import attention as host_attention
from torch import Tensor

from ..dispatch.candidates import is_plain
from ..dispatch.decide import decision_for
from ..dispatch.scope import current_scope
from ..internals.fit import Misfit
from ..internals.of_comfyui import APPLY_MODEL, INSIDE_OVERRIDE
from ..internals.of_torch import children_of, is_compiled, submodules
from ..kernels.attention.problems import WIDEST_HEAD
from ..kernels.gpu import gpu_of
from ..ops.attention import op_for
from ..ops.peers import SDPA, TIMED_ATTENTION
from .bytecode import global_paths, strings_in
from .context import holding, no_fallback
from .origin import is_stock
from .runs import run_state
from .undo import Patches

OVERRIDE = "optimized_attention_override"

_HARMLESS = {"transformer_options", INSIDE_OVERRIDE, "low_precision_attention"}
_UNKNOWN = "an option or a shape that our kernel lacks"

# While ComfyUI's function runs a call that we have passed over, its SDPA is not ours either.
_passed_over: ContextVar[bool] = ContextVar("amd_kernels_attention_passed_over", default=False)


def _pass_over(reason: str) -> Tensor | None:
    """Always None, for a caller to return in place of a result."""
    current_scope().served.setdefault(("attention", "eager"), reason)
    return None


def _is_wanted() -> bool:
    setting = current_scope().setting
    return setting.enabled and setting.kernel_for("attention") != "eager"


def _sdpa_is_torchs() -> bool:
    own = type(torch.nn.functional.scaled_dot_product_attention) is BuiltinFunctionType
    return own and is_stock(comfy.ops.scaled_dot_product_attention)


@cache
def _helpers(host: Callable[..., Any]) -> list[tuple[dict[str, Any], str]]:
    """Where each function is found that an attention function calls by its bare name, and so on down."""
    functions, places = [host], []
    for function in functions:
        for name in {name for name, *_ in global_paths(function.__code__)}:
            if callable(value := function.__globals__.get(name)):
                places.append((function.__globals__, name))
                if type(value) is FunctionType and value.__module__.startswith("comfy.ldm.") and value not in functions:
                    functions.append(value)
    return places


def has_foreign_override(options: dict[str, Any]) -> bool:
    return options.get(OVERRIDE) is not None


def _is_steered(wrapper: Callable[..., Any], options: dict[str, Any]) -> bool:
    """Whether it reads one of these options before it calls its function, as for seamless tiling."""
    return type(wrapper) is not FunctionType or any(map(options.get, strings_in(wrapper.__code__)))


def _why_not_ours(host: Callable[..., Any], options: Any, name: str = "") -> str | None:
    """`name` is that of the attention function that the host stands for, if not its own."""
    if options and has_foreign_override(options):
        return "another pack's attention override"
    forced = current_scope().setting.kernel_for("attention") == "triton"
    is_own = type(host) is FunctionType and is_stock(host)
    if not (is_own and (forced or ((name or host.__name__) in TIMED_ATTENTION and _sdpa_is_torchs()))):
        return "you or another pack chose another kernel"
    if not all(is_stock(names.get(name)) for names, name in _helpers(getattr(host, "__wrapped__", host))):
        return "another pack has replaced a part of ComfyUI's attention"
    return "the model is training" if comfy.model_management.in_training else None


def _may_replace(host: Callable[..., Any], options: Any, name: str = "") -> bool:
    if not _is_wanted():
        return False
    if reason := _why_not_ours(host, options, name):
        _pass_over(reason)
    return reason is None


def _ours(q: Tensor, k: Tensor, v: Tensor, scale: Any = None, mask: Any = None, causal: bool = False) -> Tensor | None:
    """As SDPA takes them. None where the host's should run."""
    if gpu_of(q.device) is None:
        return None
    if q.shape[2] == 1:  # the keys grow with each token of a text, and every length would be planned anew
        return _pass_over("one query at a time")
    if q.shape[3] > WIDEST_HEAD or isinstance(scale, Tensor):
        return _pass_over(_UNKNOWN)
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        return _pass_over("autocast is on")
    op, call = op_for(q, mask), {"q": q, "k": k, "v": v, "scale": scale, "mask": mask, "causal": causal}
    try:
        decision = decision_for(op, call)
    except ValueError:  # SDPA broadcasts more than we do, and has its own errors for the rest
        return _pass_over(_UNKNOWN)
    return decision.run(**call) if decision.implementation in op.plans else None


def by_head(x: Tensor, channels: int) -> Tensor:
    """[batch, tokens, width] as [batch, heads, tokens, channels], in one call where the usual way takes two."""
    (batch, tokens, width), (outer, inner, last) = x.shape, x.stride()
    return x.as_strided((batch, width // channels, tokens, channels), (outer, channels * last, inner, last))


def _by_token(out: Tensor) -> Tensor:
    """The reverse, for our kernel's result, which lies token by token."""
    batch, heads, tokens, channels = out.shape
    return out.as_strided((batch, tokens, heads * channels), (tokens * heads * channels, heads * channels, 1))


def _have_axes(axes: int, *tensors: Any) -> bool:
    return all(is_plain(x) and x.ndim == axes for x in tensors)


def _as_function(
    name: str,
    /,
    q: Any = None,
    k: Any = None,
    v: Any = None,
    heads: int = 0,
    mask: Any = None,
    attn_precision: Any = None,  # our scores are always fp32
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *more: Any,
    scale: float | None = None,
    enable_gqa: bool = False,
    **options: Any,
) -> Tensor | None:
    """What ComfyUI's attention function of this name would give."""
    unknown = more or any(value is not None for option, value in options.items() if option not in _HARMLESS)
    if unknown or heads < 1 or not _have_axes(4 if skip_reshape else 3, q, k, v):
        return _pass_over(_UNKNOWN)
    if not skip_reshape:
        channels = q.shape[2] // heads
        if not channels or any(x.shape[2] % channels for x in (q, k, v)):
            return _pass_over(_UNKNOWN)
        q, k, v = by_head(q, channels), by_head(k, channels), by_head(v, channels)
    if q.shape[1] != heads or not (enable_gqa or k.shape[1] == heads):
        return _pass_over(_UNKNOWN)
    if mask is not None:
        if not (is_plain(mask) and 2 <= mask.ndim <= 4):
            return _pass_over(_UNKNOWN)
        if mask.dtype == torch.bool and name in TIMED_ATTENTION and name != SDPA:
            return _pass_over(f"{name} has its own reading of a boolean mask")
        if mask.ndim == 3:  # the first axis is the batch here, and the heads in SDPA
            mask = mask.unsqueeze(1)
    out = _ours(q, k, v, scale, mask)
    return out if out is None or skip_output_reshape else _by_token(out)


def _as_sdpa(
    q: Any = None,
    k: Any = None,
    v: Any = None,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *more: Any,
    scale: float | None = None,
    enable_gqa: bool = False,
    **options: Any,
) -> Tensor | None:
    if more or options or dropout_p or not _have_axes(4, q, k, v) or not (enable_gqa or k.shape[1] == q.shape[1]):
        return _pass_over(_UNKNOWN)
    return _ours(q, k, v, scale, attn_mask, is_causal)


def _function(host: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return host(*args, **kwargs)
    ours = _may_replace(host, kwargs.get("transformer_options"))
    if ours and (out := _as_function(host.__name__, *args, **kwargs)) is not None:
        return out
    with holding(_passed_over, True):
        return host(*args, **kwargs)


def _sdpa(host: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Causal attention has no other way in."""
    ours = not (torch.compiler.is_compiling() or _passed_over.get()) and _may_replace(host, None, SDPA)
    if ours and (out := _as_sdpa(*args, **kwargs)) is not None:
        return out
    return host(*args, **kwargs)


def attend_as_stock(host: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a fused block that makes the stock block's very call, with a result of [batch, tokens, width]."""
    if current_scope().withheld is None:
        with no_fallback():
            return host(q, k, v, *args, **kwargs)
    if _may_replace(host, kwargs.get("transformer_options")):
        _as_function(host.__name__, q, k, v, *args, **kwargs)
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
    heads, preferred = q.shape[1], children_of(owner).get("comfy_attention")
    direct = not (getattr(preferred, "function", None) or _is_steered(host, options))
    if _may_replace(host, options) and direct:
        out = _as_function(host.__name__, q, k, v, heads, mask, skip_reshape=True, enable_gqa=True)
        if out is not None:
            return out
    if current_scope().withheld is not None:
        return q.new_empty(len(q), q.shape[2], heads * q.shape[3])
    extra: dict[str, Any] = {}
    if k.shape[1] != heads:
        sdpa = direct and host is host_attention.attention_pytorch and not has_foreign_override(options)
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
            k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    if preferred is not None:
        extra["preferred_attention"] = preferred
        q, k, v = map(host_attention.AttentionTensorContainer, (q, k, v))
    with no_fallback():
        return host(q, k, v, heads, mask=mask, skip_reshape=True, transformer_options=options, **extra)


def _names_its_own_kernel(model: Any) -> bool:
    """On newer ComfyUI a checkpoint can."""
    state, key = run_state(), f"attention of {id(model)}"
    state = {} if state is None else state
    if key not in state:
        state[key] = [module for module in submodules(model) if type(module).__name__ == "ComfyAttention"]
    return any(choice.function for choice in state[key])


def _apply_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes the reason for a model whose calls may never reach us."""
    if not torch.compiler.is_compiling() and _is_wanted():
        if is_compiled(model.diffusion_model):
            _pass_over("the model runs under torch.compile")
        elif reason := _why_not_ours(host_attention.optimized_attention, args[5] if len(args) > 5 else None):
            _pass_over(reason)
        elif _names_its_own_kernel(model):
            _pass_over("the checkpoint names its own kernel")
    return original(model, *args, **kwargs)


def _stand_inside(patches: Patches, wrapper: Any) -> bool:
    inner = getattr(wrapper, "__wrapped__", None)
    cells = wrapper.__closure__ or () if inner and is_stock(wrapper) else ()
    cell = next((cell for cell in cells if cell.cell_contents is inner), None)
    if cell is None:
        return False
    holder = SimpleNamespace(function=inner)
    patches.wrap(holder, "function", _function)
    cell.cell_contents = patched = holder.function

    @patches.callback
    def undo() -> None:
        if cell.cell_contents is patched:
            cell.cell_contents = inner

    return True


def install(patches: Patches) -> None:
    # The registry still has ComfyUI's own where another pack has replaced a name.
    known = [*vars(host_attention).values(), *host_attention.REGISTERED_ATTENTION_FUNCTIONS.values()]
    wrappers = {each for each in known if callable(each) and getattr(each, "__name__", None) in TIMED_ATTENTION}
    if not [each for each in {*wrappers, host_attention.optimized_attention} if _stand_inside(patches, each)]:
        raise Misfit("this ComfyUI's attention functions are not as we know them")
    patches.wrap(comfy.ops, "scaled_dot_product_attention", _sdpa)
    patches.wrap(comfy.model_base.BaseModel, APPLY_MODEL, _apply_model)
