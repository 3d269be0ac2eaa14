"""A large card that passes for a small one, because this process holds the rest of its memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GIB = 2**30
SAMPLE_SECONDS = 0.005


@contextmanager
def leaving(gib: float) -> Iterator[None]:
    """A card that has less free than this is left as it is."""
    torch.cuda.empty_cache()
    held = torch.empty(int(max(0, torch.cuda.mem_get_info()[0] - gib * GIB)), dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del held
        torch.cuda.empty_cache()


class PeakUse:
    """The most that all processes take of what is free when this is made."""

    def __init__(self) -> None:
        self._free = torch.cuda.mem_get_info()[0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Sets `gib`."""
        done, self.gib = threading.Event(), 0.0

        def watch() -> None:
            while not done.wait(SAMPLE_SECONDS):
                self.gib = max(self.gib, (self._free - torch.cuda.mem_get_info()[0]) / GIB)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
