import math

import numpy
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from comfyui_amd_kernels.kernels.attention import forward as attention
from comfyui_amd_kernels.kernels.attention import other_tiles
from comfyui_amd_kernels.kernels.attention.problems import Attention
from comfyui_amd_kernels.kernels.gpu import Gpu
from comfyui_amd_kernels.kernels.tuning import RDNA2, RDNA3, RDNA4
from harness import GPU, TUNINGS, Draw, exact, ours, planned, seeds, tuned, uncommitted


def _assert_attention(call, result):
    """The weights are rounded to v's type before they meet it, as in every fused attention."""
    (want,) = exact("attention", call)
    assert result.dtype == call["q"].dtype
    torch.testing.assert_close(
        result.double(), want, rtol=0, atol=torch.finfo(result.dtype).eps * call["v"].abs().max().item()
    )


@pytest.fixture(params=["running", "fixed"])
def maximum(request, monkeypatch):
    """Only large problems fix their maximum, and those are too slow for the interpreter."""
    monkeypatch.setattr(attention, "size_class", lambda rows: "large" if request.param == "fixed" else "small")


def _call(draw, queries=5, keys=40, channels=64):
    return {name: draw.normal(1, 2, tokens, channels) for name, tokens in (("q", queries), ("k", keys), ("v", keys))}


@seeds(24)
def test_any_shape_layout_and_dtype(seed, monkeypatch):
    draw = Draw(seed, torch.bfloat16 if seed % 3 else torch.float16)
    monkeypatch.setattr(attention, "size_class", lambda rows: "large" if seed % 3 == 1 else "small")
    batch, heads, group = draw.pick(1, 2), draw.pick(1, 2), draw.pick(1, 1, 3)
    queries, keys, channels = (
        draw.pick(0, 1, 17, 70, 130),
        draw.pick(1, 15, 32, 65),
        draw.pick(8, 40, 64, 128, 160, 256),
    )
    shapes = {"q": (heads * group, queries), "k": (heads, keys), "v": (heads, keys)}
    call = {
        name: draw.view(draw.normal(batch, *shape, channels), channels_apart=False) for name, shape in shapes.items()
    }
    call["scale"] = draw.pick(None, 0.3)
    gpu = tuned(draw.pick(*(each for each in TUNINGS if each.dot)), launch_work=draw.pick(2**20, 2**40))
    _assert_attention(call, planned("attention", call, gpu))


@pytest.mark.usefixtures("maximum")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shift", [-30, 30])
def test_scores_far_from_zero_neither_overflow_nor_vanish(shift, dtype):
    call = _call(Draw(0, dtype))
    call["q"][..., 0], call["k"][..., 0] = 100, shift
    _assert_attention(call, ours("attention", **call))


@pytest.fixture
def fused_multiply_adds(monkeypatch):
    """The interpreter rounds `a * b - c` once, as a GPU does."""
    multiply, subtract = InterpreterBuilder.create_fmul, InterpreterBuilder.create_fsub

    def unrounded(self, a, b):
        product = multiply(self, a, b)
        product.attr["unrounded"] = a.data.astype("float64") * b.data
        return product

    def fused(self, a, b):
        difference = subtract(self, a, b)
        with numpy.errstate(all="ignore"):
            difference.data[...] = a.attr.get("unrounded", a.data) - b.data
        return difference

    monkeypatch.setattr(InterpreterBuilder, "create_fmul", unrounded)
    monkeypatch.setattr(InterpreterBuilder, "create_fsub", fused)


@pytest.mark.usefixtures("maximum", "fused_multiply_adds")
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e4), *((torch.bfloat16, size) for size in (2e4, 1.3e5, 1e15))], ids=str
)
def test_huge_scores_give_finite_results(dtype, size):
    call = _call(Draw(0, dtype), queries=60, channels=128)
    call["q"], call["k"] = call["q"] * size, call["k"] * size
    _assert_attention(call, ours("attention", **call))


