"""One token of Qwen3-VL-4B, as Krea2's prompt enhancer generates it, at full size with random weights."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ..display import progress
from ..testbed.comfyui import import_comfyui
from .choices import pack, stock, stock_backends

PROMPT = "A lighthouse on a rocky coast at dusk, seen from a small boat."
SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05, "seed": 0}
WARM, TIMED, PROFILED = 1, 8, 2  # tokens
ROUNDS = 3


def _generate(clip: Any, tokens: int, at_token: Callable[[int], None]) -> None:
    """Calls `at_token(0)` after the prompt, and again at the same point of each of that many tokens."""
    model = getattr(clip.cond_stage_model, clip.cond_stage_model.clip).transformer.model
    count = iter(range(tokens + 1))
    with model.norm.register_forward_hook(lambda *_: at_token(next(count))), torch.inference_mode():
        clip.generate(clip.tokenize(PROMPT), max_length=tokens + 1, **SAMPLING)


def _wall_ms(clip: Any) -> list[float]:
    times: list[float] = []
    _generate(clip, WARM + TIMED, lambda _: times.append(time.perf_counter()))  # reading a token's id waits for the GPU
    return [(later - earlier) * 1e3 for earlier, later in pairwise(times[WARM:])]


def _on_the_gpu(clip: Any) -> dict[str, Any]:
    profiler, held = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True), []

    def profile(token: int) -> None:
        torch.cuda.synchronize()
        if token == WARM:
            torch.cuda.reset_peak_memory_stats()
            held.append(torch.cuda.memory_allocated())
            profiler.start()
        elif token == WARM + PROFILED:
            profiler.stop()

    _generate(clip, WARM + PROFILED, profile)
    kernels = [event.device_time for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return {
        "GPU ms": sum(kernels) / PROFILED / 1e3,
        "launches": len(kernels) // PROFILED,
        "temporary MiB": (torch.cuda.max_memory_allocated() - held[0]) / 2**20,
    }


def measure() -> list[dict[str, Any]]:
    """Speed-ups are over the fastest stock choice."""
    import_comfyui()
    from ..testbed import models

    clip = models.text_encoder("fp8")
    choices: dict[str, Callable[[], Any]] = {"pack": pack} | {
        f"stock {name}": partial(stock, name) for name in stock_backends()
    }
    # Wall time is the CPU's, which drifts, so the choices take turns. It comes first: a profiler, once it has run,
    # slows every later launch.
    walls: dict[str, list[float]] = {name: [] for name in choices}
    for name, choice in progress("Generating", [*choices.items()] * ROUNDS):
        with choice():
            walls[name] += _wall_ms(clip)
    rows = []
    for name, choice in choices.items():
        with choice():
            rows.append({"choice": name, "wall ms": statistics.median(walls[name]), **_on_the_gpu(clip)})
    del clip
    models.free()
    ours, *peers = rows
    for clock in ("wall", "GPU"):
        ours[f"{clock} speed-up"] = min(peer[f"{clock} ms"] for peer in peers) / ours[f"{clock} ms"]
    return rows
