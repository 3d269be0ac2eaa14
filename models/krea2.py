"""Krea2's block. Its norms store their gains centred on zero."""

from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.conds
import comfy.model_base
import comfy.model_management
import torch
from comfy.ldm.krea2 import model
from torch import Tensor

from ..dispatch.scope import current_scope
from ..fusion.guard import Fusion
from ..fusion.linear import add_gated, project, swiglu
from ..fusion.proof import Probe
from ..fusion.steps import Heads, Input, eps_of, raw
from ..internals.of_torch import VERSIONS, version_of
from ..kernels.gpu import gpu_of
from ..patches.attention import attend
from ..patches.runs import run_state
from ..patches.undo import Patches
from . import Model


def _normed(norm: Any, x: Tensor, scale: Tensor, shift: Tensor, split: int) -> Input:
    gain = raw(norm.scale, x)
    return Input(x, norm="rms", eps=norm.eps, gain=gain, gain_base=1.0, scale=scale, shift=shift, split=split)


def _attention(attn: Any, x: Tensor, rows: Input, freqs: Tensor, mask: Any, options: dict[str, Any]) -> Input:
    norms = (attn.qknorm.qnorm, attn.qknorm.knorm)
    heads = Heads(x, x.shape[1], attn.heads, attn.kvheads, attn.headdim, freqs)
    gains, eps = [raw(norm.scale, x) for norm in norms], eps_of(x, *norms)
    heads.fill([project(linear, rows) for linear in (attn.wq, attn.wk, attn.wv)], gains, eps, gain_base=1.0)
    mixed = attend(model.optimized_attention_masked, heads.qkv, options, attn, mask)
    return Input(project(attn.gate, rows), activation="sigmoid", other=mixed)


def _block(
    block: Any,
    x: Tensor,
    vec: Tensor,
    freqs: Tensor,
    mask: Tensor | None = None,
    *,
    timestep_zero_index: int | None = None,
    transformer_options: dict[str, Any] | None = None,
) -> Tensor:
    options = transformer_options or {}
    modulations, split = block.mod(vec), timestep_zero_index or 0
    if timestep_zero_index is not None:
        # The second half of the batch modulates the style reference, whose tokens come last.
        modulations = [vectors.view(2, len(x), -1).transpose(0, 1) for vectors in modulations]
    scale1, shift1, gate1, scale2, shift2, gate2 = modulations

    mixed = _attention(block.attn, x, _normed(block.prenorm, x, scale1, shift1, split), freqs, mask, options)
    x = add_gated(block.attn.wo, mixed, x, gate1, split)
    del mixed
    hidden = swiglu(block.mlp.gate, block.mlp.up, _normed(block.postnorm, x, scale2, shift2, split))
    return add_gated(block.mlp.down, hidden, x, gate2, split)


def _probe(probe: Probe, x: Tensor, vec: Tensor, freqs: Tensor, mask: Any, timestep_zero_index: Any, **_: Any) -> None:
    styled = timestep_zero_index is not None
    probe.call(
        x=probe.stream(2, 5, x.shape[-1]), vec=probe.normal(4 if styled else 2, *vec.shape[1:]) / 2,
        freqs=probe.rotations(freqs, 5), mask=probe.mask(mask, 5, 5), **{"timestep_zero_index": 3} if styled else {},
    )  # fmt: skip


class _Upload(NamedTuple):
    key: list[Any]
    parts: list[Tensor]  # held, so that the addresses in the key stay theirs
    tensor: Tensor
    version: int


class _Prompt(comfy.conds.CONDRegular):
    """Krea2's prompt takes 120 KB a token, which stock copies on the CPU and then uploads, in every step.

    The run keeps the latest upload, and only that: it is the tensor that stock holds throughout a step.
    """

    def __init__(self, cond: Tensor, place: Any = None, state: Any = None) -> None:
        """`place` is a device and a dtype, and `state` is the run's."""
        self.cond, self._place, self._state = cond, place, state

    def __deepcopy__(self, memo: Any) -> Any:
        return comfy.conds.CONDRegular(self.cond.clone())

    def _copy_with(self, cond: Tensor) -> "_Prompt":
        return _Prompt(cond, self._place, self._state)

    def process_cond(self, batch_size: int, **kwargs: Any) -> Any:
        if len(self.cond) == 1:  # a view, so that the next step finds the same memory
            return self._copy_with(self.cond.expand(batch_size, -1, -1))
        return super().process_cond(batch_size, **kwargs)

    def concat(self, others: list[Any]) -> Tensor:
        parts = [self.cond, *(other.cond for other in others)]
        state = run_state()
        if state is None or state is not self._state:  # another GPU's thread, or a later run
            return torch.cat(parts)
        key = [(part.data_ptr(), part.shape, part.stride()) for part in parts]
        kept = state.pop("prompt", None)
        # Stock makes a new copy for each step, so another pack may feel free to write to it.
        if kept is None or kept.key != key or version_of(kept.tensor) != kept.version:
            del kept
            with torch.inference_mode(False):  # or it would not count its versions
                tensor = comfy.model_management.cast_to_device(torch.cat(parts), *self._place)
            kept = _Upload(key, parts, tensor, version_of(tensor))
        state["prompt"] = kept
        return kept.tensor


def _conditions(original: Callable[..., Any], base: Any, **kwargs: Any) -> Any:
    conditions, device, state = original(base, **kwargs), kwargs.get("device"), run_state()
    prompt, setting = conditions.get("c_crossattn"), current_scope().setting
    fusing = setting.enabled and setting.kernel_for("fusion") != "eager"
    known = type(prompt) is comfy.conds.CONDRegular and type(prompt.cond) is Tensor and prompt.cond.ndim == 3
    if fusing and known and state is not None and isinstance(device, torch.device) and gpu_of(device):
        conditions["c_crossattn"] = _Prompt(prompt.cond, (device, base.get_dtype_inference()), state)
    return conditions


def _install(patches: Patches, guards: Any) -> None:
    if not VERSIONS.misfit:
        patches.wrap(comfy.model_base.Krea2, "extra_conds", _conditions)


_OPS = ("fused_rows", "fused_rope", "attention")
BLOCK = Fusion("krea2_block", "comfy.ldm.krea2.model:SingleStreamBlock", _block, _probe, _OPS)
MODEL = Model("Krea2", ("comfy.ldm.krea2.model:SingleStreamDiT",), (BLOCK,), _install)
