"""A small network of every kind of VAE, encoder and upscaler that ComfyUI loads.

Each builder imports its own module, since an older ComfyUI lacks some and the tests are collected without any.
"""

import inspect
import json
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from harness import DEVICE


def _host(module):
    if not (Path(import_module("comfy.sd").__file__).parent / f"{module.replace('.', '/')}.py").exists():
        pytest.skip(f"this ComfyUI has no {module}")
    return import_module(f"comfy.{module}")


def of(path, *args, **kwargs):
    module, name = path.split(":")
    return getattr(_host(module), name)(*args, **kwargs)


@contextmanager
def narrowed(path, **sizes):
    """For a part whose sizes its parent writes out."""
    module, name = path.split(":")
    part = getattr(_host(module), name)

    def build(*args, **kwargs):
        by_place = dict(zip(inspect.signature(part).parameters, args, strict=False))
        return part(**by_place | kwargs | sizes)

    with mock.patch.object(_host(module), name, build):
        yield


def randomised(network):
    """ComfyUI's layers start out uninitialised, as do the statistics that a checkpoint would fill in."""
    generator = torch.Generator().manual_seed(0)
    parameters = dict(network.named_parameters())
    for name, tensor in network.state_dict().items():
        is_statistic = any(word in name for word in ("std", "mean", "basis", "mask_token", "bias", "inv_freq"))
        if tensor.is_floating_point() and (name in parameters or is_statistic):
            tensor.normal_(generator=generator)
            if tensor.ndim > 1 and tensor.shape[1:].numel() > 1:
                tensor.mul_(tensor.shape[1:].numel() ** -0.5)
            else:
                tensor.mul_(0.1).add_(0 if "bias" in name else 1)
            if name.endswith("mel_basis"):  # a logarithm follows, which would magnify the rounding of a sum near zero
                tensor.abs_()
    return network.eval().to(DEVICE)


def as_vae(network, latent_dim, channels=3, **attributes):
    """ComfyUI tells a VAE by its full-size weights, so a small one moves into the shell of one that has none."""
    vae = of("sd:VAE", {"pixel_space_vae": torch.ones(())}, DEVICE, dtype=torch.float32)
    vae.first_stage_model, vae.latent_dim, vae.output_channels = network, latent_dim, channels
    vae.patcher = of("model_patcher:ModelPatcher", network, DEVICE, DEVICE)
    network.current_patcher = vae.patcher
    vae.process_output, vae.crop_input = lambda out: out, False
    vae.memory_used_encode = vae.memory_used_decode = lambda shape, dtype: 1
    vars(vae).update(attributes)
    return vae


def _engine(encoder, decoder, config, regularizer="DiagonalGaussian", **of_decoder):
    return of(
        "ldm.models.autoencoder:AutoencodingEngine",
        regularizer_config={"target": f"comfy.ldm.models.autoencoder.{regularizer}Regularizer"},
        encoder_config={"target": f"comfy.ldm.{encoder}", "params": config},
        decoder_config={"target": f"comfy.ldm.{decoder}", "params": config | of_decoder},
    )


SMALL_KL = {
    "double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32, "ch_mult": [1, 1],
    "num_res_blocks": 1, "attn_resolutions": [], "z_channels": 4,
}  # fmt: skip
HUNYUAN = {
    "block_out_channels": [32, 32], "in_channels": 3, "out_channels": 3, "num_res_blocks": 1, "z_channels": 4,
    "ffactor_spatial": 2, "ffactor_temporal": 2,
}  # fmt: skip


def kl(**config):
    return of("ldm.models.autoencoder:AutoencoderKL", ddconfig=SMALL_KL | config, embed_dim=4)


def hunyuan(file="vae_refiner", **config):
    regularizer = "DiagonalGaussian" if file == "vae" or "refiner_vae" in config else "Empty"
    return _engine(f"hunyuan_video.{file}.Encoder", f"hunyuan_video.{file}.Decoder", HUNYUAN | config, regularizer)


def wan(file="vae", **sizes):
    sizes = {"dim": 8, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]} | sizes
    return of(f"ldm.wan.{file}:WanVAE", **sizes)


def wan_22(**sizes):
    shape = {"dim_mult": [1, 2, 2], "temperal_downsample": [True, True], "dec_dim": 8}
    return wan("vae2_2", **shape | sizes)


