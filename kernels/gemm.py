"""The GEMM, straight from a stored weight.

    out = residual + gate * ((a @ codes.T) * row scale * weight scale + low @ up.T + bias)

int8 rows accumulate in int32 and float rows in fp32, and the epilogue is fp32, so the only rounding is the store's.
The depth is a compile-time constant: its loop then needs no mask, and loops with a run-time count have been
miscompiled on gfx1151. Rows and weight rows are not, so a new length reuses the binary.

A row may come as two 16-bit parts (`parts.py`), and int8 rows may be multiplied `AS` 16-bit floats, which hold them
exactly. `low` is the rows after a LoRA's down projection (`low_rank.py`).

With one row, a launch costs as much as a small weight. So that row's RMS norm can be part of the GEMM, and up to three
weights can share the launch, each read where it lies.
"""

from .language import tl, triton
from .numerics import activate, dot, exactly_as, index, load, round_to, row_start, store, widen
from .stored import load_columns, load_runs, scale_codes


@triton.jit
def tile_of(
    program: tl.tensor, rows: tl.tensor, outputs: tl.tensor, M: tl.constexpr, N: tl.constexpr, BAND: tl.constexpr = 8
) -> tuple[tl.tensor, tl.tensor]:
    """Programs sweep the weight in bands of row tiles, so that those running together share both operands in L2."""
    band_programs = BAND * tl.cdiv(outputs, N)
    first = program // band_programs * BAND
    height = tl.minimum(tl.cdiv(rows, M) - first, BAND)
    return first + program % band_programs % height, program % band_programs // height


@triton.jit
def _pick(
    n: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, SECOND: tl.constexpr, THIRD: tl.constexpr
) -> tl.tensor:
    """Whichever belongs to the weight that has output `n`. The later two begin at outputs `SECOND` and `THIRD`."""
    if third is not None:
        second = tl.where(n < THIRD, second, third)
    return tl.where(n < SECOND, first, second)


