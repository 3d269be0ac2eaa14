"""More models with random weights, at full width and a few blocks deep. Call `import_comfyui` first."""

import pkgutil
from functools import partial
from typing import Any, NamedTuple

import comfy.model_detection
import comfy.model_management
import comfy.nested_tensor
import comfy.ops
import comfy.sd
import comfy.supported_models
import torch

from ..patches.undo import Patches
from .models import Weights, random_weights, resident
from .vae_models import SDXL


class Other(NamedTuple):
    network: str  # "module:Class", under comfy.ldm
    config: str  # its class in comfy.supported_models
    sizes: dict[str, Any]
    packed: tuple[str, ...]  # the layers that a quantized checkpoint packs
    prompt: int  # the width of its tokens
    audio: tuple[int, ...] = ()  # the shape of 5 s of it, as a latent


_Z_IMAGE = {
    "patch_size": 2, "in_channels": 16, "dim": 3840, "n_layers": 2, "n_heads": 30, "n_kv_heads": 30, "qk_norm": True,
    "cap_feat_dim": 2560, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "ffn_dim_multiplier": 8 / 3,
    "z_image_modulation": True, "pad_tokens_multiple": 32,
}  # fmt: skip
_LTX = {
    "num_layers": 4, "rope_type": "split", "use_middle_indices_grid": True, "apply_gated_attention": True,
    "cross_attention_adaln": True, "caption_proj_before_connector": True, "caption_projection_first_linear": False,
    "connector_num_layers": 0,
}  # fmt: skip
_LIKE_FLUX = {
    "hidden_size": 3072, "mlp_ratio": 4.0, "num_heads": 24, "depth": 2, "depth_single_blocks": 4, "qkv_bias": True,
    "context_in_dim": 4096, "axes_dim": [16, 56, 56], "vec_in_dim": 768,
}  # fmt: skip
_CHROMA = {
    "in_channels": 64, "out_channels": 64, "theta": 10000, "patch_size": 2, "in_dim": 64, "out_dim": 3072,
    "hidden_dim": 5120, "n_layers": 5, "txt_ids_dims": [],
}  # fmt: skip
_HUNYUAN = {
    "in_channels": 16, "out_channels": 16, "theta": 256, "patch_size": [1, 2, 2], "guidance_embed": True, "byt5": False,
    "meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False,
}  # fmt: skip
_WAN = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 2}
_H3 = {"num_layers": 4, "adaln_curve_grid": 64, "time_embed_dim": 8}  # the templates' form, with guessed sizes
_STREAMS = ("double_blocks.", "single_blocks.")

OTHERS = {
    "wan": Other("wan.model:WanModel", "WAN21_T2V", _WAN, ("blocks.",), 4096),
    "wan-5b": Other(
        "wan.model:WanModel", "WAN22_T2V",
        _WAN | {"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "in_dim": 48, "out_dim": 48}, ("blocks.",), 4096,
    ),
    "qwen-image": Other(
        "qwen_image.model:QwenImageTransformer2DModel", "QwenImage", {"num_layers": 3}, ("transformer_blocks.",), 3584
    ),
    "z-image": Other("lumina.model:NextDiT", "ZImage", _Z_IMAGE, ("layers.",), 2560),
    "minimax-h3": Other("minimax.model:MiniMaxH3Model", "MiniMaxH3", _H3, ("blocks.",), 5120, (32, 2, 200)),
    "ltx": Other("lightricks.av_model:LTXAVModel", "LTXAV", _LTX, ("transformer_blocks.",), 6144, (8, 126, 16)),
    "chroma": Other("chroma.model:Chroma", "Chroma", _LIKE_FLUX | _CHROMA, _STREAMS, 4096),
    "hunyuan-video": Other("hunyuan_video.model:HunyuanVideo", "HunyuanVideo", _LIKE_FLUX | _HUNYUAN, _STREAMS, 4096),
    "sdxl": Other("modules.diffusionmodules.openaimodel:UNetModel", "SDXL", SDXL, ("",), 2048),
}  # fmt: skip


def network(name: str, **sizes: Any) -> Any:
    """Uninitialised."""
    build = pkgutil.resolve_name(f"comfy.ldm.{OTHERS[name].network}")
    return build(**{"operations": comfy.ops.disable_weight_init} | OTHERS[name].sizes | sizes)


def weights(name: str, format: str | tuple[str, ...], device: Any = "cpu", **sizes: Any) -> Weights:
    return random_weights(partial(network, name, **sizes), format, OTHERS[name].packed, device, gains=(".weight",))


@torch.inference_mode()
def load(name: str, state: Weights, options: dict[str, Any], **sizes: Any) -> Any:
    """ComfyUI reads only some of a model's sizes from its weights, and takes the released model's for the others."""
    other = OTHERS[name]
    config = getattr(comfy.supported_models, other.config)

    def configured(_: Any, detected: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return config(detected if name == "sdxl" else detected | other.sizes | sizes)

    with Patches() as patches:
        patches.wrap(comfy.model_detection, "model_config_from_unet_config", configured)
        return comfy.sd.load_diffusion_model_state_dict(state, options)


@torch.inference_mode()
def diffusion_model(name: str, format: str, **sizes: Any) -> Any:
    device = comfy.model_management.get_torch_device()
    state = weights(name, format, device, **sizes)
    with torch.device(device):
        return load(name, state, resident(), **sizes)


def conditioning(name: str, tokens: int, width: int = 0, seed: int = 0) -> list[Any]:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    return [[random(1, tokens, width or OTHERS[name].prompt), {"pooled_output": random(1, 1280)}]]


def latent(name: str, model: Any, *shape: int, audio: tuple[int, ...] = ()) -> Any:
    """An empty one for a batch of 1. `shape` is its frames, if it has any, its height and its width."""
    config = model.model.model_config
    channels = 24 if name == "minimax-h3" else config.latent_format.latent_channels  # that counts the audio's
    video = torch.zeros(1, channels, *shape)
    if not OTHERS[name].audio:
        return video
    return comfy.nested_tensor.NestedTensor((video, torch.zeros(1, *audio or OTHERS[name].audio)))
