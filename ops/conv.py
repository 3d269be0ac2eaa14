"""Convolutions, and the norms and attention between them. They are not comfy-kitchen's: eager is torch."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from comfy_kitchen import registry
from torch import Tensor
from torch.nn import functional

from ..kernels.conv.attention import PixelAttentionPlan
from ..kernels.conv.convolution import ConvPlan
from ..kernels.conv.norm import NormPlan
from ..kernels.conv.problems import QUERIES, Conv, Norm, PixelAttention
from ..kernels.gpu import INTERPRETED
from ..kernels.plan import Declined
from . import peers
from .op import Call, Op, case
from .reference import formula
from .sample import Sample

_flag = threading.RLock()


@contextmanager
def torch_convolutions(miopen: bool) -> Iterator[None]:
    """Keeps MIOpen off for the calls inside, unless `miopen`. torch has only a global flag for it."""
    if miopen or not torch.version.hip:
        yield
        return
    with _flag:
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = enabled


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...], padding: tuple[tuple[int, int], ...],
    dilation: tuple[int, ...], groups: int = 1, upsample: bool = False, residual: Tensor | None = None,
    channels_last: bool = False, miopen: bool = False,
) -> Conv:  # fmt: skip
    """`miopen` lets eager use MIOpen. A case sets it only where the user has switched MIOpen on."""
    return Conv(x, weight, bias, stride, padding, dilation, groups, upsample, residual, channels_last)


def _padded(x: Tensor, padding: tuple[tuple[int, int], ...]) -> Tensor:
    return functional.pad(x, [side for axis in reversed(padding) for side in axis])


def _eager_conv(miopen: bool = False, **call: Any) -> Tensor:
    p = Conv(**call)
    x = functional.interpolate(p.x, scale_factor=2.0) if p.upsample else p.x
    even = all(before == after for before, after in p.padding)
    x, padding = (x, [before for before, _ in p.padding]) if even else (_padded(x, p.padding), 0)
    with torch_convolutions(miopen):
        convolve: Any = functional.conv2d if p.weight.ndim == 4 else functional.conv3d
        out: Tensor = convolve(x, p.weight, p.bias, p.stride, padding, p.dilation, p.groups)
    return _finished(out, p)


def _finished(out: Tensor, p: Conv) -> Tensor:
    if p.residual is not None:
        out += p.residual
    return out if p.channels_last else out.contiguous()


@formula.register
def _conv_formula(p: Conv, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    """One matrix product a tap, which needs neither MIOpen nor a column buffer."""
    x = p.x.repeat_interleave(2, -1).repeat_interleave(2, -2) if p.upsample else p.x
    x, taps = _padded(x, p.padding).movedim(1, -1), p.weight.shape[2:]
    out: Any = 0 if p.bias is None else p.bias.to(dtype)
    for column, tap in enumerate(itertools.product(*map(range, taps))):
        axes = zip(tap, taps, x.shape[1:], p.stride, p.dilation, strict=False)
        window: Any = (slice(at * gap, size - (count - 1 - at) * gap, step) for at, count, size, step, gap in axes)
        out = (x[(slice(None), *window)].to(dtype) @ p.weight.flatten(2)[:, :, column].to(dtype).T).add_(out)
    out = out.movedim(-1, 1)
    return (out if p.residual is None else out.add_(p.residual),)


@formula.register
def _norm_formula(p: Norm, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    x, channels = p.x.to(dtype), p.x.shape[1]
    gain, bias = (None if vector is None else vector.to(dtype).flatten() for vector in (p.gain, p.bias))
    if p.kind == "group":
        x = functional.group_norm(x, p.groups, gain, bias, p.eps)
    else:
        x = functional.normalize(x, eps=p.eps) * channels**0.5 if p.kind else x
        along_channels = (-1, *[1] * (x.ndim - 2))
        x = x if gain is None else x * gain.view(along_channels)
        x = x if bias is None else x + bias.view(along_channels)
    return (functional.silu(x) if p.silu else x,)


@formula.register
def _attention_formula(p: PixelAttention, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    q, k, v = (x.flatten(2).mT.to(dtype) for x in p)
    parts = (q * q.shape[-1] ** -0.5).split(max(QUERIES // 4 // len(q), 1), 1)
    return (torch.cat([(part @ k.mT).softmax(-1) @ v for part in parts], 1).mT.reshape(p.q.shape),)


def _by_formula(problem: Callable[..., Any], **call: Any) -> Tensor:
    """With the channels last, so that the layers after it run alike whoever computed it."""
    p = problem(**call)
    return formula(p, p.workload()[0])[0].movedim(1, -1).contiguous().movedim(-1, 1)


def _stock(eager: Callable[..., Tensor], backend: str, call: Call) -> Callable[..., Tensor]:
    if backend != "eager":
        raise Declined("stock ComfyUI runs this op through torch")
    return eager


def _stock_conv(backend: str, call: Call) -> Callable[..., Tensor]:
    """Later ComfyUI releases call comfy-kitchen's HIP convolution, which pads nothing and wants its channels last."""
    if backend != "hip" or not peers.current.kitchen_conv:
        return _stock(_eager_conv, backend, call)
    like = {"x": call["x"].new_empty(0, 0, 0, 0, 0), "weight": call["weight"].new_empty(0, 0, 0, 0, 0)}
    convolve = registry.get_implementation("fp16_conv3d", backend, like)
    if call.get("groups", 1) != 1 or set(call["dilation"]) != {1}:
        raise Declined("comfy-kitchen's convolution has no groups and no dilation")

    def kitchen_conv(miopen: bool = False, **call: Any) -> Tensor:
        p = Conv(**call)
        x = _padded(functional.interpolate(p.x, scale_factor=2.0) if p.upsample else p.x, p.padding)
        flat = x.ndim == 4
        x, weight = (
            (t.unsqueeze(2) if flat else t).contiguous(memory_format=torch.channels_last_3d) for t in (x, p.weight)
        )
        with torch_convolutions(miopen):  # it passes what it declines to torch
            out: Tensor = convolve(x, weight, p.bias, None, [1] * flat + list(p.stride))
        return _finished(out.squeeze(2) if flat else out, p)

    return kitchen_conv


