"""What the rows of several families have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formats.base import Format
from ..kernels.decode import DecodePlan
from ..kernels.encode import EncodePlan
from ..kernels.linear import DirectPlan, ExpandedPlan, HalfPlan
from ..kernels.other_tiles import SecondGemm, ThirdGemm
from ..kernels.plan import Declined
from ..kernels.problems import Epilogue, Linear, Rows, Weight
from ..kernels.rope import RopePlan
from ..kernels.rows import RowsPlan
from .op import Call, Case, Plans, case, timed
from .sample import KREA2_TOKENS, Sample

ROWS: Plans = {"triton": RowsPlan}
ROPE: Plans = {"triton": RopePlan}
ENCODE: Plans = {"triton": EncodePlan}
DECODE: Plans = {"triton": DecodePlan}
DIRECT: Plans = {"triton": DirectPlan}
DIRECT_OR_EXPANDED: Plans = {**DIRECT, "triton-expanded": ExpandedPlan}
# For rows that are quantized to int8.
INT8_GEMM: Plans = {**DIRECT, "triton-fp16": HalfPlan}
ANY_TILE: Plans = {**INT8_GEMM, "triton-tile2": SecondGemm, "triton-tile3": ThirdGemm}
INT8_ROWS: Plans = {**INT8_GEMM, **DIRECT_OR_EXPANDED}
EXPAND_FOR_MANY_ROWS = {"medium": "triton-expanded", "large": "triton-expanded"}

# [outputs, depth] of the layers that dominate a step.
KREA2_LAYERS = ((6144, 6144), (1536, 6144), (16384, 6144), (6144, 16384))
FLUX_LAYERS = ((9216, 3072), (3072, 12288), (21504, 3072), (3072, 15360))
TEXT_ENCODER_LAYER = {"outputs": 9728, "depth": 2560}


def seed_of(stochastic_rounding: int | None) -> int:
    return max(stochastic_rounding or 0, 0)


def activated(x: Tensor, name: str | None, weight: Tensor | None, eps: float, rotation: int, levels: int) -> Rows:
    """The rows of a linear's input, after comfy-kitchen's `input_act`."""
    if name is None or name == "none":
        return Rows(x, rotation=rotation, levels=levels)
    if name == "gelu_tanh":
        return Rows(x, name, rotation=rotation, levels=levels)
    if name in ("swiglu", "situ") and x.shape[-1] % 2 == 0:
        gate, other = x.chunk(2, -1)[:: 1 if name == "swiglu" else -1]
        return Rows(gate, name, other, rotation=rotation, levels=levels)
    if name == "rms_norm" and weight is not None:
        return Rows(x, norm="rms", eps=eps, gain=weight, rotation=rotation, levels=levels)
    raise Declined(f"input_act {name!r} with these arguments")


def with_residual(
    rows: Rows, weight: Weight, bias: Tensor | None, dtype: torch.dtype, residual: Tensor | None, scale: Tensor | None
) -> Linear:
    if residual is None:
        return Linear(rows, weight, Epilogue(dtype, bias))
    if scale is None:
        raise ValueError("residual requires residual_scale")
    return Linear(rows, weight, Epilogue(dtype, bias, residual, scale))


def linear_input(s: Sample, rows: int, outputs: int, depth: int, bias: bool) -> tuple[Tensor, Tensor | None]:
    """A case's rows, and its bias if it has one."""
    return s.normal(1, s.rows(rows), depth), s.normal(s.outputs(outputs)) if bias else None


def dequantizer_call(s: Sample, rows: int, columns: int, format: Format) -> Call:
    return format.dequantizer_call(format.sample(s, s.rows(rows), columns), s.dtype)


def linear_cases(
    build: Callable[..., Call], krea2: bool = False, flux: bool = False, **options: Any
) -> tuple[Case, ...]:
    """From a `build(sample, rows, outputs, depth, bias=False, **options)`. One row and a few have their own tiles."""
    full = [("Krea2", layer, False) for layer in KREA2_LAYERS[: None if krea2 else 1]]
    full += [("Flux", layer, True) for layer in FLUX_LAYERS if flux]
    return (
        *timed(build, outputs=6144, depth=6144, **options),
        case("a few rows, with bias", build, "time", rows=7, outputs=6000, depth=6144, bias=True, **options),
        case("text encoder, one token", build, "bench", rows=1, **TEXT_ENCODER_LAYER, **options),
        *(
            case(f"{model}, N {n}, K {k}", build, "bench", rows=KREA2_TOKENS, outputs=n, depth=k, bias=bias, **options)
            for model, (n, k), bias in full
        ),
    )


def lora_cases(build: Callable[..., Call], **options: Any) -> tuple[Case, ...]:
    """From a `build(sample, rows, outputs, depth, **options)`. One row, a few and many each have a way of their own."""

    def with_lora(s: Sample, rows: int, rank: int, outputs: int = 1008, depth: int = 1024) -> Call:
        call = build(s, rows, outputs=outputs, depth=depth, **options)
        down, up = s.normal(rank, depth) * depth**-0.5, s.normal(len(call["data"]), rank) * rank**-0.5
        return call | {"down": down, "up": up / 2}

    return (
        case("a LoRA", with_lora, rows=1101, rank=32),
        case("two LoRAs, a prompt", with_lora, rows=77, rank=52),
        case("a LoRA, one token", with_lora, rows=1, rank=16),
    )


def stream_cases(build: Callable[..., Call], **options: Any) -> tuple[Case, ...]:
    """From a `build(sample, rows, columns, **options)`."""
    return (
        *timed(build, fewest=5, columns=6144, **options),
        case("Krea2, N 16384, K 6144", build, "bench", rows=16384, columns=6144, **options),
    )
