"""What the rows of several families have in common."""

from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen import registry
from torch import Tensor

from ..kernels.plan import Declined
from ..kernels.problems import Linear, Rows, Weight
from .op import Call, Case, Op, case, timed
from .sample import KREA2_TOKENS, Sample

ROWS = {"triton": "rows.RowsPlan"}
ENCODE = {"triton": "encode.EncodePlan"}
DECODE = {"triton": "decode.DecodePlan"}
DIRECT = {"triton": "linear.DirectPlan"}
ANY_TILE = DIRECT | {"triton-tile2": "other_tiles.SecondProduct", "triton-tile3": "other_tiles.ThirdProduct"}
DIRECT_OR_EXPANDED = DIRECT | {"triton-expanded": "linear.ExpandedPlan"}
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
        return Linear(rows, weight, bias, dtype)
    if scale is None:
        raise ValueError("residual requires residual_scale")
    return Linear(rows, weight, bias, dtype, residual, scale)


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


def stream_cases(build: Callable[..., Call], **options: Any) -> tuple[Case, ...]:
    """From a `build(sample, rows, columns, **options)`."""
    return (
        *timed(build, fewest=5, columns=6144, **options),
        case("Krea2, N 16384, K 6144", build, "bench", rows=16384, columns=6144, **options),
    )


def float_linear(
    name: str,
    decode: Callable[..., Any],
    dequantizing: Callable[[torch.dtype, Call], tuple[str, Call]],
    storage: Callable[..., Call],
    needs: str | None = None,
) -> Op:
    """What stock computes by dequantizing the weight. Its arguments are `input`, `bias` and those of `decode`.

    `dequantizing(dtype, stored)` gives the comfy-kitchen op and call that stock expands the weight with.
    """

    def problem(input: Tensor, bias: Tensor | None = None, **stored: Any) -> Linear:
        weight = decode(**stored).weight
        return Linear(Rows(input, rotation=weight.rotation), weight, bias, input.dtype)

    def stock(backend: str, call: Call) -> Callable[..., Tensor]:
        stored = {name: value for name, value in call.items() if name not in ("input", "bias")}
        dequantizer, example = dequantizing(call["input"].dtype, stored)
        dequantize = registry.get_implementation(dequantizer, backend, example)

        def linear(input: Tensor, bias: Tensor | None = None, **stored: Any) -> Tensor:
            return torch.nn.functional.linear(input, dequantize(**dequantizing(input.dtype, stored)[1]), bias)

        return linear

    def build(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False) -> Call:
        outputs = s.outputs(outputs)
        call = {"input": s.normal(1, s.rows(rows), depth), "bias": s.normal(outputs) if bias else None}
        return call | storage(s, outputs, depth)

    cases = linear_cases(build)
    return Op(name, "linear", problem, DIRECT_OR_EXPANDED, cases, EXPAND_FOR_MANY_ROWS, stock, needs=needs)
