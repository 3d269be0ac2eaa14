"""One token of Qwen3-VL-4B, as Krea2's prompt enhancer generates it, at full size with random weights."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import comfy_kitchen
import torch

from ..display import progress
from ..testbed.comfyui import import_comfyui
from .choices import CLOSE, kernel_ms, kernel_profiler, pack, stock, stock_backends

PROMPT = "A lighthouse on a rocky coast at dusk, seen from a small boat."
SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05, "seed": 0}
WARM, PROFILED = 2, 1  # tokens; the second is the one that is captured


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
    profiler, held = kernel_profiler(), []

    def profile(token: int) -> None:
        torch.cuda.synchronize()
        if token == WARM:
            torch.cuda.reset_peak_memory_stats()
            held.append(torch.cuda.memory_allocated())
            profiler.start()
        elif token == WARM + PROFILED:
            profiler.stop()

    _generate(clip, WARM + PROFILED, profile)
    kernels = kernel_ms(profiler)
    return {
        "GPU ms": sum(kernels) / PROFILED,
        "launches": len(kernels) // PROFILED,
        "temporary MiB": (torch.cuda.max_memory_allocated() - held[0]) / 2**20,
    }


class _Host(NamedTuple):
    name: str
    active: Callable[[], AbstractContextManager[Any]]
    timed: tuple[int, int]  # tokens in the first round and in the second


def _hosts(clip: Any) -> list[_Host]:
    """As ComfyUI 0.33 generates, and as later releases do on a card without fp8 units and on one with them."""
    import comfy.model_management
    from comfy.text_encoders import llama

    hosts = [_Host("Python", nullcontext, (3, 8))]
    if hasattr(llama, "FixedKV") and comfy_kitchen.flash_attention_decode_is_available(clip.patcher.load_device):
        from ..testbed.generation import newer_generation

        hosts.append(_Host("replay", partial(newer_generation, clip), (12, 32)))
        if comfy.model_management.supports_fp8_compute(clip.patcher.load_device):
            hosts.append(_Host("replay, fp8 matmul", partial(newer_generation, clip, quantized_matmul=True), (12, 32)))
    return hosts


def _contenders(walls: dict[str, list[float]]) -> list[str]:
    """The pack, and each stock choice that may be the fastest. By the best token, because noise only adds time."""
    best = {name: min(times) for name, times in walls.items() if name != "pack"}
    return ["pack", *(name for name, ms in best.items() if ms <= CLOSE * min(best.values()))]


def measure() -> list[dict[str, Any]]:
    """Speed-ups are over the fastest stock choice on the same host. One that is far behind is not profiled."""
    import_comfyui()
    from ..testbed import models

    clip = models.text_encoder("fp8")
    choices: dict[str, Callable[[], Any]] = {"pack": pack} | {
        f"stock {name}": partial(stock, name) for name in stock_backends()
    }
    # Wall time is partly the CPU's, which drifts, so the choices take turns. It comes first: a profiler, once it has
    # run, slows every later launch.
    walls: dict[tuple[_Host, str], list[float]] = {}
    finalists: list[tuple[_Host, str]] = []
    for host in progress("Trying each choice", _hosts(clip)):
        for name in choices:
            with host.active(), choices[name]():
                walls[host, name] = _wall_ms(clip, host.timed[0])
        finalists += [(host, name) for name in _contenders({name: walls[host, name] for name in choices})]
    for host, name in progress("Generating", finalists):
        with host.active(), choices[name]():
            walls[host, name] += _wall_ms(clip, host.timed[1])
    rows: list[dict[str, Any]] = []
    for (host, name), times in walls.items():
        rows.append({"host": host.name, "choice": name, "tokens": len(times), "wall ms": statistics.median(times)})
        if (host, name) in finalists:
            with host.active(), choices[name]():
                rows[-1] |= _on_the_gpu(clip)
    del clip, walls, host
    models.free()
    for first in range(0, len(rows), len(choices)):
        ours, *peers = rows[first : first + len(choices)]
        for clock in ("wall", "GPU"):
            ours[f"{clock} speed-up"] = min(peer.get(f"{clock} ms", math.inf) for peer in peers) / ours[f"{clock} ms"]
    return rows
