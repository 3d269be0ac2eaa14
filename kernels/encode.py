"""The quantizer, for formats with one scale for the tensor or for a block. Each format's `store` has its formula.

All in fp32. Values saturate, ties go to even, and a NaN stays one in its code or in its block's scale.
"""

import torch
from torch import Tensor

from ..formats.tiled_scales import tiled_shape
from .decode import stream_tile
from .gpu import Gpu
from .language import tl, triton
from .numerics import index, load, widen
from .plan import Declined, Launch, Plan, allocate, cdiv, placeholder, require_floats
from .problems import Encode
from .stored import load_runs
from .strides import as_matrix


@triton.jit(do_not_specialize=["rows", "out_rows", "seed"])
def encode_kernel(
    x_ptr: tl.tensor, scale_ptr: tl.tensor, noise_ptr: tl.tensor, out_ptr: tl.tensor, block_scales_ptr: tl.tensor,
    rows: tl.tensor, out_rows: tl.tensor, seed: tl.tensor,
    COLUMNS: tl.constexpr, OUT_COLUMNS: tl.constexpr, STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr,
    FORMAT: tl.constexpr, BLOCK: tl.constexpr, DITHER: tl.constexpr,
    ROWS: tl.constexpr, COUNT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (OUT_COLUMNS + COUNT - 1) // COUNT
    program = index(tl.program_id(0), WIDE)
    first = program % ACROSS * COUNT
    row = program // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    column = first + tl.arange(0, COUNT)[None, :]
    if BLOCK == 16:  # with a whole block in one thread, its scale is worked out once
        x = load_runs(x_ptr + tl.minimum(row, rows - 1) * STRIDE_ROW, first, COUNT, COLUMNS, STRIDE_COLUMN, WIDE)
        x = widen(tl.where(row < rows, x, 0.0).to(x.dtype))
    else:
        x = load(x_ptr + row * STRIDE_ROW + column * STRIDE_COLUMN, (row < rows) & (column < COLUMNS))
    position = row * OUT_COLUMNS + column
    mask = (row < out_rows) & (column < OUT_COLUMNS)
    scale = widen(tl.load(scale_ptr)) if scale_ptr is not None else None
    FORMAT.store(
        FORMAT, x, scale, noise_ptr, seed, out_ptr, block_scales_ptr, position, mask,
        row, first, out_rows, OUT_COLUMNS, DITHER,
    )  # fmt: skip


class EncodePlan(Plan):
    def __init__(self, gpu: Gpu, p: Encode) -> None:
        require_floats(p.x, p.scale)
        if p.scale is not None and p.scale.numel() != 1:
            raise Declined("more than one scale for the tensor")
        block = p.format.block
        self._block_scales = None
        if block:
            if p.x.ndim != 2 or (p.x.shape[1] % block and not p.pad):
                raise ValueError(f"{p.format} needs a matrix with whole blocks of {block}, not {list(p.x.shape)}")
            x = p.x
            rows, columns = (cdiv(size, block) * block if p.pad else size for size in x.shape)
            self._out = placeholder((rows, columns * p.format.bits // 8), p.format.dtypes[0])
            self._block_scales = placeholder(tiled_shape(rows, columns // block), p.format.block_dtype)
            covered = len(self._block_scales)
        else:
            self._out = torch.empty_like(p.x, dtype=p.format.dtypes[0], device="meta")
            x = as_matrix(p.x, self._out)
            covered = rows = len(x)
            columns = x.shape[1]
        if p.noise is not None and (p.noise.dtype, p.noise.shape, p.noise.stride()) != (
            torch.uint8,
            self._out.shape,
            self._out.stride(),
        ):
            raise Declined("noise that is not one byte an element, laid out like x")
        if p.x.numel() == 0 and not p.levels:  # there, eager fails to find its largest value
            raise Declined("an empty tensor")
        tile_rows, count = stream_tile(gpu, columns, 128 if block else 16)
        scale = placeholder((), torch.float32) if p.levels and p.scale is None else p.scale
        self.launches = [
            Launch(
                gpu, encode_kernel, cdiv(covered, tile_rows) * cdiv(columns, count),
                (x, scale, p.noise, self._out if p.noise is None else p.noise, self._block_scales),
                warps=gpu.tuning.stream_warps,
                rows=len(x), out_rows=rows, seed=p.seed % (2**31 - 1), COLUMNS=x.shape[1], OUT_COLUMNS=columns,
                STRIDE_ROW=x.stride(0), STRIDE_COLUMN=x.stride(1), FORMAT=p.format, BLOCK=block, DITHER=p.seed > 0,
                ROWS=tile_rows, COUNT=count,
            )
        ]  # fmt: skip

    def __call__(self, p: Encode) -> Tensor | tuple[Tensor, Tensor]:
        device = p.x.device
        # As comfy-kitchen's kernels do. A new block would be cut from a LoRA merge's large temporaries, and pin them.
        out = allocate(self._out, device) if p.noise is None else p.noise.view(self._out.dtype)
        scales = None if self._block_scales is None else allocate(self._block_scales, device)
        if p.levels:
            if p.scale is None:
                largest = torch.linalg.vector_norm(p.x, torch.inf) if p.x.numel() else p.x.new_zeros(())
                scale = (largest.float() / p.levels).clamp_(min=1e-30)
            else:
                scale = p.scale
            self.launches[0](p.x, scale, None, out, None)
            return out, scale.float()
        self.launches[0](p.x, p.scale, p.noise, out, scales)
        return out if scales is None else (out, scales)
