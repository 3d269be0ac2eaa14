"""Which ops a model calls. A wrong guess costs only time: an op that was left out is tested on its first use."""

from collections.abc import Iterable

from ..dispatch.table import usable_ops
from ..ops.op import Op

LINEARS = {
    "float8_e4m3fn": "fp8_linear",
    "float8_e5m2": "fp8_linear",
    "nvfp4": "nvfp4_linear",
    "mxfp8": "mxfp8_linear",
    "int8_tensorwise": "int8_linear",
    "convrot_w4a4": "convrot_w4a4_linear",
    "asym_w4a8_int8": "w4a8_int8_linear",
}
_FUSED_PRODUCTS = {"int8_tensorwise": "fused_int8_product", "asym_w4a8_int8": "fused_w4a8_product"}
_FUSED_BLOCKS = ("apply_rope", "fused_rows", "fused_rope")


def diffusion_ops(formats: Iterable[str], fused: bool) -> list[Op]:
    """For a diffusion model with weights in these formats. `fused` is for one whose blocks we fuse."""
    names = {"attention", *_FUSED_BLOCKS * fused}
    for format in formats:
        names |= {LINEARS.get(format, ""), _FUSED_PRODUCTS.get(format, "") * fused}
    return [op for op in usable_ops() if op.name in names]
