import pytest
import torch

from comfyui_amd_kernels.kernels.problems import FLOATS, Rows
from comfyui_amd_kernels.kernels.rows import WIDEST_ROW, RowsPlan
from comfyui_amd_kernels.ops.reference import formula
from harness import (
    DEVICE,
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
    exact,
    on_device,
    ours,
    planned,
    public,
    run_plan,
    seeds,
    tuned,
    uncommitted,
)


@seeds(64)
def test_any_steps_shape_layout_and_dtype(seed):
    draw = Draw(seed)
    group = draw.pick(0, 0, 0, 4, 16, 64, 256, 1024)
    shape = (*draw.leading(), group * draw.pick(1, 2, 3, 5) or draw.pick(3, 17, 100, 512, 1025, 2560))

    def perhaps(shape):
        return draw.view(draw.normal(*shape, dtype=draw.pick(draw.dtype, *FLOATS))) if draw.chance(0.4) else None

    activation = draw.pick(None, None, "gelu_tanh", "swiglu", "situ", "sigmoid")
    p = Rows(
        x=draw.view(draw.normal(*shape) * draw.pick(0.02, 1, 8)),
        activation=activation,
        other=draw.view(draw.normal(*shape) * 8) if activation not in (None, "gelu_tanh") else None,
        norm=draw.pick(None, "rms", "layer"),
        eps=1e-5,
        gain=perhaps(shape[-1:]),
        scale=perhaps(draw.broadcasting(shape)),
        shift=perhaps(draw.broadcasting(shape)),
        rotation=group,
        levels=draw.pick(0, 7, 127),
        seed=draw.pick(0, 0, 0, 2**40 + 3),
    )
    result = run_plan(RowsPlan(tuned(draw.pick(*TUNINGS)), p), p)
    if p.levels:
        assert_quantized(result, formula(p)[0], p.levels, steps=1 if p.seed else 0.5)
    else:
        assert_rounded(result, formula(p)[0])


