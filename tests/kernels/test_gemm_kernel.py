import pytest
import torch

from comfyui_amd_kernels.dispatch.candidates import bind, plan_of, problem_of
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.formats.fp8 import E4M3
from comfyui_amd_kernels.formats.int8 import INT8
from comfyui_amd_kernels.formats.table import BY_QUANT_FORMAT
from comfyui_amd_kernels.formats.w4a8 import BY_BITS
from comfyui_amd_kernels.kernels.gemm_plan import DEEPEST
from comfyui_amd_kernels.kernels.linear import DirectPlan
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.kernels.problems import FLOATS, Decode, Epilogue, Linear, Rows, Weight
from comfyui_amd_kernels.kernels.rows import RowsPlan
from comfyui_amd_kernels.kernels.tuning import DEFAULT, MEDIUM_ROWS, RDNA2, SMALL_ROWS
from comfyui_amd_kernels.ops.float_linears import float_call, normed_call
from comfyui_amd_kernels.ops.int8 import linear_call
from comfyui_amd_kernels.ops.reference import formula, hadamard, meaning
from harness import (
    DEVICE,
    FP8,
    GPU,
    TUNINGS,
    Draw,
    assert_accurate,
    assert_laid_out_like,
    assert_quantized,
    assert_rounded,
    assert_same,
    each_float,
    each_tuning,
    eager,
    kitchen_reads,
    kitchen_takes,
    needs_gpu,
    ours,
    planned,
    run_plan,
    seeds,
    tuned,
    uncommitted,
)
from stored import FORMATS, as_fields, stored


def _assert_gemm(name, call, result, gpu=GPU):
    """Quantized rows are checked first, and then taken as given: what is left of the error is one rounding."""
    p = problem_of(OPS[name], call)
    if not p.rows.levels:  # the weight, and rotated rows, are rounded to the input's type as stock rounds them
        x, w = formula(p.rows)[0], formula(Decode(p.weight._replace(rotation=0), p.dtype))[0]
        size = (
            2 * float((x.square() @ w.square().T).max().sqrt()) if x.numel() else 0.0
        )  # of a sum that does not cancel
        return assert_rounded(result, formula(p)[0], torch.finfo(p.rows.x.dtype).eps + 1e-5, size)
    quantized = run_plan(RowsPlan(gpu, p.rows), p.rows)
    assert_quantized(quantized, formula(p.rows)[0], p.rows.levels)
    assert_rounded(result, formula(p._replace(rows=Rows(meaning(p.rows, quantized)[0])))[0])


def _bare(a, weight, dtype=torch.float32):
    """The GEMM of the numbers as they are stored."""
    ones = torch.ones(*a.shape[:-1], 1, device=DEVICE) if a.dtype == torch.int8 else None
    return Linear(Rows(a), weight, Epilogue(dtype), ones)


def _fused(draw, shape, outputs):
    """`input_act` and `residual`, with the input that suits them."""
    activation = draw.pick(None, "gelu_tanh", "swiglu", "situ", "rms_norm")
    width = shape[-1] * (2 if activation in ("swiglu", "situ") else 1)
    call = {"x": draw.view(draw.normal(*shape[:-1], width)), "input_act": activation}
    if activation == "rms_norm":
        call |= {"input_act_weight": draw.view(draw.normal(width)), "input_act_eps": 1e-5}
    if draw.chance():
        out = (*shape[:-1], outputs)
        call |= {"residual": draw.view(draw.normal(*out)), "residual_scale": draw.normal(*draw.broadcasting(out))}
    return call


@seeds(64)
def test_any_format_shape_layout_and_dtype(seed):
    draw = Draw(seed)
    form = (FORMATS + ["int8"] * 4)[seed % (len(FORMATS) + 4)]
    gpu = tuned(draw.pick(*TUNINGS))
    outputs = draw.pick(1, 5, 16, 37) if gpu.tuning.can_dot(draw.dtype) else draw.pick(1, 3)
    columns, _, _, name, call = stored(draw, form, outputs)
    call["bias"] = draw.view(draw.normal(outputs)) if draw.chance() else None
    plans = [plan for plan in OPS[name].plans if "tile" not in plan and ("fp16" not in plan or gpu.tuning == RDNA2)]
    plan, leading = draw.pick(*plans), draw.pick(draw.leading(2), (2, 3, 3), (70,), (3, 1))
    inputs = "input" if OPS[name].stock else "x"
    call[inputs] = draw.view(draw.normal(*leading, columns))
    if "input_act" in OPS[name].parameters and draw.chance():
        call |= _fused(draw, (*leading, columns), outputs)
    try:
        result = planned(name, call, gpu, plan)
    except Declined as refusal:
        assert any(reason in str(refusal) for reason in ("has no fast", "torch's GEMM", "no int8 dot"))
        call = {key: value for key, value in call.items() if not key.startswith(("residual", "input_act"))}
        call[inputs] = draw.normal(2, 2, columns)
        result = planned(name, call, gpu)
    _assert_gemm(name, call, result, gpu)
    known = kitchen_takes(name, *call) and (call.get("input_act") != "situ" or kitchen_takes(name, "residual"))
    if known and (form[0] != "w" or kitchen_reads(int(form[1]))) and result.numel():
        stock = eager(name, **{key: v.contiguous() if key == "qx" else v for key, v in call.items()})
        assert_laid_out_like(result, stock)


