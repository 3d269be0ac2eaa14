"""Text encoders at full size in fp32, as ComfyUI runs them, by the sum of their kernels' times."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..dispatch.scope import Setting
from ..display import progress
from ..testbed.comfyui import import_comfyui
from .choices import difference, kernel_ms, kernel_profiler, pack, stock, stock_backends

ENCODERS = (("qwen3-4b", "bf16"), ("qwen3-4b", "fp8"), ("qwen3-4b", "int8"), ("t5-xxl", "fp8"), ("gemma3-12b", "nvfp4"))
TOKENS = (100, 2000)


def _profiled(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    with kernel_profiler() as profiler:
        result = call()
    return sum(kernel_ms(profiler)), result


def _encode(encoder: Any, tokens: int, setting: Setting) -> tuple[float, Tensor]:
    from ..patches.runs import Binding, begin_run

    def call() -> Tensor:
        with begin_run(Binding(setting)):
            return encoder.encode([list(range(1, tokens + 1))])[0]

    call()
    return _profiled(call)


def rows_of(name: str, format: str) -> Iterator[dict[str, Any]]:
    from ..testbed.encoders import text_encoder

    encoder = text_encoder(name, format)
    for tokens in TOKENS:
        with stock(stock_backends()[0]):
            stock_ms, expected = _encode(encoder, tokens, Setting())
        row = {"encoder": f"{name} {format}", "tokens": tokens, "stock ms": stock_ms}
        with pack():
            for label, setting in (("", Setting()), ("one pass ", Setting(one_pass=True))):
                ms, result = _encode(encoder, tokens, setting)
                row |= {f"{label}speed-up": stock_ms / ms, f"{label}difference": difference(result, expected)}
        yield row


def measure() -> list[dict[str, Any]]:
    import_comfyui()
    from ..testbed import models

    rows: list[dict[str, Any]] = []
    with torch.inference_mode():
        for name, format in progress("Encoding", ENCODERS):
            rows += rows_of(name, format)
            models.free()
    return rows
