"""LTX 2's block: a video and an audio stream, which attend to themselves, to the prompt and to each other."""

from functools import partial
from typing import Any

import torch
from comfy.ldm.lightricks import av_model, model
from comfy.ldm.modules import attention as host
from torch import Tensor

from ..fusion.guard import Fusion
from ..fusion.linear import add_gated, gelu, project, project_normed
from ..fusion.proof import Probe
from ..fusion.steps import Input, Steps, attention, by_frame, rope_
from ..internals.of_torch import children_of
from ..kernels.plan import Declined
from . import Model

_NORM: Steps = {"norm": "rms", "eps": 1e-6}


class _Modulation:
    """A block's table plus a timestep's embedding, which has one row for all tokens, for each frame or for each token.

    The last is as large as the stream, so each sum is made only when it is needed.
    """

    def __init__(self, table: Tensor, timestep: Any, x: Tensor) -> None:
        self.by = {}
        if isinstance(timestep, av_model.CompressedTimestep):
            frames, tokens_each, timestep = timestep.num_frames, timestep.patches_per_frame, timestep.data
            if tokens_each > 1 and frames * tokens_each != x.shape[1]:
                raise Declined("its timesteps do not fit its tokens")
            self.by = by_frame(frames, tokens_each, x)
        self._table = table.to(timestep.device, timestep.dtype)
        self._timestep = timestep.reshape(len(x), timestep.shape[1], len(table), -1)

    def vectors(self, start: int, count: int = 1) -> tuple[Tensor, ...]:
        return (self._table[start : start + count] + self._timestep[:, :, start : start + count]).unbind(2)

    def of(self, x: Tensor, start: int, scale_first: bool = False) -> Input:
        scale, shift = self.vectors(start, 2)[:: 1 if scale_first else -1]
        return Input(x, **_NORM, scale=scale, shift=shift, **self.by)


