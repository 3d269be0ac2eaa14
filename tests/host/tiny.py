"""Tiny checkpoints that the stock loaders accept. Import it after ComfyUI, or through the `tiny` fixture."""

from functools import cache, partial

import comfy.sd
import pytest
import torch
from comfy.quant_ops import QUANT_ALGOS

from comfyui_amd_kernels.testbed import models, sampling, vae_models

from .testing_nodes import accept_tiny_text_encoders

FORMATS = ("bf16", "fp8_unscaled", *models.FORMATS)

KREA2 = {"features": 256, "heads": 2, "kvheads": 1, "layers": 1, "txtdim": 40}
FLUX = {"hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "context_in_dim": 64}
QWEN = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 128}
# Takes real prompts, and fits the tiny Krea2.
KREA2_QWEN = {"hidden_size": 40, "intermediate_size": 32, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}

LORA_LAYERS = {
    "krea2": "blocks.0.attn.wv",
    "flux": "double_blocks.0.img_attn.proj",
    "qwen": "model.layers.0.self_attn.v_proj",
}


def sample(model, steps=1, pixels=32, tokens=2, cfg=1.0, batch=1, cond=None, **options):
    """`cond` adds to both prompts."""
    prompts = [
        [[text, extra | (cond or {})]] for seed in (0, 1) for text, extra in models.conditioning(model, tokens, seed)
    ]
    return sampling.sample(model, sampling.Job(pixels, pixels, batch=batch, cfg=cfg, steps=steps), *prompts, **options)


def require(format):
    if format in models.FORMATS and models.FORMATS[format].config["format"] not in QUANT_ALGOS:
        pytest.skip(f"this ComfyUI does not load {format}")


@cache
def _weights(name, format, **options):
    require(format)
    if name == "vae":
        return vae_models.vae_weights("krea2", width=8)
    if name in ("qwen", "krea2_qwen"):
        accept_tiny_text_encoders()
        return models.qwen_weights(format, **(QWEN if name == "qwen" else KREA2_QWEN) | QWEN_HEADS | options)
    build, sizes = {"krea2": (models.krea2_weights, KREA2), "flux": (models.flux_weights, FLUX)}[name]
    return build(format, **sizes | options)


def weights(name, format="bf16", **options):
    """Of "krea2", "flux", "vae" (Wan 2.1), "qwen" or "krea2_qwen"."""
    return {key: tensor.clone() for key, tensor in _weights(name, format, **options).items()}


def lora(name):
    """For one small layer, since a merge is slow in the interpreter, and strong enough to show."""
    prefix = "text_encoders.qwen3vl_4b.transformer." if "qwen" in name else "diffusion_model."
    layer, random = LORA_LAYERS[name], partial(torch.randn, generator=torch.Generator().manual_seed(1))
    outputs, depth = _weights(name, "bf16")[f"{layer}.weight"].shape
    return {
        f"{prefix}{layer}.lora_up.weight": random(outputs, 4) * 2,
        f"{prefix}{layer}.lora_down.weight": random(4, depth) * depth**-0.5,
    }


@torch.inference_mode()
def model(name="krea2", format="bf16", **options):
    dtype = {"dtype": torch.float8_e4m3fn} if format == "fp8_unscaled" else {}
    return comfy.sd.load_diffusion_model_state_dict(weights(name, format, **options), dtype)


@torch.inference_mode()
def clip(format="bf16", name="qwen", **options):
    state = weights(name, format, **options)
    if format == "fp8_unscaled":  # the loader takes an encoder's dtype from its norms
        state = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in state.items()}
    return comfy.sd.load_text_encoder_state_dicts([state], clip_type=comfy.sd.CLIPType.KREA2)


@torch.inference_mode()
def with_lora(model, name="krea2"):
    return comfy.sd.load_lora_for_models(model, None, lora(name), 1.0, 0.0)[0]
