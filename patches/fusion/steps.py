"""What fused blocks are made of. Each step runs our kernel or raises `Declined`; only a product may be another's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import comfy.ops
from torch import Tensor, nn

from ...dispatch.decide import NothingWorks, decision_for, ours_leads, run
from ...dispatch.table import OPS
from ...kernels.plan import Declined
from ...ops.op import Call, Op
from ..attention import by_head
from ..borrow import borrow, is_plain_linear

HALVED_FROM = 2**25  # elements of a SwiGLU whose memory is worth two more launches

# The linears that quantize their input: the op for rows that are quantized already, and the weight's arguments.
_PRODUCTS = {
    "int8_linear": ("fused_int8_product", ("weight", "weight_scale")),
    "w4a8_int8_linear": ("fused_w4a8_product", ("qdata", "s_rel", "s_channel", "codebook", "group_size")),
}


def run_step(name: str, **call: Any) -> Any:
    op = OPS[name]
    try:
        decision = decision_for(op, call)
    except NothingWorks as error:
        raise Declined(str(error)) from None
    if decision.implementation not in op.plans:
        raise Declined(f"{name}: {decision.reason}")
    return decision.run(**call)


class Input:
    """Rows that one or more linears read. The pass that makes them, in whichever form they need, runs once."""

    def __init__(self, x: Tensor, **steps: Any) -> None:
        """`steps` are fields of `Rows`."""
        self.like, self.count = x.new_empty(0), x.shape[:-1].numel()
        self._steps = {"x": x, **steps}
        self._made: dict[int | None, Any] = {} if steps else {None: x}
        self.last_use = False  # lets go of the sources before the product needs its memory

    def _make(self, key: int | None, **output: int) -> Any:
        if key not in self._made:
            self._made[key] = run_step("fused_rows", **self._steps, **output)
        if self.last_use:
            self._steps = {}
        return self._made[key]

    def floats(self) -> Tensor:
        return self._make(None)

    def codes(self, rotation: int) -> tuple[Tensor, Tensor]:
        return self._make(rotation, rotation=rotation, levels=127)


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


class Heads:
    """Attention's inputs as [batch, heads, tokens, channels], filled in from one or more runs of tokens.

    q lies token by token, so that attention's result does too. k and v lie head by head: every tile of queries
    reads them again, and on gfx1151 SDPA is five times slower on long strided ones.
    """

    def __init__(self, like: Tensor, tokens: int, heads: int, kv_heads: int, channels: int, freqs: Tensor) -> None:
        if freqs is None or freqs.ndim != 6 or freqs.shape[2] != tokens:
            raise Declined("the call has no position for each token")
        self.q = like.new_empty(len(like), tokens, heads, channels).transpose(1, 2)
        self.k, self.v = like.new_empty(2, len(like), kv_heads, tokens, channels)
        self._freqs, self._filled = freqs, 0

    def append(self, qkv: Sequence[Tensor], gains: Sequence[Tensor], eps: float, gain_base: float = 0.0) -> None:
        """Norms and rotates [batch, tokens, width] projections into place."""
        start, count = self._filled, qkv[0].shape[1]
        self._filled += count
        q, k, v = (by_head(x, self.q.shape[3]) for x in qkv)
        whole = self._freqs, self.q, self.k, self.v
        freqs, q_out, k_out, v_out = whole if count == self.q.shape[2] else (x.narrow(2, start, count) for x in whole)
        run_step(
            "fused_rope", q=q, k=k, v=v, freqs_cis=freqs, q_scale=gains[0], k_scale=gains[1], eps=eps,
            q_out=q_out, k_out=k_out, v_out=v_out, gain_base=gain_base,
        )  # fmt: skip


def shared_eps(q_norm: Any, k_norm: Any) -> Any:
    if q_norm.eps != k_norm.eps:
        raise Declined("q and k have different norms")
    return q_norm.eps
