"""Every kind of VAE, vision tower and common upscaler, through ComfyUI's nodes: no convolution is left to torch."""

import importlib
from pathlib import Path

import pytest
import torch
from conv import architectures
from conv.architectures import AUDIO_VAES, IMAGE_VAES, UPSCALERS, VIDEO_VAES, VISION_TOWERS, as_vae, of, randomised
from conv.watching import assert_all_ours, assert_close, normal, pack
from host.server import Graph
from safetensors.torch import save_file

pytestmark = pytest.mark.usefixtures("split_vae_attention", "inference", "few_launches")


@pytest.fixture
def nodes(comfyui):
    return importlib.import_module("nodes")


def seeded(call):
    """Some encoders sample, and some decoders add noise."""
    return lambda: (torch.manual_seed(0), call())[1]


def assert_codes(entry, encode, decode, fused=True):
    latent = assert_all_ours(seeded(encode))[1] if entry.pixels else normal(*entry.latent)
    if entry.decodes:
        assert_all_ours(seeded(lambda: decode({"samples": latent})), tolerance=3e-4, fused=fused)


@pytest.mark.parametrize("name", IMAGE_VAES | VIDEO_VAES)
def test_a_vae(nodes, name):
    entry = (IMAGE_VAES | VIDEO_VAES)[name]
    vae, pixels = as_vae(randomised(entry.build()), 2 + (name in VIDEO_VAES)), normal(*entry.pixels, 3).sigmoid()
    assert_codes(
        entry,
        lambda: nodes.VAEEncode().encode(vae, pixels)[0]["samples"],
        lambda latent: nodes.VAEDecode().decode(vae, latent)[0],
        fused=name != "SVD",
    )


@pytest.mark.parametrize("name", AUDIO_VAES)
def test_an_audio_vae(name):
    entry, audio = AUDIO_VAES[name], importlib.import_module("comfy_extras.nodes_audio")
    vae = as_vae(randomised(entry.build()), 1, channels=2, process_input=lambda waveform: waveform)
    sound = entry.pixels and {"waveform": normal(1, 2, *entry.pixels) / 4, "sample_rate": 44100}
    assert_codes(
        entry,
        lambda: audio.VAEEncodeAudio.execute(vae, sound).args[0]["samples"],
        lambda latent: audio.VAEDecodeAudio.execute(vae, latent).args[0]["waveform"],
    )


@pytest.mark.parametrize("name", VISION_TOWERS)
def test_a_vision_tower(name, launches):
    """Under `auto` too, where no verdict is waited for, and under `eager`."""
    encode, image = VISION_TOWERS[name](), normal(1, 32, 32, 3).sigmoid()
    want = encode(image)
    for kernel in ("auto", "eager", "triton"):
        with pack(kernel=kernel, overrides={"attention": "eager"}) as scope:
            assert_close(encode(image), want)
        assert not scope.torch_convolutions
        assert (("conv", "triton") if kernel == "triton" else ("patch embedding", "eager")) in scope.served


def _t2i_adapter():
    adapter = randomised(of("t2i_adapter.adapter:Adapter", [8] * 4, 1, 64, 1, True, False, False))
    return lambda: adapter(normal(1, 1, 64, 64))["input"][0]


def _wav2vec():
    operations = importlib.import_module("comfy.ops").manual_cast
    with architectures.narrowed("audio_encoders.wav2vec2:PositionalConvEmbedding", groups=2):
        model = randomised(of("audio_encoders.wav2vec2:Wav2Vec2Model", 16, 16, 2, 1, operations=operations))
    return lambda: model(normal(1, 1, 720))[0]


def _latent_upsampler():
    operations = importlib.import_module("comfy.ops").manual_cast
    model = randomised(of("ldm.lightricks.latent_upsampler:SpatialRationalResampler", 4, 1.5, operations))
    return lambda: model(normal(1, 4, 1, 2, 2))


def _animate():
    operations = importlib.import_module("comfy.ops").manual_cast
    model = randomised(of("ldm.wan.model_animate:ResBlock", 4, 4, operations=operations))
    return lambda: model(normal(1, 4, 4, 4))


@pytest.mark.parametrize("build", [_t2i_adapter, _wav2vec, _latent_upsampler, _animate])
def test_another_model_that_asks_torch_directly(build):
    assert_all_ours(build())


def load_upscaler(name):
    folder = importlib.import_module("folder_paths").get_folder_paths("upscale_models")[0]
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(upscaler_weights(name), f"{folder}/{name}.safetensors")
    stock = importlib.import_module("comfy_extras.nodes_upscale_model")
    return stock.UpscaleModelLoader.execute(f"{name}.safetensors").args[0]


def upscaler_weights(name):
    torch.manual_seed(0)
    return {key: weight.contiguous().clone() for key, weight in UPSCALERS[name]().state_dict().items()}


def upscale(model, side=8):
    stock = importlib.import_module("comfy_extras.nodes_upscale_model")
    picture = stock.ImageUpscaleWithModel.execute(model, normal(1, side, side, 3).sigmoid()).args[0]
    assert picture.std() > 0, "the clamp would hide any error"
    return picture


def through_the_node(model, **values):
    from comfyui_amd_kernels.nodes import AMDKernelsUpscaleModel

    return AMDKernelsUpscaleModel.execute(model, **{"enabled": True, "kernel": "triton"} | values).args[0]


@pytest.mark.parametrize("name", UPSCALERS)
def test_an_upscaler(name):
    model = load_upscaler(name)
    assert_all_ours(lambda: upscale(model, 20 if name == "Real-CUGAN" else 8), *["ESRGAN"] * ("ESRGAN" in name))


@pytest.mark.every_pair
def test_two_branches_of_one_upscaler_keep_their_own_settings():
    model = load_upscaler("ESRGAN+")
    stock = upscale(model)
    with pack(kernel="eager") as scope:
        on = through_the_node(model)
        assert_close(upscale(on), stock)
        assert not scope.torch_convolutions and on.model is model.model
        for values in ({"enabled": False}, {"kernel": "eager"}, {"conv": "eager"}):
            assert torch.equal(upscale(through_the_node(on, **values)), stock)


def test_other_codes_convolutions_stay_with_torch():
    model, x = load_upscaler("ESRGAN+"), normal(1, 3, 4, 4)
    with pack() as scope:
        model.to(x.device)(x)
        torch.nn.Conv2d(3, 3, 3, device=x.device)(x)
    assert scope.torch_convolutions and not scope.served


def test_an_upscaler_with_a_hook_runs_layer_by_layer():
    model = load_upscaler("ESRGAN+")
    model.model.model[0].register_forward_hook(lambda layer, x, out: out * 2)
    want = upscale(model)
    with pack() as scope:
        assert_close(upscale(model), want)
    assert not scope.torch_convolutions and ("ESRGAN", "stock") in scope.served


def test_a_server_upscales_through_the_node(server):
    graph = Graph()
    model = graph.add("UpscaleModelLoader", model_name=server.add("upscale_models", "a", upscaler_weights("Compact")))
    picture = graph.add("EmptyImage", width=4, height=4, batch_size=1, color=0x3080C0)
    for name, enabled in (("off", False), ("on", True)):
        bound = graph.add("AMDKernelsUpscaleModel", upscale_model=model, enabled=enabled, kernel="triton")
        graph.report(name, graph.add("ImageUpscaleWithModel", upscale_model=bound, image=picture))
    result = server.run(graph)
    assert_close(result["on"]["value"], result["off"]["value"])
    assert not torch.equal(result["on"]["value"], result["off"]["value"])
