"""Stored bytes are compared with what torch's own casts and eager give, so the layouts are comfy-kitchen's."""

import pytest
import torch
from comfy_kitchen import from_blocked

from comfyui_amd_kernels.ops.op import as_tuple
from harness import (
    DEVICE,
    FP8,
    TUNINGS,
    Draw,
    assert_laid_out_like,
    assert_same,
    bits,
    each_float,
    eager,
    on_device,
    ours,
    planned,
    seeds,
    tuned,
    uncommitted,
)

each_fp8 = pytest.mark.parametrize("fp8", FP8.values(), ids=FP8)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def _levels(fp8):
    values = torch.arange(128, dtype=torch.uint8, device=DEVICE).view(fp8).float()
    return values[values.isfinite()]


def _around_ties(levels):
    """Each level, each midpoint, and the floats next to the midpoints, in both signs."""
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])])
    return torch.cat([sizes, -sizes])


def _assert_same_bytes(result, stock):
    assert_laid_out_like(result, stock)
    for got, want in zip(as_tuple(result), as_tuple(stock), strict=True):
        assert_same(bits(got.reshape(-1)), bits(want.reshape(-1)))


@seeds(50)
def test_any_shape_layout_and_dtype_gives_the_bytes_of_eager(seed):
    """Eager is given fp32, and scales that it can invert exactly: otherwise it rounds on the way."""
    draw = Draw(seed)
    name, block = [
        ("quantize_per_tensor_fp8", 0),
        ("quantize_int8_tensorwise", 0),
        ("quantize_nvfp4", 16),
        ("quantize_mxfp8", 32),
    ][seed % 4]
    scale = on_device(2.0 ** draw.pick(-8, -6, -5))
    if block:
        pad = draw.chance()
        x = draw.view(draw.normal(draw.pick(1, 7, 32, 129), block * draw.pick(1, 2, 5, 9) - pad * draw.pick(0, 3)))
        nvfp4 = {"per_tensor_scale": scale, "pad_16x": pad, "hi_first": draw.chance()}
        call = nvfp4 if block == 16 else {"pad_32x": pad}
    else:
        x = draw.normal(*(size or 1 for size in draw.leading()), draw.pick(1, 7, 48, 300))
        x = draw.flat_view(x)
        call = {"scale": scale} | ({"output_type": draw.pick(*FP8.values())} if "fp8" in name else {})
    result = planned(name, call | {"x": x}, tuned(draw.pick(*TUNINGS)))
    _assert_same_bytes(result, eager(name, **call, x=x.float().contiguous() if block else x.float()))


@each_fp8
def test_fp8_rounds_to_nearest_and_ties_to_even(fp8):
    x = _around_ties(_levels(fp8))
    _assert_same_bytes(ours("quantize_per_tensor_fp8", x=x, scale=on_device(1), output_type=fp8), x.to(fp8))


@each_fp8
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp8_of_every_16_bit_value_saturates_and_keeps_nan(fp8, dtype):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)
    want = x.float().clamp(torch.finfo(fp8).min, torch.finfo(fp8).max).to(fp8)
    assert_same(ours("quantize_per_tensor_fp8", x=x, scale=on_device(1), output_type=fp8), want)


def test_fp8_with_a_scale_whose_inverse_overflows_fp16():
    x = on_device([0, 1e-5, 2e-5, 4e-5], torch.float16)
    assert_same(ours("quantize_per_tensor_fp8", x=x, scale=on_device(1e-5)), [0, 1, 2, 4])


@each_fp8
def test_stochastic_fp8_averages_to_its_input_over_all_noise(fp8):
    levels = _levels(fp8)
    sizes = torch.cat([levels, levels[:-1].lerp(levels[1:], 0.25)])
    x = torch.cat([sizes, -sizes])[:, None].repeat(1, 256)
    noise = torch.arange(256, device=DEVICE).to(torch.uint8).repeat(len(x), 1)
    result = ours("stochastic_rounding_fp8", x=x, rng=noise.clone(), output_type=fp8).double()
    assert_same(result.mean(1), x[:, 0])
    assert_same(result.abs().amin(1)[: len(sizes)], torch.cat([levels, levels[:-1]]))


@each_fp8
def test_stochastic_fp8_saturates_and_keeps_nan(fp8):
    largest = torch.finfo(fp8).max
    x = on_device([largest, 1e30, -torch.inf, torch.nan])
    result = ours("stochastic_rounding_fp8", x=x, rng=on_device([255] * 4, torch.uint8), output_type=fp8)
    assert_same(result, [largest, largest, -largest, torch.nan])


@pytest.mark.parametrize("scale", [1, 3, 7])
def test_int8_rounds_ties_to_even_and_saturates(scale):
    steps = torch.cat([torch.arange(-260, 261, device=DEVICE) / 2, on_device([1e30, torch.inf, -torch.inf])])
    codes, _ = ours("quantize_int8_tensorwise", x=steps * scale, scale=on_device(scale))
    assert_same(codes, steps.round().clamp(-128, 127))


