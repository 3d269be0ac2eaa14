"""The blocks of Wan 2.1 and 2.2. VACE's calls the plain one. HuMo, Animate 2 and the causal model have their own."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..fusion.guard import Fusion
from ..fusion.linear import add_gated, gelu, project, project_normed
from ..fusion.proof import Probe
from ..fusion.steps import Input, attention, by_frame, is_dry_run, layer_normed, rope_
from ..kernels.plan import Declined
from . import Model, where_present

Options = dict[str, Any] | None
_HOST, _CAUSAL, _ANIMATE = (f"comfy.ldm.wan.{file}" for file in ("model", "ar_model", "model_animate2"))


class _Stream:
    """One call of a block, step by step. `x` is the latest result, and the caller's tensor is never written."""

    def __init__(self, block: Any, x: Tensor, e: Tensor, options: Options) -> None:
        self._block, self._options, self.x = block, options or {}, x
        table = comfy.model_management.cast_to(block.modulation, dtype=x.dtype, device=x.device)
        self._e = (table + (e[:, None] if e.ndim < 4 else e)).unbind(2)
        frames, tokens = self._e[0].shape[1], x.shape[1]
        if frames > 1 and frames != tokens and tokens // frames == 1:
            raise Declined("its timesteps do not fit its tokens")
        self._by = by_frame(frames, -(-tokens // frames), x)

    def attend(self, attn: Any, qkv: list[Tensor], host: str = _HOST, **options: Any) -> Tensor:
        """Another pack may have set the function in the `host` file alone."""
        options |= {"heads": attn.num_heads, "transformer_options": self._options}
        return attention(import_module(host).optimized_attention, attn, qkv, **options)

    def qkv(self, freqs: Tensor) -> list[Tensor]:
        attn, (shift, scale) = self._block.self_attn, self._e[:2]
        # The first block's input is transposed. One copy for both uses would be alive at attention's peak.
        rows = layer_normed(self._block.norm1, self.x.contiguous(), scale=scale, shift=shift, **self._by)
        qkv = [project_normed(attn.q, rows, attn.norm_q), *_keys_and_values(attn, rows)]
        rope_(freqs, attn.head_dim, *qkv[:2])
        return qkv

    def add_self(self, mixed: Input) -> None:
        self.x = add_gated(self._block.self_attn.o, mixed, self.x.contiguous(), self._e[2], **self._by)

    def self_attention(self, freqs: Tensor) -> None:
        self.add_self(Input(self.attend(self._block.self_attn, self.qkv(freqs))))

    def query(self, attn: Any, norm: Any) -> Tensor:
        return project_normed(attn.q, layer_normed(norm, self.x), attn.norm_q)

    def add_cross(self, attn: Any, mixed: Input) -> None:
        self.x = add_gated(attn.o, mixed, self.x, out=self.x)

    def cross_attention(self, context: Tensor, image_tokens: int | None) -> None:
        attn = self._block.cross_attn
        q = self.query(attn, self._block.norm3)
        image: dict[str, Any] = {}
        if hasattr(attn, "k_img"):
            rows, context = Input(context[:, :image_tokens]), context[:, image_tokens:]
            of_image = [q, project_normed(attn.k_img, rows, attn.norm_k_img), project(attn.v_img, rows)]
            image["residual"] = self.attend(attn, of_image, low_precision_attention=False)
        qkv = [q, *_keys_and_values(attn, Input(context))]
        del q
        self.add_cross(attn, Input(self.attend(attn, qkv), **image))

    def finish(self) -> Tensor:
        (up, _, down), (shift, scale, gate), x = self._block.ffn, self._e[3:], self.x
        hidden = gelu(up, layer_normed(self._block.norm2, x, scale=scale, shift=shift, **self._by))
        return add_gated(down, hidden, x, gate, out=x, **self._by)


def _keys_and_values(attn: Any, rows: Input) -> tuple[Tensor, Tensor]:
    return project_normed(attn.k, rows, attn.norm_k), project(attn.v, rows)


def _block(
    block: Any,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    context_img_len: int | None = 257,
    *,
    audio: Tensor | None = None,
    transformer_options: Options = None,
) -> Tensor:
    stream = _Stream(block, x, e, transformer_options)
    stream.self_attention(freqs)
    stream.cross_attention(context, context_img_len)
    if audio is not None:
        _listen(stream, block.audio_cross_attn_wrapper, audio)
    return stream.finish()


def _listen(stream: _Stream, wrapper: Any, audio: Tensor) -> None:
    """In HuMo, each frame attends to its own 16 tokens of audio."""
    attn = wrapper.audio_cross_attn
    qkv = [stream.query(attn, wrapper.norm1_audio), *_keys_and_values(attn, Input(audio))]
    frames = audio.shape[:-1].numel() // 16
    qkv = [x.reshape(frames, -1, attn.num_heads, attn.head_dim).transpose(1, 2) for x in qkv]
    mixed = stream.attend(attn, qkv, skip_reshape=True, skip_output_reshape=True)
    stream.add_cross(attn, Input(mixed.transpose(1, 2).reshape(stream.x.shape)))


def _causal_block(
    block: Any,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    context_img_len: int | None = 257,
    *,
    kv_cache: Options = None,
    crossattn_cache: Options = None,
    transformer_options: Options = None,
) -> Tensor:
    stream = _Stream(block, x, e, transformer_options)
    qkv, attn, kept = stream.qkv(freqs), block.cross_attn, {}
    if kv_cache is not None:
        start, end = kv_cache["end"], kv_cache["end"] + x.shape[1]
        for at, name in ((1, "k"), (2, "v")):  # nothing reads past the end, which moves only once all is done
            kv_cache[name][:, start:end] = qkv[at].unflatten(-1, (attn.num_heads, -1))
            qkv[at] = kv_cache[name][:, :end].flatten(2)
    stream.add_self(Input(stream.attend(block.self_attn, qkv, _CAUSAL)))
    if crossattn_cache is not None and crossattn_cache.get("is_init"):
        qkv = [stream.query(attn, block.norm3), crossattn_cache["k"], crossattn_cache["v"]]
        stream.add_cross(attn, Input(stream.attend(attn, qkv, _CAUSAL)))
    else:
        stream.cross_attention(context, context_img_len)
        if crossattn_cache is not None:
            kept = dict(zip(("k", "v", "is_init"), (*_keys_and_values(attn, Input(context)), True), strict=True))
    result = stream.finish()
    if kv_cache is not None and not is_dry_run():
        kv_cache["end"] = end
    if crossattn_cache is not None and not is_dry_run():
        crossattn_cache.update(kept)
    return result


def _after_animation(stream: _Stream, mixed: Input, context: Tensor, image_tokens: int | None) -> Tensor:
    stream.add_self(mixed)
    stream.cross_attention(context, image_tokens)
    return stream.finish()


def _pose_block(
    block: Any,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    context_img_len: int | None = 257,
    *,
    transformer_options: Options = None,
) -> tuple[Tensor, ...]:
    stream, attn = _Stream(block, x, e, transformer_options), block.self_attn
    qkv = stream.qkv(freqs)
    k, v = (each.unflatten(-1, (attn.num_heads, -1)) for each in qkv[1:])
    return _after_animation(stream, Input(stream.attend(attn, qkv, _ANIMATE)), context, context_img_len), k, v


def _animated_block(
    block: Any,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    k_pose: Tensor | None,
    v_pose: Tensor | None,
    f_gen: int,
    hw: int,
    buffers: Any,
    ref_strength: float = 1.0,
    context_img_len: int | None = 257,
    *,
    transformer_options: Options = None,
) -> Tensor:
    """Each frame attends to all the others, and to the pose of the frame before it. `buffers` are scratch space."""
    stream, attn = _Stream(block, x, e, transformer_options), block.self_attn
    qkv, tokens = stream.qkv(freqs), x.shape[1]
    if ref_strength != 1.0:
        qkv[2][:, :hw] *= ref_strength
    if k_pose is None or v_pose is None:
        return _after_animation(stream, Input(stream.attend(attn, qkv, _ANIMATE)), context, context_img_len)
    k, v, mixed = (buffer.flatten(2) for buffer in buffers)
    k[:, :tokens], v[:, :tokens] = qkv[1:]
    for start in range(0, f_gen * hw, hw):
        if start:
            k[:, tokens:], v[:, tokens:] = (pose[:, start - hw : start].flatten(2) for pose in (k_pose, v_pose))
            qkv[1:] = k, v
        mixed[:, start : start + hw] = stream.attend(attn, [qkv[0][:, start : start + hw], *qkv[1:]], _ANIMATE)
    qkv.clear()
    return _after_animation(stream, Input(mixed), context, context_img_len)


def _probe(more: Callable[..., dict[str, Any]] | None, probe: Probe, x: Tensor, **real: Any) -> None:
    """With a timestep for each frame, the last of which may be short, and with one for all."""
    width, e = x.shape[-1], real["e"]
    for tokens, frames in ((6, (2,)), (6, (1,)), (6, ()), *[(5, (2,))] * (more is None)):
        probe.call(
            x=probe.stream(2, tokens, width), e=probe.normal(2, *frames, 6, width, dtype=e.dtype) / 2,
            freqs=probe.rotations(real["freqs"], tokens).transpose(1, 2), context=probe.normal(2, 5, width),
            context_img_len=real["context_img_len"] and 2, **more(probe, bool(frames), **real) if more else {},
        )  # fmt: skip


def _small_audio(probe: Probe, _: bool, audio: Any, **real: Any) -> dict[str, Any]:
    return {"audio": None if audio is None else probe.normal(2, 32, audio.shape[-1])}


def _small_caches(probe: Probe, filled: bool, kv_cache: Any, crossattn_cache: Any, **real: Any) -> dict[str, Any]:
    if kv_cache is not None:
        kv_cache = {"end": 2} | {name: probe.normal(2, 9, *kv_cache[name].shape[2:]) for name in "kv"}
    if crossattn_cache is not None:
        kept = {name: probe.normal(2, 3, real["context"].shape[-1]) for name in "kv" if filled}
        crossattn_cache = {"is_init": filled, **kept}
    return {"kv_cache": kv_cache, "crossattn_cache": crossattn_cache}


def _small_poses(probe: Probe, weak: bool, k_pose: Any, buffers: Any, **real: Any) -> dict[str, Any]:
    small: dict[str, Any] = {"f_gen": 3, "hw": 2, "ref_strength": 0.5 if weak else 1.0, "buffers": None}
    if k_pose is not None:
        small |= {name: probe.normal(2, 4, *k_pose.shape[2:]) for name in ("k_pose", "v_pose")}
        small["buffers"] = [probe.normal(2, n, *real.shape[2:]) for n, real in zip((8, 8, 6), buffers, strict=True)]
    return small


def _fusion(name: str, target: str, fused: Callable[..., Any], more: Any = None, method: str = "forward") -> Fusion:
    ops = "fused_rows", "fused_rope_", "attention"
    return Fusion(name, target, fused, partial(_probe, more), ops, method=method, calls=(torch.nn.LayerNorm,))


_FUSIONS = (
    _fusion("wan_block", f"{_HOST}:WanAttentionBlock", _block),
    _fusion("wan_audio_block", f"{_HOST}:WanAttentionBlockAudio", _block, _small_audio),
    _fusion("wan_causal_block", f"{_CAUSAL}:CausalWanAttentionBlock", _causal_block, _small_caches),
    _fusion("wan_pose_block", f"{_ANIMATE}:WanAnimate2Block", _pose_block, method="forward_pose"),
    _fusion("wan_animated_block", f"{_ANIMATE}:WanAnimate2Block", _animated_block, _small_poses, "forward_gen"),
)
MODEL = Model("Wan", (f"{_HOST}:WanModel",), where_present(*_FUSIONS))
