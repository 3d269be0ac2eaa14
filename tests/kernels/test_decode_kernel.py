import pytest
import torch
from comfy_kitchen import to_blocked

from harness import (
    DEVICE,
    FP8,
    TUNINGS,
    Draw,
    assert_laid_out_like,
    assert_rounded,
    assert_same,
    each_float,
    eager,
    exact,
    kitchen_reads,
    kitchen_takes,
    ours,
    planned,
    seeds,
    tuned,
    uncommitted,
)
from stored import FORMATS, stored

BYTES = torch.arange(256, device=DEVICE).to(torch.uint8)
ONE = torch.ones((), device=DEVICE)


def _assert_as_eager(name, **call):
    assert_same(ours(name, **call), eager(name, **call))


@seeds(60)
def test_any_format_shape_layout_and_dtype(seed):
    draw, form = Draw(seed), FORMATS[seed % len(FORMATS)]
    _, name, call, *_ = stored(draw, form, draw.pick(1, 3, 9, 17) if form[0] == "w" else draw.pick(1, 3, 33, 130))
    result = planned(name, call, tuned(draw.pick(*TUNINGS)))
    assert_rounded(result, exact(name, call)[0])
    if kitchen_takes(name, *call) and (form[0] != "w" or kitchen_reads(int(form[1]))):
        stock = eager(name, **{key: v.contiguous() if key == "qx" else v for key, v in call.items()})
        assert_laid_out_like(result, stock)
        assert_rounded(result, stock.double(), noise=2 * torch.finfo(result.dtype).eps + 1e-5)


@seeds(8)
def test_one_scale_serves_any_number_of_axes(seed):
    draw = Draw(seed)
    x = draw.view(draw.normal(*draw.leading(4)).to(FP8["e4m3"]), dense=True)
    call = {"x": x, "scale": ONE / 4, "output_type": draw.dtype}
    result, stock = ours("dequantize_per_tensor_fp8", **call), eager("dequantize_per_tensor_fp8", **call)
    assert_laid_out_like(result, stock)
    assert_same(result, stock)


@each_float
@pytest.mark.parametrize("fp8", FP8.values(), ids=FP8)
def test_every_fp8_code(fp8, dtype):
    result = ours("dequantize_per_tensor_fp8", x=BYTES.view(fp8), scale=ONE, output_type=dtype)
    assert_same(result, BYTES.view(fp8))
    assert result[128].signbit() and not result[0].signbit()


def test_every_int8_code():
    assert_same(ours("dequantize_int8_simple", q=BYTES.view(torch.int8), scale=ONE), BYTES.view(torch.int8))


def test_every_int4_byte():
    _assert_as_eager("dequantize_convrot_w4a4_weight", qdata=BYTES.view(torch.int8).view(2, -1), scales=ONE.repeat(2))


@pytest.mark.parametrize("hi_first", [True, False])
def test_every_nvfp4_byte_under_every_block_scale(hi_first):
    scales = to_blocked(BYTES[:, None].repeat(1, 32), flatten=False).view(FP8["e4m3"])
    call = {"qx": BYTES.repeat(256, 1), "per_tensor_scale": ONE, "block_scales": scales, "hi_first": hi_first}
    _assert_as_eager("dequantize_nvfp4", **call, output_type=torch.float32)


def test_every_mxfp8_code_under_every_block_scale():
    scales = to_blocked(BYTES[:, None].repeat(1, 8), flatten=False).view(torch.float8_e8m0fnu)
    qx = BYTES.repeat(256, 1).view(FP8["e4m3"])
    _assert_as_eager("dequantize_mxfp8", qx=qx, block_scales=scales, output_type=torch.float32)


@pytest.mark.parametrize(("bits", "has_codebook"), [(3, True), (4, True), (4, False), (5, False), (6, False)])
def test_every_code_of_3_to_6_bits_under_every_scale(bits, has_codebook):
    """A row for each finite e4m3 scale. The rotation of 4 integers is exact, so the results are too."""
    if not kitchen_takes("dequantize_w4a8_int8_weight") or not kitchen_reads(bits):
        pytest.skip("this comfy-kitchen has no storage of this width")
    from comfy_kitchen.backends.eager import w4a8_int8

    codes = torch.arange(64, device=DEVICE).mul(37).remainder(2**bits).int().repeat(127, 1)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.int8) if bits == 4 else w4a8_int8._pack_codes(codes, bits)
    _assert_as_eager(
        "dequantize_w4a8_int8_weight",
        qdata=packed,
        s_rel=BYTES[:127, None].repeat(1, 4).view(FP8["e4m3"]),
        s_channel=ONE.repeat(127),
        codebook=torch.arange(2**bits, device=DEVICE) / 8 - 0.5 if has_codebook else None,
        convrot_groupsize=4,
        output_dtype=torch.float32,
    )


@pytest.mark.parametrize("strides", [(2**30 + 256, 1), (3, 2**31 // 255 + 9)], ids=["rows", "columns"])
def test_offsets_past_2_to_the_31(strides):
    draw = Draw(0)
    q = uncommitted((3, 256), strides, torch.int8).copy_(draw.codes(3, 256))
    call = {"q": q, "scale": draw.near(1.0, 3, 1), "group_size": 256}
    assert_rounded(ours("dequantize_int8_convrot_weight", **call), exact("dequantize_int8_convrot_weight", call)[0])
