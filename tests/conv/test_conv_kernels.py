"""The convolution, norm and attention kernels against torch."""

import pytest
import torch
from conv.watching import TorchConvolutions
from torch.nn import functional

from comfyui_amd_kernels.dispatch import decide
from comfyui_amd_kernels.dispatch.candidates import plan_of
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.kernels.conv import attention as conv_attention
from comfyui_amd_kernels.kernels.conv import layout as conv_layout
from comfyui_amd_kernels.kernels.conv import tiles as conv_tiles
from comfyui_amd_kernels.kernels.conv.problems import PADDING_MODES
from comfyui_amd_kernels.kernels.conv.weights import ReorderPlan
from comfyui_amd_kernels.kernels.gpu import INTERPRETED, Gpu
from comfyui_amd_kernels.kernels.tuning import DEFAULT, RDNA2
from comfyui_amd_kernels.ops.sample import Sample
from harness import (
    DEVICE,
    GPU,
    TUNINGS,
    Draw,
    assert_accurate,
    assert_rounded,
    each_float,
    eager,
    exact,
    needs_gpu,
    ours,
    planned,
    seeds,
    tuned,
)

pytestmark = pytest.mark.usefixtures("scope", "bounds_checked", "nan_outputs")

SPLIT = 2e-5  # the worst element of fp32 on matrix units, against the largest


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def image(draw, *shape):
    return draw.pick(channels_last, channels_last, torch.clone, draw.view)(draw.normal(*shape))


def layer(x, weight, **changes):
    axes = x.ndim - 2
    plain = {"bias": None, "stride": (1,) * axes, "padding": ((1, 1),) * axes, "dilation": (1,) * axes}
    return {"x": x, "weight": weight, **plain, "channels_last": True, **changes}


def by_torch(call):
    """In fp64, and independent of the table's formula and of its eager code."""
    x, weight, bias, residual = (
        None if call.get(name) is None else call[name].double() for name in ("x", "weight", "bias", "residual")
    )
    x = functional.interpolate(x, scale_factor=2.0) if call.get("upsample") else x
    before, after = (list(side) for side in zip(*call["padding"], strict=True))
    transposed, mode = call.get("transposed", False), call.get("padding_mode", "zeros").replace("zeros", "constant")
    if not transposed:
        x = functional.pad(x, [side for sides in call["padding"][::-1] for side in sides], mode)
        before = after = [0] * len(before)
    extra = [first - last for first, last in zip(before, after, strict=True)]
    out = torch.convolution(
        x, weight, bias, call["stride"], before, call["dilation"], transposed, extra, call.get("groups", 1)
    )
    out = functional.leaky_relu(out, call.get("slope", 1.0)) * call.get("scale", 1.0)
    return out if residual is None else out + residual