def ltx(**changes):
    layers = ["res_x", {"num_layers": 1}]
    config = {
        "dims": 3, "latent_channels": 128, "norm_layer": "pixel_norm", "patch_size": 2, "latent_log_var": "uniform",
        "encoder_blocks": [layers, ["compress_all_res", {"multiplier": 2}], ["res_x_y", {"multiplier": 2}]],
        "decoder_blocks": [layers, ["compress_all", {"residual": True, "multiplier": 2}], layers],
        "encoder_base_channels": 8, "decoder_base_channels": 8, "timestep_conditioning": True,
    }  # fmt: skip
    return of("ldm.lightricks.vae.causal_video_autoencoder:VideoVAE", config=config | changes)


def _ltx_diffusion():
    encoder = {"blocks": [["res_x", {"num_layers": 1}], ["compress_all_res", {"multiplier": 2}]], "base_channels": 8}
    decoder = {"stage_channels": [64] * 5, "stage_depths": [1] * 5}
    return of("ldm.lightricks.vae.na_diffusion_decoder:CausalDiffusionVAE", {"encoder": encoder, "decoder": decoder})


def minimax(layers=1):
    sizes = {"ch": 32, "ch_mult": (1, 2), "num_res_blocks": 1, "space_down": (2, 2), "time_down": (2, 2)}
    with narrowed("ldm.minimax.vae:ViT3DDecoder", num_layers=layers, heads=2):
        return of("ldm.minimax.vae:MiniMaxH3VideoVAE", **sizes)


def _mochi():
    sizes = {"base_channels": 32, "channel_multipliers": [1, 2], "num_res_blocks": [1, 1, 1]}
    encoder = {
        "temporal_reductions": [2], "spatial_reductions": [2], "prune_bottlenecks": [False] * 3,
        "has_attentions": [False] * 3,
    }  # fmt: skip
    decoder = {"temporal_expansions": [2], "spatial_expansions": [2], "has_attention": [False] * 3}
    host = "ldm.genmo.vae.model"
    with narrowed(f"{host}:Encoder", **sizes, **encoder), narrowed(f"{host}:Decoder", **sizes, **decoder):
        return of(f"{host}:VideoVAE")


def _seedvr():
    sizes = {"block_out_channels": (32,) * 4, "layers_per_block": 1}
    with narrowed("ldm.seedvr.vae:Encoder3D", **sizes), narrowed("ldm.seedvr.vae:Decoder3D", **sizes):
        return of("ldm.seedvr.vae:VideoAutoencoderKLWrapper")


def _cosmos():
    return of(
        "ldm.cosmos.vae:CausalContinuousVideoTokenizer", z_channels=16, latent_channels=16, z_factor=1, resolution=64,
        in_channels=3, out_channels=3, channels=8, channels_mult=[1, 1], num_res_blocks=1, attn_resolutions=[],
        dropout=0.0, patch_size=4, num_groups=1, temporal_compression=8, spacial_compression=8,
    )  # fmt: skip


def _stage_c():
    with narrowed("ldm.cascade.stage_c_coder:Previewer", c_hidden=16):
        return of("ldm.cascade.stage_c_coder:StageC_coder")


def _mage():
    with (
        narrowed("ldm.mage_flow.vae:DConvEncoder", hidden_size=32, num_blocks=1, head_size=32, num_head_blocks=1),
        narrowed("ldm.mage_flow.vae:DConvDenoiser", hidden_size=32, num_blocks=2, num_cond_blocks=1),
    ):
        return of("ldm.mage_flow.vae:MageVAE")


_VOCODER = {"resblock_kernel_sizes": [7], "resblock_dilation_sizes": [[1, 3, 5]], "upsample_initial_channel": 16}
_DOUBLING = {"upsample_rates": [2], "upsample_kernel_sizes": [4]}


def _ace():
    dcae = {
        f"{part}_{name}": value
        for part in ("encoder", "decoder")
        for name, value in (("block_out_channels", (8, 8, 8, 32)), ("layers_per_block", (1,) * 4))
    }
    vocoder = {"depths": [1], "dims": [8], "num_mels": 8, "hop_length": 2, **_VOCODER, **_DOUBLING}
    return of("ldm.ace.vae.music_dcae_pipeline:MusicDCAE", 44100, dcae, vocoder)


def _mmaudio():
    host = _host("ldm.mmaudio.vae.autoencoder")
    vocoder = host.BigVGANVocoder
    with (
        mock.patch.object(host, "BigVGANVocoder", lambda config: vocoder(config | _VOCODER | _DOUBLING)),
        narrowed("ldm.mmaudio.vae.vae:VAE", hidden_dim=32),
    ):
        return host.AudioAutoencoder(mode="16k")


