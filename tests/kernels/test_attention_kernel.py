import math

import numpy
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from comfyui_amd_kernels.dispatch.candidates import NATIVE, names_of, plan_of
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.dispatch.verdicts import PASSED, Trial, Verdict
from comfyui_amd_kernels.kernels import other_tiles, tuning
from comfyui_amd_kernels.kernels.attention import operands
from comfyui_amd_kernels.kernels.attention import plan as attention
from comfyui_amd_kernels.kernels.attention.problems import Attention
from comfyui_amd_kernels.kernels.gpu import Gpu
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.kernels.tuning import HOPPER, RDNA2, RDNA3, RDNA4, size_class
from comfyui_amd_kernels.ops import peers
from harness import GPU, TUNINGS, Draw, each_float, ours, planned, seeds, tuned, uncommitted

OTHER_TILES = [tile for card in (RDNA3, RDNA4, HOPPER) for tile in card.other_attention + card.other_fp16_attention]
SMALL_TILES = tuned(RDNA3, attention_widened=RDNA3.attention_widened._replace(k=64))


def _assert_attention(call, result):
    """Against torch's own, in fp64. The weights are rounded to v's type before they meet it, as in every fused one."""
    q, k, v = (call[name].double() for name in "qkv")
    if (mask := call.get("mask")) is not None:
        mask = (mask if mask.dtype == torch.bool else mask.double()).expand(*q.shape[:3], k.shape[2])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=call.get("causal", False), scale=call.get("scale"), enable_gqa=True
        )
    assert result.dtype == call["q"].dtype
    rounding = max(torch.finfo(result.dtype).eps, 3e-6)
    torch.testing.assert_close(result.double(), want, rtol=0, atol=rounding * v.abs().max().item())


@pytest.fixture(params=["running", "fixed"])
def maximum(request, monkeypatch):
    """Only large problems fix their maximum, and those are too slow for the interpreter."""
    monkeypatch.setattr(attention, "size_class", lambda rows: "large" if request.param == "fixed" else "small")


def _call(draw, queries=5, keys=40, channels=64):
    return {name: draw.normal(1, 2, tokens, channels) for name, tokens in (("q", queries), ("k", keys), ("v", keys))}


def _any_mask(draw, shape):
    """Runs of hidden keys, so that tiles of every kind occur."""
    shape = [draw.pick(1, size, size) for size in shape][draw.pick(0, 0, 1, 2) :]
    hidden = draw.normal(*shape) > draw.pick(1, 9, 9)
    first = draw.random.randrange(shape[-1])
    hidden[..., first : first + draw.pick(0, 5, 40)] = True
    if draw.chance(0.3):
        return draw.view(~hidden, dense=True)
    dtype = draw.pick(draw.dtype, torch.float32)
    bias = draw.normal(*shape, dtype=dtype) * draw.pick(0, 0, 3)
    return draw.view(bias.masked_fill(hidden, -math.inf if dtype == torch.float16 else draw.pick(-math.inf, -1e38)))


@seeds(48)
@pytest.mark.usefixtures("bounds_checked", "nan_outputs")
def test_any_shape_layout_dtype_and_mask(seed, monkeypatch):
    draw = Draw(seed, (torch.bfloat16, torch.float16, torch.bfloat16, torch.float32)[seed % 4])
    size = draw.pick("large", "large", "small")
    monkeypatch.setattr(attention, "size_class", lambda rows: size)
    monkeypatch.setattr(operands, "COPY_BYTES", draw.pick(1, 2**26))
    monkeypatch.setattr(operands, "LONG_TOKENS", draw.pick(1, 8192))
    batch, heads, group = draw.pick(1, 1, 2), draw.pick(1, 2), draw.pick(1, 1, 2)
    queries, keys, channels = draw.pick(0, 1, 17, 70), draw.pick(1, 15, 32, 65), draw.pick(8, 40, 64, 128, 160, 256)
    shapes = {"q": (heads * group, queries), "k": (heads, keys), "v": (heads, keys)}
    call = {
        name: draw.view(draw.normal(batch, *shape, channels), channels_apart=False) for name, shape in shapes.items()
    }
    call["scale"] = draw.pick(None, 0.3 if channels < 128 else 0.05)
    if seed % 3:
        call |= {"causal": True} if draw.chance(0.25) else {"mask": _any_mask(draw, (batch, *shapes["q"], keys))}
    card = draw.pick(RDNA3, RDNA4, *(each for each in TUNINGS if each.dot))
    widened = card.attention_widened._replace(k=128)  # the interpreter's time goes by the steps
    gpu = tuned(card, launch_work=draw.pick(2**20, 2**40), attention_widened=widened)
    _assert_attention(call, planned("attention", call, gpu))