@seeds(24)
def test_the_epilogues_of_a_fused_block(seed):
    """A gate for each image that may change at a token, or a SwiGLU written over its gate."""
    draw = Draw(seed)
    batch, tokens, outputs, split = draw.pick(1, 2, 3), draw.pick(1, 2, 7, 70), draw.pick(5, 48), draw.pick(0, 1, 5, 66)
    p = _bare(
        draw.view(draw.codes(batch, tokens, 96)), Weight(INT8, draw.codes(outputs, 96), draw.near(1e-3)), draw.dtype
    )
    e = Epilogue(draw.dtype, draw.pick(None, draw.normal(outputs)))
    if draw.chance(0.25):
        e = e._replace(gate=draw.normal(batch, tokens, outputs), swiglu=True)
    else:
        gate = draw.view(draw.normal(draw.pick(1, batch), 2 if split else 1, outputs))
        e = e._replace(residual=draw.view(draw.normal(batch, tokens, outputs)), gate=gate, split=split)
    p = p._replace(epilogue=e, row_scales=draw.near(0.01, batch, tokens, 1))
    (want,) = formula(p)
    gpu = tuned(draw.pick(*(each for each in TUNINGS if each.dot)), launch_work=draw.pick(2**18, 2**40))
    result = run_plan(DirectPlan(gpu, p), p)
    assert_rounded(result, want)
    assert (result is e.gate) == e.swiglu


@each_tuning
@pytest.mark.parametrize("rows", [1, SMALL_ROWS, SMALL_ROWS + 1, 65, MEDIUM_ROWS + 1])
@pytest.mark.parametrize("weight_format", [INT8, E4M3])
def test_every_tile_gives_the_exact_sums_of_small_integers(tuning, rows, weight_format):
    draw, outputs, depth = (
        Draw(0),
        3 if rows == 1 or not tuning.dot else 133 if rows <= MEDIUM_ROWS else 20,
        288 if rows < 99 else 96,
    )
    a, w = (draw.bytes(count, depth, high=9).float() - 4 for count in (rows, outputs))
    a_type, w_type = (torch.int8, torch.int8) if weight_format == "int8" else (torch.float16, FP8["e4m3"])
    p = _bare(a.to(a_type), Weight(weight_format, w.to(w_type)))
    if not tuning.dot and rows > SMALL_ROWS:
        with pytest.raises(Declined, match="no fast"):
            DirectPlan(tuned(tuning), p)
        return
    assert_same(run_plan(DirectPlan(tuned(tuning), p), p), a.double() @ w.double().T)


@pytest.mark.parametrize("tile", list(dict.fromkeys(tile for each in TUNINGS for tile in each.other_int8)))
def test_the_other_tiles_give_the_same_bits_on_a_triton_that_suits_them(tile, launches):
    call = linear_call(Draw(0, torch.bfloat16), MEDIUM_ROWS + 1, 20, 128, convrot=False)
    gpu = tuned(GPU.tuning, other_int8=(DEFAULT.int8.small._replace(since=(99, 0)), tile._replace(since=(3, 4))))
    result = planned("int8_linear", call, gpu, "triton-tile2")
    assert {("M", tile.m), ("N", tile.n), ("K", tile.k)} <= set(launches[-1].variant[3])
    assert_same(result, planned("int8_linear", call, gpu))
    with pytest.raises(Declined, match="no such tile"):
        planned("int8_linear", call, gpu, "triton-tile3")


@seeds(8)
def test_float_rows_meet_an_integer_weight_unquantized(seed):
    draw, form = Draw(seed), ("int8", "w3", "w4", "w4 corrected", "w6")[seed % 5]
    columns, dequantizer, call, *_ = stored(draw, form, 21)
    call = as_fields(dequantizer, call)
    name = call["format"].float_linear
    call["input"] = draw.normal(draw.pick(1, 5), columns)
    plan = "triton" if draw.dtype == torch.float32 else draw.pick(*OPS[name].plans)
    _assert_gemm(name, call, planned(name, call, plan=plan))


