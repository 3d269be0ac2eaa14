"""Text encoders with random weights and no tokenizer. Call `import_comfyui` first."""

import json
import pkgutil
from importlib.resources import files
from typing import Any

import comfy.model_management
import comfy.sd1_clip
import torch

from .models import random_weights

# The network under comfy.text_encoders, and its file of settings if it has one.
ENCODERS = {
    "t5-xxl": ("t5:T5", "t5_config_xxl.json"),
    "umt5-xxl": ("t5:T5", "umt5_config_xxl.json"),
    "qwen3-4b": ("llama:Qwen3_4B", None),
    "qwen2.5-vl-7b": ("llama:Qwen25_7BVLI", None),
    "gemma3-12b": ("llama:Gemma3_12B", None),
    "qwen3-vl-32b": ("minimax:MiniMaxQwen3VL", None),
}
_LINEARS = ("model.layers.", "encoder.block.")


@torch.inference_mode()
def text_encoder(name: str, format: str, **sizes: int) -> Any:
    """It stays on the GPU. Its `encode` takes lists of token numbers."""
    (network, file), device = ENCODERS[name], comfy.model_management.get_torch_device()
    settings = json.loads((files("comfy.text_encoders") / file).read_text()) if file else {}

    def build(device: Any = None, **options: Any) -> Any:
        return comfy.sd1_clip.SDClipModel(
            device, textmodel_json_config=settings | sizes, dtype=torch.bfloat16, special_tokens={"pad": 0},
            model_class=pkgutil.resolve_name(f"comfy.text_encoders.{network}"), model_options=options,
        )  # fmt: skip

    weights = random_weights(lambda: build().transformer, format, _LINEARS, device)
    for key in weights:  # T5 does not scale its scores. Unless its queries are small, any rounding changes its result.
        if key.endswith("SelfAttention.q.weight" if format == "bf16" else "SelfAttention.q.weight_scale"):
            weights[key] = weights[key] / 8
    encoder = build(device, **{} if format == "bf16" else {"quantization_metadata": {"mixed_ops": True}})
    encoder.load_sd(weights)
    return encoder
