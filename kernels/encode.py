"""The quantizer for formats with one scale for the tensor or for a block: fp8, nvfp4, mxfp8 and tensorwise int8.

    fp8, int8   code = round(x / scale)
    nvfp4       block scale = e4m3(max|block| / 6 / scale)             code = e2m1(x / (block scale * scale))
    mxfp8       block scale = 2^ceil(log2(max|block| / 448))           code = e4m3(x / block scale)

All in fp32. Values saturate, ties go to even, and a NaN stays one in its code or in its block's scale.
"""

import torch
from torch import Tensor

from .decode import stream_tile
from .gpu import Gpu
from .language import tl, triton
from .numerics import divide, index, load, magnitude, rint, round_randomly, widen
from .plan import Declined, Launch, Plan, allocate, blank, cdiv, require_floats
from .problems import BLOCKS, FP8, Encode
from .stored import decode_e4m3, load_runs, tiled_offset, tiled_shape
from .strides import as_matrix


@triton.jit
def _e2m1(x: tl.tensor, signed: tl.tensor) -> tl.tensor:
    """The code of |x|, with the sign of `signed`. A quotient that overflowed into a NaN saturates."""
    # The codes of 0, .5, 1, 1.5, 2, 3, 4, 6 lie on three lines, and the lowest line is the right one.
    size = tl.abs(x)
    code = tl.minimum(tl.minimum(size * 2.0 + 12582912.0, size + 12582914.0), size * 0.5 + 12582916.0)
    return tl.minimum(code.to(tl.uint32, bitcast=True), 0x4B400007) & 7 | (signed.to(tl.uint32, bitcast=True) >> 28) & 8