def random_layer(draw, kind):
    axes = draw.pick(1, 2, 2, 3)
    groups = {"grouped": draw.pick(2, 3), "depthwise": draw.pick(2, 5, 40)}.get(kind, 1)
    transposed = kind == "transposed" or (groups > 1 and draw.chance(0.4))
    channels = 1 if kind == "depthwise" else draw.pick(1, 3, 4, 16, 24, *[64] * (groups == 1))
    outputs = draw.pick(1, 1, 2, 3) if kind == "depthwise" else draw.pick(1, 3, 16, 33, *[96] * (groups == 1))
    taps = [draw.pick(1, 2, 3, 3, *[4, 5, 7] * (axes < 3 and channels < 24)) for _ in range(axes)]
    if kind == "large":
        channels, taps = draw.pick(1, 2), draw.pick([40], [31, 2], [3, 28], [2, 27, 2])
    strides = (1, 2) if transposed and axes == 3 else (1, 1, 2, 3)
    stride, dilation = (tuple(draw.pick(*options) for _ in taps) for options in (strides, (1, 1, 1, 2)))
    padding = tuple(draw.pick((0, 0), (n // 2, n // 2), (n - 1, 0), (0, 1), (n, n)) for n in taps)
    if kind in PADDING_MODES and draw.chance():  # one pixel wide, and none in time, takes a way of its own
        padding = ((0, 0),) * (axes - 2) + tuple((min(n - 1, 1),) * 2 for n in taps[-2:])
    mode = kind if kind in PADDING_MODES else "zeros"
    if kind in ("depthwise", "large") and not transposed:
        mode = draw.pick("zeros", *PADDING_MODES)
    least = [(n - 1) * d + 1 - sum(p) for n, d, p in zip(taps, dilation, padding, strict=True)]
    if transposed:
        padding = tuple((p, p - draw.random.randrange(s)) for (p, _), s in zip(padding, stride, strict=True))
        least = [2 * p + 1 for p, _ in padding]
    elif mode in ("reflect", "circular"):
        least = [max(size, max(p) + (mode == "reflect")) for size, p in zip(least, padding, strict=True)]
    shape = (groups * channels, outputs) if transposed else (groups * outputs, channels)
    call = layer(
        image(draw, draw.pick(1, 2), groups * channels, *(max(size, 1) + draw.pick(0, 1, 3) for size in least)),
        draw.view(draw.normal(*shape, *taps)),
        bias=draw.pick(None, draw.view(draw.normal(groups * outputs))),
        stride=stride, padding=padding, dilation=dilation, groups=groups, padding_mode=mode, transposed=transposed,
        slope=draw.pick(1.0, 1.0, 0.2, 0.0), scale=draw.pick(1.0, 1.0, 0.2), channels_last=draw.chance(),
    )  # fmt: skip
    shape = by_torch(call).shape
    for_each_image = draw.normal(*shape[:2], *[1] * len(taps))
    return call | {"residual": draw.pick(None, draw.normal(*shape), channels_last(draw.normal(*shape)), for_each_image)}


@seeds(5)
@pytest.mark.parametrize("kind", [*PADDING_MODES, "large", "transposed", "grouped", "depthwise"])
def test_any_convolution_matches_torch(kind, seed):
    call = random_layer(Draw(100 * len(kind) + ord(kind[2]) + 1000 * seed), kind)
    want, got = by_torch(call), planned("conv", call, tuned(DEFAULT) if INTERPRETED and not seed % 2 else GPU)
    assert_rounded(got, want, SPLIT)
    assert (got.movedim(1, -1) if call["channels_last"] else got).is_contiguous()
    torch.testing.assert_close(exact("conv", call)[0], want)
    torch.testing.assert_close(
        eager("conv", **{name: v.double() if torch.is_tensor(v) else v for name, v in call.items()}), want
    )


@each_float
def test_a_dense_block_reads_and_writes_channels_of_one_image(dtype, launches):
    draw = Draw(0, dtype)
    whole = channels_last(draw.normal(2, 48, 4, 5))
    call, before = layer(whole[:, :24], draw.normal(16, 24, 3, 3), slope=0.2, out=whole[:, 24:40]), whole.clone()
    assert ours("conv", **call) is call["out"]
    assert_rounded(whole[:, 24:40], by_torch(call), SPLIT)
    assert torch.equal(whole[:, :24], before[:, :24]) and torch.equal(whole[:, 40:], before[:, 40:])
    assert "norm_kernel" not in [launch.kernel.__name__ for launch in launches]


@pytest.mark.parametrize("taps", [(2, 16, 16), (3, 27)], ids=str)
def test_a_patch_embedding_matches_torch(taps):
    draw = Draw(0, torch.float32)
    x = image(draw, 5, 3, *taps[:-1], 2 * taps[-1] + 1)
    call = layer(x, draw.normal(24, 3, *taps), stride=taps, padding=((0, 0),) * len(taps), bias=draw.normal(24))
    assert_rounded(ours("conv", **call), by_torch(call), SPLIT)
    with TorchConvolutions() as watch:
        got = eager("conv", **call)
    assert_rounded(got, by_torch(call))
    assert not watch.seen


@seeds(6)
def test_upsampling_is_folded_into_the_weights(seed):
    draw = Draw(seed)
    x, weight = image(draw, draw.pick(1, 2), 16, draw.pick(1, 4, 5), draw.pick(1, 7)), draw.normal(24, 16, 3, 3)
    call = layer(x, draw.view(weight), bias=draw.normal(24), upsample=True, channels_last=draw.chance())
    call["padding_mode"] = PADDING_MODES[seed % 4]
    assert_rounded(ours("conv", **call), by_torch(call), max(torch.finfo(draw.dtype).eps, SPLIT))


@seeds(10)
def test_any_weight_is_reordered_exactly(seed, launches):
    draw = Draw(seed)
    taps = draw.pick((1, 1), (3, 3), (2, 5), (3, 3, 3), (3, 1, 1))
    weight = draw.normal(draw.pick(1, 5, 131), draw.pick(1, 3, 130), *taps)
    weight = draw.pick(draw.view, channels_last, lambda w: w[:, :, -1:], lambda w: w[..., 1:] if taps[-1] > 1 else w)(
        weight
    )
    plan = ReorderPlan(GPU, weight, fold=False)
    plan.compile()
    got = plan(weight)
    assert (got is weight) == (not launches)
    assert torch.equal(got.movedim(1, -1).flatten(1) if got is weight else got, weight.movedim(1, -1).flatten(1))


@pytest.mark.parametrize("tile", sorted({tile for tuning in TUNINGS for tile in tuning.conv if tile.k <= 64}), ids=str)
def test_every_architectures_tiles_give_the_same_result(tile):
    tile = tile if tile in GPU.tuning.conv else tile._replace(stages=1)  # or it may not fit this card
    draw, outputs = Draw(0, torch.float16), 2 * (tile.n + tile.tail) - 3
    call = layer(channels_last(draw.normal(1, 8, 4, 5)), draw.normal(outputs, 8, 3, 3), bias=draw.normal(outputs))
    assert_rounded(planned("conv", call, tuned(GPU.tuning, conv=(tile,))), by_torch(call))


@pytest.mark.parametrize("matrix_units", [True, False])
def test_fp32_keeps_its_precision(matrix_units):
    draw = Draw(0, torch.float32)
    call = layer(draw.normal(1, 32, 6, 6) * 1e20, draw.normal(16, 32, 3, 3) * 1e-25)
    got, want = planned("conv", call, tuned(GPU.tuning, matrix_units=matrix_units)), by_torch(call)
    assert (got - want).norm() < (6e-6 if matrix_units else 5e-7) * want.norm()


def test_rdna2_keeps_the_range_of_bf16():
    draw = Draw(0, torch.bfloat16)
    call = layer(draw.normal(1, 24, 6, 6) * 1e20, draw.normal(40, 24, 3, 3) * 1e-25)
    assert_rounded(planned("conv", call, tuned(RDNA2)), by_torch(call))
    call = {name: draw.normal(1, 40, 7, 9) * size for name, size in (("q", 2.0**70), ("k", 2.0**-70), ("v", 1e15))}
    assert_rounded(planned("vae_attention", call, tuned(RDNA2)), exact("vae_attention", call)[0], 2**-7)


@each_float
def test_a_nan_reaches_its_own_window_and_no_further(dtype):
    x = torch.ones(2, 3, 5, 5, dtype=dtype, device=DEVICE)
    x[0, 1, 2, 4] = torch.nan
    spoilt = torch.zeros(2, 4, 5, 5, dtype=torch.bool, device=DEVICE)
    spoilt[0, :, 1:4, 3:] = True
    assert torch.equal(ours("conv", **layer(x, x.new_ones(4, 3, 3, 3))).isnan(), spoilt)


@seeds(8)
def test_cutting_a_sequence_up_changes_nothing(seed, monkeypatch):
    draw, transposed = Draw(seed), seed % 2 == 1
    groups, stride, pad = draw.pick(1, 4), draw.pick(1, 2, 3), draw.pick(0, 1, 4)
    call = layer(
        image(draw, 1, 4, 70), draw.normal(4, 4 // groups, 5), stride=(stride,), padding=((pad, pad),), groups=groups
    ) | {"transposed": transposed}
    monkeypatch.setattr(conv_layout, "SPAN", 400)
    assert len(plan_of(OPS["conv"], "triton", GPU, call)._cuts) > 1
    assert_rounded(planned("conv", call), by_torch(call), SPLIT)


@seeds(8)
def test_cutting_the_work_up_changes_nothing(seed, monkeypatch):
    draw = Draw(seed)
    frames, upsample = [(), (), (1,), (2,)][seed % 4], seed % 4 == 1
    x = image(draw, 2, 8, *frames, 37, 3)
    call = layer(
        x, draw.normal(16, 8, *frames, 3, 3), padding=((0, 0),) * len(frames) + ((1, 1),) * 2, upsample=upsample
    )
    if not upsample:
        call["stride"] = (*[1] * len(frames), draw.pick(1, 2), 1)
    call["residual"] = channels_last(draw.normal(*by_torch(call).shape))
    monkeypatch.setattr(conv_layout, "SPAN", 1000)
    gpu = tuned(DEFAULT, launch_work=8)
    assert len(plan_of(OPS["conv"], "triton", gpu, call).launches) >= (2 if frames == (2,) else 4)
    assert_rounded(planned("conv", call, gpu), by_torch(call), max(upsample * torch.finfo(draw.dtype).eps, SPLIT))


@pytest.mark.parametrize("arch", ["gfx1030", "gfx1103", "gfx1151", "gfx1200", "gfx942", "sm_90"])
def test_the_self_test_reaches_every_tile(arch):
    gpu, sample = Gpu.named(torch.device("meta"), arch), Draw(0)
    sample.device, sample._generator = gpu.device, None
    weights = [case.build(sample)["weight"] for case in OPS["conv"].cases if case.use in ("check", "time")]
    reached = {conv_tiles.conv_tile(gpu, torch.float16, max(len(w), 32), 64, 64) for w in weights}
    assert reached == set(gpu.tuning.conv)
    if gpu.tuning.other_conv:
        x = torch.empty(1, 128, 128, 128, dtype=torch.float16, device="meta").movedim(-1, 1)
        launch = plan_of(OPS["conv"], "triton-tile2", gpu, layer(x, x.new_empty(128, 128, 3, 3))).launches[-1]
        assert ("M", gpu.tuning.other_conv.m) in launch.variant[3]


def launches_at(op, arch, side):
    case = next(case for case in OPS[op].cases if case.use == "bench")
    call = case.build(Sample("meta", torch.float16))
    for name in ("x", "residual", "q", "k", "v"):
        if call.get(name) is not None:
            call[name] = channels_last(call[name].new_empty(*call[name].shape[:-2], side, side + 8))
    return plan_of(OPS[op], "triton", Gpu.named(torch.device("meta"), arch), call).launches


@pytest.mark.parametrize(
    ("op", "sides"), [("conv", (33, 1024, 4096)), ("image_norm", (33, 4096)), ("vae_attention", (9, 640))]
)
def test_every_resolution_plans_the_same_binaries(op, sides):
    assert len({frozenset(launch.variant for launch in launches_at(op, "gfx1151", side)) for side in sides}) == 1


@pytest.mark.parametrize(("op", "side"), [("conv", 3072), ("vae_attention", 640)])
def test_an_integrated_gpu_gets_short_launches(op, side):
    products = [launch for launch in launches_at(op, "gfx1103", side) if "M" in launch.kernel.arg_names]
    assert products
    for launch in products:
        for (programs, _, _), arguments in launch._parts:
            values = dict(zip(reversed(launch.kernel.arg_names), reversed(arguments), strict=False))
            depth = values["keys"] if launch.kernel is conv_attention.mix_kernel else values["CHANNELS"]
            depth *= 9 if op == "conv" else 1
            assert 2 * programs * values["M"] * values["N"] * depth < 6e11  # a third of a second at a tenth of its peak


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": (4, 5, 3, 3)}, r"\[4, 5, 3, 3\] does not fit x of shape \[1, 3, 4, 4\]"),
        ({"weight": (4, 3, 9, 9)}, "too small"),
        ({"bias": (5,)}, "the bias"),
        ({"residual": (1, 4, 5, 4)}, "the residual"),
        ({"out": (1, 4, 5, 4)}, "does not fit"),
    ],
)
def test_shapes_that_do_not_fit_are_named(changes, message):
    draw = Draw(0)
    call = layer(draw.normal(1, 3, 4, 4), draw.normal(4, 3, 3, 3)) | {k: draw.normal(*v) for k, v in changes.items()}
    with pytest.raises(ValueError, match=message):
        decide.run(OPS["conv"], call)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"padding_mode": "reflect", "padding": ((4, 4), (1, 1))}, "too small for reflect"),
        ({"padding_mode": "mirror"}, "cannot be padded"),
        ({"groups": 3}, "3 groups"),
        ({"transposed": True, "padding": ((1, 0), (1, 1))}, "output padding"),
    ],
)
def test_options_that_do_not_fit_are_named(changes, message):
    draw = Draw(0)
    with pytest.raises(ValueError, match=message):
        decide.run(OPS["conv"], layer(draw.normal(1, 4, 4, 4), draw.normal(4, 4, 3, 3), **changes))


