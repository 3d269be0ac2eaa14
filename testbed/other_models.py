"""Models that our ops reach with no node, at full width and a few blocks deep. Call `import_comfyui` first."""

from functools import partial
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.sd
import torch
from comfy.ldm.lumina.model import NextDiT
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from comfy.ldm.wan.model import WanModel

from .models import random_weights, resident
from .vae_models import SDXL

_Z_IMAGE = {
    "patch_size": 2, "in_channels": 16, "dim": 3840, "n_layers": 2, "n_heads": 30, "n_kv_heads": 30, "qk_norm": True,
    "cap_feat_dim": 2560, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "ffn_dim_multiplier": 8 / 3,
    "z_image_modulation": True,
}  # fmt: skip

# The network, the layers that a quantized checkpoint packs, and the width of a prompt's tokens.
OTHERS: dict[str, tuple[Any, str, int]] = {
    "wan": (partial(WanModel, dim=5120, ffn_dim=13824, num_heads=40, num_layers=2), "blocks.", 4096),
    "qwen-image": (partial(QwenImageTransformer2DModel, num_layers=3), "transformer_blocks.", 3584),
    "z-image": (partial(NextDiT, **_Z_IMAGE), "layers.", 2560),
    "sdxl": (partial(UNetModel, **SDXL), "", 2048),
}


@torch.inference_mode()
def diffusion_model(name: str, format: str) -> Any:
    build, packed, _ = OTHERS[name]
    device = comfy.model_management.get_torch_device()
    weights = random_weights(partial(build, operations=comfy.ops.disable_weight_init), format, (packed,), device)
    with torch.device(device):
        return comfy.sd.load_diffusion_model_state_dict(weights, resident())


def conditioning(name: str, tokens: int) -> list[Any]:
    return [[torch.randn(1, tokens, OTHERS[name][2]), {"pooled_output": torch.randn(1, 1280)}]]
