"""Trained weights, whose outliers random ones lack, in ComfyUI's own text encoders."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from .helpers import difference
from .layers import *  # noqa: F403
from .layers import gguf_layer, kernels, stock

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
PROMPT = "A lighthouse on a rocky coast at dusk, seen from a small boat, with gulls above the waves."


@cache
def fetched(name):
    """Its settings, its weights and the prompt's tokens. ComfyUI needs both packages."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    config, weights, tokenizer = (
        hf_hub_download(name, file) for file in ("config.json", "model.safetensors", "tokenizer.json")
    )
    tokens = torch.tensor([Tokenizer.from_file(tokenizer).encode(PROMPT).ids])
    return json.loads(Path(config).read_text()), load_file(weights), tokens


def smol(operations, layers, convert=lambda name, weight: {name: weight}):
    """Its first layers."""
    from comfy.text_encoders.llama import Llama2_, Llama2Config

    settings, weights, tokens = fetched(SMOL)
    config = Llama2Config(**{name: settings[name] for name in vars(Llama2Config()) if name in settings})
    config.num_hidden_layers, config.head_dim = layers, 64
    model, state = Llama2_(config, "cpu", torch.bfloat16, operations), {}
    for name, weight in weights.items():
        name = name.removeprefix("model.")
        if not name.startswith("layers.") or int(name.split(".")[1]) < layers:
            state |= convert(name, weight) if name.endswith("_proj.weight") else {name: weight}
    model.load_state_dict(state)
    return model, tokens


def compare(model, tokens, device, **options):
    def encode(tokens):
        return model.to(device)(tokens.to(device), **options)[0]

    return difference(encode(tokens), stock(encode, tokens))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_t5(comfyui, device, launches, dtype):
    from comfy.text_encoders.t5 import T5 as Encoder

    settings, weights, tokens = fetched(T5)
    settings = settings | {
        "dense_act_fn": "relu",
        "is_gated_act": False,
        "num_layers": 6 if dtype == torch.float16 else 1,
    }
    model = Encoder(settings, dtype, "cpu", comfyui.ops.manual_cast)
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    assert compare(model, tokens, device, attention_mask=None) < 2e-5
    assert kernels(launches).count("gemm_kernel") == 6 * settings["num_layers"]


def test_smol(comfyui, device, launches):
    """From the third layer on, its first token has values of many thousands."""
    assert compare(*smol(comfyui.ops.manual_cast, 4), device, dtype=torch.float32) < 2e-5
    assert kernels(launches).count("gemm_kernel") == 7 * 4


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "nvfp4", "mxfp8", "int8", "int8_unrotated", "w4a8"])
def test_smol_quantized(comfyui, tiny, device, launches, format):
    def convert(name, weight):
        fits = format not in ("int8", "w4a8") or weight.shape[1] % 256 == 0  # ConvRot's groups
        return tiny.models.quantized(weight, format, name.removesuffix(".weight")) if fits else {name: weight}

    tiny.require(format)
    operations = comfyui.ops.mixed_precision_ops({}, torch.bfloat16, full_precision_mm=True)
    assert compare(*smol(operations, 1, convert), device, dtype=torch.float32) < 2e-5
    assert kernels(launches).count("gemm_kernel") == 7 and "decode_kernel" not in kernels(launches)


@pytest.mark.parametrize("type", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_smol_as_gguf(gguf_pack, device, launches, type):
    """These are the types that the `gguf` package can quantize to."""
    import gguf

    def convert(name, weight):
        blocks = gguf.quants.quantize(weight.float().numpy(), gguf.GGMLQuantizationType[type])
        return {name: gguf_layer(gguf_pack, torch.from_numpy(blocks), type, weight.shape).weight}

    assert compare(*smol(gguf_pack.ops.GGMLOps, 1, convert), device, dtype=torch.float32) < 2e-3
    assert kernels(launches).count("gemm_kernel") == 7
