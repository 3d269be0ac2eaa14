"""Convolutions, and the norms and attention between them. They are not comfy-kitchen's: eager is torch."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from comfy_kitchen import registry
from torch import Tensor
from torch.nn import functional

from ..kernels.conv.attention import PixelAttentionPlan
from ..kernels.conv.convolution import ConvPlan, OtherConvPlan
from ..kernels.conv.norm import NormPlan
from ..kernels.conv.problems import QUERIES, Conv, Norm, PixelAttention
from ..kernels.gpu import INTERPRETED
from ..kernels.plan import Declined
from . import peers
from .accuracy import IN_PARTS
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
    channels_last: bool = False, padding_mode: str = "zeros", transposed: bool = False, slope: float = 1.0,
    scale: float = 1.0, out: Tensor | None = None, miopen: bool = False,
) -> Conv:  # fmt: skip
    """`miopen` lets eager use MIOpen. Only timed cases set it, where stock has MIOpen on: each starts a search."""
    return Conv(
        x, weight, bias, stride, padding, dilation, groups, upsample, residual, channels_last, padding_mode,
        transposed, slope, scale, out,
    )  # fmt: skip


def _padded(x: Tensor, padding: Sequence[Sequence[int]], mode: str = "zeros") -> Tensor:
    sides = [side for axis in reversed(padding) for side in axis]
    return functional.pad(x, sides, "constant" if mode == "zeros" else mode) if any(sides) else x


def is_patch_embedding(p: Conv) -> bool:
    """Whether its windows are several pixels each, and tile the image."""
    taps = p.weight.shape[2:]
    if taps != p.stride or taps.numel() == 1:
        return False
    plain = p.groups == 1 and not (p.transposed or p.upsample or any(map(any, p.padding))) and set(p.dilation) == {1}
    fits = p.x.shape[1] == p.weight.shape[1] and all(map(operator.ge, p.x.shape[2:], taps)) and p.x.numel() > 0
    return plain and fits


def _embed_patches(p: Conv) -> Tensor:
    """As one GEMM. torch's convolution crashes the process on Qwen3-VL's, on several cards."""
    patches = p.x
    for axis, side in enumerate(p.stride, 2):
        patches = patches.unfold(axis, side, side)
    rows = patches.movedim(1, p.x.ndim - 1).flatten(p.x.ndim - 1)
    return functional.linear(rows, p.weight.flatten(1), p.bias).movedim(-1, 1)


def eager_conv(miopen: bool = False, **call: Any) -> Tensor:
    p = Conv(**call)
    if is_patch_embedding(p):
        return _finished(_embed_patches(p), p)
    x = functional.interpolate(p.x, scale_factor=2.0) if p.upsample else p.x
    padding, extra = [before for before, _ in p.padding], [before - after for before, after in p.padding]
    if not p.transposed and (any(extra) or p.padding_mode != "zeros"):
        x, padding = _padded(x, p.padding, p.padding_mode), [0] * len(padding)
    with torch_convolutions(miopen):
        if p.transposed:
            convolve = getattr(functional, f"conv_transpose{len(padding)}d")
            out = convolve(x, p.weight, p.bias, p.stride, padding, extra, p.groups, p.dilation)
        else:
            convolve = getattr(functional, f"conv{len(padding)}d")
            out = convolve(x, p.weight, p.bias, p.stride, padding, p.dilation, p.groups)
    return _finished(out, p)


def _epilogue(out: Tensor, p: Conv) -> Tensor:
    """In place."""
    out = out if p.slope == 1 else functional.leaky_relu_(out, p.slope)
    out = out if p.scale == 1 else out.mul_(p.scale)
    return out if p.residual is None else out.add_(p.residual)


def _finished(out: Tensor, p: Conv) -> Tensor:
    out = _epilogue(out, p)
    if p.out is not None:
        return p.out.copy_(out)
    return out if p.channels_last else out.contiguous()


def _without_transposing(p: Conv) -> Conv:
    """A transposed convolution is a plain one, with its kernel reversed, of x with zeros between its pixels."""
    sizes = [(size - 1) * stride + 1 for size, stride in zip(p.x.shape[2:], p.stride, strict=True)]
    x = p.x.new_zeros(*p.x.shape[:2], *sizes)
    x[(slice(None), slice(None), *(slice(None, None, stride) for stride in p.stride))] = p.x
    weight = p.weight.unflatten(0, (p.groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, x.ndim)))
    axes = zip(weight.shape[2:], p.dilation, p.padding, strict=True)
    padding = tuple(((taps - 1) * gap - before, (taps - 1) * gap - after) for taps, gap, (before, after) in axes)
    return p._replace(x=x, weight=weight, stride=(1,) * len(sizes), padding=padding, transposed=False)


@formula.register
def _conv_formula(p: Conv, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    """One matrix product a tap, which needs neither MIOpen nor a column buffer."""
    p = _without_transposing(p) if p.transposed else p
    x = p.x.repeat_interleave(2, -1).repeat_interleave(2, -2) if p.upsample else p.x
    x, taps = _padded(x, p.padding, p.padding_mode).movedim(1, -1), p.weight.shape[2:]
    weight = p.weight.flatten(2).unflatten(0, (p.groups, -1))
    out: Any = 0 if p.bias is None else p.bias.to(dtype)
    for column, tap in enumerate(itertools.product(*map(range, taps))):
        axes = zip(tap, taps, x.shape[1:], p.stride, p.dilation, strict=False)
        window: Any = (slice(at * gap, size - (count - 1 - at) * gap, step) for at, count, size, step, gap in axes)
        pixels = x[(slice(None), *window)].to(dtype).unflatten(-1, (p.groups, -1))
        out = torch.einsum("...gc,gnc->...gn", pixels, weight[..., column].to(dtype)).flatten(-2).add_(out)
    return (_epilogue(out.movedim(-1, 1), p),)


@formula.register
def _norm_formula(p: Norm, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    x, channels = p.x.to(dtype), p.x.shape[1]
    gain, bias = (None if vector is None else vector.to(dtype).flatten() for vector in (p.gain, p.bias))
    if p.kind == "group":
        x = functional.group_norm(x, p.groups, gain, bias, p.eps)
    else:
        if p.kind == "rms":
            x = functional.normalize(x, eps=p.eps) * channels**0.5
        elif p.kind == "pixel":
            x = x / (x.square().mean(1, keepdim=True) + p.eps).sqrt()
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
    (result,), out = formula(p, p.workload()[0]), call.get("out")
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if out is None else out.copy_(result)


def _stock(eager: Callable[..., Tensor], backend: str, call: Call) -> Callable[..., Tensor]:
    if backend != "eager":
        raise Declined("stock ComfyUI runs this op through torch")
    return eager


def _stock_conv(backend: str, call: Call) -> Callable[..., Tensor]:
    """Later ComfyUI releases call comfy-kitchen's HIP convolution, which pads nothing and wants its channels last."""
    if backend != "hip" or not peers.current.kitchen_conv:
        return _stock(eager_conv, backend, call)
    like = {"x": call["x"].new_empty(0, 0, 0, 0, 0), "weight": call["weight"].new_empty(0, 0, 0, 0, 0)}
    convolve = registry.get_implementation("fp16_conv3d", backend, like)
    if call.get("groups", 1) != 1 or set(call["dilation"]) != {1} or call.get("transposed") or call["x"].ndim < 4:
        raise Declined("comfy-kitchen's convolution is a plain one, of images or videos")
    if is_patch_embedding(_conv(**call)):
        raise Declined("comfy-kitchen may pass a patch embedding to torch's convolution")

    def kitchen_conv(miopen: bool = False, **call: Any) -> Tensor:
        p = Conv(**call)
        x = _padded(functional.interpolate(p.x, scale_factor=2.0) if p.upsample else p.x, p.padding, p.padding_mode)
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
    planar: bool = False, residual: bool = False, groups: int = 1, miopen: bool = False, **others: Any,
) -> Call:  # fmt: skip
    channels, outputs, axes = s.outputs(channels), min(outputs, 4 * s.outputs(outputs)), len(size)
    x = _image(s, channels, *size, batch=batch, planar=planar)
    shape = (channels, outputs // groups) if others.get("transposed") else (outputs, channels // groups)
    weight = s.normal(*shape, *[taps] * axes) * (channels // groups * taps**axes) ** -0.5
    padding = ((taps - 1, 0), (taps // 2,) * 2, (taps // 2,) * 2)[-axes:]
    return {
        "x": x, "weight": weight, "bias": s.normal(outputs), "stride": (stride,) * axes, "padding": padding,
        "dilation": (1,) * axes, "groups": groups, "channels_last": not planar,
        "miopen": miopen and peers.current.miopen,
        "residual": _image(s, outputs, *size, batch=batch, planar=planar) if residual else None, **others,
    }  # fmt: skip


def _depthwise(s: Sample, channels: int, **options: Any) -> Call:
    return _layer(s, channels, s.outputs(channels), groups=s.outputs(channels), **options)


def _patches(s: Sample, patch: tuple[int, ...]) -> Call:
    call = _layer(s, 3, 64, patch, planar=True, padding=((0, 0),) * len(patch))
    return call | {"x": s.normal(s.rows(70), 3, *patch), "weight": s.normal(64, 3, *patch) / 32, "stride": patch}


def _dense(s: Sample, channels: int, size: tuple[int, ...], **options: Any) -> Call:
    """It reads some of an image's channels, and writes the next 32."""
    call, image = _layer(s, channels, 32, size, **options), _image(s, 192, *size)
    channels = call["x"].shape[1]
    return call | {"x": image[:, :channels], "out": image[:, channels : channels + 32]}


def _embedded(s: Sample, **options: Any) -> Call:
    call = _layer(s, **options)
    return call | {"residual": s.normal(len(call["x"]), len(call["weight"]), 1, 1)}


def _norm(s: Sample, channels: int, size: tuple[int, ...], kind: str = "group", **layout: Any) -> Call:
    groups, eps = (32, 1e-6) if kind == "group" else (1, 1e-12)
    return {
        "x": _image(s, channels, *size, **layout) + 1, "kind": kind, "gain": s.normal(channels),
        "bias": s.normal(channels) if kind == "group" else None, "groups": groups, "eps": eps, "silu": True,
    }  # fmt: skip


def _after_frames(s: Sample, channels: int, size: tuple[int, ...]) -> Call:
    x = _image(s, channels, *size, batch=2)
    video = s.normal(2, 2 + x.shape[2], *x.shape[3:], channels).movedim(-1, 1)
    return {"x": x, "kind": "pixel", "eps": 1e-8, "silu": True, "out": video[:, :, 2:]}


def _heads(s: Sample, channels: int, size: tuple[int, ...]) -> Call:
    return {name: _image(s, channels, *size) for name in "qkv"}


def _sized(build: Callable[..., Call], large: tuple[int, int] = (250, 261), **options: Any) -> tuple[Any, ...]:
    """A small, a medium and a large `time` case. They share a binary, as all resolutions do."""
    return tuple(case(f"{h}x{w}", build, "time", size=(h, w), **options) for h, w in ((15, 17), (61, 67), large))


FULL = (1024, 1024)
_FILTER = {"planar": True, "transposed": True}
_UNET = {"batch": 2, "planar": True, "residual": True, "miopen": True}
_MIRRORED = {"padding": ((0, 0), (1, 1), (1, 1)), "padding_mode": "reflect"}
TOLERANCE = 2**-18  # for fp32: thousands of terms in another order, and the hardware's approximate exponential

CONV = Op(
    "conv", "conv", _conv, {"triton": ConvPlan, "triton-tile2": OtherConvPlan},
    (
        *_sized(_layer, channels=256, outputs=256, residual=True, miopen=True)[::2],
        # Medium sizes are mostly a UNet's, whose layers are wide enough for a column buffer to cost little.
        case("an SDXL UNet layer", _layer, "time", channels=640, outputs=1280, size=(48, 32), **_UNET),
        case("upsampling, to 192", _layer, channels=384, outputs=192, size=(21, 19), upsample=True),
        case("causal video, 96 channels", _layer, channels=96, outputs=96, size=(3, 21, 19), residual=True),
        case("to 3 channels", _layer, channels=128, outputs=3, size=(37, 41)),
        case("stride 2", _layer, channels=128, outputs=128, size=(37, 41), stride=2),
        case("1x1, with a time embedding", _embedded, channels=640, outputs=320, size=(21, 19), taps=1, batch=2),
        case("from 3 channels", _layer, channels=3, outputs=64, size=(37, 41)),
        case("a patch embedding", _patches, patch=(2, 16, 16)),
        case("in a dense block", _dense, channels=96, size=(21, 19), slope=0.2, scale=0.5, residual=True),
        case("reflected padding", _layer, channels=64, outputs=64, size=(4, 21, 19), **_MIRRORED),
        case("replicated padding", _layer, channels=32, outputs=32, size=(3, 21, 19), padding_mode="replicate"),
        case("circular, in groups", _layer, channels=64, outputs=96, size=(21, 19), groups=2, padding_mode="circular"),
        case("audio, 31 taps", _layer, channels=64, outputs=64, size=(999,), taps=31, planar=True),
        case("transposed", _layer, channels=64, outputs=32, size=(21, 19), taps=3, stride=2, transposed=True),
        case("transposed, depthwise", _depthwise, channels=24, size=(999,), taps=12, stride=2, **_FILTER),
        case("from 3 channels to 96", _layer, "compile", channels=3, outputs=96, size=(3, 64, 64)),
        case("from 4 channels", _layer, "compile", channels=4, outputs=320, size=(64, 64), planar=True),
        case("from 16 channels", _layer, "compile", channels=16, outputs=384, size=(3, 64, 64)),
        case("Krea2's VAE, 96 channels", _layer, "bench", channels=96, outputs=96, size=FULL, residual=True),
        case("Flux's VAE, 128 channels", _layer, "bench", channels=128, outputs=128, size=FULL, residual=True),
        case("Flux's VAE, 512 channels", _layer, "bench", channels=512, outputs=512, size=(256, 256), residual=True),
        case("ESRGAN, 128 channels to 32", _dense, "bench", channels=128, size=(512, 512), slope=0.2),
        case("LTX's VAE", _layer, "bench", channels=256, outputs=256, size=(6, 88, 160), **_MIRRORED),
    ),
    stock=_stock_conv,
    tolerance=IN_PARTS,
)  # fmt: skip
# An op of its own, because torch has a kernel for it that needs no column buffer, and may win where its others lose.
DEPTHWISE_CONV = Op(
    "depthwise_conv", "conv", _conv, {"triton": ConvPlan},
    (
        *_sized(_depthwise, channels=96, planar=True, miopen=True),
        case("7x7, channels last", _depthwise, channels=48, size=(37, 41), taps=7, batch=2),
        case("a low-pass filter", _depthwise, channels=24, size=(999,), taps=12, stride=2, planar=True),
        case("an upscaler's 3x3", _depthwise, "bench", channels=192, size=(512, 512)),
        case("a vocoder's filter", _depthwise, "bench", channels=96, size=(2**18,), taps=12, stride=2, planar=True),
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
        case("by pixel, after cached frames", _after_frames, channels=128, size=(2, 21, 19)),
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

OPS = (CONV, DEPTHWISE_CONV, IMAGE_NORM, VAE_ATTENTION)