@seeds(10)
def test_a_linear_with_float_rows_takes_a_tokens_epilogues(seed):
    draw, format = Draw(seed), [each for each in BY_QUANT_FORMAT.values() if each.float_linear][seed % 7]
    call = float_call(draw.normal(draw.pick(1, 3), 256), format.sample(draw, 16, 256), draw.pick(None, draw.normal(16)))
    y = ours(format.float_linear, **call).double()
    other, new = draw.normal(*y.shape), draw.normal(*y.shape)
    for epilogue, want in (
        ({"residual": draw.view(other)}, y + other),
        ({"residual": other, "out": new}, y + other),
        ({"swiglu_gate": other.clone()}, y * torch.nn.functional.silu(other.double())),
        ({"residual": other, "out": other}, y + other),
    ):
        result = ours(format.float_linear, **call, **epilogue)
        assert result is epilogue.get("out", epilogue.get("swiglu_gate", result))
        assert_rounded(result, want, noise=torch.finfo(draw.dtype).eps + 1e-5, size=float(y.abs().max()))


def _dequantized(weight):
    """By comfy-kitchen, so that a mistake in our reading of a format would show."""
    return eager(weight.format.dequantizer, **weight.format.dequantizer_call(weight, torch.float32)).double()


@seeds(24)
def test_one_row_is_normed_and_meets_several_weights_in_one_launch(seed, launches, bounds_checked):
    draw = Draw(seed)
    format = draw.pick(*(each for each in BY_QUANT_FORMAT.values() if each.float_linear and not each.int8_linear))
    gated, depth, eps = seed % 3 == 0, draw.pick(32, 96, 512, 608), draw.pick(1e-6, 0.5)
    lengths = [draw.pick(1, 5)] * 2 if gated else [draw.pick(1, 2, 3, 4, 6) for _ in range(draw.pick(1, 2, 3, 3))]
    weights = [format.sample(draw, length, depth) for length in lengths]
    x, gain = draw.view(draw.normal(1, 1, depth) * draw.pick(1e-3, 1, 300)), draw.normal(depth)
    gpu = tuned(draw.pick(*TUNINGS))
    result = planned(format.float_linear, normed_call(x, gain, eps, weights, gated), gpu)

    assert [launch.kernel.__name__ for launch in launches] == ["gemm_kernel"]
    rows = x.double() / (x.double().square().mean() + eps).sqrt() * gain.double()
    ys = [rows @ _dequantized(weight).T for weight in weights]
    want = ys[0] / (1 + (-ys[0]).exp()) * ys[1] if gated else torch.cat(ys, -1)
    assert_rounded(result, want, size=float(rows.square().mean().sqrt()))


def test_weights_that_cannot_share_a_launch_are_refused():
    draw = Draw(0, torch.bfloat16)
    x, gain, w = draw.normal(1, 64), draw.normal(64), E4M3.sample(draw, 4, 64)
    for error, call in (
        (Declined, normed_call(draw.normal(2, 64), gain, 1e-6, [w, w])),
        (Declined, normed_call(x, gain, 1e-6, [w, w._replace(data=w.data.T.contiguous().T)])),
        (Declined, normed_call(x, gain, 1e-6, [w, w]) | {"bias": draw.normal(8)}),
        (ValueError, normed_call(x, gain[:32], 1e-6, [w, w])),
        (ValueError, normed_call(x, gain, 1e-6, [w, E4M3.sample(draw, 4, 32)])),
        (ValueError, normed_call(x, gain, 1e-6, [w, E4M3.sample(draw, 3, 64)], gated=True)),
    ):
        with pytest.raises(error):
            planned("fp8_linear", call)


@pytest.mark.parametrize("tiles_a_launch", [1, 4, 7])
def test_a_gemm_cut_into_launches_is_the_same(tiles_a_launch):
    """Ten row tiles, so the last band of eight is short."""
    tile, call = DEFAULT.int8.medium, linear_call(Draw(0, torch.bfloat16), 9 * 64 + 5, 70, 64, convrot=False)
    gpu = tuned(DEFAULT, launch_work=tile.m * tile.n * 64 * tiles_a_launch)
    sizes = [grid[0] for grid, _ in plan_of(OPS["int8_linear"], "triton", gpu, call).launches[-1]._parts]
    assert len(sizes) > 1 and max(sizes) == tiles_a_launch
    _assert_gemm("int8_linear", call, planned("int8_linear", call, gpu), gpu)


