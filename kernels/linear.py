"""A linear layer: the row kernel if the input needs one, then a GEMM with the stored or the expanded weight."""

from typing import Any

import torch
from torch import Tensor

from ..formats.int8 import INT8
from .decode import DecodePlan
from .gemm import GemmPlan, Normed, can_share_a_launch
from .gpu import Gpu
from .plan import Declined, Plan, require_floats
from .problems import Decode, Linear, Rows, Weight
from .rows import RowsPlan
from .stored import weight_values
from .strides import vector_stride


def _is_untouched(rows: Rows) -> bool:
    steps = zip(rows[1:], Rows(rows.x)[1:], strict=True)
    return not any(isinstance(step, Tensor) or step != default for step, default in steps)


class _Input:
    """The left operand and its row scales, if it has them."""

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        if p.others or p.gated:
            raise Declined("several weights take one row and its RMS norm, and are not expanded")
        x, w = p.rows.x, p.weight
        weight_values(w)
        if x.ndim == 0 or p.rows.shape[-1] != w.columns:
            raise ValueError(f"an input of shape {list(x.shape)} does not fit a weight of {[len(w.data), w.columns]}")
        if p.row_scales is None:
            require_floats(x)
        elif (x.dtype, p.row_scales.dtype) != (torch.int8, torch.float32):
            raise Declined("quantized rows that are not int8 with fp32 scales")
        self._plan = None if _is_untouched(p.rows) else RowsPlan(gpu, p.rows, x.dtype)
        self.launches = self._plan.launches if self._plan else []

    def planned(self, p: Linear) -> tuple[Tensor, Tensor | None]:
        return (self._plan.out, self._plan.row_scales) if self._plan else (p.rows.x, p.row_scales)

    def __call__(self, p: Linear) -> Any:
        if self._plan is None:
            return p.rows.x, p.row_scales
        return self._plan(p.rows) if p.rows.levels else (self._plan(p.rows), None)


def _without_norm(p: Linear) -> Linear | None:
    """What is left, if the GEMM can do the norm. Each of its programs repeats that, so it is for one row alone."""
    rows = p.rows
    if rows.norm != "rms" or rows.gain is None or p.row_scales is not None or p.workload()[1] != 1:
        return None
    rest = rows._replace(norm=None, eps=0.0, gain=None)
    return Linear(rest, p.weight, p.epilogue) if _is_untouched(rest) and can_share_a_launch([p.weight]) else None


def _normed(p: Linear) -> Normed:
    assert p.rows.gain is not None
    return Normed(p.rows.gain, p.rows.eps, p.others, p.gated)


class DirectPlan(Plan):
    """Decodes the weight inside the GEMM: no temporary but the quantized rows."""

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        rest = _without_norm(p)
        self._norms = rest is not None
        self._input = _Input(gpu, rest or p)
        self._gemm = GemmPlan(gpu, *self._input.planned(p), p.weight, p.epilogue, _normed(p) if rest else None)
        self.launches = [*self._input.launches, *self._gemm.launches]
        self.risk = self._gemm.risk

    def __call__(self, p: Linear) -> Tensor:
        a, row_scales = self._input(p)
        return self._gemm.multiply(a, row_scales, p.weight, p.epilogue, _normed(p) if self._norms else None)


class ExpandedPlan(Plan):
    """Decodes the weight once, not once for each tile of rows: to int8 for our GEMM, or to floats for torch's."""

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        self._input = _Input(gpu, p)
        a, row_scales = self._input.planned(p)
        self._decode = DecodePlan(gpu, Decode(p.weight._replace(rotation=0), a.dtype))
        self.launches = [*self._input.launches, *self._decode.launches]
        self._gemm, e = None, p.epilogue
        if a.dtype == torch.int8:
            self._gemm = GemmPlan(gpu, a, row_scales, Weight(INT8, self._decode.out, p.weight.scale), e)
            self.launches += self._gemm.launches
            self.risk = self._gemm.risk
        elif e.gate is not None or e.residual is not None or e.out is not None:
            raise Declined("torch's GEMM takes no gate, residual or output")
        elif e.dtype != a.dtype or (e.bias is not None and e.bias.dtype != a.dtype):
            raise Declined("torch's GEMM takes one dtype")
        else:
            vector_stride("the bias", e.bias, len(p.weight.data))

    def __call__(self, p: Linear) -> Tensor:
        a, row_scales = self._input(p)
        expanded = self._decode(Decode(p.weight, a.dtype))
        if self._gemm is None:
            return torch.nn.functional.linear(a, expanded, p.epilogue.bias)
        return self._gemm.multiply(a, row_scales, Weight(INT8, expanded, p.weight.scale), p.epilogue)
