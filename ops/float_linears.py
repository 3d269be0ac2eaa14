"""For each format, the linear with float rows that stock ComfyUI computes by dequantizing the whole weight."""

from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen import registry
from torch import Tensor

from ..formats.base import Format
from ..formats.table import first_by
from ..kernels.problems import Epilogue, Linear, Rows, Weight
from .op import Call, Op, case
from .sample import Sample
from .shared import DIRECT_OR_EXPANDED, EXPAND_FOR_MANY_ROWS, linear_cases, linear_input


def float_call(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Call:
    """The weight goes as its fields, because a decision looks at each tensor of a call. Each one takes time there."""
    call = {"input": input, "bias": bias, "format": weight.format, "data": weight.data, "scale": weight.scale}
    if weight.block or weight.rotation:
        call |= weight._asdict()
    return call


def with_epilogue(
    y: Tensor, residual: Tensor | None = None, swiglu_gate: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """In torch, what these ops do with their three optional arguments. Ours overwrites `swiglu_gate`."""
    if swiglu_gate is not None:
        y = torch.nn.functional.silu(swiglu_gate) * y
    if residual is not None:
        return torch.add(residual, y, out=out)
    return y if out is None else out.copy_(y)


def _problem(
    input: Tensor,
    format: Format,
    data: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    swiglu_gate: Tensor | None = None,
    out: Tensor | None = None,
    **fields: Any,
) -> Linear:
    weight = Weight(format, data, scale, **fields)
    epilogue = Epilogue(input.dtype, bias, residual, swiglu_gate, 0, swiglu_gate is not None, out)
    return Linear(Rows(input, rotation=weight.rotation), weight, epilogue)


def _stock(backend: str, call: Call) -> Callable[..., Tensor]:
    example = _problem(**call).weight
    arguments = example.format.dequantizer_call
    dequantizer = example.format.dequantizer_for(example)
    dequantize = registry.get_implementation(dequantizer, backend, arguments(example, call["input"].dtype))

    def linear(**call: Any) -> Tensor:
        p = _problem(**call)
        e = p.epilogue
        y = torch.nn.functional.linear(p.rows.x, dequantize(**arguments(p.weight, e.dtype)), e.bias)
        return with_epilogue(y, e.residual, e.gate, e.out)

    return linear


def _linear(name: str, format: Format) -> Op:
    def build(s: Sample, rows: int, outputs: int, depth: int, bias: bool = False) -> Call:
        input, biases = linear_input(s, rows, outputs, depth, bias)
        return float_call(input, format.sample(s, s.outputs(outputs), depth), biases)

    def token(s: Sample, epilogue: tuple[str, ...], outputs: int, depth: int) -> Call:
        return build(s, 1, outputs, depth) | {name: s.normal(1, 1, s.outputs(outputs)) for name in epilogue}

    cases = (
        *linear_cases(build),
        case("one token, SwiGLU", token, epilogue=("swiglu_gate",), outputs=1024, depth=2560),
        case("one token, residual", token, epilogue=("residual", "out"), outputs=1024, depth=4096),
    )
    return Op(
        name, "linear", _problem, DIRECT_OR_EXPANDED, cases, EXPAND_FOR_MANY_ROWS, _stock, needs=format.dequantizer
    )


OPS = tuple(_linear(name, format) for name, format in first_by(lambda format: format.float_linear).items())
