"""The forms in which the attention kernel reads q, k and v, and the copies that make them."""

import torch
from torch import Tensor

from ..gpu import Gpu
from ..language import tl, triton
from ..numerics import index
from ..parts import PartsPlan
from ..plan import Launch, allocate, cdiv, placeholder, power_of_2
from ..strides import common_unit, steps
from ..tuning import LONG_TOKENS, Tile
from .problems import Attention

COPY_BYTES, COPY_SHARE = 2**26, 8  # a group's q, k and v may take this many bytes, or an eighth of the whole


def head_groups(p: Attention) -> int:
    """Into how many to cut the heads, so that copies stay small. One plan must fit every group."""
    heads, size = p.k.shape[1], sum(x.numel() for x in p[:3]) * p.q.element_size()
    aligned = common_unit(p.q.shape[3], *p[:3]) * p.q.element_size() % 16 == 0
    if not aligned or (p.mask is not None and p.mask.ndim > 2 and p.mask.shape[-3] > 1):
        return 1
    wanted = min(cdiv(size, COPY_BYTES), COPY_SHARE, heads)
    return next(count for count in range(max(wanted, 1), heads + 1) if heads % count == 0)


def in_groups(count: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return [tensors] if count == 1 else list(zip(*(x.chunk(count, 1) for x in tensors), strict=True))


def block_of(channels: int) -> int:
    return max(16, power_of_2(channels))


def stride_arguments(channels: int, **tensors: Tensor) -> dict[str, int]:
    unit = common_unit(channels, *tensors.values())
    return {"UNIT": unit, "CHANNELS": channels, "BLOCK": block_of(channels)} | {
        f"stride_{name}{axis}": stride // unit
        for name, x in tensors.items()
        for axis, stride in zip("bht", steps(x), strict=False)
    }


class Operands:
    """As the caller has them. A call gives the kernel's first six arguments: q, k, v and their rows' scales."""

    def __init__(self, gpu: Gpu, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.launches: list[Launch] = []
        self.values = stride_arguments(q.shape[3], q=q, k=k, v=v) | {"PARTS": 0, "TRANSPOSED": False}

    def planned(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        """What a call will give, without copying anything."""
        return q, k, v, None, None, None

    __call__ = planned


@triton.jit(do_not_specialize=["heads", "keys", "stride_vb", "stride_vh", "stride_vt"])
def transpose_values_kernel(
    v_ptr: tl.tensor, out_ptr: tl.tensor, heads: tl.tensor, keys: tl.tensor,
    stride_vb: tl.tensor, stride_vh: tl.tensor, stride_vt: tl.tensor,
    UNIT: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, N: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    program = index(tl.program_id(0), WIDE)
    tiles = tl.cdiv(keys, N)
    batch, head = program // tiles // heads, program // tiles % heads
    row, channel = tl.arange(0, N)[:, None], tl.arange(0, BLOCK)[None, :]
    key = program % tiles * N + row
    v_ptrs = v_ptr + (batch * stride_vb + head * stride_vh + key * stride_vt) * UNIT + channel
    v = tl.load(v_ptrs, (key < keys) & (channel < CHANNELS), other=0.0)
    tl.store(out_ptr + program * (BLOCK * N) + channel * N + row, v)


class TransposedValues(Operands):
    """v as [batch, heads, tiles, BLOCK, N], padded with zeros.

    WMMA wants a channel's keys side by side. From a v that lies token by token, every tile of queries would gather them
    16 bits at a time. A long k with gaps between its tokens is copied too: on gfx1151 it slows SDPA 4 to 8 times.
    """

    def __init__(self, gpu: Gpu, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> None:
        batch, heads, keys, channels = v.shape
        self._k = placeholder(k.shape, k.dtype) if keys > LONG_TOKENS and k.stride(2) != channels else None
        super().__init__(gpu, tile, q, k if self._k is None else self._k, v)
        self.values["TRANSPOSED"] = True
        self._tiles = placeholder((batch, heads, cdiv(keys, tile.n), block_of(channels), tile.n), v.dtype)
        self.launches = [
            Launch(
                gpu, transpose_values_kernel, self._tiles.shape[:3].numel(), (v, self._tiles), warps=4,
                heads=heads, keys=keys, **stride_arguments(channels, v=v), N=tile.n,
            )
        ]  # fmt: skip

    def planned(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        return super().planned(q, k if self._k is None else self._k, self._tiles)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        tiles = allocate(self._tiles, v.device)
        self.launches[0](v, tiles)
        return super().planned(q, k if self._k is None else k.contiguous(), tiles)


class Parts(Operands):
    """Each token's row as fp16 parts and a scale: two parts for fp32, and one for bf16."""

    def __init__(self, gpu: Gpu, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> None:
        count = q.element_size() // 2
        self._plans = [PartsPlan(gpu, x, torch.float16, count) for x in (q, k, v)]
        self.launches = [launch for plan in self._plans for launch in plan.launches]
        parts = {name: plan.out for name, plan in zip("qkv", self._plans, strict=True)}
        self.values = stride_arguments(q.shape[3], **parts) | {"PARTS": count, "TRANSPOSED": False}

    def planned(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        return *(plan.out for plan in self._plans), *(plan.row_scales for plan in self._plans)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        parts, scales = zip(*(plan(x) for plan, x in zip(self._plans, (q, k, v), strict=True)), strict=True)
        return *parts, *scales
