"""For each format, the linear with float rows that stock ComfyUI computes by dequantizing the whole weight."""

from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen import registry
from torch import Tensor

from ..formats.base import Format
from ..formats.table import first_by
from ..kernels.problems import Epilogue, Linear, Rows, Weight
from .op import Call, Op
from .sample import Sample
from .shared import DIRECT_OR_EXPANDED, EXPAND_FOR_MANY_ROWS, linear_cases, linear_input


def float_call(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Call:
    """The weight goes as its fields, because a decision looks at each tensor of a call."""
    return {"input": input, "bias": bias, **weight._asdict()}


def _problem(input: Tensor, bias: Tensor | None = None, **fields: Any) -> Linear:
    weight = Weight(**fields)
    return Linear(Rows(input, rotation=weight.rotation), weight, Epilogue(input.dtype, bias))


def _stock(backend: str, call: Call) -> Callable[..., Tensor]:
    example = _problem(**call).weight
    arguments = example.format.dequantizer_call
    dequantizer = example.format.dequantizer_for(example)
    dequantize = registry.get_implementation(dequantizer, backend, arguments(example, call["input"].dtype))

    def linear(input: Tensor, bias: Tensor | None = None, **fields: Any) -> Tensor:
        return torch.nn.functional.linear(input, dequantize(**arguments(Weight(**fields), input.dtype)), bias)

    return linear


def _linear(name: str, format: Format) -> Op:
    def build(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False) -> Call:
        input, biases = linear_input(s, rows, outputs, depth, bias)
        return float_call(input, format.sample(s, s.outputs(outputs), depth), biases)

    cases = linear_cases(build)
    return Op(
        name, "linear", _problem, DIRECT_OR_EXPANDED, cases, EXPAND_FOR_MANY_ROWS, _stock, needs=format.dequantizer
    )


OPS = tuple(_linear(name, format) for name, format in first_by(lambda format: format.float_linear).items())
