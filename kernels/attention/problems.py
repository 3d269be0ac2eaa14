"""What the attention kernel computes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Attention(NamedTuple):
    """`softmax(q @ k.T * scale) @ v` on [batch, heads, tokens, channels]. Neighbouring heads of q may share k and v."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float

    def workload(self) -> tuple[torch.dtype, int]:
        # The side of a square with the same work, so that a short prompt's cross-attention is not taken for large.
        return self.q.dtype, math.isqrt(self.q.shape[-2] * self.k.shape[-2])
