"""For each format, the linear with float rows that stock ComfyUI computes by expanding the whole weight."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from comfy_kitchen import registry
from torch import Tensor

from ..formats.base import Format
from ..formats.dense import Dense
from ..formats.gguf import Gguf
from ..formats.table import first_by
from ..kernels.plan import Declined
from ..kernels.problems import Epilogue, Linear, Rows, Weight
from ..kernels.stored import depth_of
from .accuracy import IN_PARTS
from .op import Call, Op, case
from .sample import Sample
from .shared import (
    DIRECT,
    DIRECT_OR_EXPANDED,
    EXPAND_FOR_MANY_ROWS,
    TEXT_ENCODER_LAYER,
    linear_cases,
    linear_input,
    lora_cases,
)


def float_call(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Call:
    """The weight goes as its fields, because a decision looks at each tensor of a call."""
    return {"input": input, "bias": bias, **weight.in_use()}


def normed_call(input: Tensor, gain: Tensor, eps: float, weights: Sequence[Weight], gated: bool = False) -> Call:
    """An RMS norm, then up to three weights that differ only in their data and scales. See `Linear.others`."""
    call = float_call(input, weights[0]) | {"gain": gain, "eps": eps, "gated": gated}
    for place, w in enumerate(weights[1:], 2):
        call |= {f"data{place}": w.data, f"scale{place}": w.scale, f"block_scales{place}": w.block_scales}
    return call


def with_epilogue(
    y: Tensor, residual: Tensor | None = None, swiglu_gate: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """In torch, what these ops do with their three optional arguments. Ours overwrites `swiglu_gate`."""
    if swiglu_gate is not None:
        y = torch.nn.functional.silu(swiglu_gate) * y
    if residual is not None:
        return torch.add(residual, y, out=out)
    return y if out is None else out.copy_(y)


def _problem(
    input: Tensor,
    format: Format,
    data: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    swiglu_gate: Tensor | None = None,
    out: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    data2: Tensor | None = None,
    scale2: Tensor | None = None,
    block_scales2: Tensor | None = None,
    data3: Tensor | None = None,
    scale3: Tensor | None = None,
    block_scales3: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    one_pass: bool = False,
    **fields: Any,
) -> Linear:
    weight = Weight(format, data, scale, **fields)
    epilogue = Epilogue(input.dtype, bias, residual, swiglu_gate, 0, swiglu_gate is not None, out, down, up)
    if gain is None and data2 is None:
        return Linear(Rows(input, rotation=weight.rotation), weight, epilogue, one_pass=one_pass)
    rows = Rows(input, norm=None if gain is None else "rms", eps=eps, gain=gain, rotation=weight.rotation)
    others: tuple[Weight, ...] = ()
    if data2 is not None:
        others += (Weight(format, data2, scale2, block_scales2, *weight[4:]),)
    if data3 is not None:
        others += (Weight(format, data3, scale3, block_scales3, *weight[4:]),)
    return Linear(rows, weight, epilogue, None, others, gated)


def _expander(backend: str, example: Weight, dtype: torch.dtype) -> Callable[[Weight], Tensor]:
    format = example.format
    if not format.dequantizer:
        if backend != "eager":
            raise Declined(f"comfy-kitchen does not read {format}")
        return partial(format.expanded, dtype=dtype)
    if backend != "eager" and format.block and len(example.data) % format.block:
        raise Declined("native dequantizers take padded rows")
    dequantizer, arguments = format.dequantizer_for(example), format.dequantizer_call
    dequantize = registry.get_implementation(dequantizer, backend, arguments(example, dtype))
    return lambda w: dequantize(**arguments(w, dtype))[:, : depth_of(w)]


def _stock(backend: str, call: Call) -> Callable[..., Tensor]:
    expanded = _expander(backend, _problem(**call).weight, call["input"].dtype)

    def linear(**call: Any) -> Tensor:
        p = _problem(**call)
        x, e = p.rows.x, p.epilogue
        if p.rows.gain is not None:
            x = torch.rms_norm(x, x.shape[-1:], p.rows.gain, p.rows.eps)
        weight = expanded(p.weight)
        if e.down is not None and e.up is not None:
            weight = weight.addmm(e.up, e.down)
        y = torch.nn.functional.linear(x, weight, e.bias)
        if p.others:
            ys = [torch.nn.functional.linear(x, expanded(w)) for w in p.others]
            y = with_epilogue(ys[0], swiglu_gate=y) if p.gated else torch.cat([y, *ys], -1)
        return with_epilogue(y, e.residual, e.gate, e.out)

    return linear


def _linear(name: str, format: Format) -> Op:
    def build(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False) -> Call:
        input, biases = linear_input(s, rows, outputs, depth, bias)
        return float_call(input, format.sample(s, s.outputs(outputs), depth), biases)

    def token(s: Sample, epilogue: tuple[str, ...], outputs: int, depth: int) -> Call:
        return build(s, 1, outputs, depth) | {name: s.normal(1, 1, s.outputs(outputs)) for name in epilogue}

    def normed(s: Sample, lengths: tuple[int, ...], gated: bool = False) -> Call:
        # A small row, so that leaving out the norm or its epsilon would show.
        input, gain = s.normal(1, 1, 2560) / 256, s.near(1.0, 2560, dtype=s.dtype)
        return normed_call(input, gain, 1e-6, [format.sample(s, s.outputs(n), 2560) for n in lengths], gated)

    def one_pass(s: Sample, rows: int) -> Call:
        # Exact in 16 bits, so that eager's error is the bar here too.
        call = build(s, rows, 1008, 1024)
        return call | {"input": call["input"].bfloat16().to(s.dtype), "one_pass": True}

    def padded(s: Sample, rows: int) -> Call:
        return build(s, rows, 1008, 1024) | {"input": s.normal(1, s.rows(rows), 1016), "padding": 8}

    sharing = (
        case("one token, norm, q, k and v", normed, lengths=(4096, 1024, 1024)),
        case("one token, norm, gate and up", normed, lengths=(1024, 1024), gated=True),
    )
    cases = (
        *linear_cases(build),
        *(() if format.int8_linear else sharing),
        case("one token, SwiGLU", token, epilogue=("swiglu_gate",), outputs=1024, depth=2560),
        case("one token, residual", token, epilogue=("residual", "out"), outputs=1024, depth=4096),
        *lora_cases(build),
        *(() if format.int8_linear else [case("one pass", one_pass, rows=77)]),  # rotated rows would not be exact
        *([case("padding", padded, rows=77)] if format.block else ()),
        case("text encoder, 100 tokens", build, "bench", rows=100, **TEXT_ENCODER_LAYER),
        case("text encoder, 2000 tokens", build, "bench", rows=2000, **TEXT_ENCODER_LAYER),
    )
    plans, preferred = (DIRECT, {}) if isinstance(format, Dense) else (DIRECT_OR_EXPANDED, EXPAND_FOR_MANY_ROWS)
    # ComfyUI-GGUF itself rounds each weight to fp16.
    tolerance = torch.finfo(torch.float16).eps if isinstance(format, Gguf) else IN_PARTS
    return Op(name, "linear", _problem, plans, cases, preferred, _stock, needs=format.dequantizer, tolerance=tolerance)


OPS = tuple(_linear(name, format) for name, format in first_by(lambda format: format.float_linear).items())
