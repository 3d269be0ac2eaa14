"""Tiny models under the official file names. Import it after ComfyUI."""

import json
from pathlib import Path

import comfy.clip_model
import comfy.ops
import comfy.text_encoders.t5
import torch
from host import tiny
from PIL import Image

from comfyui_amd_kernels.testbed.models import random_weights
from comfyui_amd_kernels.testbed.vae_models import vae_weights

from .shrinking_nodes import CLIP_L, T5


def _encoder(model, config, sizes):
    config = json.loads((Path(comfy.ops.__file__).parent / config).read_text()) | sizes
    return random_weights(lambda: model(config, None, None, comfy.ops.disable_weight_init), "bf16", ())


def add_krea2(server):
    server.add("diffusion_models", "krea2_turbo_fp8_scaled", tiny.weights("krea2", "fp8"))
    server.add("diffusion_models", "krea2_turbo_int8_convrot", tiny.weights("krea2", "int8"))
    server.add("text_encoders", "qwen3vl_4b_fp8_scaled", tiny.weights("krea2_qwen"))
    server.add("vae", "qwen_image_vae", tiny.weights("vae"))
    for name in ("krea2_darkbrush", "krea2_style_reference"):
        server.add("loras", name, tiny.lora("krea2"))
    (server.folder / "input").mkdir(exist_ok=True)
    Image.radial_gradient("L").resize((32, 32)).save(server.folder / "input" / "krea2_reference_image.png")


def add_flux(server):
    t5 = _encoder(comfy.text_encoders.t5.T5, "text_encoders/t5_config_xxl.json", T5)
    t5["encoder.block.23.layer.1.DenseReluDense.wi_1.weight"] = torch.zeros(10240, 1)  # what the loader knows it by
    server.add("text_encoders", "t5xxl_fp16", t5)
    server.add("text_encoders", "clip_l", _encoder(comfy.clip_model.CLIPTextModel, "sd1_clip_config.json", CLIP_L))
    server.add("diffusion_models", "flux1-dev", tiny.weights("flux", vec_in_dim=CLIP_L["hidden_size"]))
    server.add("vae", "ae", {key: w for key, w in vae_weights("flux", width=32).items() if key.startswith("decoder.")})
