"""Plans with another tile, for the self-test to set beside the usual one: the fastest depends on card and Triton."""

from dataclasses import replace

from .attention import AttentionPlan
from .gpu import Gpu, triton_version
from .linear import DirectPlan
from .plan import Declined
from .problems import Attention, Linear, Problem
from .tuning import Tile, size_class


def _other(tiles: tuple[Tile, ...], choice: int, p: Problem) -> Tile:
    suited = [tile for tile in tiles if tile.since <= triton_version()]
    if len(suited) <= choice or size_class(p.workload()[1]) != "large":
        raise Declined("there is no such tile for this GPU, Triton and size")
    return suited[choice]


class SecondGemm(DirectPlan):
    choice = 0

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        tiles = gpu.tuning.int8._replace(large=_other(gpu.tuning.other_int8, self.choice, p))
        super().__init__(replace(gpu, tuning=gpu.tuning._replace(int8=tiles)), p)


class ThirdGemm(SecondGemm):
    choice = 1


class SecondAttention(AttentionPlan):
    choice = 0

    def __init__(self, gpu: Gpu, p: Attention) -> None:
        tile = _other(gpu.tuning.other_attention if p.q.shape[-1] <= 128 else (), self.choice, p)
        super().__init__(replace(gpu, tuning=gpu.tuning._replace(attention=tile)), p)


class ThirdAttention(SecondAttention):
    choice = 1