def _rope(pe: tuple[Tensor, bool], *projections: Tensor) -> None:
    freqs, split_half = pe
    rope_(freqs, projections[0].shape[-1] // freqs.shape[2], *projections, split_half=bool(split_half))


def _attend(attn: Any, qkv: list[Tensor], mask: Any, options: dict[str, Any]) -> Tensor:
    attend = partial(attention, host.optimized_attention, attn, attn_precision=attn.attn_precision)
    attend = partial(attend, transformer_options=options)
    if not isinstance(mask, model.GuideAttentionMask):
        named = mask is not None or "comfy_attention" in children_of(attn)  # later releases pass even None
        return attend(qkv, attn.heads, **{"mask": mask} if named else {})
    (q, k, v), start, stop = qkv, mask.guide_start, mask.guide_start + mask.tracked_count
    parts = slice(start), slice(start, stop), slice(stop, None)
    for part, guide in zip(parts, (mask.noisy_mask, mask.tracked_mask, None), strict=True):
        if (queries := q[:, part]).numel():
            masked = {} if guide is None else {"mask": guide, "low_precision_attention": False}
            queries.copy_(attend([queries, k, v], attn.heads, **masked))
    return q


class _Stream:
    """`x` is the latest result. The caller's tensor is left as it is until `finish`."""

    def __init__(self, x: Tensor, options: dict[str, Any]) -> None:
        self._given, self.x, self._options = x, x, options

    def attend(
        self, attn: Any, rows: Input, context: Input | None = None, mask: Any = None, pe: Any = None, k_pe: Any = None
    ) -> Input:
        source = context or rows
        qkv = [project_normed(attn.to_q, rows, attn.q_norm), project_normed(attn.to_k, source, attn.k_norm)]
        qkv.append(project(attn.to_v, source))
        gates: Steps = {}
        if attn.to_gate_logits is not None:
            gates = {"activation": "by_head", "other": 2 * project(attn.to_gate_logits, rows).sigmoid()}
        rows.release()
        source.release()
        if context is None and self._options.get("stg_skip_self_attn"):
            return Input(qkv[2], **gates)
        if k_pe is not None:
            _rope(pe, qkv[0])
            _rope(k_pe, qkv[1])
        elif pe is not None:
            _rope(pe, *qkv[:2])
        return Input(_attend(attn, qkv, mask, self._options), **gates)

    def add(
        self, linear: Any, rows: Input, modulation: _Modulation | None = None, at: int = 0, out: Any = None
    ) -> None:
        gated = {} if modulation is None else {"gate": modulation.vectors(at)[0], **modulation.by}
        own = None if self.x is self._given else self.x
        self.x = add_gated(linear, rows, self.x, out=own if out is None else out, **gated)

    def to_itself(self, attn: Any, modulation: _Modulation, pe: Any, mask: Any = None) -> None:
        self.add(attn.to_out[0], self.attend(attn, modulation.of(self.x, 0), None, mask, pe), modulation, 2)

    def to_prompt(
        self, attn: Any, modulation: _Modulation, context: Tensor, mask: Any, table: Any, timestep: Any
    ) -> None:
        if table is None:
            self.add(attn.to_out[0], self.attend(attn, Input(self.x, **_NORM), Input(context), mask))
        else:
            shift, scale = _Modulation(table, timestep, context).vectors(0, 2)
            prompt = Input(context, scale=scale, shift=shift)
            self.add(attn.to_out[0], self.attend(attn, modulation.of(self.x, 6), prompt, mask), modulation, 8)

    def finish(self, mlp: Any, modulation: _Modulation, in_place: bool = False) -> None:
        up, _, down = mlp.net
        self.add(down, gelu(up.proj, modulation.of(self.x, 3)), modulation, 5, self._given if in_place else None)


def _block(
    block: Any, x: tuple[Tensor, Tensor], *,
    v_context: Any = None, a_context: Any = None, attention_mask: Any = None, self_attention_mask: Any = None,
    v_timestep: Any = None, a_timestep: Any = None, v_prompt_timestep: Any = None, a_prompt_timestep: Any = None,
    v_pe: Any = None, a_pe: Any = None, v_cross_pe: Any = None, a_cross_pe: Any = None,
    v_cross_scale_shift_timestep: Any = None, a_cross_scale_shift_timestep: Any = None,
    v_cross_gate_timestep: Any = None, a_cross_gate_timestep: Any = None,
    transformer_options: dict[str, Any] | None = None, in_place: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    options = transformer_options or {}
    video, audio = (_Stream(stream, options) for stream in x)
    sound = audio.x.numel() > 0
    seen, heard = options.get("run_vx", True), sound and options.get("run_ax", True)
    to_video = seen and sound and options.get("a2v_cross_attn", True)
    to_audio = heard and options.get("v2a_cross_attn", True)
    prompted = block.cross_attention_adaln
    if seen:
        of_video = _Modulation(block.scale_shift_table, v_timestep, video.x)
        video.to_itself(block.attn1, of_video, v_pe, self_attention_mask)
        table = block.prompt_scale_shift_table if prompted else None
        video.to_prompt(block.attn2, of_video, v_context, attention_mask, table, v_prompt_timestep)
    if heard:
        of_audio = _Modulation(block.audio_scale_shift_table, a_timestep, audio.x)
        audio.to_itself(block.audio_attn1, of_audio, a_pe)
        table = block.audio_prompt_scale_shift_table if prompted else None
        audio.to_prompt(block.audio_attn2, of_audio, a_context, attention_mask, table, a_prompt_timestep)
    if to_video or to_audio:
        v_table, a_table = block.scale_shift_table_a2v_ca_video, block.scale_shift_table_a2v_ca_audio
        v_cross = partial(_Modulation(v_table[:4], v_cross_scale_shift_timestep, video.x).of, scale_first=True)
        a_cross = partial(_Modulation(a_table[:4], a_cross_scale_shift_timestep, audio.x).of, scale_first=True)
    if to_video:
        attn = block.audio_to_video_attn
        mixed = video.attend(attn, v_cross(video.x, 0), a_cross(audio.x, 0), None, v_cross_pe, a_cross_pe)
        video.add(attn.to_out[0], mixed, _Modulation(v_table[4:], v_cross_gate_timestep, video.x))
    if to_audio:
        attn = block.video_to_audio_attn
        mixed = audio.attend(attn, a_cross(audio.x, 2), v_cross(video.x, 2), None, a_cross_pe, v_cross_pe)
        audio.add(attn.to_out[0], mixed, _Modulation(a_table[4:], a_cross_gate_timestep, audio.x))
    if heard:
        audio.finish(block.audio_ff, of_audio)
    if seen:  # last, so that nothing can fail once its stream has been overwritten
        video.finish(block.ff, of_video, in_place)
    return video.x, audio.x


def _small(probe: Probe, name: str, real: Any, tokens: int) -> Any:
    """An argument like the real one, for a stream of this many tokens and a prompt of 3."""
    if name.endswith("_pe"):
        heads = [probe.rotations(real[0], tokens) for _ in range(real[0].shape[2])]
        return torch.cat(heads, 1).transpose(1, 2), real[1]
    if isinstance(real, av_model.CompressedTimestep):
        return av_model.CompressedTimestep(probe.normal(2, 2, real.feature_dim) / 2, tokens // 2, per_frame=True)
    if isinstance(real, model.GuideAttentionMask):
        return model.GuideAttentionMask(tokens, 1, 2, probe.near(0.2, 2, dtype=probe.dtype))
    if name.endswith("mask"):
        return probe.mask(real, *(tokens, tokens) if name.startswith("self") else (1, 3))
    rows = 3 if name.endswith("context") else 1 if "prompt" in name else tokens
    return probe.normal(2, rows, real.shape[-1], dtype=real.dtype) / 2


def _probe(probe: Probe, x: tuple[Tensor, Tensor], transformer_options: Any, **real: Any) -> None:
    for sound in (0, 2):
        small = {
            name: _small(probe, name, value, 2 if name.startswith("a_") else 4)
            for name, value in real.items()
            if value is not None
        }
        probe.call(x=(probe.stream(2, 4, x[0].shape[-1]), probe.stream(2, sound, x[1].shape[-1])), **small)


_HOST = "comfy.ldm.lightricks.av_model"
BLOCK = Fusion(
    "ltx_block", f"{_HOST}:BasicAVTransformerBlock", _block, _probe, ("fused_rows", "fused_rope_", "attention")
)
# ComfyUI 0.28 has rope tables of another form, and its audio attends to the video as it was before hearing the audio.
MODEL = Model("LTX 2", (f"{_HOST}:LTXAVModel",), () if hasattr(model, "split_freqs_cis") else (BLOCK,))
