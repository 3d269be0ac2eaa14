"""Each problem's formula in plain torch. Those of attention and the convolutions are beside their ops.

In fp64 it is what results are judged against. It leaves out the quantization of activations, which is an error like
any other. In the input's own dtype it serves linears on cards where comfy-kitchen's eager kernel cannot run.
"""

from functools import singledispatch
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.problems import Decode, Encode, Epilogue, Linear, Rope, Rows, Weight
from .op import as_tuple


@singledispatch
def formula(p: Any, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    raise NotImplementedError(type(p))


@singledispatch
def meaning(p: Any, result: Any) -> tuple[Tensor, ...]:
    """The numbers that a result stands for, to set beside `formula`."""
    return as_tuple(result)


def plainly(p: Any) -> Any:
    """What a kernel would return for a `Rope`, `Rows` or `Linear`, by the formula in the input's own dtype."""
    results = formula(p, p.workload()[0])
    if isinstance(p, Rope):
        return tuple(out.copy_(result) for out, result in zip(p.outs or p.xs, results, strict=True))
    if isinstance(p, Linear):
        out = p.epilogue.destination
        return results[0].to(p.dtype) if out is None else out.copy_(results[0])
    if not p.levels:
        out = p.x if p.in_place else p.out
        return results[0] if out is None else out.copy_(results[0])
    scales = (results[0].abs().amax(-1, keepdim=True).float() / p.levels).clamp_(min=1e-30)
    return (results[0] / scales).round_().to(torch.int8), scales


def hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    unit = (0.5 - torch.eye(4).flip(0)).to(device, dtype)
    matrix = unit
    while len(matrix) < size:
        matrix = torch.kron(matrix, unit)
    return matrix


def _rotate(x: Tensor, group: int, divisor: Tensor | None = None) -> Tensor:
    if not group:
        return x
    matrix = hadamard(group, x.device, x.dtype)
    return (x.unflatten(-1, (-1, group)) @ (matrix if divisor is None else matrix / divisor)).flatten(-2)


def _by_token(vectors: Tensor, tokens: int, split: int, index: Tensor | None = None) -> Tensor:
    if index is not None:
        return vectors.index_select(-2, index.clamp(0, vectors.shape[-2] - 1))
    if not split or vectors.ndim != 3 or vectors.shape[1] != 2:
        return vectors
    return vectors[:, (torch.arange(tokens, device=vectors.device) >= split).long()]


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps)