@seeds(8)
@pytest.mark.usefixtures("bounds_checked", "nan_outputs")
def test_fp16_parts_keep_the_range_and_precision_of_the_type(seed, monkeypatch, launches):
    draw = Draw(seed, torch.float32 if seed % 2 else torch.bfloat16)
    monkeypatch.setattr(operands, "COPY_BYTES", draw.pick(1, 2**26))
    batch, queries, keys, channels = draw.pick(1, 2), draw.pick(3, 9), draw.pick(5, 18), draw.pick(40, 64, 128)
    size = 2.0 ** draw.pick(-70, 0, 70)
    call = {
        "q": draw.normal(batch, queries, 2, channels).transpose(1, 2) * size,
        "k": draw.normal(batch, 1 + seed // 4 % 2, keys, channels) / size,
        "v": draw.normal(batch, 1 + seed // 4 % 2, keys, channels) * size * 2.0 ** draw.normal(keys, 1).round(),
    }
    call |= draw.pick({}, {"causal": True}, {"mask": _any_mask(draw, (batch, 2, queries, keys))})
    _assert_attention(call, planned("attention", call, tuned(RDNA3 if seed % 2 else RDNA2), "triton-parts"))
    assert ("PARTS", draw.dtype.itemsize // 2) in launches[-1].variant[3]


@pytest.mark.usefixtures("maximum")
@pytest.mark.parametrize("hiding", ["causal", False, -math.inf, torch.finfo(torch.bfloat16).min / 4], ids=str)
def test_tiles_that_a_mask_empties_are_not_read(hiding):
    call = _call(Draw(0, torch.bfloat16), queries=40, keys=112)
    hidden = torch.arange(112, device=GPU.device) >= (64 if hiding == "causal" else 20)
    if hiding == "causal":
        call["causal"] = True
    else:
        hidden[90:] = False
        call["mask"] = call["q"].new_zeros(40, 112).masked_fill(hidden, hiding) if hiding else ~hidden
    poisoned = call["v"].clone()
    poisoned[:, :, 64:80] = torch.nan  # a weight of zero would not hide it
    _assert_attention(call, planned("attention", call | {"v": poisoned}, SMALL_TILES))


@each_float
@pytest.mark.usefixtures("maximum")
def test_a_query_that_sees_no_key_comes_out_as_in_sdpa(dtype):
    """Zeros under -inf. Under the lowest number, the keys that are least hidden count, in whichever tile."""
    call, lowest = _call(Draw(0, dtype)), torch.finfo(torch.float32).min
    mask = torch.zeros(5, 40, device=GPU.device)
    mask[:, 16:], mask[1], mask[2], mask[3], mask[3, 33] = lowest, -math.inf, lowest, lowest, lowest / 4
    result = planned("attention", call | {"mask": mask}, SMALL_TILES)
    _assert_attention(call | {"mask": mask}, result)
    assert not result[:, :, 1].any() and torch.equal(result[:, :, 3], call["v"][:, :, 33])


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
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e4), *((torch.bfloat16, size) for size in (2e4, 1.3e5, 1e15))], ids=str
)
def test_huge_scores_give_finite_results(dtype, size, masked):
    call = _call(Draw(0, dtype), queries=60, channels=128)
    call["q"], call["k"] = call["q"] * size, call["k"] * size
    call["mask"] = torch.arange(40, device=GPU.device) != 3 if masked else None
    _assert_attention(call, planned("attention", call, SMALL_TILES))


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
    _assert_attention(call, planned("attention", call, tuned(tuning.NVIDIA)))
    assert [dict(launch.variant[3])["MAXIMUM"] for launch in launches] == ["fixed", "running"]


