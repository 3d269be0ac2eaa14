"""A linear layer: the row kernel if the input needs one, then a product with the stored or the expanded weight."""

from typing import Any

import torch
from torch import Tensor

from .decode import DecodePlan
from .gemm import GemmPlan
from .gpu import Gpu
from .plan import Declined, Plan, require_floats
from .problems import Decode, Linear, Rows, Weight
from .rows import RowsPlan
from .stored import weight_values
from .strides import vector_stride


class _Input:
    """The left operand and its row scales, if it has them."""

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        x, w = p.rows.x, p.weight
        weight_values(w)
        if x.ndim == 0 or p.rows.shape[-1] != w.columns:
            raise ValueError(f"an input of shape {list(x.shape)} does not fit a weight of {[len(w.data), w.columns]}")
        if p.row_scales is None:
            require_floats(x)
        elif (x.dtype, p.row_scales.dtype) != (torch.int8, torch.float32):
            raise Declined("quantized rows that are not int8 with fp32 scales")
        steps = zip(p.rows[1:], Rows(x)[1:], strict=True)
        untouched = not any(isinstance(step, Tensor) or step != default for step, default in steps)
        self._plan = None if untouched else RowsPlan(gpu, p.rows, x.dtype)
        self.launches = self._plan.launches if self._plan else []

    def planned(self, p: Linear) -> tuple[Tensor, Tensor | None]:
        return (self._plan.out, self._plan.row_scales) if self._plan else (p.rows.x, p.row_scales)

    def __call__(self, p: Linear) -> Any:
        if self._plan is None:
            return p.rows.x, p.row_scales
        return self._plan(p.rows) if p.rows.levels else (self._plan(p.rows), None)


class DirectPlan(Plan):
    """Decodes the weight inside the product: no temporary but the quantized rows."""

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        self._input = _Input(gpu, p)
        self._product = GemmPlan(gpu, p, *self._input.planned(p), p.weight)
        self.launches = [*self._input.launches, *self._product.launches]
        self.risk = self._product.risk

    def __call__(self, p: Linear) -> Tensor:
        a, row_scales = self._input(p)
        return self._product.multiply(p, a, row_scales, p.weight)


class ExpandedPlan(Plan):
    """Decodes the weight once, not once for each tile of rows: to int8 for our product, or to floats for torch's."""

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        self._input = _Input(gpu, p)
        a, row_scales = self._input.planned(p)
        self._decode = DecodePlan(gpu, Decode(p.weight._replace(rotation=0), a.dtype))
        self.launches = [*self._input.launches, *self._decode.launches]
        self._product = None
        if a.dtype == torch.int8:
            self._product = GemmPlan(gpu, p, a, row_scales, Weight("int8", self._decode.out, p.weight.scale))
            self.launches += self._product.launches
            self.risk = self._product.risk
        elif p.gate is not None or {p.dtype, p.dtype if p.bias is None else p.bias.dtype} != {a.dtype}:
            raise Declined("torch's product takes one dtype and no residual")
        else:
            vector_stride("the bias", p.bias, len(p.weight.data))

    def __call__(self, p: Linear) -> Tensor:
        a, row_scales = self._input(p)
        expanded = self._decode(Decode(p.weight, a.dtype))
        if self._product is None:
            return torch.nn.functional.linear(a, expanded, p.bias)
        return self._product.multiply(p, a, row_scales, Weight("int8", expanded, p.weight.scale))
