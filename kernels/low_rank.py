"""A LoRA that is not merged: `rows @ (weight + up @ down).T` as `rows @ weight.T + (rows @ down.T) @ up.T`."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..formats import dense
from .gemm_plan import GemmPlan, Operands
from .gpu import Gpu
from .plan import Declined, Plan, placeholder
from .problems import Epilogue, Linear, Rows, Weight
from .rows import RowsPlan
from .stored import depth_of
from .tuning import Tiles


def add_low_rank(y: Tensor, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """For a `y` that another's GEMM has made of `x`, and that is ours to change."""
    y = y.contiguous()
    y.view(-1, len(up)).addmm_(functional.linear(x, down).flatten(0, -2) if x.ndim > 1 else (down @ x)[None], up.T)
    return y


def dense_linear(x: Tensor, w: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, owned: bool = False) -> Tensor:
    """By torch's GEMM. With more rows than columns, merging moves fewer bytes. That changes an `owned` w."""
    if x.shape[:-1].numel() > x.shape[-1]:
        return functional.linear(x, w.addmm_(up, down) if owned else w.addmm(up, down), bias)
    y = functional.linear(functional.linear(x, down), up, bias).contiguous()
    y.view(-1, len(w)).addmm_(x.reshape(-1, x.shape[-1]), w.T)
    return y


class LowRankPlan(Plan):
    """Takes the rows down, from what the GEMM gets of them: rotated, and perhaps quantized."""

    def __init__(self, gpu: Gpu, p: Linear, operands: Operands) -> None:
        down, up, dtype = p.epilogue.down, p.epilogue.up, p.workload()[0]
        if down is None or up is None:
            raise ValueError("a LoRA has both `down` and `up`")
        if down.ndim != 2 or (*up.shape, down.shape[1]) != (len(p.weight.data), len(down), depth_of(p.weight)):
            raise ValueError(f"a LoRA of shapes {list(up.shape)} and {list(down.shape)} does not fit the weight")
        if not (down.dtype == up.dtype == dtype and up.is_contiguous() and len(down)):
            raise Declined("a LoRA that is empty, has gaps, or is not of the rows' type")
        self.out = placeholder((*operands.a.shape[:-1], len(down)), dtype)
        by_our_gemm = operands.a.dtype == torch.int8 and dtype != torch.float32
        turned = torch.float16 if by_our_gemm and not gpu.tuning.can_dot(dtype) else dtype
        self._turn = self._gemm = None
        if p.weight.rotation or turned != dtype:
            self._turn = RowsPlan(gpu, Rows(down, rotation=p.weight.rotation), turned)
            down = self._turn.out
        if by_our_gemm:
            # A rank is a few outputs, so only short tiles give every core some.
            short = gpu.tuning.packed.small
            gpu = replace(gpu, tuning=gpu.tuning._replace(packed=Tiles(short, short, short)))
            self._gemm = GemmPlan(gpu, operands, Weight(dense.BY_DTYPE[turned], down), Epilogue(dtype), floats=turned)
        self.launches = [launch for plan in (self._turn, self._gemm) if plan for launch in plan.launches]

    def turned(self, p: Linear) -> Tensor:
        """`down`, rotated as the weight is."""
        down = p.epilogue.down
        assert down is not None
        turned = self._turn(Rows(down)) if self._turn else down
        assert isinstance(turned, Tensor)
        return turned

    def __call__(self, p: Linear, operands: Operands) -> Tensor:  # type: ignore[override]
        down, (a, row_scales, _) = self.turned(p), operands
        if self._gemm:
            return self._gemm.multiply(operands, Weight(dense.BY_DTYPE[down.dtype], down), Epilogue(self.out.dtype))
        low = functional.linear(a.to(down.dtype), down).contiguous()
        return low if row_scales is None else low.mul_(row_scales.view(*low.shape[:-1], 1))
