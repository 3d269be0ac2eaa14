"""The double and the single block of Flux.1 and Flux.2, which Chroma and HunyuanVideo use too."""

from typing import Any

import torch
from comfy.ldm.flux import layers, math
from torch import Tensor, nn

from ..fusion.guard import Fusion
from ..fusion.linear import add_gated, may_overwrite, project
from ..fusion.proof import Probe
from ..fusion.steps import Heads, Input, Steps, by_runs, eps_of, gain_of, layer_normed
from ..kernels.plan import Declined
from ..patches.attention import attend
from . import Model


def _by(modulation_dims: Any, x: Tensor) -> Steps:
    """HunyuanVideo gives its first frame a modulation of its own."""
    return {} if modulation_dims is None else by_runs(modulation_dims, x)


def _require_whole(x: Tensor, options: dict[str, Any], modulation_dims: Any) -> None:
    if hasattr(layers, "chunk_tokens") and layers.chunk_tokens(x, options, modulation_dims):
        raise Declined("ComfyUI runs it in chunks of tokens, which takes less memory")


def _normed(norm: Any, x: Tensor, modulation: Any, by: Steps) -> Input:
    called = not hasattr(layers, "modulated_norm")  # newer ComfyUI reads only a norm's eps
    return layer_normed(norm, x, called, scale=modulation.scale, shift=modulation.shift, **by)


def _modulations(vec: Tensor, *modules: Any) -> list[list[Any]]:
    """As each module would, but from one input, and without the 0.1 ms that a quantized layer spends in dispatch."""
    rows = Input(nn.functional.silu(vec[:, None] if vec.ndim == 2 else vec))
    chunks = (project(module.lin, rows).chunk(module.multiplier, -1) for module in modules)
    return [[layers.ModulationOut(*each[at : at + 3]) for at in range(0, len(each), 3)] for each in chunks]


def _activated(activation: Any, x: Tensor, lead: Tensor | None = None, spare: int = 0) -> Input:
    """`lead` goes before the result. It may be copied over the first `spare` columns of x, which are not read."""
    hidden, other, name = x[..., spare:] if spare else x, None, "gelu_tanh"
    if type(activation) is layers.SiLUActivation:
        (hidden, other), name = hidden.chunk(2, -1), "swiglu"
    elif type(activation) is not nn.GELU or activation.approximate != "tanh":
        raise Declined("an activation that is neither Flux.1's nor Flux.2's")
    room = x[..., : spare + hidden.shape[-1]] if spare else None
    return Input(hidden, room, activation=name, other=other, lead=lead)


