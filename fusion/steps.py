"""What fused blocks are made of. Each step runs our kernel or raises `Declined`; only a GEMM may be another's."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules import attention as host_attention
from torch import Tensor, nn

from ..dispatch.candidates import Runner
from ..dispatch.decide import decision_for
from ..dispatch.scope import current_scope
from ..dispatch.table import OPS
from ..internals.of_torch import children_of
from ..kernels.plan import Declined
from ..kernels.problems import FLOATS
from ..ops.op import Call
from ..patches.attention import attend_as_stock, by_head
from ..patches.borrow import Parameters
from ..patches.context import no_fallback
from ..patches.gguf import is_bare_norm
from ..patches.origin import has_stock_forward
from .proof import proving

Steps = dict[str, Any]  # fields of `Rows`


def _runner(name: str, call: Call) -> Runner:
    op = OPS[name]
    decision = decision_for(op, call)
    if decision.implementation not in op.plans and not proving.get():
        raise Declined(f"{name}: {decision.reason}")
    return decision.run


def ready_step(name: str, **call: Any) -> Callable[[], Any]:
    """One that can no longer decline, to follow a change of state."""
    return partial(_runner(name, call), **call)


def run_step(name: str, **call: Any) -> Any:
    return _runner(name, call)(**call)


def is_dry_run() -> bool:
    return current_scope().withheld is not None


@cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class Input:
    """Rows that one or more linears read. The pass that makes them, in whichever form they need, runs once."""

    def __init__(self, x: Tensor, room: Tensor | None = None, spent: bool = False, **steps: Any) -> None:
        """`steps` are fields of `Rows`. `room` is for rows with a `lead`: as many spare columns, and then x itself.

        An x that is `spent` has one reader and no other use, so the rows take its place.
        """
        self.like = _nothing(x.dtype, x.device) if type(x) is Tensor else x.new_empty(0)
        self.count = x.shape[:-1].numel()
        self._steps, self._room, self._spent = {"x": x, **steps}, room, spent
        self._made: dict[int | None, Any] = {} if steps else {None: x}
        self.foldable: Steps = {}  # the same rows, as arguments of comfy-kitchen's `int8_linear`
        self.last_use = False  # lets go of the sources before the GEMM needs its memory

    def _make(self, key: int | None, **output: int) -> Any:
        if key not in self._made:
            self._made[key] = run_step("fused_rows", **self._steps, **output)
        if self.last_use:
            self._steps, self._room, self.foldable = {}, None, {}
        return self._made[key]

    def floats(self, strided: bool = False) -> Tensor:
        """`strided` is for a reader that takes gaps between rows as they are."""
        if strided and self._room is not None and self.last_use:  # a new tensor would take more memory than stock
            lead = self._steps.pop("lead")
            run_step("fused_rows", **self._steps, in_place=True)
            self._room[..., : lead.shape[-1]] = lead
            self._made[None] = self._room
        if self._spent and None not in self._made and (strided or self._steps["x"].is_contiguous()):
            return self._make(None, in_place=True)
        return self._make(None)

    def codes(self, rotation: int) -> tuple[Tensor, Tensor]:
        return self._make(rotation, rotation=rotation, levels=127, in_place=self._spent)

    def release(self) -> None:
        """After its last reader, whoever still refers to it."""
        self._steps, self._room, self._made, self.foldable = {}, None, {}, {}


def by_runs(runs: Iterable[tuple[int, int | None, Any]], x: Tensor) -> Steps:
    """For runs of x's tokens, as (start, stop, vector). A vector's number may be a tensor, with one for each token."""
    tokens, reached = x.shape[-2], 0
    index = x.new_empty(tokens, dtype=torch.int32)
    for start, stop, vector in runs:
        index[start:stop] = vector
        reached = (tokens if stop is None else stop) if start == reached else -1
    if reached < tokens:
        raise Declined("its runs of tokens leave gaps, or overlap")
    return {"index": index}


def by_frame(frames: int, tokens_each: int, x: Tensor) -> Steps:
    """For a vector a frame. Stock repeats each to the size of x."""
    if frames == 1 or tokens_each == 1:
        return {}
    return {"index": torch.arange(x.shape[-2], dtype=torch.int32, device=x.device).floor_divide_(tokens_each)}


def raw(parameter: Tensor, x: Tensor) -> Tensor:
    """On x's device, for a parameter that stock reads without its layer."""
    return comfy.model_management.cast_to(parameter, None if parameter.dtype in FLOATS else torch.float32, x.device)


def _affine(norm: Any, x: Tensor) -> list[Any]:
    with Parameters(norm, x) as lent:
        # The next loan may reuse their memory.
        return [
            each if each is own else torch.clone(each)  # type: ignore[arg-type]
            for each, own in zip(lent, (norm.weight, norm.bias), strict=True)
        ]


def gain_of(norm: Any, x: Tensor) -> Tensor:
    if not isinstance(norm, nn.RMSNorm):
        raise Declined("a norm that is not an RMS norm")
    return _affine(norm, x)[0]


@cache
def _default_eps(dtype: torch.dtype, device: torch.device) -> float:
    """`rms_norm` without an eps takes that of fp32 or of its input, depending on the release of torch."""
    small = torch.full((8,), 2**-10, dtype=dtype, device=device)
    return torch.finfo(torch.float32 if nn.functional.rms_norm(small, (8,))[0] > 0.5 else dtype).eps


def eps_of(x: Tensor, *norms: Any) -> float:
    """Of RMS norms that share a launch."""
    if any(norm.eps != norms[0].eps for norm in norms):
        raise Declined("q and k have different norms")
    return _default_eps(x.dtype, x.device) if norms[0].eps is None else norms[0].eps


def rms(norm: Any, x: Tensor) -> Steps:
    return {"norm": "rms", "gain": gain_of(norm, x), "eps": eps_of(x, norm)}


def layer_normed(norm: Any, x: Tensor, call_foreign: bool = True, **modulation: Any) -> Input:
    """A layer norm has either weights of its own or a `modulation`. Another pack's is called, unless we know it."""
    if not isinstance(norm, nn.LayerNorm) or (modulation and norm.weight is not None):
        raise Declined("a norm that is not a bare layer norm")
    if call_foreign and not (has_stock_forward(type(norm)) or is_bare_norm(norm)):
        with no_fallback():
            return Input(norm(x), **modulation)
    if norm.weight is not None:
        modulation = dict(zip(("gain", "shift"), _affine(norm, x), strict=True))
    return Input(x, norm="layer", eps=norm.eps, **modulation)


def rope_(freqs: Tensor, channels: int, *projections: Tensor, **options: Any) -> None:
    """In the place of q, k or both, each [batch, tokens, width]. `options` are as for `fused_rope_`."""
    views = {name: x.unflatten(-1, (-1, channels)) for name, x in zip("qk", projections, strict=False)}
    run_step("fused_rope_", **views, freqs_cis=freqs, **options)


def attention(
    host: Callable[..., Any], owner: Any, qkv: list[Tensor], *args: Any, boxed: bool = False, **kwargs: Any
) -> Tensor:
    """The stock block's very call of its attention function. `qkv` is emptied, so that a kernel may free them.

    On newer ComfyUI the module that is their `owner` may name a kernel, and they are always `boxed`.
    """
    given: list[Any] = [qkv.pop(0) for _ in "qkv"]
    if (preferred := children_of(owner).get("comfy_attention")) is not None:
        boxed, kwargs["preferred_attention"] = True, preferred
    if boxed and not is_dry_run():
        given = list(map(host_attention.AttentionTensorContainer, given))
    return attend_as_stock(host, *given, *args, **kwargs)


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
