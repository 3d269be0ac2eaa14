"""VAEs, an upscaler and a UNet with random weights, full size unless told otherwise. Call `import_comfyui` first."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import comfy.sd
import torch
from comfy.ldm.audio.autoencoder import AudioOobleckVAE
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan import vae2_2
from comfy.ldm.wan.vae import WanVAE
from spandrel import ModelLoader
from spandrel.architectures.ESRGAN import ESRGAN
from torch import nn

from .models import Weights, random_weights

KL = {
    "double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4],
    "num_res_blocks": 2, "attn_resolutions": [],
}  # fmt: skip
SDXL = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2], "num_head_channels": 64, "num_classes": "sequential", "adm_in_channels": 2816,
    "use_spatial_transformer": True, "use_linear_in_transformer": True, "context_dim": 2048, "legacy": False,
    "transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
}  # fmt: skip


def weights(build: Any, device: Any) -> Weights:
    """Every one-dimensional weight here is a norm's gain, which belongs near 1."""
    drawn = random_weights(build, "bf16", (), device, gains=("gamma", "norm.weight", "running_var"))
    return {name: w - w.mean() + 1 if name.endswith("weight") and w.ndim == 1 else w for name, w in drawn.items()}


def network(build: Any, device: Any) -> nn.Module:
    model: nn.Module = build().eval().to(device)
    model.load_state_dict(weights(build, device))
    return model


def _kl(width: int, latents: int, **config: Any) -> nn.Module:
    config = KL | {"z_channels": latents} | config
    return AutoencoderKL(ddconfig=config, decoder_ddconfig=config | {"ch": width or 128}, embed_dim=latents)


def _hunyuan_15(width: int) -> nn.Module:
    config = {
        "block_out_channels": [(width or 128) * factor for factor in (1, 2, 4, 8, 8)], "in_channels": 3,
        "out_channels": 3, "num_res_blocks": 2, "z_channels": 32, "ffactor_spatial": 16, "ffactor_temporal": 4,
    }  # fmt: skip
    encoder, decoder = (
        {"target": f"comfy.ldm.hunyuan_video.vae_refiner.{part}", "params": config} for part in ("Encoder", "Decoder")
    )
    regularizer = {"target": "comfy.ldm.models.autoencoder.EmptyRegularizer"}
    return AutoencodingEngine(encoder_config=encoder, decoder_config=decoder, regularizer_config=regularizer)


def _ltx(width: int) -> nn.Module:
    config = VideoVAE.get_default_config(None, 2)
    return VideoVAE(config=config | dict.fromkeys(("encoder_base_channels", "decoder_base_channels"), width or 128))


_TIME = {"temperal_downsample": [False, True, True]}
# Each takes its smallest width, or 0 for the real one. ComfyUI's loader reads the width of the first three alone.
NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "krea2": lambda width: WanVAE(dim=width or 96, z_dim=16, **_TIME),  # which is Wan 2.1's
    "flux": lambda width: _kl(width, 16),
    "sdxl": lambda width: _kl(width, 4),
    "flux2": lambda width: _kl(width, 32, batch_norm_latent=True),
    "wan2.2": lambda width: vae2_2.WanVAE(width * 5 // 8 or 160, width or 256, 48, **_TIME),
    "ltx": _ltx,
    "hunyuan": lambda width: _kl(width, 16, ch=width or 128, conv3d=True, time_compress=4),
    "hunyuan1.5": _hunyuan_15,
    "minimax-h3": lambda _: import_module("comfy.ldm.minimax.vae").MiniMaxH3VideoVAE(),
    "minimax-h3-audio": lambda _: import_module("comfy.ldm.minimax.audio_vae").MiniMaxH3AudioVAE(),
    "stable-audio": lambda _: AudioOobleckVAE(),
}


def vae_weights(name: str, device: Any = "cpu", width: int = 0) -> Weights:
    drawn = weights(partial(NETWORKS[name], width), device)
    return {key: w for key, w in drawn.items() if name != "flux" or "quant_conv" not in key}


def vae(name: str, device: torch.device, dtype: torch.dtype | None = torch.bfloat16, width: int = 0) -> Any:
    """Its results stay on the device. With no `dtype`, ComfyUI chooses."""
    made = comfy.sd.VAE(vae_weights(name, device, width), device, dtype=dtype)
    made.output_device = device
    return made


def esrgan(device: torch.device, **sizes: int) -> Any:
    """As the stock loader gives it."""
    return ModelLoader(device).load_from_state_dict(ESRGAN(**sizes).state_dict()).eval()


def unet(device: torch.device, dtype: torch.dtype = torch.float16, **sizes: Any) -> nn.Module:
    def build() -> nn.Module:
        return UNetModel(**SDXL | sizes, dtype=dtype)

    with torch.device("meta"):
        model = build()
    model.load_state_dict({name: w.to(dtype) for name, w in weights(build, device).items()}, assign=True)
    return model.eval()