@triton.jit
def _fp8(x: tl.tensor, noise: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The code of `x`. With `noise` in [0, 256) its magnitude rounds up in proportion, and otherwise to nearest."""
    MANTISSA: tl.constexpr = 3 if FORMAT == "e4m3" else 2
    LEAST_EXPONENT: tl.constexpr = (121 if FORMAT == "e4m3" else 113) << 23  # of a normal number, placed as in fp32
    size = tl.minimum(tl.abs(x), 448.0 if FORMAT == "e4m3" else 57344.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, LEAST_EXPONENT)
    if noise is not None:
        # Scaled so that a step of the format is 256: the noise adds to the part that is cut off.
        scaled = size * ((254 << 23) - exponent + ((MANTISSA + 8) << 23)).to(tl.float32, bitcast=True)
        steps = (scaled.to(tl.int32) + noise.to(tl.int32)) >> 8
    else:
        # Next to a number whose last place is one step, the sum does the rounding.
        anchor = exponent + ((23 - MANTISSA) << 23)
        steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = steps + ((exponent - LEAST_EXPONENT) >> (23 - MANTISSA))
    return (tl.where(x == x, code, 0x7F) | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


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
    if scale_ptr is not None:
        scale = widen(tl.load(scale_ptr))

    if FORMAT == "int8":
        scale = tl.where(scale == 0, 1e-30, scale)
        x = tl.minimum(tl.maximum(x, -128.0 * scale), 127.0 * scale)
        if DITHER:
            code = round_randomly(x * tl.div_rn(1.0, scale), row * OUT_COLUMNS + first, seed, COUNT)
        else:
            code = rint(divide(x, scale)).to(tl.int8)
        tl.store(out_ptr + position, code, mask)
    elif BLOCK == 0:
        if scale_ptr is not None:
            x *= tl.div_rn(1.0, scale)
        noise = tl.load(noise_ptr + position, mask) if noise_ptr is not None else None
        tl.store(out_ptr + position, _fp8(x, noise, FORMAT), mask)
    else:
        x = tl.reshape(x, (ROWS, COUNT // BLOCK, BLOCK))
        largest = tl.max(magnitude(x), 2)
        if FORMAT == "mxfp8":
            # 448 is 1.75 * 2^8, so the ceiling is a carry out of the mantissa.
            block_code = tl.maximum(((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 0)
            inverse = tl.where(block_code > 0, (254 - block_code) << 23, 0).to(tl.float32, bitcast=True)
            code = _fp8(x * inverse[:, :, None], None, "e4m3")
            tl.store(out_ptr + position, tl.reshape(code, (ROWS, COUNT)), mask)
        else:
            wanted = divide(divide(tl.minimum(largest, 0x7E000000).to(tl.float32, bitcast=True), 6.0), scale)
            block_code = _fp8(tl.where(wanted == wanted, wanted, 448.0), None, "e4m3")
            block_code = tl.where(largest > 0x7F800000, 0x7F, tl.where(largest > 0, block_code, 0)).to(tl.uint8)
            step = (decode_e4m3(block_code) * scale)[:, :, None]
            code = _e2m1(divide(x, tl.where(step != 0, step, 1e30)), x)
            even, odd = tl.split(tl.reshape(code, (ROWS, COUNT // 2, 2)))
            byte = first // 2 + tl.arange(0, COUNT // 2)[None, :]
            pair = even << 4 | odd if FORMAT == "nvfp4" else odd << 4 | even
            tl.store(
                out_ptr + row * (OUT_COLUMNS // 2) + byte,
                pair.to(tl.uint8),
                (row < out_rows) & (byte < OUT_COLUMNS // 2),
            )
        # The padding of the scales' tiles is written too, as zeros.
        block = first // BLOCK + tl.arange(0, COUNT // BLOCK)[None, :]
        tiled = tiled_offset(row, block, OUT_COLUMNS // BLOCK)
        tl.store(block_scales_ptr + tiled, block_code.to(tl.uint8), block < (OUT_COLUMNS // BLOCK + 3) // 4 * 4)


class EncodePlan(Plan):
    def __init__(self, gpu: Gpu, p: Encode) -> None:
        require_floats(p.x, p.scale)
        if p.scale is not None and p.scale.numel() != 1:
            raise Declined("more than one scale for the tensor")
        block = BLOCKS.get(p.format, 0)
        self._block_scales = None
        if block:
            if p.x.ndim != 2 or (p.x.shape[1] % block and not p.pad):
                raise ValueError(f"{p.format} needs a matrix with whole blocks of {block}, not {list(p.x.shape)}")
            x = p.x
            rows, columns = (cdiv(size, block) * block if p.pad else size for size in x.shape)
            mx = p.format == "mxfp8"
            self._out = blank((rows, columns), FP8["e4m3"]) if mx else blank((rows, columns // 2), torch.uint8)
            self._block_scales = blank(tiled_shape(rows, columns // block), torch.float8_e8m0fnu if mx else FP8["e4m3"])
            covered = len(self._block_scales)
        else:
            self._out = torch.empty_like(p.x, dtype=FP8.get(p.format, torch.int8), device="meta")
            x = as_matrix(p.x, self._out)
            covered = rows = len(x)
            columns = x.shape[1]
        if p.noise is not None and (p.noise.dtype, p.noise.shape, p.noise.stride()) != (
            torch.uint8,
            self._out.shape,
            self._out.stride(),
        ):
            raise Declined("noise that is not one byte an element, laid out like x")
        if p.x.numel() == 0:
            raise Declined("an empty tensor")
        tile_rows, count = stream_tile(gpu, columns, 128 if block else 16)
        scale = blank((), torch.float32) if p.format == "int8" and p.scale is None else p.scale
        self.launches = [
            Launch(
                gpu, encode_kernel, cdiv(covered, tile_rows) * cdiv(columns, count),
                (x, scale, p.noise, self._out, self._block_scales), warps=gpu.tuning.stream_warps,
                rows=len(x), out_rows=rows, seed=p.seed % (2**31 - 1), COLUMNS=x.shape[1], OUT_COLUMNS=columns,
                STRIDE_ROW=x.stride(0), STRIDE_COLUMN=x.stride(1), FORMAT=p.format, BLOCK=block, DITHER=p.seed > 0,
                ROWS=tile_rows, COUNT=count,
            )
        ]  # fmt: skip

    def __call__(self, p: Encode) -> Tensor | tuple[Tensor, Tensor]:
        device = p.x.device
        out = allocate(self._out, device)
        scales = None if self._block_scales is None else allocate(self._block_scales, device)
        if p.format == "int8":
            if p.scale is None:
                scale = (torch.linalg.vector_norm(p.x, torch.inf).float() / 127).clamp_(min=1e-30)
            else:
                scale = p.scale
            self.launches[0](p.x, scale, None, out, None)
            return out, scale.float()
        self.launches[0](p.x, p.scale, p.noise, out, scales)
        return out if scales is None else (out, scales)