def _heads(block: Any, x: Tensor, tokens: int, pe: Tensor) -> Heads:
    return Heads(x, tokens, block.num_heads, block.num_heads, block.hidden_size // block.num_heads, pe)


def _fill(heads: Heads, norm: Any, qkv: Tensor, start: int = 0) -> None:
    norms = norm.query_norm, norm.key_norm
    heads.fill(qkv.chunk(3, -1), [gain_of(norm, qkv) for norm in norms], eps_of(qkv, *norms), start=start)


def _finite(x: Tensor) -> Tensor:
    """Flux's streams overflow fp16."""
    return x.nan_to_num_() if x.dtype == torch.float16 else x


def _finish_stream(
    x: Tensor, mixed: Tensor, attn: Any, norm: Any, mlp: Any, modulations: Any, by: Steps, in_place: bool = False
) -> Tensor:
    first, second = modulations
    up, activation, down = mlp
    out = x if in_place else None
    x = add_gated(attn.proj, Input(mixed), x, first.gate, **by)
    hidden = _activated(activation, project(up, _normed(norm, x, second, by)))
    return add_gated(down, hidden, x, second.gate, out=out, **by)


def _double_block(
    block: Any,
    img: Tensor,
    txt: Tensor,
    vec: Any,
    pe: Tensor,
    attn_mask: Tensor | None = None,
    modulation_dims_img: Any = None,
    modulation_dims_txt: Any = None,
    *,
    transformer_options: dict[str, Any] | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    options = transformer_options or {}
    _require_whole(img, options, modulation_dims_img)
    img_by, txt_by = _by(modulation_dims_img, img), _by(modulation_dims_txt, txt)
    if type(block.img_mlp) is not nn.Sequential:
        raise Declined("an MLP that is neither Flux.1's nor Flux.2's")
    img_mods, txt_mods = _modulations(vec, block.img_mod, block.txt_mod) if block.modulation else vec
    words = txt.shape[1]
    heads = _heads(block, img, words + img.shape[1], pe)
    for x, attn, norm, (modulation, _), by, start in (
        (img, block.img_attn, block.img_norm1, img_mods, img_by, words),
        (txt, block.txt_attn, block.txt_norm1, txt_mods, txt_by, 0),
    ):
        _fill(heads, attn.norm, project(attn.qkv, _normed(norm, x, modulation, by)), start)
    mixed = attend(math.optimized_attention, heads.qkv, options, block, attn_mask)
    # The image goes last, so that nothing can fail once its stream has been overwritten.
    txt = _finish_stream(txt, mixed[:, :words], block.txt_attn, block.txt_norm2, block.txt_mlp, txt_mods, txt_by)
    img = _finish_stream(
        img, mixed[:, words:], block.img_attn, block.img_norm2, block.img_mlp, img_mods, img_by, in_place
    )
    return img, _finite(txt)


def _single_block(
    block: Any,
    x: Tensor,
    vec: Any,
    pe: Tensor,
    attn_mask: Tensor | None = None,
    modulation_dims: Any = None,
    *,
    transformer_options: dict[str, Any] | None = None,
    in_place: bool = False,
) -> Tensor:
    options = transformer_options or {}
    _require_whole(x, options, modulation_dims)
    by = _by(modulation_dims, x)
    modulation = _modulations(vec, block.modulation)[0][0] if block.modulation else vec
    projected = project(block.linear1, _normed(block.pre_norm, x, modulation, by))
    heads = _heads(block, x, x.shape[1], pe)
    _fill(heads, block.norm, projected[..., : 3 * block.hidden_size])
    mixed = attend(math.optimized_attention, heads.qkv, options, block, attn_mask)
    # Attention's result takes v's place.
    spare = block.hidden_size if may_overwrite(block.linear1) else 0
    rows = _activated(block.mlp_act, projected[..., 3 * block.hidden_size - spare :], mixed, spare)
    del projected, mixed
    return _finite(add_gated(block.linear2, rows, x, modulation.gate, out=x if in_place else None, **by))


def _small(probe: Probe, vec: Any) -> Any:
    """Flux.1 passes a vector, and Flux.2 and Chroma the modulations that they have made of it."""
    if isinstance(vec, Tensor):
        return probe.normal(2, *vec.shape[1:])
    if isinstance(vec, tuple | list):
        return [_small(probe, part) for part in vec]
    return layers.ModulationOut(*(_small(probe, vectors) / 2 for vectors in (vec.shift, vec.scale, vec.gate)))


def _small_call(probe: Probe, vec: Any, pe: Tensor, attn_mask: Any, **real: Any) -> dict[str, Any]:
    call = {name: [(0, 1, 0), (1, None, 1)] for name, runs in real.items() if "modulation_dims" in name and runs}
    masked = {} if attn_mask is None else {"attn_mask": probe.mask(attn_mask, 5, 5)}
    return {"vec": _small(probe, vec), "pe": probe.rotations(pe, 5), **call, **masked}


def _probe_double(probe: Probe, img: Tensor, **real: Any) -> None:
    img, txt = (probe.stream(2, tokens, img.shape[-1]) for tokens in (3, 2))
    probe.call(img=img, txt=txt, **_small_call(probe, **real))


def _probe_single(probe: Probe, x: Tensor, **real: Any) -> None:
    probe.call(x=probe.stream(2, 5, x.shape[-1]), **_small_call(probe, **real))


_OPS = ("fused_rows", "fused_rope", "attention")
DOUBLE_BLOCK = Fusion(
    "flux_double_block", "comfy.ldm.flux.layers:DoubleStreamBlock", _double_block, _probe_double, _OPS,
    streams=("img", "txt"), calls=(nn.LayerNorm,),
)  # fmt: skip
SINGLE_BLOCK = Fusion(
    "flux_single_block", "comfy.ldm.flux.layers:SingleStreamBlock", _single_block, _probe_single, _OPS,
    calls=(nn.LayerNorm,),
)  # fmt: skip
_RELATIVES = (
    ("Chroma", "comfy.ldm.chroma.model:Chroma"),
    ("HunyuanVideo", "comfy.ldm.hunyuan_video.model:HunyuanVideo"),
    ("Flux3", "comfy.ldm.flux3.model:Flux3"),
)
MODEL = Model("Flux", ("comfy.ldm.flux.model:Flux",), (DOUBLE_BLOCK, SINGLE_BLOCK), relatives=_RELATIVES)
