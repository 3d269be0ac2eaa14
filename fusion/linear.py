"""The linear layers of a fused block, with their epilogues."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import comfy.ops
from torch import Tensor

from ..dispatch.decide import ours_leads, run
from ..dispatch.scope import current_scope
from ..dispatch.table import OPS
from ..kernels.problems import Weight
from ..patches.borrow import Borrowed, borrow, has_plain_forward
from ..patches.context import no_fallback
from ..patches.lora import bypass_terms
from .steps import Input, ready_step, rms, run_step

HALVED_FROM = 2**25  # elements of a SwiGLU whose memory is worth two more launches


def _lent(linear: Any, rows: Input) -> AbstractContextManager[Borrowed | None]:
    """None for a layer that we cannot read, which is just called."""
    bypass = bypass_terms(linear) if has_plain_forward(linear) else None
    loan = "" if bypass is None else borrow(linear, rows.like, bypass, rows.count)
    if isinstance(loan, str):
        if loan and "quant_format" in vars(linear):
            current_scope().served.setdefault(("quantized linear", "unfused"), loan)
        return nullcontext()
    comfy.ops.run_every_op()
    return loan


def gemm_is_ours(weight: Weight, rows: Input) -> bool:
    """For a layer that quantizes its input: whether our GEMM won on this GPU."""
    linear, gemm = weight.format.int8_linear, weight.format.fused_gemm
    if not (linear and gemm) or weight.offsets is not None:  # offsets take a weight off the int8 grid
        return False
    return ours_leads(OPS[linear], rows.like, rows.count) and ours_leads(OPS[gemm], rows.like, rows.count)


def _fused_gemm(borrowed: Borrowed | None, rows: Input) -> Callable[..., Tensor] | None:
    """Our GEMM on rows that are quantized once. It takes the fields of an `Epilogue`."""
    if borrowed is None or not borrowed.int8_rows:
        return None
    weight = borrowed.weight
    assert isinstance(weight, Weight)
    if not ((gemm := weight.format.fused_gemm) and gemm_is_ours(weight, rows)):
        return None
    codes, row_scales = rows.codes(weight.rotation)
    epilogue: dict[str, Any] = {"dtype": rows.like.dtype, "bias": borrowed.bias}
    if borrowed.low_rank:
        epilogue |= borrowed.low_rank._asdict()
    return partial(run_step, gemm, codes=codes, row_scales=row_scales, **weight.in_use(), **epilogue)


def may_overwrite(linear: Any) -> bool:
    """Whether its result is ours. Another pack's layer may keep what it has returned, as a cache does."""
    return has_plain_forward(linear)


def _activated(hidden: Tensor, name: str, spent: bool) -> Input:
    """As ComfyUI's `linear_input_act` takes them."""
    x, other = hidden.chunk(2, -1) if name == "swiglu" else (hidden, None)
    rows = Input(x, spent=spent, activation=name, other=other)
    if hasattr(comfy.ops, "linear_input_act"):  # and so its comfy-kitchen has the argument
        rows.foldable = {"x": hidden, "input_act": name}
    return rows


def _of_floats(linear: Any, borrowed: Borrowed | None, rows: Input) -> Tensor:
    if borrowed is not None and borrowed.int8_rows and rows.foldable and not borrowed.low_rank:
        op, call = borrowed.call(rows.like)
        if "input_act" in op.parameters:  # the one that won activates as it quantizes, as in stock
            return run(op, call | rows.foldable)
    if borrowed is not None:
        return borrowed.linear(rows.floats(strided=not borrowed.int8_rows))
    x = rows.floats()
    with no_fallback():
        return linear(x)


def _product(linear: Any, borrowed: Borrowed | None, rows: Input) -> Tensor:
    gemm = _fused_gemm(borrowed, rows)
    return gemm() if gemm else _of_floats(linear, borrowed, rows)


def project(linear: Any, rows: Input) -> Tensor:
    with _lent(linear, rows) as borrowed:
        return _product(linear, borrowed, rows)


def project_all(linears: Iterable[Any], rows: Input) -> list[Tensor]:
    """Nothing reads the rows after this."""
    results = [project(linear, rows) for linear in linears]
    rows.release()
    return results