@seeds(12)
def test_any_norm_matches_torch(seed, monkeypatch):
    draw = Draw(seed)
    groups, kind = draw.pick(1, 2, 4), ("group", "rms", "group", "pixel")[seed % 4]
    channels = groups * draw.pick(1, 3, 10, 40)
    x = image(draw, draw.pick(1, 2), channels, *draw.pick((3, 2), (17, 19), (2, 5, 7), (24, 32)))
    gain, bias = (draw.pick(None, draw.view(draw.normal(channels))) for _ in range(2))
    call = {"x": x, "kind": kind, "gain": gain, "bias": bias, "eps": 1e-6, "silu": draw.chance()}
    call["groups"] = groups if kind == "group" else 1
    if seed % 3 == 0:
        monkeypatch.setattr(conv_layout, "SPAN", 1000)
    if x.ndim == 5:
        call["out"] = channels_last(draw.normal(len(x), channels, 4, *x.shape[3:]))[:, :, 1:3]
    got = planned("image_norm", call)
    assert_rounded(got, exact("image_norm", call)[0])
    assert got is call["out"] if x.ndim == 5 else got.movedim(1, -1).is_contiguous()


def test_a_group_far_from_zero_does_not_cancel():
    x = torch.tensor([4096.0, 4097.0], device=DEVICE).repeat(300).view(1, 1, 20, 30)
    assert_rounded(ours("image_norm", x=x, kind="group"), 2 * (x.double() - 4096.5))


