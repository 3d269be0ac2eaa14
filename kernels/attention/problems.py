"""What the attention kernels compute."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..tuning import Tokens

WIDEST_HEAD = 256


def is_for_each_query(mask: Tensor | None) -> bool:
    return mask is not None and mask.shape[-2:-1] > (1,)


class Attention(NamedTuple):
    """`softmax(q @ k.T * scale + mask) @ v` on [batch, heads, tokens, channels]. Neighbouring heads may share k and v.

    As in SDPA, False in a boolean mask stands for -inf, and a query with nothing but -inf gives zeros.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    mask: Tensor | None = None  # broadcasts to [batch, heads, queries, keys]
    causal: bool = False  # query i sees keys 0 to i

    def workload(self) -> tuple[torch.dtype, int]:
        # The side of a square with the same work, so that a short prompt's cross-attention is not taken for large.
        return self.q.dtype, Tokens(math.isqrt(self.q.shape[-2] * self.k.shape[-2]))
