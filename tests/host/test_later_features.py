"""What ComfyUI has gained since 0.33, in the real one. Each test skips on a release that lacks its feature."""

import pytest
import torch
from conv import architectures
from conv.watching import normal
from fusion.fusing import OFF, OURS, build, call, joined, paths

from comfyui_amd_kernels.dispatch.scope import Scope

from .helpers import Allocations, bound, difference, ours
from .test_text_encoder import generate

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.latest]


@pytest.fixture(autouse=True)
def _is_later(comfyui):
    if not hasattr(comfyui.ops, "CombinedLinear"):
        pytest.skip("this ComfyUI is older than 0.50")
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("name", ["krea2", "flux", "qwen-image", "z-image"])
def test_seamless_tiling_wraps_inside_fused_blocks(tiny, families, name):
    """The wrapper around each attention function does it, so fused code must not go past that."""
    model = tiny.model(name) if name in ("krea2", "flux") else families.model(name)
    tiled = model.clone()
    tiled.model_options["transformer_options"]["seamless_tiling"] = True, True

    def sample(model):
        return tiny.sample(model, pixels=48) if name in ("krea2", "flux") else families.sample(name, model)

    fused, binding = bound(tiled, fusion="triton", attention="triton")
    stock, plain = (sample(bound(each, enabled=False)[0]) for each in (tiled, model))
    closer = 3 if torch.cuda.is_available() else 5  # an H100's roundings come to 0.24 of the tiling's effect
    assert difference(sample(fused), stock) < difference(plain, stock) / closer
    assert paths(binding.scope.served)[0] and not paths(binding.scope.served)[1]


@pytest.mark.parametrize("kind", ["double", "single"])
def test_a_flux_block_that_stock_runs_in_chunks_is_left_to_it(comfyui, device, monkeypatch, kind):
    block, arguments = build(comfyui, device, kind)
    block.requires_grad_(False)

    def chunked():
        return arguments() | {"transformer_options": {"chunk_tokens": True}}

    assert paths(call(block, OURS, chunked)[1])[0]
    monkeypatch.setattr("comfy.ldm.flux.layers.CHUNK_TOKENS", 8)
    result, served = call(block, OURS, chunked)
    assert paths(served) == (set(), {"ComfyUI runs it in chunks of tokens, which takes less memory"})
    assert difference(joined(result), joined(call(block, OFF, chunked)[0])) < 1e-4


def test_weights_that_dynamic_vram_has_joined_are_not_read_one_by_one(tiny):
    clip = tiny.clip("int8")
    wanted = generate(bound(clip, enabled=False)[0], 2)
    for block in clip.cond_stage_model.qwen3vl_4b.transformer.model.layers:
        group = block.self_attn.combined_qkv
        group._v_weight, group._v = object(), object()  # with no prefetch under way, stock calls the layers apart
    fused, binding = bound(clip, fusion="triton")
    assert difference(generate(fused, 2), wanted) < 0.05
    assert binding.scope.served["qwen3_token", "stock"] == "its projections are merged"


def test_a_joined_linear_is_no_reason_in_the_status(comfyui, tiny, device):
    mlp = tiny.clip().cond_stage_model.qwen3vl_4b.transformer.model.layers[0].mlp
    with Scope(OURS).active() as scope:
        result = comfyui.ops.linear_input_act(mlp.combined_gate_up, torch.zeros(1, 20, 256, device=device), None)
    assert result is NotImplemented and not scope.served


@pytest.mark.parametrize("bits", [3, 5, 6])
def test_the_other_widths_of_w4a8_are_read_as_stored(tiny, monkeypatch, bits):
    from comfyui_amd_kernels.formats.table import BY_QUANT_FORMAT

    name = f"w{bits}a8_int8"
    monkeypatch.setitem(tiny.models.FORMATS, name, tiny.models.Format({"format": name}, {"bits": bits}))
    model = tiny.model("krea2", name)
    fused, binding = bound(model, fusion="triton")
    assert difference(tiny.sample(fused), tiny.sample(bound(model, enabled=False)[0])) < 0.03
    assert "fused_w4a8_product" in ours(binding) and BY_QUANT_FORMAT[name].bits == bits


def qwen_image_21s_vae():
    """Wan 2.2's, for single images."""
    return architectures.randomised(architectures.wan_22(image_channels=4, patch_size=1, temporal_kernel=1))


@pytest.mark.parametrize(("strip", "ways"), [(2**24, {"fused"}), (200, {"fused", "stock"})])
def test_qwen_image_2_1s_vae_is_fused_outside_its_strips(device, monkeypatch, strip, ways):
    monkeypatch.setattr("comfy.ldm.wan.vae2_2.STRIP_ELEMS", strip)
    vae, picture = qwen_image_21s_vae(), normal(1, 4, 8, 8)
    results = []
    for setting in (OFF, OURS):
        with Scope(setting).active() as scope:
            results.append(vae.decode(vae.encode(picture)))
    assert difference(*results) < 1e-4 and {how for name, how in scope.served if name == "Wan VAE block"} == ways


def test_qwen_image_2_1s_vae_takes_no_more_memory_than_stocks_strips(split_vae_attention, no_launches, monkeypatch):
    monkeypatch.setattr("comfy.ldm.wan.vae2_2.STRIP_ELEMS", 2**15)
    vae, peaks, scopes = qwen_image_21s_vae(), [], [Scope(OURS), Scope(OURS), Scope(OFF)]
    latent = vae.encode(normal(1, 4, 8, 8)).repeat(1, 1, 16, 16)
    for scope in scopes:  # the first makes the comparisons
        with scope.active(), Allocations() as used:
            vae.decode(latent)
        peaks.append(used.peak)
    assert peaks[1] <= peaks[2] and {("conv", "triton"), ("Wan VAE block", "stock")} <= scopes[1].served.keys()