def _ltx_audio():
    config = {
        "double_z": True, "mel_bins": 64, "z_channels": 8, "resolution": 256, "in_channels": 2, "out_ch": 2, "ch": 8,
        "ch_mult": [1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [], "mid_block_add_attention": False,
        "norm_type": "pixel", "causality_axis": "height",
    }  # fmt: skip
    vocoder = {"resblock": "AMP1", "activation": "snakebeta", **_VOCODER, **_DOUBLING}
    wider = {
        "input_sampling_rate": 16000, "output_sampling_rate": 32000, "hop_length": 2, "n_fft": 32, "num_mels": 64,
        **vocoder, "upsample_rates": [4], "upsample_kernel_sizes": [8],
    }  # fmt: skip
    both = {"audio_vae": {"model": {"params": {"ddconfig": config}}}, "vocoder": {"vocoder": vocoder, "bwe": wider}}
    return of("ldm.lightricks.vae.audio_vae:AudioVAE", {"config": both})


def _minimax_audio():
    with narrowed("ldm.minimax.audio_vae:BigVGAN", **_VOCODER, upsample_rates=[5], upsample_kernel_sizes=[9]):
        return of("ldm.minimax.audio_vae:MiniMaxH3AudioVAE", 8, (5,), 64, 16)


def _minimax_music():
    """Its decoder has no sizes to give, so it keeps only its last and narrowest stage."""
    with torch.device("meta"):
        network = of("ldm.minimax_music.dav:MiniMaxMusic3DAV", operations=_host("ops").manual_cast)
    network.dec_in_proj, network.decoder.model = _host("ops").manual_cast.Conv1d(64, 192, 1), network.decoder.model[4:]
    return network.to_empty(device="cpu")


class Vae(NamedTuple):
    build: object
    pixels: tuple | None  # frames, height and width; or samples. None for one that only decodes
    latent: tuple | None = None  # its shape, unless it is what the encoder gave
    decodes: bool = True


_KL_PARTS = ("modules.diffusionmodules.model.Encoder", "modules.temporal_ae.VideoDecoder")
IMAGE_VAES = {
    "SD and Flux.1": Vae(kl, (1, 4, 6)),
    "Flux.2": Vae(lambda: kl(batch_norm_latent=True), (1, 4, 8)),
    "SVD": Vae(lambda: _engine(*_KL_PARTS, SMALL_KL, video_kernel_size=[3, 1, 1], alpha=0.0), (2, 4, 4)),
    "TAESD": Vae(lambda: of("taesd.taesd:TAESD"), (1, 8, 8)),
    "TAESD for Flux.2": Vae(lambda: of("taesd.taesd:TAESD", latent_channels=128), (1, 16, 16)),
    "Cascade A": Vae(lambda: of("ldm.cascade.stage_a:StageA", 2, 1, 16, 4, 8), (1, 8, 8)),
    "Cascade C": Vae(_stage_c, (1, 32, 32)),
    "HunyuanImage": Vae(lambda: hunyuan("vae"), (1, 4, 4)),
    "Mage": Vae(_mage, (1, 16, 32)),
}
VIDEO_VAES = {
    "Wan 2.1": Vae(wan, (5, 4, 4)),
    "Wan 2.2": Vae(wan_22, (9, 8, 8)),
    "LTX": Vae(ltx, (9, 8, 8)),
    "LTX 2.4": Vae(_ltx_diffusion, (1, 8, 8), decodes=False),  # its decoder has no convolution
    "HunyuanVideo": Vae(lambda: kl(conv3d=True, time_compress=2), (7, 4, 4)),
    "HunyuanVideo 1.5": Vae(hunyuan, (7, 4, 4)),
    "HunyuanImage refiner": Vae(lambda: hunyuan(refiner_vae=False), (1, 4, 4)),
    "MiniMax H3": Vae(minimax, (5, 8, 8)),
    "Mochi": Vae(_mochi, (3, 4, 4)),
    "CogVideoX": Vae(lambda: of("ldm.cogvideo.vae:AutoencoderKLCogVideoX", 3, 3, (32, 32), 4, 1), (1, 4, 4)),
    "Cosmos": Vae(_cosmos, (9, 8, 8)),
    "SeedVR2": Vae(_seedvr, (1, 16, 16)),
    "TAEHV": Vae(lambda: of("taesd.taehv:TAEHV", 16), (4, 8, 8)),
}
AUDIO_VAES = {
    "Stable Audio": Vae(lambda: of("ldm.audio.autoencoder:AudioOobleckVAE", 2, 8, 8, [1, 2], [2, 4]), (32,)),
    "Stable Audio 3": Vae(lambda: of("ldm.audio.vae_sa3:SA3AudioVAE", 32, 1, 0, None, True, 32), (8192,)),
    "ACE-Step": Vae(_ace, None, (1, 8, 16, 1)),
    "MMAudio": Vae(_mmaudio, (4410,)),
    "LTX audio": Vae(_ltx_audio, (2205,)),
    "MiniMax H3 audio": Vae(_minimax_audio, (20,)),
    "MiniMax Music": Vae(_minimax_music, None, (1, 128, 3)),
}


def _clip_vision(file, **changes):
    config = json.loads((Path(_host("sd").__file__).parent / file).read_text()) if file else {}
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    tower = of("clip_vision:ClipVisionModel", config | small | {"image_size": 32} | changes)
    randomised(tower.model)
    if not file:  # its nodes call the model itself
        return lambda image: tower.model(image.movedim(-1, 1))[0]
    return lambda image: tower.encode_image(image).last_hidden_state


def _qwen(path, patch, *args, **sizes):
    tower = randomised(of(path, *args, **sizes, dtype=torch.float32, ops=_host("ops").manual_cast))
    patches, grid = torch.rand(4, 3 * 2 * patch**2).to(DEVICE), torch.tensor([[1, 2, 2]])
    return lambda image: next(iter(tower(patches, grid)))


_QWEN3 = {
    "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "depth": 1, "out_hidden_size": 32, "in_channels": 3,
    "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}  # fmt: skip
_DINO3 = {
    "model_type": "dinov3", "num_register_tokens": 4, "layer_norm_eps": 1e-5, "num_channels": 3, "patch_size": 16,
    "rope_theta": 100.0,
}  # fmt: skip
VISION_TOWERS = {
    "Qwen3-VL": lambda: _qwen("text_encoders.qwen3vl:Qwen3VLVisionModel", 16, _QWEN3),
    "Qwen2.5-VL": lambda: _qwen("text_encoders.qwen_vl:Qwen2VLVisionTransformer", 14, 32, 32, 32, 2, 1),
    "CLIP": lambda: _clip_vision("clip_vision_config_vitl.json", image_size=28),
    "SigLIP": lambda: _clip_vision("clip_vision_siglip_384.json"),
    "DINOv2": lambda: _clip_vision("image_encoders/dino2_large.json", image_size=28),
    "DINOv3": lambda: _clip_vision(None, **_DINO3),
}


def _upscaler(family, name=None, **sizes):
    return lambda: getattr(import_module(f"spandrel.architectures.{family}"), name or family)(**sizes)


_SWIN = {"img_size": 8, "embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4, "upscale": 2}
_SHUFFLED = _SWIN | {"upsampler": "pixelshuffle"}
UPSCALERS = {
    "ESRGAN": _upscaler("ESRGAN", num_filters=8, num_blocks=1),
    "ESRGAN+": _upscaler("ESRGAN", num_filters=8, num_blocks=1, scale=1, plus=True),
    "Real-ESRGAN x2": _upscaler("ESRGAN", in_nc=12, num_filters=8, num_blocks=1, shuffle_factor=2),
    "Compact": _upscaler("Compact", num_feat=8, num_conv=1),
    "SPAN": _upscaler("SPAN", num_in_ch=3, num_out_ch=3, feature_channels=8),
    "SwinIR": _upscaler("SwinIR", **_SHUFFLED),
    "Swin2SR": _upscaler("Swin2SR", **_SHUFFLED),
    "HAT": _upscaler("HAT", **_SHUFFLED, squeeze_factor=6),
    "DAT": _upscaler("DAT", img_size=8, embed_dim=64, depth=[2], num_heads=[2]),
    "ATD": _upscaler("ATD", **_SHUFFLED),
    "OmniSR": _upscaler("OmniSR", num_feat=16),
    "RealPLKSR": _upscaler("PLKSR", "RealPLKSR", dim=16, n_blocks=1),
    "Real-CUGAN": _upscaler("RealCUGAN", "UpCunet2x"),
    "RCAN": _upscaler("RCAN", n_resgroups=1, n_resblocks=1, n_feats=16),
    "MoSR": _upscaler("MoSR", n_block=1, dim=16),
    "NAFNet": _upscaler("NAFNet", width=8, enc_blk_nums=[1], dec_blk_nums=[1]),
}
