"""What a benchmark sets side by side in one process: stock ComfyUI on each comfy-kitchen backend, and the pack."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from comfy_kitchen import registry
from torch import Tensor
from torch.nn.attention import SDPBackend

from .. import install, uninstall
from ..dispatch.candidates import NATIVE
from ..dispatch.scope import Scope
from ..internals.of_kitchen import registry_tables

T = TypeVar("T")

CLOSE = 1.15  # a stock choice within this factor of the fastest in a first, short round goes on


def stock_backends() -> list[str]:
    """Those that load here, even if ComfyUI has switched them off."""
    *_, modules = registry_tables()
    return [name for name in (NATIVE, "triton", "eager") if name in modules]


@contextmanager
def stock(backend: str) -> Iterator[None]:
    """Without the pack. An op that the backend lacks runs on eager."""
    uninstall()
    order, switched_off, _, _ = registry_tables()
    priority, disabled = list(order), backend in switched_off
    registry.enable(backend)
    registry.set_priority([backend, "eager"])
    try:
        yield
    finally:
        registry.set_priority(priority)
        if disabled:
            registry.disable(backend)


@contextmanager
def pack() -> Iterator[Scope]:
    """With the pack, in one scope for every run inside that has no node."""
    install()
    try:
        with Scope().active() as scope:
            yield scope
    finally:
        uninstall()


@contextmanager
def cudnn(enabled: bool) -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@contextmanager
def cudnn_attention() -> Iterator[None]:
    """ComfyUI prefers flash attention, which torch lacks on Windows. cuDNN's can be twice as fast."""
    import comfy.ops

    priority = comfy.ops.SDPA_BACKEND_PRIORITY
    priority.insert(0, priority.pop(at := priority.index(SDPBackend.CUDNN_ATTENTION)))
    try:
        yield
    finally:
        priority.insert(at, priority.pop(0))


def stock_set_ups() -> Iterator[str]:
    """Enters each in turn, and names it. On AMD, comfy-kitchen's Triton backend is left out: it can fault the GPU."""
    is_nvidia = torch.cuda.is_available() and not torch.version.hip
    for backend in stock_backends():
        if is_nvidia or backend != "triton":
            with stock(backend):
                yield backend
                if is_nvidia:
                    with cudnn_attention():
                        yield f"{backend}, cuDNN attention"


def in_turns(choices: Sequence[Callable[[], T]], seconds: float = 1.0) -> list[list[T]]:
    """Each choice's results, over rounds that last about that long in all. A CPU's speed drifts, so they alternate.

    The first round, which compiles, is left out.
    """
    for choice in choices:
        choice()
    rounds: list[list[T]] = []
    end = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < end:
        rounds.append([choice() for choice in choices])
    return [list(results) for results in zip(*rounds, strict=True)]


def kernel_profiler() -> torch.profiler.profile:
    """Once one has run, every later launch takes the CPU longer."""
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True)


def kernel_ms(profiler: torch.profiler.profile) -> list[float]:
    """Of each launch. Copies to and from the host are none."""
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return [event.device_time / 1e3 for event in on_gpu if not re.search("HtoD|DtoH", event.name)]


def difference(result: Tensor, expected: Tensor) -> float:
    """Relative to the size of what is expected."""
    return float((result - expected).norm() / expected.norm())
