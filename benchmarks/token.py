"""One token of Qwen3-VL-4B, as Krea2's prompt enhancer generates it, at full size with random weights."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import comfy_kitchen
import torch

from ..display import progress
from ..testbed.comfyui import import_comfyui
from .choices import pack, stock, stock_backends

PROMPT = "A lighthouse on a rocky coast at dusk, seen from a small boat."
SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05, "seed": 0}
WARM, PROFILED = 2, 2  # tokens; the second is the one that is captured
ROUNDS = 2


def _generate(clip: Any, tokens: int, at_token: Callable[[int], None]) -> None:
    """Calls `at_token(0)` after the prompt, and again at the same point of each of that many tokens."""
    model = getattr(clip.cond_stage_model, clip.cond_stage_model.clip).transformer.model
    count = iter(range(tokens + 1))
    with model.norm.register_forward_hook(lambda *_: at_token(next(count))), torch.inference_mode():
        clip.generate(clip.tokenize(PROMPT), max_length=tokens + 1, **SAMPLING)


def _wall_ms(clip: Any, tokens: int) -> list[float]:
    times: list[float] = []
    _generate(clip, WARM + tokens, lambda _: times.append(time.perf_counter()))  # reading a token waits for the GPU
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


class _Host(NamedTuple):
    name: str
    active: Callable[[], AbstractContextManager[Any]]
    timed: int  # tokens in a round


def _hosts(clip: Any) -> list[_Host]:
    """As ComfyUI 0.33 generates, and as later releases do on a card without fp8 units and on one with them."""
    import comfy.model_management
    from comfy.text_encoders import llama

    hosts = [_Host("Python", nullcontext, 8)]
    if hasattr(llama, "FixedKV") and comfy_kitchen.flash_attention_decode_is_available(clip.patcher.load_device):
        from ..testbed.generation import newer_generation

        hosts.append(_Host("replay", partial(newer_generation, clip), 24))
        if comfy.model_management.supports_fp8_compute(clip.patcher.load_device):
            hosts.append(_Host("replay, fp8 matmul", partial(newer_generation, clip, quantized_matmul=True), 24))
    return hosts


def measure() -> list[dict[str, Any]]:
    """Speed-ups are over the fastest stock choice on the same host."""
    import_comfyui()
    from ..testbed import models

    clip = models.text_encoder("fp8")
    choices: dict[str, Callable[[], Any]] = {"pack": pack} | {
        f"stock {name}": partial(stock, name) for name in stock_backends()
    }
    # Wall time is partly the CPU's, which drifts, so the choices take turns. It comes first: a profiler, once it has
    # run, slows every later launch.
    walls: dict[tuple[_Host, str], list[float]] = {pair: [] for pair in product(_hosts(clip), choices)}
    for host, name in progress("Generating", [*walls] * ROUNDS):
        with host.active(), choices[name]():
            walls[host, name] += _wall_ms(clip, host.timed)
    rows: list[dict[str, Any]] = []
    for (host, name), times in walls.items():
        with host.active(), choices[name]():
            rows.append({"host": host.name, "choice": name, "wall ms": statistics.median(times), **_on_the_gpu(clip)})
    del clip, walls, host
    models.free()
    for first in range(0, len(rows), len(choices)):
        ours, *peers = rows[first : first + len(choices)]
        for clock in ("wall", "GPU"):
            ours[f"{clock} speed-up"] = min(peer[f"{clock} ms"] for peer in peers) / ours[f"{clock} ms"]
    return rows