def test_a_black_pixel_has_an_rms_norm_of_zero():
    x = torch.zeros(1, 8, 2, 2, dtype=torch.float16, device=DEVICE)
    assert torch.equal(ours("image_norm", x=x, kind="rms", eps=1e-12), x)


@seeds(6)
def test_attention_matches_torch(seed, monkeypatch):
    draw = Draw(seed)
    monkeypatch.setattr(conv_attention, "QUERIES", draw.pick(40, 4096))
    size = draw.pick((1, 1), (5, 7), (9, 15))
    q, k, v = (image(draw, draw.pick(1, 2), 3 * draw.pick(8, 72), *size) * draw.pick(1, 6)).chunk(3, 1)
    want = functional.scaled_dot_product_attention(*(x.double().flatten(2).mT for x in (q, k, v))).mT.reshape(q.shape)
    call = {"q": q, "k": k, "v": v}
    assert_rounded(
        planned("vae_attention", call, tuned(DEFAULT) if INTERPRETED else GPU),
        want,
        max(torch.finfo(draw.dtype).eps, 1e-4),
    )
    torch.testing.assert_close(exact("vae_attention", call)[0], want)


def peak_of(call):
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - held


@needs_gpu
def test_the_sdxl_layer_that_fails_in_miopen():
    draw = Draw(0, torch.float16)
    assert_accurate("conv", layer(draw.normal(2, 640, 48, 32), draw.normal(1280, 640, 3, 3) / 76, channels_last=False))


