"""Which ops a model calls. A wrong guess costs only time: an op that was left out is tested on its first use."""

from collections.abc import Iterable

from ..dispatch.table import usable_ops
from ..formats.table import BY_QUANT_FORMAT
from ..ops.op import Op

_FUSED_BLOCKS = ("apply_rope", "fused_rows", "fused_rope")


def ops_named(names: Iterable[str | None]) -> list[Op]:
    wanted = set(names)
    return [op for op in usable_ops() if op.name in wanted]


def diffusion_ops(formats: Iterable[str], fused: bool) -> list[Op]:
    """For a diffusion model with weights in these formats. `fused` is for one whose blocks we fuse."""
    names: set[str | None] = {"attention", *_FUSED_BLOCKS * fused}
    for format in filter(None, map(BY_QUANT_FORMAT.get, formats)):
        names |= {format.int8_linear or format.float_linear, format.fused_gemm if fused else None}
    return ops_named(names)