@each_float
@pytest.mark.parametrize("scale", [None, 0.0])
def test_int8_of_zeros_is_zeros(dtype, scale):
    x = torch.zeros(2, 4, dtype=dtype, device=DEVICE)
    assert not ours("quantize_int8_tensorwise", x=x, scale=scale if scale is None else on_device(scale))[0].any()


def test_int8_with_a_nan_gets_a_nan_scale():
    assert ours("quantize_int8_tensorwise", x=on_device([1, torch.nan, 2]))[1].isnan()


@pytest.mark.parametrize("block_scale", [1, 1.75, 13])
def test_nvfp4_rounds_ties_to_even(block_scale):
    x = (_around_ties(on_device(E2M1)) + 0)[:, None].repeat(1, 16)  # without -0, whose sign need not be kept
    x[:, 0] = 6
    call = {"x": x * block_scale, "per_tensor_scale": on_device(1)}
    _assert_same_bytes(ours("quantize_nvfp4", **call), eager("quantize_nvfp4", **call))


def test_nvfp4_block_scales_round_ties_to_even():
    levels = _levels(FP8["e4m3"])
    wanted = torch.cat([levels, (levels[1:] + levels[:-1]) / 2])[:, None]
    _, scales = ours("quantize_nvfp4", x=(wanted * 6).repeat(1, 16), per_tensor_scale=on_device(1))
    assert_same(from_blocked(scales, len(wanted), 1), wanted.to(FP8["e4m3"]))


@pytest.mark.parametrize("size", [1e4, 3e38, torch.inf])
def test_nvfp4_saturates_with_the_sign(size):
    scale = on_device(2.0**-12)
    codes, scales = ours("quantize_nvfp4", x=on_device([[size, -size] * 8]), per_tensor_scale=scale)
    assert codes.tolist() == [[0x7F] * 8] and from_blocked(scales, 1, 1).item() == 448


def test_mxfp8_rounds_ties_to_even():
    x = _around_ties(_levels(FP8["e4m3"]))[:992].view(-1, 31)
    x = torch.cat([x, torch.full_like(x[:, :1], 448)], 1)
    codes, _ = ours("quantize_mxfp8", x=x / 64)
    _assert_same_bytes(codes, x.to(FP8["e4m3"]))


def test_mxfp8_takes_the_least_scale_that_holds_a_block():
    exponents = torch.arange(-100, 119, 7, device=DEVICE)
    fits = on_device([448 * 2.0**exponent for exponent in exponents.tolist()])
    x = torch.stack([fits, fits.nextafter(fits * 2)], 1).repeat_interleave(32, 1)
    scales = from_blocked(bits(ours("quantize_mxfp8", x=x)[1]), len(x), 2)
    assert_same(scales, torch.stack([exponents + 127, exponents + 128], 1))


@pytest.mark.parametrize("form", ["nvfp4", "mxfp8"])
def test_a_nan_survives_in_its_block_alone_and_zeros_stay_zeros(form):
    x = torch.zeros(2, 64, device=DEVICE)
    x[1, 40] = torch.nan
    scale = {"per_tensor_scale": on_device(1)} if form == "nvfp4" else {}
    codes, scales = ours(f"quantize_{form}", x=x, **scale)
    back = eager(f"dequantize_{form}", qx=codes, block_scales=scales, **scale)
    assert back[1, 40].isnan() and not back[0].any() and not back[1, :32].any()


@pytest.mark.parametrize("name", ["quantize_per_tensor_fp8", "quantize_mxfp8"])
def test_offsets_past_2_to_the_31(name):
    draw = Draw(0, torch.bfloat16)
    x = uncommitted((3, 64), (2**30 + 64, 1), draw.dtype).copy_(draw.normal(3, 64))
    call = {} if "mx" in name else {"scale": on_device(0.25)}
    _assert_same_bytes(ours(name, x=x, **call), eager(name, x=x.float(), **call))


@each_fp8
def test_stochastic_rounding_writes_over_its_noise_and_allocates_nothing(fp8, monkeypatch):
    draw = Draw(0)
    x, noise = draw.normal(40, 256), draw.bytes(40, 256)
    want = ours("stochastic_rounding_fp8", x=x, rng=noise.clone(), output_type=fp8)
    monkeypatch.setattr(torch, "empty_strided", pytest.fail)
    result = ours("stochastic_rounding_fp8", x=x, rng=noise, output_type=fp8)
    assert (result.data_ptr(), result.dtype) == (noise.data_ptr(), fp8)
    _assert_same_bytes(result, want)
    assert (result.float() - x).norm() < 0.1 * x.float().norm()
