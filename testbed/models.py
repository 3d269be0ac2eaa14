"""Krea2, Flux.1 and Qwen3-VL-4B with random weights, loaded by ComfyUI's own loaders. Call `import_comfyui` first."""

import gc
import json
from collections.abc import Callable
from itertools import cycle
from typing import Any, NamedTuple

import comfy.ldm.flux.model
import comfy.ldm.krea2.model
import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.text_encoders.qwen3vl
import comfy_kitchen
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from torch import Tensor, nn

Weights = dict[str, Tensor]


class Format(NamedTuple):
    config: dict[str, Any]  # as a checkpoint states it for a layer
    options: dict[str, Any]  # of the quantizer


def _emulated(name: str) -> Format:
    """As on RDNA3, on any GPU."""
    return Format({"format": name, "full_precision_matrix_mult": True}, {"scale": "recalculate"})


# Besides these, "bf16", and "fp8_unscaled" for a plain cast.
FORMATS = {
    "fp8": _emulated("float8_e4m3fn"),
    "fp8_e5m2": _emulated("float8_e5m2"),
    "fp8_native": Format({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "nvfp4": _emulated("nvfp4"),
    "mxfp8": _emulated("mxfp8"),
    "int8": Format({"format": "int8_tensorwise", "convrot": True}, {"per_channel": True, "convrot": True}),
    "int8_unrotated": Format({"format": "int8_tensorwise"}, {}),
    "w4a4": Format({"format": "convrot_w4a4"}, {}),
    "w4a8": Format({"format": "asym_w4a8_int8"}, {}),
}

FLUX = {
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "mlp_ratio": 4.0,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "patch_size": 2,
    "qkv_bias": True,
    "guidance_embed": True,
    "txt_ids_dims": [],
}

_GAINS = ("norm.weight", "_norm.scale", "gamma")


def quantized(weight: Tensor, format: str, layer: str) -> Weights:
    """A checkpoint's entries for one layer's weight."""
    if format == "fp8_unscaled":
        return {f"{layer}.weight": weight.to(torch.float8_e4m3fn)}
    config, options = FORMATS[format]
    with comfy_kitchen.use_backend("eager"):
        stored = QuantizedTensor.from_float(weight, QUANT_ALGOS[config["format"]]["comfy_tensor_layout"], **options)
    marker = torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8, device="cpu")
    return stored.state_dict(f"{layer}.weight") | {f"{layer}.comfy_quant": marker}


def random_weights(
    build: Callable[[], nn.Module],
    format: str | tuple[str, ...],
    quantize: tuple[str, ...],
    device: Any = "cpu",
    gains: tuple[str, ...] = _GAINS,
) -> Weights:
    """A checkpoint for the module, in bf16 but for the matrices whose names start with one of `quantize`.

    Several formats take turns. Vectors whose names end with one of `gains` are near 1.
    """
    formats = cycle([format] if isinstance(format, str) else format)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in build().state_dict().items()}
    generator = torch.Generator(device).manual_seed(0)
    weights: Weights = {}
    large: dict[torch.Size, Tensor] = {}  # the loader copies these, so one of each shape halves the memory needed

    for name, shape in shapes.items():
        packed = format != "bf16" and len(shape) == 2 and name.startswith(quantize) and name.endswith(".weight")
        packed &= not name.endswith("_bias.weight") and shape[-1:] > (8,)  # T5's positions; H3's pruned modulation
        if not packed and shape in large:
            weights[name] = large[shape]
            continue
        tensor = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        if name.endswith(gains) and shape[1:].numel() == 1:
            tensor.mul_(0.1).add_(1)
        else:
            tensor.mul_(shape[1:].numel() ** -0.5 if len(shape) > 1 else 0.1)
        weights |= quantized(tensor, next(formats), name.removesuffix(".weight")) if packed else {name: tensor}
        if format == "bf16" and shape.numel() > 2**22:
            large[shape] = tensor
    return weights


def krea2_weights(format: str, device: Any = "cpu", **sizes: int) -> Weights:
    def build() -> nn.Module:
        return comfy.ldm.krea2.model.SingleStreamDiT(operations=comfy.ops.disable_weight_init, **sizes)

    return random_weights(build, format, ("blocks.",), device)


def flux_weights(format: str, device: Any = "cpu", **sizes: Any) -> Weights:
    def build() -> nn.Module:
        return comfy.ldm.flux.model.Flux(operations=comfy.ops.disable_weight_init, **FLUX | sizes)

    return random_weights(build, format, ("double_blocks.", "single_blocks."), device)


def qwen_weights(format: str, device: Any = "cpu", embedding: bool = False, **sizes: int) -> Weights:
    """`embedding` quantizes the token table too, which is also the output layer."""

    def build() -> nn.Module:
        model = type("Qwen", (comfy.text_encoders.qwen3vl.Qwen3VL,), {"model_type": "qwen3vl_4b"})
        return model(sizes, None, None, comfy.ops.disable_weight_init)

    weights = random_weights(build, format, ("model.layers.", *["model.embed_tokens."] * embedding), device)
    return {f"model.{name}" if name.startswith("visual.") else name: tensor for name, tensor in weights.items()}


def resident() -> dict[str, Any]:
    return dict.fromkeys(("load_device", "offload_device"), comfy.model_management.get_torch_device())


@torch.inference_mode()  # as in the server: quantized weights made outside it fail to move inside it
def diffusion_model(name: str, format: str, **sizes: Any) -> Any:
    """A MODEL, "krea2" or "flux", that is built on the GPU and stays there. Full size unless told otherwise."""
    device = comfy.model_management.get_torch_device()
    weights = {"krea2": krea2_weights, "flux": flux_weights}[name](format, device, **sizes)  # type: ignore[operator]
    with torch.device(device):
        return comfy.sd.load_diffusion_model_state_dict(weights, resident())


@torch.inference_mode()
def text_encoder(format: str) -> Any:
    """Krea2's CLIP at full size, built on the GPU."""
    options = resident()
    options["initial_device"] = options["load_device"]
    weights = qwen_weights(format, options["load_device"])
    return comfy.sd.load_text_encoder_state_dicts([weights], None, comfy.sd.CLIPType.KREA2, options)


def conditioning(model: Any, tokens: int = 256, seed: int = 0) -> list[Any]:
    """Random, for a Krea2 or a Flux MODEL."""
    config, generator = model.model.model_config.unet_config, torch.Generator().manual_seed(seed)
    width = config.get("context_in_dim") or config["txtlayers"] * config["txtdim"]
    pooled = torch.randn(1, config.get("vec_in_dim") or 1, generator=generator)
    return [[torch.randn(1, tokens, width, generator=generator), {"pooled_output": pooled}]]


@torch.inference_mode()
def with_lora(model: Any, layer: str, seed: int = 1) -> Any:
    """Strong enough to show."""
    target, generator = model.model.diffusion_model.get_submodule(layer), torch.Generator().manual_seed(seed)
    shapes = {"up": (target.out_features, 4), "down": (4, target.in_features)}
    lora = {
        f"diffusion_model.{layer}.lora_{side}.weight": torch.randn(shape, generator=generator) * shape[1] ** -0.5
        for side, shape in shapes.items()
    }
    return comfy.sd.load_lora_for_models(model, None, lora, 4.0, 0.0)[0]


def free() -> None:
    """Gives back the memory of models that nothing refers to any more."""
    comfy.model_management.current_loaded_models.clear()
    gc.collect()
    comfy.model_management.soft_empty_cache()
