"""ComfyUI's private names. A method that we wrap needs no probe: its patch is left out if it has gone."""

from functools import cache
from pathlib import Path
from typing import Any

import comfy.ops
from torch import Tensor

from .fit import private
from .source import mentions

APPLY_MODEL = "_apply_model"  # of `BaseModel`, inside every wrapper of a step
INNER_FORWARD = "_forward"  # a quantized linear's GEMM, and a UNet block without its checkpointing
FORWARD_CHUNK = "_forward_chunk"  # of LTX's VAE encoder: the first method whose input is on the GPU
FULL_PRECISION = "_full_precision_mm"  # on a quantized linear that is dequantized for each call
DYNAMIC_HANDLE = "_v"  # on a layer whose weight dynamic VRAM places
DYNAMIC_HANDLES = (DYNAMIC_HANDLE, "_prefetch")
BYPASS_FORWARD = "_bypass_forward"  # what a bypass LoRA sets a layer's `forward` to
INSIDE_OVERRIDE = "_inside_attn_wrapper"  # a keyword of attention functions


def loaded_dtype(weight: Tensor) -> Any:
    """Dynamic VRAM leaves a weight as the file has it, and casts it to this on each transfer."""
    return getattr(weight, "_model_dtype", weight.dtype)


def is_paged_in(layer: Any) -> bool:
    """Whether dynamic VRAM holds its weight in place until the block ends. A loan then moves and merges nothing."""
    state = vars(layer).get("_prefetch")
    return isinstance(state, dict) and bool(state.get("resident"))


def is_streamed(layer: Any) -> bool:
    """While dynamic VRAM lends its weight: whether there was no room for it, so that it lies in a shared buffer."""
    state = vars(layer).get("_prefetch")
    return isinstance(state, dict) and state.get("signature", True) is None and not state.get("resident", True)


def is_combined(layer: Any) -> bool:
    """Whether dynamic VRAM has joined its weight to its neighbours'. The layer then has none of its own to lend."""
    return getattr(vars(layer).get("_combined_linear"), "_v_weight", None) is not None


def convolves_in_kitchen() -> bool:
    """Releases after 0.33 send fp16 convolutions to comfy-kitchen."""
    return hasattr(comfy.ops, "_fp16_linear_wanted")


def _source(name: str) -> Path:
    """Another pack may have replaced the functions themselves."""
    return Path(comfy.ops.__file__).parent / name


@cache
def reorders_weights() -> bool:
    """Whether dynamic VRAM lets comfy-kitchen lay out the weights that stay on the GPU."""
    return mentions(_source("model_prefetch.py"), "optimize_for_gemm")


@private("ComfyUI", "_v, _prefetch and _model_dtype", "layers and blocks run as in stock")
def DYNAMIC_VRAM() -> bool:
    return mentions(_source("ops.py"), *DYNAMIC_HANDLES) and mentions(_source("model_patcher.py"), "_model_dtype")


@private("ComfyUI", "Linear._forward and _full_precision_mm", "quantized linears run as in stock")
def QUANTIZED_LINEARS() -> bool:
    return mentions(_source("ops.py"), INNER_FORWARD, FULL_PRECISION)


@private("ComfyUI", INSIDE_OVERRIDE, "attention outside fused blocks may run as in stock")
def ATTENTION_KEYWORDS() -> bool:
    return mentions(_source("ldm/modules/attention.py"), INSIDE_OVERRIDE)
