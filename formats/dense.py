"""fp16 and bf16, with any strides. Stock makes an fp32 copy of such a weight for each GEMM of a text encoder."""

import torch
from torch import Tensor

from ..kernels.problems import Weight
from ..kernels.stored import load_plain
from .base import Draws, Format


class Dense(Format):
    bits, plain = 16, True
    load = load_plain

    @property
    def packed(self) -> bool:
        return False

    def columns_in(self, width: int) -> int:
        return width

    def codes(self, w: Weight) -> Tensor:
        return w.data

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        return Weight(self, s.normal(rows, columns).mul_(columns**-0.5).to(self.dtypes[0]))

    def expanded(self, w: Weight, dtype: torch.dtype) -> Tensor:
        return w.data.to(dtype)


class Fp16(Dense):
    dtypes, exact_in_bf16 = (torch.float16,), False
    float_linear = "fp16_weight_linear"


class Bf16(Dense):
    dtypes, part_dtype = (torch.bfloat16,), torch.bfloat16
    float_linear = "bf16_weight_linear"


FP16, BF16 = FORMATS = Fp16("fp16"), Bf16("bf16")
BY_DTYPE = {format.dtypes[0]: format for format in FORMATS}