def test_the_deepest_gemm_does_not_overflow():
    a = torch.full((1, DEEPEST - 1), -128, dtype=torch.int8, device=DEVICE)
    p = _bare(a, Weight(INT8, a))
    assert run_plan(DirectPlan(GPU, p), p).item() == 128 * 128 * (DEEPEST - 1)


@each_float
@pytest.mark.parametrize("convrot", [False, True])
def test_a_nan_gives_a_row_of_nan(dtype, convrot):
    call = linear_call(Draw(0, dtype), 3, 20, 512, convrot=convrot)
    call["x"][0, 1, 300] = torch.nan
    assert ours("int8_linear", **call).isnan().sum(-1).tolist() == [[0, 20, 0]]


@pytest.mark.parametrize("rows", [1, 3])
def test_a_nan_in_an_fp8_weight_gives_a_column_of_nan(rows):
    draw = Draw(0, torch.bfloat16)
    weight = draw.normal(5, 100)
    weight[4, 99] = torch.nan
    result = ours(
        "fp8_linear", input=draw.normal(rows, 100), format=E4M3, data=weight.to(FP8["e4m3"]), scale=draw.near(1.0)
    )
    assert result.isnan().sum(0).tolist() == [0, 0, 0, 0, rows]


def test_a_row_of_zeros_gives_the_bias():
    call = linear_call(Draw(0, torch.float16), 2, 20, 256, bias=True)
    call["x"][0, 0] = 0
    assert_same(ours("int8_linear", **call)[0, 0], call["bias"])


@pytest.mark.parametrize("size", [1e-4, 1.0, 40000.0])
@pytest.mark.parametrize("form", ["int8", "w4", "w4 corrected"])
def test_the_stand_in_for_torchs_int8_gemm_keeps_fp16_rows_finite_and_precise(form, size):
    """It is what RDNA2 runs. ConvRot can make a value 16 times its row's largest."""
    draw = Draw(0, torch.float16)
    format = INT8 if form == "int8" else BY_BITS[4]
    weight = format.sample(draw, 24, 512, **{"correction": True} if form == "w4 corrected" else {})
    weight = weight._replace(scale=weight.scale / 8, offsets=None if weight.offsets is None else weight.offsets / 8)
    x = draw.normal(3, 512).sign()
    x[0, :256] = hadamard(256, DEVICE, x.dtype)[5].sign()
    op, call = OPS[format.int8_linear], format.int8_call(x * size, weight, draw.normal(24) * min(size, 1))
    result, (want,) = bind(op, "torch", GPU, call)(**call), formula(problem_of(op, call))
    assert result.dtype == torch.float16 and (result - want).norm() < 3e-3 * want.norm()


@pytest.mark.parametrize("residual_type", FLOATS)
def test_a_residual_of_any_dtype_gives_the_dtype_of_eager(residual_type):
    draw = Draw(0, torch.bfloat16)
    call = linear_call(draw, 20, 64, 256)
    call |= {
        "residual": draw.normal(1, 20, 64, dtype=residual_type),
        "residual_scale": draw.normal(64, dtype=residual_type),
    }
    assert_accurate("int8_linear", call)


@pytest.mark.parametrize("far", ["x", "weight", "residual"])
def test_inputs_past_2_to_the_31(far):
    draw = Draw(0, torch.bfloat16)
    call = linear_call(draw, 3, 3, 256) | {"residual": draw.normal(1, 3, 3), "residual_scale": draw.normal(3)}
    values = call[far]
    call[far] = uncommitted(values.shape, (0, 2**30 + 256, 1)[-values.ndim :], values.dtype).copy_(values)
    _assert_gemm("int8_linear", call, planned("int8_linear", call))


def test_the_last_launch_of_an_output_past_2_to_the_31():
    draw, rows, outputs = Draw(0), 163800, 13824
    a, w = draw.codes(rows, 32), draw.codes(outputs, 32)
    p = _bare(a, Weight(INT8, w), torch.bfloat16)
    plan = DirectPlan(tuned(DEFAULT, launch_work=DEFAULT.int8.large.m * DEFAULT.int8.large.n * 32 * 8), p)
    (launch,) = plan.launches
    del launch._parts[:-1]
    torch.use_deterministic_algorithms(False)  # filling the output would commit all of it
    assert_rounded(run_plan(plan, p)[-20:, -20:], a[-20:].double() @ w[-20:].double().T)


@needs_gpu
def test_the_whole_of_an_output_past_2_to_the_31():
    call = linear_call(Draw(0, torch.bfloat16), 163800, 13824, 512)
    result = ours("int8_linear", **call)
    _assert_gemm("int8_linear", call | {"x": call["x"][:, ::41]}, result[:, ::41])
    assert not result.isnan().any()