@needs_gpu
@pytest.mark.parametrize("side", [1024, 2100])
def test_a_large_convolution_takes_memory_for_its_result_alone(side):
    draw = Draw(0, torch.bfloat16)
    call = layer(draw.normal(1, side, side, 256).movedim(-1, 1), draw.normal(256, 256, 3, 3))
    out, peak = peak_of(lambda: ours("conv", **call))
    assert peak < out.nbytes + 2**23
    assert_rounded(out[..., -3:], by_torch(call | {"x": call["x"][..., -4:]})[..., 1:])


@needs_gpu
def test_a_video_past_32_bit_offsets():
    draw = Draw(0, torch.bfloat16)
    x = draw.normal(1, 3, 2400, 2400, 128).movedim(-1, 1)
    call = layer(x, draw.normal(8, 128, 3, 3, 3), padding=((0, 0), (1, 1), (1, 1)))
    assert_rounded(ours("conv", **call)[..., -3:], by_torch(call | {"x": x[..., -4:]})[..., 1:])


@needs_gpu
def test_attention_does_not_build_the_score_matrix():
    x = channels_last(Draw(0, torch.bfloat16).normal(1, 384, 256, 256))
    assert peak_of(lambda: ours("vae_attention", q=x, k=x, v=x))[1] < 65536**2 * 2 / 10


@each_float
def test_one_key_far_above_the_rest_takes_all_the_attention(dtype):
    q, k = torch.zeros(2, 1, 8, 1, 200, dtype=dtype, device=DEVICE)
    q[:, 0], k[:, 0, 0, 70] = 200, 200
    v = Draw(0, dtype).normal(*q.shape) * 1000
    assert_rounded(ours("vae_attention", q=q, k=k, v=v), v[..., 70:71].double().expand_as(v), torch.finfo(dtype).eps)


def test_a_tile_of_keys_whose_scores_overflow_downwards_gets_no_attention():
    q, k, v = Draw(0, torch.bfloat16).normal(3, 1, 8, 1, 200)
    q[:, 0], k[:, 0] = 1e20, 0
    k[:, 0, 0, :128] = -1e20
    call = {"q": q, "k": k, "v": v}
    assert_rounded(ours("vae_attention", **call), exact("vae_attention", call)[0], 2**-7)
