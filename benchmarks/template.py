"""The Krea2 templates at full size, stage by stage, under `auto` and stock.

The first image includes the self-test and compilation, unless they are cached.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import install
from ..testbed.comfyui import import_comfyui
from .choices import stock, stock_backends
from .token import PROMPT, SAMPLING

ENHANCER_TOKENS = 350  # of the template's 512, what a reported run took
STAGES = ("enhancer", "encoding", "sampling", "decoding")


def _stages(clip: Any, model: Any, vae: Any, skip: tuple[str, ...] = ()) -> dict[str, float]:
    """Seconds. The enhancer's text is random, so a prompt of about its length stands in for it."""
    from ..testbed.sampling import Job, timed_run

    seconds = {}

    def timed(stage: str, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = work()
        torch.cuda.synchronize()
        seconds[stage] = time.perf_counter() - start
        return result

    with torch.inference_mode():
        if "enhancer" not in skip:
            timed("enhancer", lambda: clip.generate(clip.tokenize(PROMPT), max_length=ENHANCER_TOKENS, **SAMPLING))
        prompt = timed("encoding", lambda: clip.encode_from_tokens_scheduled(clip.tokenize(" ".join([PROMPT] * 22))))
        latent = timed("sampling", lambda: timed_run(model, Job(steps=8), prompt).latent)
        timed("decoding", lambda: vae.decode(latent))
    return seconds


def _row(name: str, seconds: dict[str, float], against: dict[str, float] | None = None) -> dict[str, Any]:
    row: dict[str, Any] = {"run": name, **{f"{stage} s": seconds[stage] for stage in STAGES}}
    row["total s"] = sum(seconds.values())
    if against:
        row["speed-up"] = sum(against.values()) / row["total s"]
        row["without the enhancer"] = sum(against[s] for s in STAGES[1:]) / sum(seconds[s] for s in STAGES[1:])
    return row


def rows() -> Iterator[dict[str, Any]]:
    import_comfyui()
    from ..testbed import models, vae_models

    start = time.perf_counter()
    install()
    start_up = {"start-up s": time.perf_counter() - start}
    clip = models.text_encoder("fp8")
    vae = vae_models.vae("krea2", clip.patcher.load_device)
    ours: dict[str, float] = {}
    theirs: dict[str, float] = {}
    for format in ("int8", "fp8"):
        model = models.diffusion_model("krea2", format)
        skip = ("enhancer",) if ours else ()  # it is the same for both
        install()
        first = _stages(clip, model, vae, skip)
        if not ours:
            yield _row(f"{format}, first image", first) | start_up
        ours = ours | _stages(clip, model, vae, skip)
        with stock(stock_backends()[0]):
            _stages(clip, model, vae, ("enhancer",))
            theirs = theirs | _stages(clip, model, vae, skip)
        yield _row(format, ours, theirs)
        yield _row(f"{format}, stock", theirs)
        del model
        models.free()


def measure() -> list[dict[str, Any]]:
    return list(rows())
