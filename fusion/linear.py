"""The linear layers of a fused block, with their epilogues."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ..dispatch.decide import ours_leads
from ..dispatch.scope import current_scope
from ..dispatch.table import OPS
from ..kernels.problems import Weight
from ..patches.borrow import Borrowed, borrow, is_plain_linear
from ..patches.context import no_fallback
from .steps import Input, run_step

HALVED_FROM = 2**25  # elements of a SwiGLU whose memory is worth two more launches


@contextmanager
def _lent(linear: Any, rows: Input) -> Iterator[Borrowed | None]:
    """None for a layer that we cannot read, which is just called."""
    loan = borrow(linear, rows.like) if is_plain_linear(linear) else ""
    if isinstance(loan, str):
        if loan and "quant_format" in vars(linear):
            current_scope().served.setdefault(("quantized linear", "unfused"), loan)
        yield None
        return
    comfy.ops.run_every_op()
    with loan as borrowed:
        yield borrowed


def _fused_gemm(borrowed: Borrowed | None, rows: Input) -> Callable[..., Tensor] | None:
    """Our GEMM on rows that are quantized once, if it won on this GPU. It takes the fields of an `Epilogue`."""
    if borrowed is None or not borrowed.int8_rows:
        return None
    weight = borrowed.weight
    assert isinstance(weight, Weight)
    linear, gemm = weight.format.int8_linear, weight.format.fused_gemm
    if not (linear and gemm) or weight.offsets is not None:  # offsets take a weight off the int8 grid
        return None
    if not (ours_leads(OPS[linear], rows.like, rows.count) and ours_leads(OPS[gemm], rows.like, rows.count)):
        return None
    codes, row_scales = rows.codes(weight.rotation)
    epilogue = {"dtype": rows.like.dtype, "bias": borrowed.bias}
    return partial(run_step, gemm, codes=codes, row_scales=row_scales, **weight._asdict(), **epilogue)


def _of_floats(linear: Any, borrowed: Borrowed | None, rows: Input) -> Tensor:
    if borrowed is not None:
        return borrowed.linear(rows.floats(strided=not borrowed.int8_rows))
    x = rows.floats()
    with no_fallback():
        return linear(x)


def project(linear: Any, rows: Input) -> Tensor:
    with _lent(linear, rows) as borrowed:
        gemm = _fused_gemm(borrowed, rows)
        return gemm() if gemm else _of_floats(linear, borrowed, rows)


def add_gated(
    linear: Any, rows: Input, residual: Tensor, gate: Tensor, split: int = 0, out: Tensor | None = None
) -> Tensor:
    """`residual + gate * linear(rows)`, in `out` or a new tensor. Nothing reads the rows after this."""
    rows.last_use = True
    with _lent(linear, rows) as borrowed:
        if gemm := _fused_gemm(borrowed, rows):
            # Our GEMM writes whole rows, one after another.
            direct = out if out is not None and out.is_contiguous() else None
            y = gemm(residual=residual, gate=gate, split=split, out=direct)
            return y if out is None or out is direct else out.copy_(y)
        y = _of_floats(linear, borrowed, rows)
    if out is not None and not split:
        return torch.addcmul(residual, y, gate, out=out)
    y = run_step("fused_rows", x=y, scale=gate, base=0.0, shift=residual, split=split, in_place=True)
    return y if out is None else out.copy_(y)


def swiglu(gate: Any, up: Any, rows: Input) -> Tensor:
    """`silu(gate(rows)) * up(rows)`. These are a block's largest tensors, so the result takes the gate's place."""
    hidden = project(gate, rows)
    activate = partial(run_step, "fused_rows", activation="swiglu", in_place=True)
    with _lent(up, rows) as borrowed:
        if gemm := _fused_gemm(borrowed, rows):
            return gemm(gate=hidden, swiglu=True)
        if borrowed and hidden.numel() >= HALVED_FROM:
            middle = hidden.shape[-1] // 2
            first, second = borrowed.outputs(slice(middle)), borrowed.outputs(slice(middle, None))
            if first and second:
                activate(x=hidden[..., :middle], other=first.linear(rows.floats()))
                activate(x=hidden[..., middle:], other=second.linear(rows.floats()))
                return hidden
        return activate(x=hidden, other=_of_floats(up, borrowed, rows))