@seeds(24)
def test_the_steps_of_a_fused_block(seed):
    """Columns that lead the activated ones, a modulation that changes at a token, and work in place."""
    draw = Draw(seed)
    batch, tokens, columns = draw.pick(1, 2, 3), draw.pick(1, 2, 5), draw.pick(64, 192, 1280)
    lead = draw.pick(0, 0, 16, columns // 2 + 3)
    x, other = (draw.view(draw.normal(batch, tokens, columns - lead)) for _ in range(2))
    split = draw.pick(0, 1, 3)
    scale, shift = (
        draw.view(draw.normal(draw.pick(1, batch), draw.pick(1, 1 + bool(split)), columns)) for _ in range(2)
    )
    p = Rows(x, draw.pick("swiglu", "sigmoid"), other, norm=draw.pick(None, "rms", "layer"), eps=1e-5, split=split)
    p = p._replace(scale=scale, base=draw.pick(0.0, 1.0), shift=shift, rotation=draw.pick(0, 64))
    p = p._replace(lead=draw.view(draw.normal(batch, tokens, lead))) if lead else p._replace(in_place=draw.chance())
    (want,) = formula(p)
    result = run_plan(RowsPlan(tuned(draw.pick(*TUNINGS)), p), p)
    assert_rounded(result, want)
    assert (result is x) == p.in_place


@seeds(16)
def test_each_token_takes_the_vector_that_its_index_names(seed, bounds_checked):
    draw = Draw(seed)
    batch, tokens, columns, count = draw.pick((), (1,), (2,)), draw.pick(1, 3, 7), draw.pick(24, 1280), draw.pick(1, 3)
    x, residual = (draw.view(draw.normal(*batch, tokens, columns)) for _ in range(2))
    scale, shift = (draw.view(draw.normal(*batch[: draw.pick(0, 1)], count, columns)) for _ in range(2))
    index = [draw.pick(*range(count)) for _ in range(tokens)]
    gated = draw.chance()
    scales, shifts = (vectors.double()[..., index, :] for vectors in (scale, shift))
    want = x.double() * scales + residual.double() if gated else x.double() * (1 + scales) + shifts
    steps = {"base": 0.0, "residual": residual, "out": residual} if gated else {"shift": shift}
    p = Rows(x, scale=scale, index=on_device(index, torch.int32), **steps)
    assert_rounded(formula(p)[0].to(x.dtype), want)
    result = run_plan(RowsPlan(tuned(draw.pick(*TUNINGS)), p), p)
    assert_rounded(result, want)
    assert (result is residual) == gated


def test_an_index_out_of_range_reads_no_other_memory(bounds_checked):
    scale = on_device([[1, 1], [2, 2]])
    result = ours("fused_rows", x=scale * 0 + 1, scale=scale, base=0.0, index=on_device([-1, 2], torch.int32))
    assert_same(result, scale)
    with pytest.raises(ValueError, match="index"):
        ours("fused_rows", x=scale, scale=scale, index=on_device([0], torch.int32))


@each_float
def test_codes_take_the_place_of_their_row(dtype):
    gate, up = Draw(0, dtype).normal(2, 3, 2 * 1280).chunk(2, -1)
    call = {"x": gate, "activation": "swiglu", "other": up, "rotation": 256, "levels": 127}
    want, (codes, scales) = ours("fused_rows", **call), ours("fused_rows", **call, in_place=True)
    assert torch.equal(codes, want[0]) and torch.equal(scales, want[1]) and codes.data_ptr() == gate.data_ptr()


@pytest.mark.parametrize(("heads", "channels"), [(1, 24), (3, 40), (10, 128)])
def test_each_head_takes_its_own_gate(heads, channels, bounds_checked):
    draw = Draw(heads)
    x, gates = (draw.view(draw.normal(2, 3, width)) for width in (heads * channels, heads))
    want = (x.double().unflatten(-1, (heads, -1)) * gates.double()[..., None]).flatten(-2)
    assert_rounded(ours("fused_rows", x=x, activation="by_head", other=gates), want)
    with pytest.raises(ValueError, match="heads"):
        ours("fused_rows", x=x, activation="by_head", other=draw.normal(2, 3, 7))


def test_what_overflows_fp16_can_be_made_finite():
    x, other = (on_device([row], torch.float16) for row in ([400, 400, torch.nan, 20], [400, -torch.inf, 1, 2]))
    result = ours("fused_rows", x=x, activation="swiglu", other=other, finite=True)
    assert result.tolist() == [[65504, -65504, 0, 40]]


@each_float
@pytest.mark.parametrize("columns", [3072, 5120, 30001])
def test_adaln_of_a_constant_row_is_its_shift(dtype, columns):
    x = on_device([[12345.678], [-0.1], [2047]], dtype).expand(-1, columns).contiguous()
    scale, shift = Draw(0, dtype).normal(2, 1, columns)
    assert_same(ours("adaln", x=x, scale=scale, shift=shift), shift.expand_as(x))


def test_a_transposed_input_needs_one_binary_for_all_lengths():
    def variant(tokens):
        p = Rows(torch.empty(1, 128, tokens, device="meta").mT, norm="layer")
        return RowsPlan(GPU, p).launches[0].variant

    assert len(set(map(variant, range(14, 34)))) == 1


def test_an_empty_tensor_quantizes_to_an_empty_one():
    codes, scale = public("quantize_int8_tensorwise", x=torch.empty(0, 64, device=DEVICE))
    assert (codes.shape, codes.dtype, scale.shape) == ((0, 64), torch.int8, ()) and scale > 0


@seeds(12)
def test_adaln_is_laid_out_and_promoted_as_eager_is(seed):
    draw = Draw(seed)
    shape = (draw.pick(1, 2), *draw.leading(2), draw.pick(8, 96))
    scale, shift = (draw.normal(*draw.broadcasting(shape), dtype=draw.pick(draw.dtype, *FLOATS)) for _ in range(2))
    call = {"x": draw.view(draw.normal(*shape)), "scale": scale, "shift": shift}
    result = ours("adaln", **call)
    assert_rounded(result, exact("adaln", call)[0])
    assert_laid_out_like(result, eager("adaln", **call), call["x"])


@each_float
def test_ties_round_to_even(dtype):
    codes, scales = ours("quantize_int8_rowwise", x=on_device([[127, 0.5, 1.5, 2.5, -0.5, -1.5]], dtype))
    assert codes.tolist() == [[127, 0, 2, 2, 0, -2]] and scales.tolist() == [[1]]


def test_ties_round_to_even_when_the_scale_has_no_exact_inverse():
    halves = torch.arange(-254, 255, device=DEVICE) / 2
    x = halves * torch.arange(3, 60, 2, device=DEVICE)[:, None]
    assert_same(ours("quantize_int8_rowwise", x=x)[0], halves.round().expand_as(x))


def test_a_view_is_read_by_its_strides():
    x = torch.arange(1.0, 17, device=DEVICE).view(2, 8)[:, :4]
    assert ours("quantize_int8_rowwise", x=x)[0][1].tolist() == [95, 106, 116, 127]


@each_float
def test_a_row_of_zeros_gives_zeros(dtype):
    codes, scales = ours("quantize_int8_rowwise", x=torch.zeros(1, 4, dtype=dtype, device=DEVICE))
    assert codes.tolist() == [[0] * 4] and 0 < scales.item() < 1e-20


@each_float
def test_the_largest_and_least_values_keep_their_codes(dtype):
    limits = torch.finfo(dtype)
    x = on_device([[limits.max], [max(limits.tiny, 1e-25)]], dtype) * on_device([1, -1, 0.25, 0], dtype)
    assert ours("quantize_int8_rowwise", x=x)[0].tolist() == [[127, -127, 32, 0]] * 2


@each_float
@pytest.mark.parametrize("sign", [1, -1])
def test_a_nan_makes_the_scale_of_its_row_nan(dtype, sign):
    x = Draw(0, dtype).normal(3, 3072)
    x[1, 3000] = torch.copysign(torch.tensor(torch.nan), torch.tensor(sign))
    assert ours("quantize_int8_rowwise", x=x)[1].isnan().flatten().tolist() == [False, True, False]


def test_adaln_does_not_cancel_far_from_zero():
    zeros = torch.zeros(1, 2, device=DEVICE)
    assert_rounded(ours("adaln", x=on_device([[4096, 4097]]), scale=zeros, shift=zeros), on_device([[-1, 1]]).double())


@each_tuning
@pytest.mark.parametrize("columns", [18432, WIDEST_ROW])
def test_wide_rows(tuning, columns):
    call = {"x": Draw(0, torch.bfloat16).normal(1, columns)}
    assert_quantized(planned("quantize_int8_rowwise", call, tuned(tuning)), call["x"].double())


def test_stochastic_rounding_is_unbiased_and_follows_its_seed():
    x = torch.full((8, 4096), 0.25, device=DEVICE)
    x[:, 0] = 127
    first, again, other = (ours("quantize_int8_rowwise", x=x, stochastic_rounding=seed)[0][:, 1:] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert first.unique().tolist() == [0, 1]
    assert first.double().mean().item() == pytest.approx(0.25, abs=0.01)
    for one, another in ((first, other), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert (one * another).double().mean().item() == pytest.approx(0.25**2, abs=0.01), "not independent"


@pytest.mark.parametrize("strides", [(2**30 + 256, 1), (1, 2**31 // 255 + 3)], ids=["rows", "columns"])
def test_offsets_past_2_to_the_31(strides):
    draw = Draw(0, torch.bfloat16)
    x = uncommitted((3, 256), strides, draw.dtype).copy_(draw.normal(3, 256))
    call = {"weight": x, "group_size": 256}
    assert_quantized(ours("quantize_int8_convrot_weight", **call), exact("quantize_int8_convrot_weight", call)[0])
    assert_accurate("adaln", {"x": draw.normal(3, 256), "scale": x, "shift": x})
