"""Guard bands around the buffers that a kernel is given, or allocates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops.op import Call

BAND = 2**20  # bytes on each side
NAN = 0xFF  # in every float format
# Stray reads of an input's band give NaN, which can be stored as NAN again. An output's band must show that store.
OUTPUT_BAND = 0xA5

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)


class Guards(TorchFunctionMode):
    """While it is entered, uninitialised tensors on the device are full of NaN, and have bands."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._buffers: list[tuple[Tensor, int]] = []

    def around(self, call: Call) -> Call:
        """The same call, moved into buffers with bands. Views of one tensor are still views of one tensor."""
        moved: dict[int, torch.UntypedStorage] = {}

        def move(tensor: Tensor) -> Tensor:
            old = tensor.untyped_storage()
            if old.data_ptr() not in moved:
                moved[old.data_ptr()] = self._storage(old.nbytes(), NAN).copy_(old)
            return _placed(tensor, moved[old.data_ptr()])

        return {name: move(value) if self._is_ours(value) else value for name, value in call.items()}

    def intact(self) -> bool:
        bands = ((band, fill) for buffer, fill in self._buffers for band in (buffer[:BAND], buffer[-BAND:]))
        return all(bool((band == fill).all()) for band, fill in bands)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Call | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS and self._is_ours(result):
            return _placed(result, self._storage(result.untyped_storage().nbytes(), OUTPUT_BAND))
        return result

    def _is_ours(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device == self._device and value.numel() > 0

    def _storage(self, size: int, fill: int) -> Any:
        buffer = torch.full((size + 2 * BAND,), fill, dtype=torch.uint8, device=self._device)
        buffer[BAND:-BAND] = NAN
        self._buffers.append((buffer, fill))
        return buffer.untyped_storage()[BAND : BAND + size]


def _placed(like: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())
