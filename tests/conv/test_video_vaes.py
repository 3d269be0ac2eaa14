"""What the video VAEs keep from chunk to chunk, and the memory that they ask for."""

import importlib

import pytest
import torch
from conv import architectures
from conv.architectures import as_vae, randomised
from conv.watching import assert_all_ours, assert_close, normal, pack
from host.helpers import Allocations

from comfyui_amd_kernels.kernels.conv.weights import ReorderPlan
from harness import DEVICE, Draw, seeds

pytestmark = pytest.mark.usefixtures("comfyui", "inference")


@pytest.fixture
def chunk_bytes(comfyui, monkeypatch):
    def limit(size):
        host = importlib.import_module("comfy.ldm.lightricks.vae.causal_video_autoencoder")
        for name in ("MIN_CHUNK_SIZE", "MAX_CHUNK_SIZE"):
            monkeypatch.setattr(host, name, size)

    return limit


@seeds(4)
def test_ltx_gives_stocks_video_however_it_is_cut_into_chunks(seed, chunk_bytes, few_launches):
    draw = Draw(seed)
    conditioned = draw.chance()
    network = randomised(
        architectures.ltx(causal_decoder=seed % 4 == 3, timestep_conditioning=conditioned, decode_noise_scale=0)
    )
    chunk_bytes(draw.pick(1, 2, 3) * 8 * 4 * 4 * 4)
    latent = normal(1 if conditioned else 2, 128, draw.pick(3, 4, 5), 2, 2)
    assert_all_ours(lambda: network.decode(latent), "LTX VAE block", "LTX VAE decoder")


@pytest.mark.parametrize("frames", [1, 2, 5])
def test_hunyuans_upsampling_carries_its_frames_from_chunk_to_chunk(frames, few_launches):
    network, latent = randomised(architectures.VIDEO_VAES["HunyuanVideo"].build()), normal(1, 4, frames, 3, 4)
    assert_all_ours(lambda: network.decode(latent), "Hunyuan VAE upsampling")


# The smallest width that each takes here, and its latent's channels, pixels and frames for one of the latent's.
SIZES = {"wan2.2": (32, 48, 16, 4), "ltx": (8, 128, 32, 8), "hunyuan": (32, 16, 8, 4), "hunyuan1.5": (8, 32, 16, 4)}


@pytest.mark.parametrize("name", SIZES)
def test_the_estimate_covers_the_peak_and_hardly_grows_with_length(name, chunk_bytes, no_launches, monkeypatch):
    from comfyui_amd_kernels.patches.conv import memory
    from comfyui_amd_kernels.testbed import vae_models

    (width, channels, scale, frames), side = SIZES[name], 64 if name == "ltx" else 32
    network = vae_models.network(lambda: vae_models.NETWORKS[name](width), DEVICE)
    vae = as_vae(network, 3, upscale_ratio=(None, scale, scale))
    chunk_bytes(2 * width * side**2 // 16 * 4)
    # At this size, the terms that do not grow with the pixels would hide the rest.
    monkeypatch.setattr(ReorderPlan, "__call__", lambda plan, weight: weight)
    monkeypatch.setattr(memory, "_largest_weight", lambda model: 0)
    monkeypatch.setattr(memory, "FIXED", 0)

    def shape(way, length):
        small = (1, channels, length, side // scale, side // scale)
        return small if way == "decode" else (1, 3, (length - 1) * frames + 1, side, side)

    with pack():
        for way in ("decode", "encode"):
            x = torch.zeros(shape(way, 7), device=DEVICE)
            out = {"output_buffer": x.new_empty(1, 3, 49, side, side)} if (name, way) == ("ltx", "decode") else {}
            getattr(network, way)(torch.zeros(shape(way, 2), device=DEVICE))  # the guards compare their blocks
            with Allocations() as used:
                getattr(network, way)(x, **out)
            told, longer = (memory._needed(vae, way, shape(way, length), torch.float32) for length in (7, 8))
            assert 1.2 * used.peak < told < 3 * used.peak, (way, told / used.peak)
            assert longer < 1.1 * told


@pytest.mark.parametrize(
    ("format", "dtype"), [("bf16", torch.float32), ("bf16", torch.float16), ("int8", torch.float32)]
)
def test_h3s_decoder_is_fused(comfyui, tiny, monkeypatch, launches, format, dtype):
    monkeypatch.setattr("comfyui_amd_kernels.fusion.linear.HALVED_FROM", 0)  # as for a batch of tiles

    def build(operations=comfyui.ops.disable_weight_init):
        return architectures.of("ldm.minimax.vae:ViT3DDecoder", 2, 1, num_layers=2, heads=4, operations=operations)

    decoder = build() if format == "bf16" else build(comfyui.ops.mixed_precision_ops({}, dtype))
    decoder.load_state_dict(tiny.models.random_weights(build, format, ("transformer_blocks.",), gains=(".weight",)))
    decoder, latent = decoder.to(DEVICE, *[dtype] * (format == "bf16")), normal(2, 24, 2, 2, 2, dtype=dtype)
    want = decoder(latent)
    with pack() as scope:
        got = decoder(latent)
    assert_close(got, want, 0.03 if format == "int8" else max(1e-4, 4 * torch.finfo(dtype).eps))
    assert ("MiniMax H3 VAE block", "fused") in scope.served
    assert [launch.kernel.__name__ for launch in launches].count("rope_kernel") == 2


@pytest.mark.parametrize("first_chunk", [False, True])
@pytest.mark.parametrize(
    ("sizes", "way"),
    [((8, 8, 2, 2), "fused"), ((8, 4, 2, 2), "fused"), ((8, 4, 1, 2), "fused"), ((8, 2, 1, 2), "fused"),
     ((4, 8, 1, 2), "stock"), ((8, 6, 1, 2), "stock")],
)  # fmt: skip
def test_wan_2_2s_shortcut_is_stocks_with_its_channels_last(sizes, way, first_chunk):
    from comfy.ldm.wan.vae2_2 import DupUp3D

    from comfyui_amd_kernels.patches.context import holding
    from comfyui_amd_kernels.patches.conv.calls import any_layout

    layer, x = DupUp3D(*sizes), normal(2, 3, 4, 5, sizes[0]).movedim(-1, 1)
    stock = layer(x, first_chunk)
    with pack() as scope, holding(any_layout, True):
        ours = layer(x, first_chunk)
    assert torch.equal(ours, stock) and ("Wan VAE shortcut", way) in scope.served
    assert (ours.stride(1) == 1) == (way == "fused")
