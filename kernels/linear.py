"""A linear layer: the row kernel if the input needs one, then a GEMM with the stored or the expanded weight."""

import torch
from torch import Tensor

from ..formats.int8 import INT8
from .decode import DecodePlan
from .gemm_plan import GemmPlan, Normed, Operands, can_share_a_launch
from .gpu import Gpu
from .low_rank import LowRankPlan, dense_linear
from .parts import PartsPlan
from .plan import Declined, Plan, require_floats
from .problems import Decode, Linear, Rows, Weight
from .rows import RowsPlan
from .stored import depth_of, weight_values
from .strides import vector_stride


def _is_untouched(rows: Rows) -> bool:
    steps = zip(rows[1:], Rows(rows.x)[1:], strict=True)
    return not any(isinstance(step, Tensor) or step != default for step, default in steps)


def _part_dtype(gpu: Gpu, p: Linear) -> torch.dtype | None:
    """For float rows of a type that the card's matrix units do not take. One row does not use them."""
    dtype, rows = p.workload()
    if p.rows.levels or p.row_scales is not None or rows <= 1 or gpu.tuning.can_dot(dtype):
        return None
    # With offsets a weight is split too, and is too small for fp16.
    part = p.weight.format.part_dtype if p.weight.offsets is None else torch.bfloat16
    return part if gpu.tuning.can_dot(part) else None


class _Input:
    """All that comes before the GEMM."""

    def __init__(self, gpu: Gpu, p: Linear, part_dtype: torch.dtype | None = None) -> None:
        if p.others or p.gated:
            raise Declined("several weights take one row and its RMS norm, and are not expanded")
        x, w = p.rows.x, p.weight
        weight_values(w)
        if x.ndim == 0 or p.rows.shape[-1] != depth_of(w):
            raise ValueError(f"an input of shape {list(x.shape)} does not fit a weight of {[len(w.data), depth_of(w)]}")
        if p.row_scales is None:
            require_floats(x)
        elif (x.dtype, p.row_scales.dtype) != (torch.int8, torch.float32):
            raise Declined("quantized rows that are not int8 with fp32 scales")
        self._rows = None if _is_untouched(p.rows) else RowsPlan(gpu, p.rows, x.dtype)
        rows = self._planned_rows(p)
        unmerged = p.epilogue.down is not None or p.epilogue.up is not None
        self.low_rank = LowRankPlan(gpu, p, rows) if unmerged else None
        self.parts = 2 if part_dtype and x.dtype == torch.float32 and not p.one_pass else 1
        self._split = PartsPlan(gpu, rows.a, part_dtype, self.parts) if part_dtype else None
        self.launches = [each for plan in (self._rows, self.low_rank, self._split) if plan for each in plan.launches]

    def _planned_rows(self, p: Linear) -> Operands:
        return Operands(self._rows.out, self._rows.row_scales) if self._rows else Operands(p.rows.x, p.row_scales)

    def planned(self, p: Linear) -> Operands:
        """What the GEMM will get. It may be the call's own input, which a plan must not keep."""
        operands = Operands(self._split.out, self._split.row_scales) if self._split else self._planned_rows(p)
        return operands._replace(low=self.low_rank.out) if self.low_rank else operands

    def rows(self, p: Linear) -> Operands:
        if self._rows is None:
            return Operands(p.rows.x, p.row_scales)
        result = self._rows(p.rows)
        return Operands(result) if isinstance(result, Tensor) else Operands(*result)

    def __call__(self, p: Linear) -> Operands:
        operands = self.rows(p)
        low = self.low_rank(p, operands) if self.low_rank else None
        if self._split:
            return Operands(*self._split(operands.a), low)
        return operands if low is None else operands._replace(low=low)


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
    """Decodes the weight inside the GEMM: no temporary but the rows, quantized or in parts."""

    floats: torch.dtype | None = None

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        rest = _without_norm(p)
        self._norms = rest is not None
        self._input = _Input(gpu, rest or p, _part_dtype(gpu, p))
        normed = _normed(p) if rest else None
        operands = self._input.planned(p)
        self._gemm = GemmPlan(gpu, operands, p.weight, p.epilogue, normed, self._input.parts, self.floats)
        self.launches = [*self._input.launches, *self._gemm.launches]
        self.risk = self._gemm.risk

    def __call__(self, p: Linear) -> Tensor:
        return self._gemm.multiply(self._input(p), p.weight, p.epilogue, _normed(p) if self._norms else None)


class HalfPlan(DirectPlan):
    """Multiplies int8 rows and weights as fp16, which holds both exactly, on a card whose int8 dot is a risk."""

    floats = torch.float16

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        if not gpu.tuning.int8_gemm_risk or not (p.rows.levels or p.row_scales is not None):
            raise Declined("there is no int8 dot to avoid")
        super().__init__(gpu, p)


class ExpandedPlan(Plan):
    """Decodes the weight once, not once for each tile of rows: to int8 for our GEMM, or to floats for torch's."""

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        if p.rows.x.dtype == torch.float32 and gpu.tuning.matrix_units and _part_dtype(gpu, p):
            raise Declined("torch's GEMM would leave the matrix units idle")
        self._input = _Input(gpu, p)
        operands = self._input.planned(p)
        dtype = operands.a.dtype
        self._decode = DecodePlan(gpu, Decode(p.weight._replace(rotation=0), dtype))
        self.launches = [*self._input.launches, *self._decode.launches]
        self._gemm, e = None, p.epilogue
        if dtype == torch.int8:
            self._gemm = GemmPlan(gpu, operands, Weight(INT8, self._decode.out, p.weight.scale), e)
            self.launches += self._gemm.launches
            self.risk = self._gemm.risk
        elif e.gate is not None or e.residual is not None or e.out is not None:
            raise Declined("torch's GEMM takes no gate, residual or output")
        elif e.dtype != dtype or (e.bias is not None and e.bias.dtype != dtype):
            raise Declined("torch's GEMM takes one dtype")
        else:
            vector_stride("the bias", e.bias, len(p.weight.data))

    def __call__(self, p: Linear) -> Tensor:
        operands, e = self._input(p) if self._gemm else self._input.rows(p), p.epilogue
        expanded = self._decode(Decode(p.weight, operands.a.dtype))
        if self._gemm:
            return self._gemm.multiply(operands, Weight(INT8, expanded, p.weight.scale), e)
        if p.weight.padding:
            expanded = expanded[:, : depth_of(p.weight)]
        if self._input.low_rank and e.up is not None:
            return dense_linear(operands.a, expanded, e.bias, self._input.low_rank.turned(p), e.up, owned=True)
        return torch.nn.functional.linear(operands.a, expanded, e.bias)
