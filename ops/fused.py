"""The steps that fused blocks are made of. Nothing in stock matches one, so each is timed against its formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formats.base import Format
from ..formats.table import first_by
from ..kernels.plan import Declined
from ..kernels.problems import Epilogue, Linear, Rope, Rows, Weight
from .op import Call, Op, Plans, case, timed
from .reference import plainly
from .rope import rope_call
from .sample import KREA2_TOKENS, Sample
from .shared import ANY_TILE, EXPAND_FOR_MANY_ROWS, INT8_ROWS, ROPE, ROWS, lora_cases


def fused_rope(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    eps: float,
    q_out: Tensor,
    k_out: Tensor,
    v_out: Tensor,
    split_half: bool = False,
    gain_base: float = 0.0,
    slots: Tensor | None = None,
) -> Rope:
    outs = q_out, k_out, v_out
    gains = q_scale, k_scale
    return Rope((q, k), freqs_cis, gains, eps, split_half, outs=outs, carried=v, gain_base=gain_base, slots=slots)


def fused_rope_(
    q: Tensor,
    freqs_cis: Tensor,
    k: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    eps: float = 0.0,
    split_half: bool = False,
) -> Rope:
    """In place, and of as many channels as `freqs_cis` has pairs for. q and k may be views of one projection."""
    gains = tuple(gain for gain in (q_scale, k_scale) if gain is not None)
    return Rope((q,) if k is None else (q, k), freqs_cis, gains, eps, split_half, 2 * freqs_cis.shape[-3], True)


def fused_gemm(
    codes: Tensor,
    row_scales: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    split: int = 0,
    swiglu: bool = False,
    out: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    **weight: Any,
) -> Linear:
    """`weight` holds the fields of a `Weight`."""
    epilogue = Epilogue(dtype, bias, residual, gate, split, swiglu, out, down, up)
    return Linear(Rows(codes), Weight(**weight), epilogue, row_scales)


def _row(name: str, problem: Callable[..., Any], plans: Plans, cases: Any, **options: Any) -> Op:
    def stock(backend: str, call: Call) -> Callable[..., Any]:
        if backend != "eager":
            raise Declined("comfy-kitchen has no such op")
        return lambda **call: plainly(problem(**call))

    return Op(name, "fusion", problem, plans, cases, stock=stock, **options)


def _modulation(s: Sample, batch: int, columns: int, split: bool) -> Tensor:
    return s.normal(1 + split, batch, 6 * columns)[..., :columns].transpose(0, 1)


def _normed_call(s: Sample, rows: int, batch: int = 1, split: bool = False, layer: bool = False, **output: Any) -> Call:
    columns = 3072 if layer else 6144
    norm = {"norm": "layer"} if layer else {"norm": "rms", "gain": s.normal(columns) / 8, "gain_base": 1.0}
    scale, shift = (_modulation(s, batch, columns, split) for _ in range(2))
    x = s.normal(batch, s.rows(rows), columns)
    return {"x": x, **norm, "eps": 1e-5, "scale": scale, "shift": shift, "split": 5 * split, **output}


def _activated_call(s: Sample, rows: int, activation: str, columns: int, lead: int = 0, **output: Any) -> Call:
    x, other, first = (s.normal(1, s.rows(rows), width) for width in (columns, columns, lead))
    second = {} if activation == "gelu_tanh" else {"other": other}
    return {"x": x, "activation": activation, **second, "lead": first if lead else None, **output}


def _plain_call(s: Sample, rows: int, columns: int, **output: Any) -> Call:
    return {"x": s.normal(1, s.rows(rows), columns), **output}


def _residual_call(s: Sample, rows: int) -> Call:
    x, residual = (s.normal(1, s.rows(rows), 6144) for _ in range(2))
    return {"x": x, "scale": _modulation(s, 1, 6144, False), "base": 0.0, "residual": residual, "in_place": True}


def _indexed_call(s: Sample, rows: int, residual: bool = False, **steps: Any) -> Call:
    x, stream = (s.normal(2, s.rows(rows), 3840) for _ in range(2))
    scale, shift = s.normal(2, 5, 2 * 3840).chunk(2, -1)
    call = {"x": x, "norm": "rms", "eps": 1e-5, "gain": s.near(1.0, 3840, dtype=s.dtype), "scale": scale, **steps}
    call["index"] = s.bytes(x.shape[1], high=5).int()
    return call | ({"base": 0.0, "residual": stream, "out": stream} if residual else {"shift": shift})


def _by_head_call(s: Sample, rows: int, **output: Any) -> Call:
    x, gates = (s.normal(1, s.rows(rows), width) for width in (4096, 32))
    return {"x": x, "activation": "by_head", "other": gates, **output}


def _packed_call(s: Sample, rows: int, **output: Any) -> Call:
    gate, up = s.normal(s.rows(rows), 2 * 14336).chunk(2, -1)
    return {"x": gate, "activation": "swiglu", "other": up, "in_place": True, **output}


def _in_place_call(s: Sample, rows: int, pairs: int = 64, norm: bool = False, by_head: bool = False) -> Call:
    """MiniMax H3 turns 48 pairs, and LTX has angles of its own for each head."""
    q, k, _ = s.normal(1, s.rows(rows), 3, 32, 128).unbind(2)
    angle = s.normal(1, q.shape[1], 32 if by_head else 1, pairs) * 3
    freqs = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))
    gains = {name: s.near(1.0, 128, dtype=s.dtype) for name in ("q_scale", "k_scale") if norm}
    return {"q": q, "k": k, "freqs_cis": freqs, "eps": 1e-5, "split_half": norm or by_head, **gains}


def _rope_call(s: Sample, rows: int, heads: tuple[int, int] = (48, 12), **options: Any) -> Call:
    call = rope_call(s, rows, norm=True, single=False, heads=heads, packed=True)
    k = call["k"]
    v = k.as_strided(k.shape, k.stride(), k.storage_offset() + heads[1] * 128)
    outs = {f"{name}_out": s.normal(*x.shape) for name, x in (("q", call["q"]), ("k", k), ("v", v))}
    return call | {"v": v, "eps": 1e-5} | outs | options


def _fixed_cache_call(s: Sample) -> Call:
    call = _rope_call(s, 1, (32, 8), split_half=True)
    caches = {name: s.normal(1, 7, 8, 128).transpose(1, 2) for name in ("k_out", "v_out")}
    return call | caches | {"slots": torch.full((1,), 5, device=s.device)}


def _gemm_call(
    s: Sample,
    rows: int,
    format: Format,
    ending: str = "residual",
    outputs: int = 6144,
    depth: int = 6144,
    batch: int = 1,
) -> Call:
    rows, outputs = s.rows(rows), s.outputs(outputs, format.rows_together)
    call = {"codes": s.codes(batch, rows, depth), "row_scales": s.near(0.01, batch, rows, 1), "dtype": s.dtype}
    call |= format.sample(s, outputs, depth)._asdict()
    call["bias"] = s.normal(outputs) if ending == "split" else None
    if ending == "plain":
        return call
    if ending == "swiglu":
        return call | {"gate": s.normal(batch, rows, outputs), "swiglu": True}
    gate = _modulation(s, batch, outputs, ending == "split")
    return call | {"residual": s.normal(batch, rows, outputs), "gate": gate, "split": 5 * (ending == "split")}


def _gemm_cases(format: Format) -> tuple[Any, ...]:
    return (
        *timed(_gemm_call, format=format),
        case("a few rows", _gemm_call, "time", rows=7, format=format),
        case("SwiGLU", _gemm_call, rows=1001, format=format, ending="swiglu", outputs=1008),
        case("style reference", _gemm_call, rows=501, format=format, ending="split", outputs=1008, batch=2),
        *lora_cases(_gemm_call, format=format),
        case("Krea2, no epilogue", _gemm_call, "compile", rows=2101, format=format, ending="plain"),
        case("Krea2, down projection", _gemm_call, "compile", rows=2101, format=format, depth=16384),
        case("Krea2, residual", _gemm_call, "bench", rows=KREA2_TOKENS, format=format),
        case("Krea2, SwiGLU", _gemm_call, "bench", rows=KREA2_TOKENS, format=format, ending="swiglu", outputs=16384),
    )


def _gemm(name: str, format: Format) -> Op:
    if format.plain:  # there is nothing to expand
        return _row(name, fused_gemm, ANY_TILE, _gemm_cases(format))
    return _row(name, fused_gemm, INT8_ROWS, _gemm_cases(format), preferred=EXPAND_FOR_MANY_ROWS)


_INT8 = {"rotation": 256, "levels": 127}
_FLUX_MLP = {"activation": "gelu_tanh", "columns": 12288, "lead": 3072}
_ROWS_CASES = (
    *timed(_normed_call, **_INT8),
    case("style reference", _normed_call, rows=77, batch=2, split=True),
    case("layer norm", _normed_call, rows=77, layer=True, **_INT8),
    case("sigmoid gate", _activated_call, rows=77, activation="sigmoid", columns=6144, **_INT8),
    case("SwiGLU in place", _activated_call, rows=77, activation="swiglu", columns=16384, in_place=True),
    case("attention beside GELU", _activated_call, rows=77, **_FLUX_MLP, **_INT8),
    case("gate and residual", _residual_call, rows=77),
    case("a vector for each token", _indexed_call, rows=77, **_INT8),
    case("norm, gate and residual", _indexed_call, rows=77, residual=True, finite=True),
    case("a gate for each head", _by_head_call, rows=77, **_INT8),
    case("codes in place", _packed_call, rows=77, **_INT8),
    case("Flux.2", _activated_call, "compile", rows=77, activation="swiglu", columns=18432, lead=6144, **_INT8),
    case("Krea2, down projection", _plain_call, "compile", rows=2101, columns=16384, **_INT8),
    case("Krea2, norm", _normed_call, "bench", rows=KREA2_TOKENS, **_INT8),
    case("Flux, attention beside GELU", _activated_call, "bench", rows=KREA2_TOKENS, **_FLUX_MLP, **_INT8),
)
_ROPE_CASES = (
    *timed(_rope_call, gain_base=1.0),
    case("text encoder, one token", _rope_call, rows=1, heads=(32, 8), split_half=True),
    case("text encoder, a fixed cache", _fixed_cache_call),
    case("Krea2", _rope_call, "bench", rows=KREA2_TOKENS),
)
_IN_PLACE_CASES = (
    *timed(_in_place_call),
    case("a norm, and part of each head", _in_place_call, rows=77, pairs=48, norm=True),
    case("angles for each head", _in_place_call, rows=77, by_head=True),
    case("MiniMax H3", _in_place_call, "bench", rows=17136, pairs=48, norm=True),
)

OPS = (
    _row("fused_rows", Rows, ROWS, _ROWS_CASES),
    _row("fused_rope", fused_rope, ROPE, _ROPE_CASES),
    _row("fused_rope_", fused_rope_, ROPE, _IN_PLACE_CASES),
    *(_gemm(name, format) for name, format in first_by(lambda format: format.fused_gemm).items()),
)