@pytest.mark.parametrize("tile", OTHER_TILES, ids=str)
def test_the_other_tiles_give_the_same_result(tile, monkeypatch, launches):
    for module in (attention, other_tiles):
        monkeypatch.setattr(module, "size_class", lambda rows: "large")
    call = _call(Draw(0, torch.bfloat16), queries=130, keys=150)
    gpu = tuned(GPU.tuning, other_attention=(GPU.tuning.attention, tile._replace(since=(3, 4))))
    _assert_attention(call, planned("attention", call, gpu, "triton-tile3"))
    assert {("M", tile.m), ("N", tile.n)} <= set(launches[-1].variant[3])


def test_the_second_launch_leaves_sound_tiles_alone(monkeypatch):
    monkeypatch.setattr(attention, "size_class", lambda rows: "large")
    call = _call(Draw(0, torch.bfloat16))
    plan = attention.AttentionPlan(GPU, Attention(**call, scale=1.0))
    plan.compile()
    out = call["q"].new_full((1, 5, 2, 64), 7).transpose(1, 2)
    out[0, 1, 4] = torch.nan
    plan.launches[-1](*plan._operands(*call.values()), out, None, None)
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


def _case(name):
    return next(case for case in OPS["attention"].cases if name in case.name)


@pytest.mark.parametrize("plan", ["triton", "sdpa-contiguous"])
def test_a_video_is_copied_a_few_heads_at_a_time(plan, monkeypatch):
    monkeypatch.setattr(tuning, "LONG_TOKENS", 1)
    monkeypatch.setattr(operands, "LONG_TOKENS", 1)
    monkeypatch.setattr(operands, "COPY_BYTES", 1)
    monkeypatch.setattr(attention, "size_class", lambda rows: "long")
    call, copies, contiguous = (
        _case("of a video").build(Draw(0, torch.float16), queries=20),
        [],
        torch.Tensor.contiguous,
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "contiguous", lambda x: copies.append(x.shape) or contiguous(x))
        result = planned("attention", call, SMALL_TILES, plan)
    _assert_attention(call, result)
    assert copies == [(1, 1, 20, 128)] * (4 if plan == "triton" else 8)


def test_a_video_has_a_verdict_of_its_own(monkeypatch):
    op, call = OPS["attention"], _case("of a video").build(Draw(0, torch.float16), queries=1)
    call = {name: x.to("meta").expand(-1, -1, 9001, -1) for name, x in call.items()}
    size = size_class(op.problem(**call).workload()[1])
    times = {"eager": (1, 8), "triton": (2, 3), "sdpa-contiguous": (9, 2)}
    trials = {name: Trial(PASSED, times={"large": (a, 0), "long": (b, 0)}) for name, (a, b) in times.items()}
    verdict = Verdict(op, {name: trials.get(name, Trial("skipped")) for name in names_of(op)})
    assert verdict.fastest_first(size_class(9001)).names[:2] == (NATIVE, "eager")
    assert verdict.fastest_first(size).names[0] == "sdpa-contiguous"
    monkeypatch.setattr(peers, "current", peers.Peers("attention_sub_quad"))  # where SDPA may hold every score
    with pytest.raises(Declined, match="uses SDPA"):
        plan_of(op, "sdpa-contiguous", Gpu.named(torch.device("meta"), "gfx1030"), call)
