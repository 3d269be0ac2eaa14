"""The linear layers of a fused block, with their epilogues."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import comfy.ops
from torch import Tensor, nn

from ..dispatch.decide import ours_leads, run
from ..dispatch.table import OPS
from ..ops.op import Call, Op
from ..patches.borrow import borrow, is_plain_linear
from .steps import Input, run_step

HALVED_FROM = 2**25  # elements of a SwiGLU whose memory is worth two more launches

# The linears that quantize their input: the op for rows that are quantized already, and the weight's arguments.
_PRODUCTS = {
    "int8_linear": ("fused_int8_product", ("weight", "weight_scale")),
    "w4a8_int8_linear": ("fused_w4a8_product", ("qdata", "s_rel", "s_channel", "codebook", "group_size")),
}


class _Layer(NamedTuple):
    of_floats: Callable[..., Tensor]  # takes the input, and if `sliceable`, a slice of the outputs
    fused: Callable[..., Tensor] | None = None  # our product, which takes a `Linear`'s epilogue
    sliceable: bool = False


def _fused_product(op: Op, call: Call, rows: Input) -> Callable[..., Tensor] | None:
    name, stored = _PRODUCTS.get(op.name, ("", ()))
    if not name or call.get("correction") is not None:
        return None
    if not (ours_leads(op, rows.like, rows.count) and ours_leads(OPS[name], rows.like, rows.count)):
        return None
    codes, row_scales = rows.codes(call["convrot_groupsize"] * call.get("convrot", True))
    arguments = {argument: call[argument] for argument in (*stored, "bias")}
    return partial(run_step, name, codes=codes, row_scales=row_scales, **arguments, dtype=rows.like.dtype)


@contextmanager
def _lent(linear: Any, rows: Input) -> Iterator[_Layer]:
    """The layer's product, by whichever implementation won on this GPU. A layer that we cannot read is just called."""
    loan = borrow(linear, rows.like) if is_plain_linear(linear) else ""
    if isinstance(loan, str):
        yield _Layer(linear)
        return
    comfy.ops.run_every_op()
    with loan as (op, call):
        weight = "weight" if op is None else "x" if op.name == "fp8_linear" else None

        def of_floats(x: Tensor, outputs: slice | None = None) -> Tensor:
            arguments = call | {"input" if "input" in call else "x": x}
            if outputs and weight:
                arguments |= {name: call[name][outputs] for name in (weight, "bias") if call[name] is not None}
            return run(op, arguments) if op else nn.functional.linear(**arguments)

        yield _Layer(of_floats, _fused_product(op, call, rows) if op else None, weight is not None)


def project(linear: Any, rows: Input) -> Tensor:
    with _lent(linear, rows) as layer:
        return layer.fused() if layer.fused else layer.of_floats(rows.floats())


def add_gated(linear: Any, rows: Input, residual: Tensor, gate: Tensor, split: int = 0) -> Tensor:
    """`residual + gate * linear(rows)`, in a new tensor. Nothing reads the rows after this."""
    rows.last_use = True
    with _lent(linear, rows) as layer:
        if layer.fused:
            return layer.fused(residual=residual, gate=gate, split=split)
        y = layer.of_floats(rows.floats())
    return run_step("fused_rows", x=y, scale=gate, base=0.0, shift=residual, split=split, in_place=True)


def swiglu(gate: Any, up: Any, rows: Input) -> Tensor:
    """`silu(gate(rows)) * up(rows)`. These are a block's largest tensors, so the result takes the gate's place."""
    hidden = project(gate, rows)
    with _lent(up, rows) as layer:
        if layer.fused:
            return layer.fused(gate=hidden, swiglu=True)
        if not layer.sliceable or hidden.numel() < HALVED_FROM:
            return run_step(
                "fused_rows", x=hidden, activation="swiglu", other=layer.of_floats(rows.floats()), in_place=True
            )
        middle = hidden.shape[-1] // 2
        for half in (slice(middle), slice(middle, None)):
            run_step(
                "fused_rows",
                x=hidden[..., half],
                activation="swiglu",
                other=layer.of_floats(rows.floats(), half),
                in_place=True,
            )
    return hidden
