"""Seeded random tensors for the table's cases."""

import torch
from torch import Tensor

from ..kernels.gpu import INTERPRETED
from ..kernels.plan import cdiv
from ..kernels.tuning import SMALL_ROWS

KREA2_TOKENS = 4352  # a 1024x1024 image and a prompt


class Sample:
    """On the meta device it makes shapes alone. In the interpreter, rows and outputs are cut to a few."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self._generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)

    def rows(self, count: int) -> int:
        return SMALL_ROWS + 1 + count % 3 if INTERPRETED and count > SMALL_ROWS else count

    def outputs(self, count: int, multiple: int = 1) -> int:
        return cdiv(min(count, 80) if INTERPRETED else count, multiple) * multiple

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device, generator=self._generator)

    def near(self, value: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Within half of `value`."""
        return ((torch.rand(shape, device=self.device, generator=self._generator) + 0.5) * value).to(dtype)

    def bytes(self, *shape: int, low: int = 0, high: int = 256) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=self.device, generator=self._generator)

    def codes(self, *shape: int) -> Tensor:
        return self.bytes(*shape).view(torch.int8)
