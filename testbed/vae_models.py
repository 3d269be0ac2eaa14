"""VAEs and a UNet with random weights, full size unless told otherwise. Call `import_comfyui` first."""

from typing import Any

import comfy.sd
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan.vae import WanVAE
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
    drawn = random_weights(build, "bf16", (), device)
    return {name: w - w.mean() + 1 if name.endswith("weight") and w.ndim == 1 else w for name, w in drawn.items()}


def network(build: Any, device: Any) -> nn.Module:
    model: nn.Module = build().eval().to(device)
    model.load_state_dict(weights(build, device))
    return model


def vae_weights(name: str, device: Any = "cpu", width: int = 0) -> Weights:
    """Of "krea2", which is Wan 2.1's, "flux" or "sdxl"."""

    def build() -> nn.Module:
        if name == "krea2":
            return WanVAE(dim=width or 96, z_dim=16, temperal_downsample=[False, True, True])
        latents = 16 if name == "flux" else 4
        config = KL | {"z_channels": latents}
        return AutoencoderKL(ddconfig=config, decoder_ddconfig=config | {"ch": width or 128}, embed_dim=latents)

    return {key: w for key, w in weights(build, device).items() if name != "flux" or "quant_conv" not in key}


def vae(name: str, device: torch.device, dtype: torch.dtype = torch.bfloat16, width: int = 0) -> Any:
    """Its results stay on the device."""
    made = comfy.sd.VAE(vae_weights(name, device, width), device, dtype=dtype)
    made.output_device = device
    return made


def unet(device: torch.device, dtype: torch.dtype = torch.float16, **sizes: Any) -> nn.Module:
    def build() -> nn.Module:
        return UNetModel(**SDXL | sizes, dtype=dtype)

    with torch.device("meta"):
        model = build()
    model.load_state_dict({name: w.to(dtype) for name, w in weights(build, device).items()}, assign=True)
    return model.eval()
