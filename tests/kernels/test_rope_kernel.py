import pytest
import torch

from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.ops.op import as_tuple
from harness import (
    TUNINGS,
    Draw,
    assert_accurate,
    assert_laid_out_like,
    assert_rounded,
    each_float,
    eager,
    exact,
    kitchen_takes,
    needs_gpu,
    ours,
    planned,
    seeds,
    tuned,
    uncommitted,
)

ROPES = [name for name, op in OPS.items() if op.family == "rope"]


def _call(name, xs, freqs, gains):
    names = [key for key in OPS[name].parameters if key not in ("epsilon", "rot_dim")]
    count = 1 if "1" in name else 2
    return dict(zip(names, (*xs[:count], freqs, *gains[:count]), strict=False))


def _freqs(draw, *shape):
    return draw.normal(*shape, 2, 2, dtype=torch.float32)


@seeds(64)
def test_any_shape_layout_and_dtype(seed):
    draw, name = Draw(seed), ROPES[seed % len(ROPES)]
    channels = draw.pick(2, 6, 24, 64, 80, 128, 256, 1024)
    partial = "rot_dim" in OPS[name].parameters and "split_half" in name and draw.chance()
    turned = 2 * draw.random.randint(1, channels // 2) if partial else channels
    leading = [draw.pick(1, 2), draw.pick(1, 3, 13), draw.pick(1, 2, 5, 0 if draw.chance(0.2) else 3)][
        draw.pick(0, 0, 0, 1, 2) :
    ]
    draw.random.shuffle(leading)
    freqs_shape = [draw.pick(1, size, size) for size in leading]
    k_leading = [
        draw.pick(1, 2, size) if along == 1 else size for size, along in zip(leading, freqs_shape, strict=True)
    ]
    xs = [draw.view(draw.normal(*sizes, channels)) for sizes in (leading, k_leading)]
    if not name.endswith("_") and draw.chance(0.2):
        xs[0] = xs[0][:1].expand_as(xs[0])
    freqs = draw.view(_freqs(draw, *freqs_shape, turned // 2).to(draw.pick(torch.float32, torch.float32, draw.dtype)))
    call = _call(name, xs, freqs, [draw.view(draw.normal(channels)) for _ in xs])
    call |= {"rot_dim": turned} if partial else {}

    want = exact(name, call)
    stock = eager(name, **call) if kitchen_takes(name, *call) and all(x.numel() for x in xs) else None
    result = as_tuple(planned(name, call, tuned(draw.pick(*TUNINGS))))
    for got, x, wanted in zip(result, xs, want, strict=False):
        assert_rounded(got, wanted)
        assert got.dtype == x.dtype and (got is x) == name.endswith("_")
    if stock is not None:
        assert_laid_out_like(result, stock, *xs)


@seeds(8)
def test_a_fused_block_fills_its_part_of_longer_buffers(seed):
    draw = Draw(seed)
    batch, tokens, channels, heads = draw.pick(1, 2), draw.pick(1, 3), draw.pick(16, 80, 128), (draw.pick(2, 5), 2, 2)
    q, k, v = draw.normal(batch, tokens, sum(heads), channels).transpose(1, 2).split(heads, 1)
    buffers = [draw.normal(batch, count, tokens + 2, channels).zero_() for count in heads]
    call = {"q": q, "k": k, "v": v, "freqs_cis": _freqs(draw, 1, 1, tokens, channels // 2), "eps": 1e-5}
    call |= {f"{name}_scale": draw.normal(channels) for name in "qk"}
    call |= {f"{name}_out": buffer[:, :, 2:] for name, buffer in zip("qkv", buffers, strict=True)}
    planned("fused_rope", call, tuned(draw.pick(*TUNINGS)))
    for buffer, want in zip(buffers, exact("fused_rope", call), strict=True):
        assert_rounded(buffer[:, :, 2:], want)
        assert not buffer[:, :, :2].any()


@each_float
def test_q_and_k_with_different_head_counts_take_one_launch(dtype, launches):
    draw = Draw(0, dtype)
    q, k = draw.normal(1, 48, 16, 128), draw.normal(1, 12, 16, 128)
    before = q.clone(), k.clone()
    assert_accurate("apply_rope", {"xq": q, "xk": k, "freqs_cis": _freqs(draw, 1, 1, 16, 64)})
    assert len(launches) == 1
    assert torch.equal(q, before[0]) and torch.equal(k, before[1])


def test_in_place_leaves_the_rest_of_a_projection_alone():
    draw = Draw(0, torch.bfloat16)
    packed = draw.normal(2, 5, 3, 4, 64)
    q, k, v = packed.unbind(2)
    v_before = v.clone()
    result = assert_accurate("apply_rope_", {"xq": q, "xk": k, "freqs_cis": _freqs(draw, 1, 5, 1, 32)})
    assert result[0] is q and result[1] is k and torch.equal(v, v_before)


@pytest.mark.parametrize("name", ["apply_rope", "rms_rope", "rms_rope1"])
def test_freqs_longer_than_x_are_trimmed(name):
    draw = Draw(0, torch.bfloat16)
    xs, freqs = [draw.normal(1, 2, 8, 128), draw.normal(1, 2, 10, 128)], _freqs(draw, 1, 1, 12, 64)
    gains = [draw.normal(128)] * 2
    for got, x in zip(as_tuple(ours(name, **_call(name, xs, freqs, gains))), xs, strict=False):
        assert_rounded(got, exact(name, _call(name, [x, x], freqs[:, :, : x.shape[2]], gains))[0])


def test_k_takes_the_scale_of_q_when_it_has_none():
    draw = Draw(0, torch.float32)
    x = draw.normal(1, 2, 3, 64)
    q, k = ours("rms_rope", q=x, k=x.clone(), freqs_cis=_freqs(draw, 1, 1, 3, 32), q_scale=draw.normal(64))
    assert torch.equal(q, k)


@each_float
def test_a_nan_stays_in_its_head(dtype):
    draw = Draw(0, dtype)
    x = draw.normal(1, 3, 5, 64)
    x[0, 1, 2, 7] = torch.nan
    result = ours("rms_rope1", x=x, freqs_cis=_freqs(draw, 1, 1, 5, 32), scale=draw.normal(64))
    assert torch.equal(result.isnan(), x.isnan().any(-1, keepdim=True).expand_as(x))


def test_squares_past_the_range_of_fp16_are_summed():
    draw = Draw(0, torch.float16)
    call = {"x": draw.normal(1, 2, 3, 128) * 9000, "freqs_cis": _freqs(draw, 1, 1, 3, 64), "scale": draw.normal(128)}
    assert_rounded(ours("rms_rope1", **call), exact("rms_rope1", call)[0])


@pytest.mark.parametrize("axis", range(4), ids=["batch", "heads", "tokens", "channels"])
@pytest.mark.parametrize("name", ["apply_rope1", "rms_rope_split_half1_"])
def test_offsets_past_2_to_the_31(name, axis):
    draw = Draw(0, torch.bfloat16)
    values = draw.normal(3, 3, 3, 16)
    strides = list(values.stride())
    strides[axis] = 2**31 // (values.shape[axis] - 1) + 512
    x = uncommitted(values.shape, strides, values.dtype).copy_(values)
    call = _call(name, [x], _freqs(draw, 1, 1, 3, 8), [draw.normal(16)])
    want = exact(name, call)[0]
    assert_rounded(planned(name, call), want)


def test_the_ends_of_a_packed_video_projection():
    """Both batches of a [2, 75600, 3, 40, 128] tensor, whose last token lies past 2^31."""
    draw = Draw(0, torch.bfloat16)
    shape = (2, 75600, 3, 40, 128)
    packed = uncommitted(shape, torch.empty(shape, device="meta").stride(), draw.dtype)
    q, k, _ = packed[:, ::75599].copy_(draw.normal(2, 2, 3, 40, 128)).unbind(2)
    assert_accurate("apply_rope", {"xq": q, "xk": k, "freqs_cis": _freqs(draw, 1, 2, 1, 64)})


@needs_gpu
def test_the_whole_of_a_packed_video_projection():
    draw = Draw(0, torch.bfloat16)
    q, freqs = draw.normal(2, 75600, 3, 40, 128)[:, :, 0], _freqs(draw, 1, 75600, 1, 64)
    result = ours("apply_rope1", x=q, freqs_cis=freqs)
    assert_rounded(result[:, ::93], exact("apply_rope1", {"x": q[:, ::93], "freqs_cis": freqs[:, ::93]})[0])
    assert not result.isnan().any()


@seeds(8)
def test_a_token_goes_to_each_caches_slot_and_nowhere_else(seed):
    """A slot outside the cache writes nothing: only the GPU knows it."""
    draw = Draw(seed)
    batch, capacity, channels = draw.pick(1, 2, 3), draw.pick(1, 4, 9), draw.pick(16, 64, 128)
    q, k, v = (draw.normal(batch, heads, 1, channels) for heads in (6, 3, 3))
    call = {"q": q, "k": k, "v": v, "freqs_cis": draw.near(1.0, 1, 1, 1, channels // 2, 2, 2), "eps": 1e-6}
    call |= {"q_scale": draw.normal(channels), "k_scale": draw.normal(channels), "split_half": draw.chance()}
    outs = {f"{name}_out": torch.empty_like(call[name]) for name in "qkv"}
    want_q, *news = ours("fused_rope", **call, **outs)
    slots = [draw.pick(*range(capacity), *range(capacity), -1, capacity, 2**32) for _ in range(batch)]
    caches = [draw.normal(batch, capacity, 3, channels).transpose(1, 2) for _ in "kv"]
    wanted = [cache.clone() for cache in caches]
    for want, new in zip(wanted, news, strict=True):
        for at, slot in enumerate(slots):
            if 0 <= slot < capacity:
                want[at, :, slot] = new[at, :, 0]
    ours("fused_rope", **call, q_out=q, k_out=caches[0], v_out=caches[1], slots=torch.tensor(slots, device=q.device))
    assert all(map(torch.equal, (q, *caches), (want_q, *wanted)))
