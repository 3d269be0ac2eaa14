"""Every format, and how to find one by the names that ComfyUI and comfy-kitchen have for it."""

from collections.abc import Callable

from . import dense, fp8, gguf, int4, int8, mxfp8, nvfp4, w4a8
from .base import Format

FORMATS: tuple[Format, ...] = (
    *int8.FORMATS,
    *w4a8.FORMATS,
    *int4.FORMATS,
    *fp8.FORMATS,
    *nvfp4.FORMATS,
    *mxfp8.FORMATS,
    *dense.FORMATS,
    *gguf.FORMATS,
)
BY_QUANT_FORMAT = {name: format for format in FORMATS for name in format.quant_formats}
BY_LAYOUT = {name: format for format in FORMATS for name in format.layouts}


def first_by(op_name: Callable[[Format], str | None]) -> dict[str, Format]:
    """Related formats share an op. The first of them stands for the rest in that op's cases."""
    firsts: dict[str, Format] = {}
    for format in FORMATS:
        if name := op_name(format):
            firsts.setdefault(name, format)
    return firsts
