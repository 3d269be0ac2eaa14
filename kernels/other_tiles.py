"""Plans with another tile, for the self-test to set beside the usual one: the fastest depends on card and Triton."""

from dataclasses import replace

import torch

from .gpu import Gpu, triton_version
from .linear import DirectPlan
from .plan import Declined
from .problems import Linear, Problem
from .tuning import Tile, size_class


def other_tile(tiles: tuple[Tile, ...], choice: int, p: Problem) -> Tile:
    suited = [tile for tile in tiles if tile.since <= triton_version()]
    if len(suited) <= choice or size_class(p.workload()[1]) not in ("large", "long"):
        raise Declined("there is no such tile for this GPU, Triton and size")
    return suited[choice]


class SecondGemm(DirectPlan):
    choice = 0

    def __init__(self, gpu: Gpu, p: Linear) -> None:
        if p.epilogue.swiglu and p.epilogue.dtype == torch.float32:
            raise Declined("beside an fp32 gate, a larger tile would spill")
        tiles = gpu.tuning.int8._replace(large=other_tile(gpu.tuning.other_int8, self.choice, p))
        super().__init__(replace(gpu, tuning=gpu.tuning._replace(int8=tiles)), p)


class ThirdGemm(SecondGemm):
    choice = 1
