"""Whole VAE calls and an upscale with random weights, beside stock with cuDNN and with cudnn off."""

import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import uninstall
from ..dispatch.scope import Setting
from ..ops.sample import Sample
from ..testbed.comfyui import import_comfyui
from .choices import cudnn, difference, pack
from .leaks import compiled_kernels

Row = dict[str, Any]

SIDES = (1024, 1160, 2048, 3072)
MIB = 2**20
# The latent that each decodes, after its channels.
OTHERS = {
    "wan2.2": (4, 44, 80), "ltx": (4, 22, 40), "minimax-h3": (7, 32, 32), "hunyuan": (4, 60, 104),
    "hunyuan1.5": (4, 30, 52), "flux2": (64, 64), "stable-audio": (1024,), "minimax-h3-audio": (2, 200),
}  # fmt: skip


def _peak(call: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """The result, and the MiB that it took beyond what was held before."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return call(), (torch.cuda.max_memory_allocated() - held) / MIB


def _timed(call: Callable[[], Tensor]) -> tuple[float, float, Tensor]:
    """The median of three calls in milliseconds, each waited for, as a workflow's are; the peak in MiB; the result."""
    call()
    result, peak = _peak(call)
    torch.cuda.synchronize()
    seconds = timeit.repeat(lambda: (call(), torch.cuda.synchronize()), number=1, repeat=3)  # type: ignore[func-returns-value]
    return statistics.median(seconds) * 1e3, peak, result.float()


def compare(name: str, call: Callable[[], Tensor], im2col: bool = True) -> Row:
    """On AMD there is no cuDNN column: timing MIOpen would start its search. So there, `im2col` cannot be left out."""
    with pack():
        ms, peak, result = _timed(call)
    row: Row = {"case": name, "ms": ms, "MiB": peak}
    for peer in ("cudnn off",) if torch.version.hip else ("cudnn off", "cuDNN")[not im2col :]:
        try:
            with cudnn(peer == "cuDNN"):
                peer_ms, peer_peak, expected = _timed(call)
        except torch.OutOfMemoryError:
            continue
        row |= {f"{peer} ms": peer_ms, f"{peer} MiB": peer_peak, f"over {peer}": peer_ms / ms}
        row["difference"] = difference(result, expected)
    return row


def _call(vae: Any, way: str, x: Tensor) -> Callable[[], Tensor]:
    """The method is looked up each time, since the pack patches it."""
    return lambda: getattr(vae, way)(x)


def _latent(sample: Sample, vae: Any, height: int, width: int, frames: int = 1) -> Tensor:
    return sample.normal(1, vae.latent_channels, *[frames // 4 + 1] * (vae.latent_dim - 2), height // 8, width // 8)


def growth(name: str, vae: Any, sample: Sample) -> Iterator[Row]:
    """A decode's memory at each size that fits, what ComfyUI is told, and how many kernels the size had compiled."""
    with pack():
        for side in SIDES:
            latent, compiled = _latent(sample, vae, side, side), compiled_kernels()
            told = vae.memory_used_decode(latent.shape, vae.vae_dtype) / MIB
            if told > (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) / MIB:
                return
            peak = _peak(partial(vae.decode, latent))[1]
            yield {
                "case": f"{name} decode {side}",
                "MiB": peak,
                "told MiB": told,
                "compiled": compiled_kernels() - compiled,
            }


def rows() -> Iterator[Row]:
    from ..patches.runs import Binding, bind_copy
    from ..testbed import models, vae_models

    device = torch.device("cuda", torch.cuda.current_device())
    sample = Sample(device, torch.float16)
    for name in ("krea2", "flux"):
        vae = bind_copy(vae_models.vae(name, device), Binding(Setting()))  # each call is a run of its own
        yield compare(f"{name} decode", _call(vae, "decode", _latent(sample, vae, 1024, 1024)))
        yield compare(f"{name} encode", _call(vae, "encode", sample.near(0.5, 1, 1024, 1024, 3)))
        if name == "krea2":
            video = _latent(sample, vae, 480, 832, 33)
            yield compare("33 frames of 480p decode", _call(vae, "decode", video), im2col=False)
        yield from growth(name, vae, sample)
        del vae
        models.free()
    for name, shape in OTHERS.items():
        try:
            vae = bind_copy(vae_models.vae(name, device, None), Binding(Setting()))
        except ImportError:  # an older ComfyUI
            continue
        yield compare(f"{name} decode", _call(vae, "decode", sample.normal(1, vae.latent_channels, *shape)))
        del vae
        models.free()
    picture = sample.near(0.5, 1, 3, 512, 512, dtype=torch.float32)
    for kernel in ("auto", "triton"):  # the self-test times cuDNN where there is one, and its fp32 is TF32
        upscaler = bind_copy(vae_models.esrgan(device), Binding(Setting(kernel=kernel)))
        yield compare(f"ESRGAN x4 in fp32, 512, {kernel}", partial(upscaler, picture))


def measure() -> list[Row]:
    import_comfyui()
    uninstall()
    with torch.inference_mode():
        return list(rows())
