"""What fused blocks are made of. Each step runs our kernel or raises `Declined`; only a GEMM may be another's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..dispatch.decide import decision_for
from ..dispatch.table import OPS
from ..kernels.plan import Declined
from ..patches.attention import by_head
from .proof import proving


def run_step(name: str, **call: Any) -> Any:
    op = OPS[name]
    decision = decision_for(op, call)
    if decision.implementation not in op.plans and not proving.get():
        raise Declined(f"{name}: {decision.reason}")
    return decision.run(**call)


class Input:
    """Rows that one or more linears read. The pass that makes them, in whichever form they need, runs once."""

    def __init__(self, x: Tensor, room: Tensor | None = None, **steps: Any) -> None:
        """`steps` are fields of `Rows`. `room` is for rows with a `lead`: as many spare columns, and then x itself."""
        self.like, self.count = x.new_empty(0), x.shape[:-1].numel()
        self._steps, self._room = {"x": x, **steps}, room
        self._made: dict[int | None, Any] = {} if steps else {None: x}
        self.last_use = False  # lets go of the sources before the GEMM needs its memory

    def _make(self, key: int | None, **output: int) -> Any:
        if key not in self._made:
            self._made[key] = run_step("fused_rows", **self._steps, **output)
        if self.last_use:
            self._steps, self._room = {}, None
        return self._made[key]

    def floats(self, strided: bool = False) -> Tensor:
        """`strided` is for a reader that takes gaps between rows as they are."""
        if strided and self._room is not None and self.last_use:  # a new tensor would take more memory than stock
            lead = self._steps.pop("lead")
            run_step("fused_rows", **self._steps, in_place=True)
            self._room[..., : lead.shape[-1]] = lead
            self._made[None] = self._room
        return self._make(None)

    def codes(self, rotation: int) -> tuple[Tensor, Tensor]:
        return self._make(rotation, rotation=rotation, levels=127)


class Heads:
    """Attention's inputs as [batch, heads, tokens, channels], filled in from one or more runs of tokens.

    q lies token by token, so that attention's result does too. k and v lie head by head: every tile of queries
    reads them again, and on gfx1151 SDPA is five times slower on long strided ones.
    """

    def __init__(self, like: Tensor, tokens: int, heads: int, kv_heads: int, channels: int, freqs: Tensor) -> None:
        if freqs is None or freqs.ndim != 6 or freqs.shape[2] != tokens:
            raise Declined("the call has no position for each token")
        q = like.new_empty(len(like), tokens, heads, channels).transpose(1, 2)
        self.qkv = [q, *like.new_empty(2, len(like), kv_heads, tokens, channels)]
        self._freqs = freqs

    def fill(
        self, qkv: Sequence[Tensor], gains: Sequence[Tensor], eps: float, gain_base: float = 0.0, start: int = 0
    ) -> None:
        """Norms and rotates [batch, tokens, width] projections into place, from the token `start` on."""
        count, (_, _, tokens, channels) = qkv[0].shape[1], self.qkv[0].shape
        q, k, v = (by_head(x, channels) for x in qkv)
        whole = self._freqs, *self.qkv
        freqs, q_out, k_out, v_out = whole if count == tokens else (x.narrow(2, start, count) for x in whole)
        run_step(
            "fused_rope", q=q, k=k, v=v, freqs_cis=freqs, q_scale=gains[0], k_scale=gains[1], eps=eps,
            q_out=q_out, k_out=k_out, v_out=v_out, gain_base=gain_base,
        )  # fmt: skip


def shared_eps(q_norm: Any, k_norm: Any) -> Any:
    if q_norm.eps != k_norm.eps:
        raise Declined("q and k have different norms")
    return q_norm.eps
