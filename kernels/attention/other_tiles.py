"""Attention with another tile, for the self-test to set beside the usual one."""

from dataclasses import replace

import torch

from ..gpu import Gpu
from ..other_tiles import other_tile
from .plan import AttentionPlan
from .problems import Attention


class SecondAttention(AttentionPlan):
    choice = 0

    def __init__(self, gpu: Gpu, p: Attention) -> None:
        longer = p.q.dtype == torch.float16 and p.mask is None  # with a mask they spill
        tiles = gpu.tuning.other_attention + gpu.tuning.other_fp16_attention * longer
        suits = p.q.shape[-1] <= 128 and gpu.tuning.can_dot(p.q.dtype)
        tile = other_tile(tiles if suits else (), self.choice, p)
        super().__init__(replace(gpu, tuning=gpu.tuning._replace(attention=tile)), p)


class ThirdAttention(SecondAttention):
    choice = 1
