"""Text encoding and VAE calls under `auto` beside stock, through the nodes, at sizes that nothing was tuned to."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from ..dispatch.scope import Setting
from ..testbed.comfyui import import_comfyui
from .choices import difference, in_turns, pack, stock, stock_backends

WORDS = (1, 40, 300, 1000)
PICTURES = ((1, 256, 256), (4, 512, 512), (1, 592, 1488), (2, 1200, 816))  # batch, height, width


def _compare(model: str, job: str, call: Callable[[Any], Any], bound: Any, plain: Any) -> dict[str, Any]:
    def run(choice: str) -> tuple[float, torch.Tensor]:
        with pack() if choice == "ours" else stock(choice):
            times = []
            for _ in range(2):  # the first follows an install, which a server does once
                start = time.perf_counter()
                result = call(bound if choice == "ours" else plain)
                torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
        return min(times), result

    runs = in_turns([partial(run, choice) for choice in ("ours", stock_backends()[0])], 0.5)
    ours, theirs = (min(results, key=lambda result: result[0]) for results in runs)
    row = {"model": model, "job": job, "ms": ours[0] * 1e3, "speed-up": theirs[0] / ours[0]}
    return row | {"difference": difference(ours[1].float(), theirs[1].float())}


def text_rows() -> Iterator[dict[str, Any]]:
    from ..patches.runs import Binding, bind_clip
    from ..testbed import models

    def encode(tokens: Any, clip: Any) -> torch.Tensor:
        return clip.encode_from_tokens_scheduled(tokens)[0][0]

    clip = models.text_encoder("fp8")
    for words in WORDS:
        call = partial(encode, clip.tokenize(" ".join(["sea"] * words)))
        yield _compare("Qwen3-VL-4B fp8", f"tokens {words}", call, bind_clip(clip, Binding(Setting())), clip)


def vae_rows(name: str) -> Iterator[dict[str, Any]]:
    from ..patches.runs import Binding, bind_copy
    from ..testbed import vae_models

    device = torch.device("cuda", torch.cuda.current_device())
    vae = vae_models.vae(name, device)
    vae.not_video = True  # or a batch of pictures would be taken for frames
    for batch, height, width in PICTURES:
        picture, job = torch.rand(batch, height, width, 3, device=device), f"width {width}, height {height}"
        for way, x in (("encode", picture), ("decode", vae.encode(picture))):
            bound = bind_copy(vae, Binding(Setting()))
            yield _compare(f"{name} VAE {way}", f"{job}, batch {batch}", methodcaller(way, x), bound, vae)


def measure() -> list[dict[str, Any]]:
    import_comfyui()
    with torch.inference_mode():
        return sorted([*vae_rows("krea2"), *vae_rows("flux"), *text_rows()], key=lambda row: row["speed-up"])
