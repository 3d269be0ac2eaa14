"""Krea2's files and an upscale model with random weights, where the stock loaders look for them."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from ..testbed.comfyui import import_comfyui

LORA_RANK = 32
TEXT_ENCODER, VAE, LORA = "qwen.safetensors", "vae.safetensors", "lora.safetensors"
UPSCALER = "esrgan.safetensors"


def model_file(format: str) -> str:
    """A format in capitals is a GGUF type."""
    return f"krea2_{format}.{'gguf' if format.isupper() else 'safetensors'}"


def _lora(device: torch.device) -> dict[str, torch.Tensor]:
    """On every linear of the blocks, and strong enough to show if it is left out."""
    import comfy.ldm.krea2.model
    import comfy.ops

    with torch.device("meta"):
        network = comfy.ldm.krea2.model.SingleStreamDiT(operations=comfy.ops.disable_weight_init)
    generator, weights = torch.Generator(device).manual_seed(1), {}
    for name, layer in network.blocks.named_modules(prefix="diffusion_model.blocks"):
        if isinstance(layer, torch.nn.Linear):
            shapes = {"down": (LORA_RANK, layer.in_features), "up": (layer.out_features, LORA_RANK)}
            for part, shape in shapes.items():
                drawn = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
                weights[f"{name}.lora_{part}.weight"] = drawn * (0.5 * shape[1] ** -0.5)
    return weights


@torch.inference_mode()
def write_files(models_folder: Path, formats: list[str]) -> None:
    """Leaves alone those that are there."""
    import_comfyui()
    import comfy.model_management

    from ..testbed import models, vae_models

    device = comfy.model_management.get_torch_device()
    files = {Path("upscale_models", UPSCALER): lambda: vae_models.esrgan(device).model.state_dict()}
    if formats:
        files[Path("text_encoders", TEXT_ENCODER)] = lambda: models.qwen_weights("fp8", device)
        files[Path("vae", VAE)] = lambda: vae_models.vae_weights("krea2", device)
        files[Path("loras", LORA)] = lambda: _lora(device)
    for format in formats:
        drawn = "bf16" if format.isupper() else format
        files[Path("diffusion_models", model_file(format))] = partial(models.krea2_weights, drawn, device)
    for name, draw in files.items():
        if not (path := models_folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".gguf":
                from ..testbed.gguf_files import write_gguf

                write_gguf(path, draw(), path.stem.removeprefix("krea2_"), ("blocks.",))
            else:
                save_file({key: tensor.contiguous() for key, tensor in draw().items()}, path)
    models.free()