def project_normed(linear: Any, rows: Input, norm: Any, **ending: Any) -> Tensor:
    """Then an RMS norm over the whole width, with any other fields of `Rows`. The result is the caller's own."""
    y = project(linear, rows)
    if rows.last_use:
        rows.release()
    return run_step("fused_rows", x=y, **rms(norm, y), **ending, in_place=may_overwrite(linear))


def add_gated(
    linear: Any,
    rows: Input,
    residual: Tensor,
    gate: Tensor | None = None,
    split: int = 0,
    out: Tensor | None = None,
    index: Tensor | None = None,
) -> Tensor:
    """`residual + gate * linear(rows)`, in `out` or a new tensor. Nothing reads the rows after this."""
    rows.last_use = True
    ending = {"scale": gate, "base": 0.0, "residual": residual, "split": split, "index": index}
    direct = out if out is not None and out.is_contiguous() else None  # our GEMM writes whole rows, one after another
    with _lent(linear, rows) as borrowed:
        gemm = _fused_gemm(borrowed, rows)
        if gemm and index is None:
            y = gemm(residual=residual, gate=gate, split=split, out=direct)
            rows.release()
            return y if out is None or out is direct else out.copy_(y)
        # A GEMM for each frame would waste more on part-filled tiles than a second pass takes.
        if gemm and direct is not None and direct is not residual:
            finish = ready_step("fused_rows", x=direct, **ending, in_place=True)
            gemm(out=direct)
            return finish()
        y = gemm() if gemm else _of_floats(linear, borrowed, rows)
    rows.release()
    return run_step("fused_rows", x=y, **ending, in_place=out is None and may_overwrite(linear), out=out)


def gelu(up: Any, rows: Input) -> Input:
    """An MLP's hidden rows. Nothing reads `rows` after this."""
    (hidden,) = project_all([up], rows)
    return _activated(hidden, "gelu_tanh", may_overwrite(up))


def _halves(borrowed: Borrowed | None, outputs: int, rows: Input) -> tuple[Borrowed, Borrowed] | None:
    """For a layer that is large enough, unless each half would quantize the rows again."""
    if borrowed is None or rows.count * outputs < HALVED_FROM:
        return None
    if borrowed.int8_rows and not _fused_gemm(borrowed, rows):
        return None
    first, second = borrowed.outputs(slice(outputs // 2)), borrowed.outputs(slice(outputs // 2, None))
    return (first, second) if first and second else None


def _gated(hidden: Tensor, up: Any, borrowed: Borrowed | None, rows: Input, finite: bool = False) -> Input:
    """These are a block's largest tensors, so `silu(hidden) * up(rows)` takes the place of `hidden`."""
    if gemm := _fused_gemm(borrowed, rows):
        gemm(gate=hidden, swiglu=True)
        return Input(hidden, spent=True, finite=True) if finite else Input(hidden, spent=True)
    activate = partial(run_step, "fused_rows", activation="swiglu", finite=finite, in_place=True)
    if halves := _halves(borrowed, width := hidden.shape[-1], rows):
        for part, half in zip(hidden.tensor_split([width // 2], -1), halves, strict=True):
            activate(x=part, other=_of_floats(up, half, rows))
    else:
        activate(x=hidden, other=_of_floats(up, borrowed, rows))
    return Input(hidden, spent=True)


def swiglu(gate: Any, up: Any, rows: Input, finite: bool = False) -> Input:
    """`silu(gate(rows)) * up(rows)`, made `finite` as in `Rows`. Nothing reads `rows` after this."""
    if not may_overwrite(gate):
        hidden, other = project_all((gate, up), rows)
        return Input(hidden, activation="swiglu", other=other, finite=finite)
    hidden = project(gate, rows)
    with _lent(up, rows) as borrowed:
        result = _gated(hidden, up, borrowed, rows, finite)
    rows.release()
    return result


def packed_swiglu(gate_and_up: Any, rows: Input) -> Input:
    """The same, from one layer."""
    with _lent(gate_and_up, rows) as borrowed:
        if halves := _halves(borrowed, gate_and_up.out_features, rows):
            result = _gated(_product(gate_and_up, halves[0], rows), gate_and_up, halves[1], rows)
        else:
            result = _activated(_product(gate_and_up, borrowed, rows), "swiglu", may_overwrite(gate_and_up))
    rows.release()
    return result