def _image(s: Sample, channels: int, *size: int, batch: int = 1, planar: bool = False) -> Tensor:
    if INTERPRETED:
        size = tuple(min(side, 5 + side % 4) for side in size)
    return s.normal(batch, channels, *size) if planar else s.normal(batch, *size, channels).movedim(-1, 1)


def _layer(
    s: Sample, channels: int, outputs: int, size: tuple[int, ...], taps: int = 3, stride: int = 1, batch: int = 1,
    planar: bool = False, residual: bool = False, upsample: bool = False,
) -> Call:  # fmt: skip
    channels, outputs, axes = s.outputs(channels), min(outputs, 4 * s.outputs(outputs)), len(size)
    x = _image(s, channels, *size, batch=batch, planar=planar)
    weight = s.normal(outputs, channels, *[taps] * axes) * (channels * taps**axes) ** -0.5
    padding = ((taps - 1, 0), (taps // 2,) * 2, (taps // 2,) * 2)[-axes:]
    return {
        "x": x, "weight": weight, "bias": s.normal(outputs), "stride": (stride,) * axes, "padding": padding,
        "dilation": (1,) * axes, "upsample": upsample, "channels_last": not planar, "miopen": peers.current.miopen,
        "residual": _image(s, outputs, *size, batch=batch, planar=planar) if residual else None,
    }  # fmt: skip


def _embedded(s: Sample, **options: Any) -> Call:
    call = _layer(s, **options)
    return call | {"residual": s.normal(len(call["x"]), len(call["weight"]), 1, 1)}


def _norm(s: Sample, channels: int, size: tuple[int, ...], kind: str = "group", **layout: Any) -> Call:
    groups, eps = (32, 1e-6) if kind == "group" else (1, 1e-12)
    return {
        "x": _image(s, channels, *size, **layout) + 1, "kind": kind, "gain": s.normal(channels),
        "bias": s.normal(channels) if kind == "group" else None, "groups": groups, "eps": eps, "silu": True,
    }  # fmt: skip


def _heads(s: Sample, channels: int, size: tuple[int, ...]) -> Call:
    return {name: _image(s, channels, *size) for name in "qkv"}


def _sized(build: Callable[..., Call], large: tuple[int, int] = (250, 261), **options: Any) -> tuple[Any, ...]:
    """A small, a medium and a large `time` case. They share a binary, as all resolutions do."""
    return tuple(case(f"{h}x{w}", build, "time", size=(h, w), **options) for h, w in ((15, 17), (61, 67), large))


FULL = (1024, 1024)
_UNET = {"batch": 2, "planar": True, "residual": True}
TOLERANCE = 2**-18  # for fp32: thousands of terms in another order, and the hardware's approximate exponential

CONV = Op(
    "conv", "conv", _conv, {"triton": ConvPlan},
    (
        *_sized(_layer, channels=256, outputs=256, residual=True)[::2],
        # Medium sizes are mostly a UNet's, whose layers are wide enough for a column buffer to cost little.
        case("an SDXL UNet layer", _layer, "time", channels=640, outputs=1280, size=(48, 32), **_UNET),
        case("upsampling, to 192", _layer, channels=384, outputs=192, size=(21, 19), upsample=True),
        case("causal video, 96 channels", _layer, channels=96, outputs=96, size=(3, 21, 19), residual=True),
        case("to 3 channels", _layer, channels=128, outputs=3, size=(37, 41)),
        case("stride 2", _layer, channels=128, outputs=128, size=(37, 41), stride=2),
        case("1x1, with a time embedding", _embedded, channels=640, outputs=320, size=(21, 19), taps=1, batch=2),
        case("from 3 channels", _layer, channels=3, outputs=64, size=(37, 41)),
        case("from 3 channels to 96", _layer, "compile", channels=3, outputs=96, size=(3, 64, 64)),
        case("from 4 channels", _layer, "compile", channels=4, outputs=320, size=(64, 64), planar=True),
        case("from 16 channels", _layer, "compile", channels=16, outputs=384, size=(3, 64, 64)),
        case("Krea2's VAE, 96 channels", _layer, "bench", channels=96, outputs=96, size=FULL, residual=True),
        case("Flux's VAE, 128 channels", _layer, "bench", channels=128, outputs=128, size=FULL, residual=True),
        case("Flux's VAE, 512 channels", _layer, "bench", channels=512, outputs=512, size=(256, 256), residual=True),
    ),
    stock=_stock_conv,
    tolerance=TOLERANCE,
)  # fmt: skip
IMAGE_NORM = Op(
    "image_norm", "conv", Norm, {"triton": NormPlan},
    (
        *_sized(_norm, channels=256),
        case("planar, groups of 10", _norm, channels=320, size=(48, 32), batch=2, planar=True),
        case("RMS", _norm, channels=96, size=(2, 37, 41), kind="rms"),
        case("RMS, 384 channels", _norm, "compile", channels=384, size=(1, 64, 64), kind="rms"),
        case("Krea2's VAE", _norm, "bench", channels=96, size=(1, *FULL), kind="rms"),
        case("Flux's VAE", _norm, "bench", channels=128, size=FULL),
    ),
    stock=partial(_stock, partial(_by_formula, Norm)),
    tolerance=TOLERANCE,
)  # fmt: skip
VAE_ATTENTION = Op(
    "vae_attention", "conv", PixelAttention, {"triton": PixelAttentionPlan},
    (
        *_sized(_heads, (111, 113), channels=384),
        case("Flux's VAE", _heads, "bench", channels=512, size=(128, 128)),
    ),
    stock=partial(_stock, partial(_by_formula, PixelAttention)),
    tolerance=TOLERANCE,
)  # fmt: skip

OPS = (CONV, IMAGE_NORM, VAE_ATTENTION)