@formula.register
def _rope(p: Rope, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    results = []
    for at, x in enumerate(p.xs):
        freqs, x = p.freqs_for(x).to(dtype), x.to(dtype)
        if p.gains:
            x = _unit_rms(x, p.eps) * (p.gain_base + p.gains[at].to(dtype))
        turned = p.rotated or x.shape[-1]
        axis = -2 if p.split_half else -1
        a, b = x[..., :turned].unflatten(-1, (2, -1) if p.split_half else (-1, 2)).unbind(axis)
        pair = [freqs[..., row, 0] * a + freqs[..., row, 1] * b for row in (0, 1)]
        results.append(torch.cat([torch.stack(pair, axis).flatten(-2), x[..., turned:]], -1))
    if p.carried is not None:
        results.append(p.carried.to(dtype))
    if p.slots is not None:
        places = p.slots.view(-1, 1, 1, 1).expand_as(results[1])
        results[1:] = [
            cache.to(dtype).scatter(2, places, new) for cache, new in zip(p.outs[1:], results[1:], strict=True)
        ]
    return tuple(results)


@formula.register
def _rows(p: Rows, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    x = p.x.to(dtype)
    if p.activation == "gelu_tanh":
        x = functional.gelu(x, approximate="tanh")
    elif p.other is not None and p.activation == "swiglu":
        x = functional.silu(x) * p.other.to(dtype)
    elif p.other is not None and p.activation == "situ":
        x = 4 * (x / 4).tanh() * x.sigmoid() * 25 * (p.other.to(dtype) / 25).tanh()
    elif p.other is not None and p.activation == "sigmoid":
        x = x.sigmoid() * p.other.to(dtype)
    elif p.other is not None and p.activation == "by_head":
        x = x * p.other.to(dtype).repeat_interleave(p.spread, -1)
    if p.lead is not None:
        x = torch.cat([p.lead.to(dtype), x], -1)
    if p.finite:
        x = x.nan_to_num().clamp(-65504, 65504)
    tokens = x.shape[-2] if p.split else 0
    if p.norm:
        x = _unit_rms(x - x.mean(-1, keepdim=True) if p.norm == "layer" else x, p.eps)
    if p.gain is not None:
        x = x * (p.gain_base + p.gain.to(dtype))
    if p.scale is not None:
        x = x * (p.base + _by_token(p.scale, tokens, p.split, p.index).to(dtype))
    if p.shift is not None:
        x = x + _by_token(p.shift, tokens, p.split, p.index).to(dtype)
    if p.residual is not None:
        x = x + p.residual.to(dtype)
    return (_rotate(x, p.rotation),)


@meaning.register
def _quantized_rows(p: Rows, result: Any) -> tuple[Tensor, ...]:
    return (result[0].double() * result[1] if p.levels else result,)


def _stored(w: Weight, dtype: torch.dtype) -> Tensor:
    """A weight as it is stored: scaled, but not rotated back."""
    values = w.format.codes(w).to(dtype, copy=True)
    if w.scale is not None:
        values.mul_(w.scale.reshape(-1, 1) if w.scale.numel() > 1 else w.scale.reshape(()))
    if w.offsets is not None:
        values.unflatten(1, (-1, w.block)).add_(w.offsets.T[:, :, None])
    return values[:, : -w.padding] if w.padding else values


@formula.register
def _decode(p: Decode, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    return (_rotate(_stored(p.weight, dtype), p.weight.rotation),)


def _operands(p: Linear, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rotated, a value can be sqrt(group) times its row's largest. Where fp16 cannot hold that, the factor moves
    to the weight. It is a power of two and rides on small tensors, so it costs no rounding, memory or wait."""
    group, w = p.rows.rotation, p.weight
    (x,) = _rows(p.rows._replace(rotation=0), dtype)
    divisor = None
    if group and dtype == torch.float16 and x.numel() and w.scale is not None:
        fits = torch.maximum(x.amax(), -x.amin()) <= torch.finfo(dtype).max / group**0.5
        divisor = torch.where(fits, 1.0, group**0.5)
        w = w._replace(scale=w.scale * divisor, offsets=None if w.offsets is None else w.offsets * divisor)
    x = _rotate(x, group, divisor)
    if p.row_scales is not None:
        x.mul_(p.row_scales)
    return x, _stored(w, dtype)


@formula.register
def _linear(p: Linear, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    e = p.epilogue
    bias = None if e.bias is None else e.bias.to(dtype).flatten()
    x, w = _operands(p, dtype)
    if dtype == torch.float64:
        # In pieces: on an integrated GPU one fp64 GEMM would outlast the 2 s that Windows allows a kernel.
        pieces = x.reshape(-1, w.shape[1]).split(max(1, 2**34 // max(w.numel(), 1)))
        y = torch.cat([functional.linear(piece, w, bias) for piece in pieces]).view(*x.shape[:-1], len(w))
    else:
        y = functional.linear(x, w, bias)
    if p.others:
        ys = [y, *(_linear(Linear(p.rows, other, Epilogue(e.dtype)), dtype)[0] for other in p.others)]
        y = functional.silu(y) * ys[1] if p.gated else torch.cat(ys, -1)
    if e.down is not None and e.up is not None:
        # From the rows as they come, unless they come rotated.
        turned = p.row_scales is not None
        rows = x if turned else _rows(p.rows._replace(rotation=0), dtype)[0]
        down = _rotate(e.down.to(dtype), p.weight.rotation if turned else 0)
        y += functional.linear(functional.linear(rows, down), e.up.to(dtype))
    if e.gate is not None:
        gate = _by_token(e.gate, y.shape[-2] if e.split else 0, e.split).to(dtype)
        y *= functional.silu(gate) if e.swiglu else gate
    return (y if e.residual is None else y.add_(e.residual.to(dtype)),)


@formula.register
def _encode(p: Encode, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    return (p.x.to(dtype),)


@meaning.register
def _encoded(p: Encode, result: Any) -> tuple[Tensor, ...]:
    if p.format.block:
        padded = _stored(Weight(p.format, result[0], p.scale, result[1], p.format.block), torch.float64)
        return (padded[: p.x.shape[0], : p.x.shape[1]],)
    data, scale = result if p.levels else (result, p.scale)
    return (_stored(Weight(p.format, data, scale), torch.float64),)