@pytest.mark.usefixtures("maximum")
def test_first_keys_whose_scores_overflow_downwards_get_no_attention():
    call = _call(Draw(0, torch.bfloat16), keys=140)
    call["q"][..., 0], call["k"][..., 0] = 1e20, 0
    call["k"][:, :, :128, 0] = -1e20
    _assert_attention(call, ours("attention", **call))


@pytest.mark.parametrize("channels", [40, 128, 160])
def test_rdna2_keeps_the_range_of_bf16(channels):
    call = _call(Draw(channels, torch.bfloat16), queries=70, channels=channels)
    call = {"q": call["q"] * 2.0**70, "k": call["k"] * 2.0**-70, "v": call["v"] * 2.0**100}
    _assert_attention(call, planned("attention", call, tuned(RDNA2)))


@pytest.mark.usefixtures("maximum")
def test_a_wide_head_is_taken_in_steps_under_an_older_triton(monkeypatch, launches):
    monkeypatch.setattr(attention, "triton_version", lambda: (3, 5))
    call = _call(Draw(0, torch.bfloat16), queries=20, channels=160)
    _assert_attention(call, planned("attention", call, Gpu.named(GPU.device, "gfx1151")))
    assert ("K", 64) in launches[0].variant[3]


@pytest.mark.parametrize("size", [2.0**-50, 1.0, 2.0**60])
@pytest.mark.parametrize("octaves", [-300, 30, 110, 135, 145, 175, 4000])
def test_rows_that_overflow_a_fixed_maximum_are_recomputed(octaves, size, monkeypatch, launches):
    monkeypatch.setattr(attention, "size_class", lambda rows: "large")
    call = _call(Draw(0, torch.bfloat16), queries=70, keys=90)
    call["q"][..., 0], call["k"][..., 0] = 0, 0
    call["q"][0, 1, 5, 0], call["k"][:, :, 70:, 0] = 8, octaves * math.log(2)
    call["v"] *= size
    _assert_attention(call, ours("attention", **call))
    assert [dict(launch.variant[3])["MAXIMUM"] for launch in launches] == ["fixed", "running"]


@pytest.mark.parametrize("tile", [*RDNA3.other_attention, *RDNA4.other_attention, *GPU.tuning.other_attention], ids=str)
def test_the_other_tiles_give_the_same_result(tile, monkeypatch, launches):
    for module in (attention, other_tiles):
        monkeypatch.setattr(module, "size_class", lambda rows: "large")
    call = _call(Draw(0, torch.bfloat16), queries=130, keys=150)
    gpu = tuned(GPU.tuning, other_attention=(GPU.tuning.attention, tile._replace(since=(3, 4))))
    _assert_attention(call, planned("attention", call, gpu, "triton-tile3"))
    assert {("M", tile.m), ("N", tile.n)} <= set(launches[0].variant[3])


def test_the_second_launch_leaves_sound_tiles_alone(monkeypatch):
    monkeypatch.setattr(attention, "size_class", lambda rows: "large")
    call = _call(Draw(0, torch.bfloat16))
    plan = attention.AttentionPlan(GPU, Attention(**call, scale=1.0))
    plan.compile()
    out = call["q"].new_full((1, 5, 2, 64), 7).transpose(1, 2)
    out[0, 1, 4] = torch.nan
    plan.launches[1](*call.values(), out)
    assert (out[0, 0] == 7).all() and (out[0, 1].abs() < 7).all()


@pytest.mark.usefixtures("maximum")
def test_a_nan_query_gives_a_row_of_nan():
    call = _call(Draw(0, torch.bfloat16))
    call["q"][0, 1, 3, 9] = torch.nan
    assert torch.equal(ours("attention", **call).isnan(), call["q"].isnan().any(-1, keepdim=True).expand_as(call["q"]))


@pytest.mark.parametrize("far", "qkv")
@pytest.mark.parametrize("strides", [(0, 2**31, 64, 1), (0, 64, 2**27, 1)], ids=["heads", "tokens"])
def test_offsets_past_2_to_the_31(far, strides):
    call = _call(Draw(0, torch.float16), queries=34, keys=34)
    call[far] = uncommitted(call[far].shape, strides, torch.float16).copy_(call[far])
    _assert_attention(call, ours("attention", **call))