@triton.jit
def _operand(x: tl.tensor, D: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    if x.dtype != D:
        x = exactly_as(widen(x), D) if EXACT else round_to(widen(x), D)
    return x


@triton.jit
def _add_low_rank(
    y: tl.tensor, low_ptrs: tl.tensor, up_ptrs: tl.tensor, rank: tl.tensor, RANK: tl.constexpr, WIDENED: tl.constexpr
) -> tl.tensor:
    """`low_ptrs` is [M, 1] and `up_ptrs` is [1, N]. `RANK` is a bound, so that most ranks share a binary."""
    STEP: tl.constexpr = 16 if WIDENED else 32
    for first in range(0, RANK, STEP):
        r = first + tl.arange(0, STEP)
        if y.shape[0] == 1:
            exists = r[:, None] < rank
            y += tl.sum(load(low_ptrs + r[:, None], exists) * load(up_ptrs + r[:, None], exists), 0)[None, :]
        else:
            low = tl.load(low_ptrs + r[None, :], r[None, :] < rank, other=0.0)
            up = tl.load(up_ptrs + r[:, None], r[:, None] < rank, other=0.0)
            y = dot(widen(low), widen(up), y) if WIDENED else dot(low, up, y)
    return y


@triton.jit(do_not_specialize=["first_program", "inner", "spans", "span", "start", "end"])
def gemm_kernel(
    a_ptr: tl.tensor, residual_ptr: tl.tensor, gate_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    data_ptr: tl.tensor, block_scales_ptr: tl.tensor, codebook_ptr: tl.tensor, scale_ptr: tl.tensor,
    offsets_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, low_ptr: tl.tensor, up_ptr: tl.tensor,
    gain_ptr: tl.tensor, data2_ptr: tl.tensor, block_scales2_ptr: tl.tensor, scale2_ptr: tl.tensor,
    data3_ptr: tl.tensor, block_scales3_ptr: tl.tensor, scale3_ptr: tl.tensor,
    first_program: tl.tensor, inner: tl.tensor, spans: tl.tensor, span: tl.tensor, start: tl.tensor, end: tl.tensor,
    gate_offset: tl.tensor, outputs: tl.tensor, rank: tl.tensor,
    stride_a_outer: tl.tensor, stride_a_inner: tl.tensor, stride_a: tl.tensor,
    stride_residual_outer: tl.tensor, stride_residual_inner: tl.tensor, stride_residual: tl.tensor,
    stride_gate_outer: tl.tensor, stride_gate_inner: tl.tensor, stride_gate: tl.tensor, STRIDE_BIAS: tl.constexpr,
    DEPTH: tl.constexpr, PARTS: tl.constexpr, AS: tl.constexpr, RANK: tl.constexpr, WIDEN_RANK: tl.constexpr,
    COLUMNS: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE_ROW: tl.constexpr, STRIDE_COLUMN: tl.constexpr, STRIDE_SCALE: tl.constexpr,
    ONE_GATE: tl.constexpr, SWIGLU: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    EPS: tl.constexpr, GATED: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    UNROLL: tl.constexpr, BAND: tl.constexpr, REGROUP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    A: tl.constexpr = a_ptr.dtype.element_ty
    D: tl.constexpr = tl.float16 if AS == "fp16" else tl.bfloat16 if AS == "bf16" else A
    SUM: tl.constexpr = tl.int32 if D == tl.int8 else tl.float32
    UNIT: tl.constexpr = FORMAT.unit
    PLAIN: tl.constexpr = FORMAT.plain
    EXACT: tl.constexpr = FORMAT.exact_in_bf16
    # A launch covers rows `start` to `end` of each span, and no tile crosses spans. That lets an image's gate be one
    # vector: a whole tile of it beside the residual's would spill.
    span_tiles = tl.cdiv(end - start, M)
    tile_m, tile_n = tile_of(first_program + tl.program_id(0), spans * span_tiles * M, outputs, M, N, BAND)
    span_start = index(tile_m // span_tiles, WIDE) * span
    m = span_start + start + tile_m % span_tiles * M + tl.arange(0, M)
    n = index(tile_n, WIDE) * N + tl.arange(0, N)
    # Surplus rows start over, so that the loop's loads need no mask. All on the last row, they would queue for one
    # cache line.
    a_row = tl.minimum(tl.where(m < span_start + end, m, m - (end - start)), span_start + end - 1)[:, None]
    w_row = tl.minimum(n, outputs - 1)[:, None]
    a_ptrs = a_ptr + row_start(a_row, inner, stride_a_outer, stride_a_inner)
    skipped = 0  # outputs of the weights before this tile's
    if SECOND:
        skipped = _pick(tile_n * N, 0, SECOND, THIRD, SECOND, THIRD)
        w_row -= skipped
        data_ptr = _pick(skipped, data_ptr, data2_ptr, data3_ptr, SECOND, THIRD)
        if block_scales_ptr is not None:
            block_scales_ptr = _pick(skipped, block_scales_ptr, block_scales2_ptr, block_scales3_ptr, SECOND, THIRD)
        if scale_ptr is not None:
            scale_ptr = _pick(skipped, scale_ptr, scale2_ptr, scale3_ptr, SECOND, THIRD)

    if M == 1 and gain_ptr is None:
        a_ptrs = tl.broadcast_to(a_ptrs, (N, 1))

    acc = tl.zeros((N, K) if M == 1 else (M, N), SUM)
    acc2, squares = acc, tl.zeros((1, K), tl.float32)
    for first in tl.range(0, DEPTH, K, loop_unroll_factor=UNROLL):
        # a is [M, K] and w is [N, K]. A single row is repeated to [N, K], and summed after the loop.
        if M == 1 and A != tl.int8:
            a = load_runs(a_ptrs, first, K, DEPTH, stride_a, WIDE)
        else:
            a = load_columns(a_ptrs, first, K, DEPTH, stride_a, WIDE)
        if gain_ptr is not None:
            # The norm's divisor is the same for the whole row, so it waits for the sums.
            a = widen(a)
            squares += a * a
            a *= widen(load_runs(gain_ptr + tl.zeros((1, 1), tl.int32), first, K, DEPTH, 1, WIDE))
        if PLAIN and M > 1:
            # [K, N] from the start: on RDNA, a transpose in the loop leaves the tile unswizzled in shared memory.
            k = first + index(tl.arange(0, K), WIDE)[:, None]
            w_ptrs = FORMAT.pointers(data_ptr, tl.minimum(n, outputs - 1)[None, :], k, STRIDE_ROW, STRIDE_COLUMN)
            w = tl.load(w_ptrs) if COLUMNS % K == 0 else tl.load(w_ptrs, k < COLUMNS, other=0.0)
        else:
            w = FORMAT.load(
                FORMAT, data_ptr + w_row * STRIDE_ROW, block_scales_ptr, codebook_ptr, w_row, first,
                K, COLUMNS, BLOCK, STRIDE_ROW, STRIDE_COLUMN, WIDE,
            )  # fmt: skip
            if offsets_ptr is not None:
                w = scale_codes(w, scale_ptr, offsets_ptr, w_row, first, outputs, K, COLUMNS, BLOCK, STRIDE_SCALE)
        if M == 1:
            acc += a.to(SUM) * w.to(SUM) if D == tl.int8 else widen(a) * widen(w)
        else:
            b = _operand(w, D, False) if offsets_ptr is not None else _operand(w, D, EXACT)
            if PARTS == 2:
                # Matrix units truncate as they add, which over a whole row costs more than the second part gains.
                # So each step starts from zero, with its smallest terms.
                step = tl.zeros((M, N), SUM)
                if offsets_ptr is not None:
                    step = dot(a, tl.trans(round_to(w - widen(b), D)), step)
                b = b if PLAIN else tl.trans(b)
                step = dot(load_columns(a_ptrs + DEPTH, first, K, DEPTH, 1, WIDE), b, step)
                acc += dot(a, b, step)
            else:
                acc = dot(_operand(a, D, True), b if PLAIN else tl.trans(b), acc)
        if GATED:
            acc2 += widen(a) * widen(FORMAT.load(
                FORMAT, data2_ptr + w_row * STRIDE_ROW, block_scales2_ptr, codebook_ptr, w_row, first,
                K, COLUMNS, BLOCK, STRIDE_ROW, STRIDE_COLUMN, WIDE,
            ))  # fmt: skip

    # [M, N]
    y = (tl.sum(acc, 1)[None, :] if M == 1 else acc).to(tl.float32)
    m, n = m[:, None], n[None, :]
    live, exists = m < span_start + end, n < outputs
    if row_scales_ptr is not None:
        y *= tl.load(row_scales_ptr + a_row)
    if scale_ptr is not None and offsets_ptr is None:
        y *= load(scale_ptr + (n - skipped) * STRIDE_SCALE, exists)
    if UNIT != 1:
        y *= UNIT
    if gain_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(squares, 1)[None, :] / DEPTH + EPS)
        y *= inverse_rms
        if GATED:
            y2 = tl.sum(acc2, 1)[None, :] * UNIT * inverse_rms
            if scale2_ptr is not None:
                y2 *= load(scale2_ptr + n * STRIDE_SCALE, exists)
            y = activate(y, y2, "swiglu")
    if low_ptr is not None:
        y = _add_low_rank(y, low_ptr + a_row * rank, up_ptr + tl.minimum(n, outputs - 1) * rank, rank, RANK, WIDEN_RANK)
    if bias_ptr is not None:
        y += load(bias_ptr + n * STRIDE_BIAS, exists)
    if SWIGLU:
        y = activate(load(out_ptr + m * outputs + n, live & exists), y, "swiglu")  # the result takes the gate's place
    elif gate_ptr is not None:
        gate_ptr += gate_offset + row_start(span_start if ONE_GATE else m, inner, stride_gate_outer, stride_gate_inner)
        y *= load(gate_ptr + n * stride_gate, exists if ONE_GATE else live & exists)
    if residual_ptr is not None:
        residual_ptr += row_start(m, inner, stride_residual_outer, stride_residual_inner)
        y += load(residual_ptr + n * stride_residual, live & exists)
    if REGROUP:
        store(out_ptr + tl.trans(m) * outputs + tl.trans(n), tl.trans(y), tl.trans(live) & tl.trans(exists))
    else:
        store(out_ptr + m * outputs + n, y, live & exists)
