"""Attention with another tile, for the self-test to set beside the usual one."""

from dataclasses import replace

from ..gpu import Gpu
from ..other_tiles import other_tile
from .forward import AttentionPlan
from .problems import Attention


class SecondAttention(AttentionPlan):
    choice = 0

    def __init__(self, gpu: Gpu, p: Attention) -> None:
        tile = other_tile(gpu.tuning.other_attention if p.q.shape[-1] <= 128 else (), self.choice, p)
        super().__init__(replace(gpu, tuning=gpu.tuning._replace(attention=tile)), p)


class ThirdAttention(SecondAttention):
    choice = 1
