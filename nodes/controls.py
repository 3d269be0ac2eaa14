"""The inputs that every node has."""

from collections.abc import Mapping
from typing import Any

from comfy_api.latest import io

from ..dispatch.scope import KERNELS, Setting
from ..dispatch.table import FAMILIES

INHERIT = "same as kernel"

_COVERS = {
    "rope": "rotary position embedding, with or without its norm",
    "linear": "linear layers with quantized weights, unmerged LoRAs or fp32 inputs",
    "quantize": "quantizing and dequantizing, which includes merging a LoRA",
    "adaln": "adaptive layer norms",
    "conv": "convolutions",
    "attention": "attention",
    "fusion": "fused blocks; eager turns fusion off",
}


def controls(*families: str) -> list[io.Input]:
    """`enabled`, `kernel`, and an override for each of these families.

    A saved workflow holds its values by position, so a node's families keep their order and new ones go last.
    """
    return [
        io.Boolean.Input(
            "enabled", default=True, tooltip="Off runs stock ComfyUI, exactly as if the pack were not installed."
        ),
        io.Combo.Input(
            "kernel",
            options=list(KERNELS),
            default="auto",
            tooltip="auto: for each op, the fastest implementation that proved right on this GPU. "
            "triton: the pack's kernels wherever they can run. eager: the original plain PyTorch kernels.",
        ),
        *(
            io.Combo.Input(
                family,
                options=[INHERIT, *KERNELS],
                default=INHERIT,
                optional=True,
                advanced=True,
                tooltip=f"Overrides kernel for {_COVERS[family]}.",
            )
            for family in families
        ),
    ]


def setting_of(values: Mapping[str, Any]) -> Setting:
    """From the values of a node's `controls`."""
    overrides = {family: values[family] for family in FAMILIES if values.get(family, INHERIT) != INHERIT}
    one_pass = values.get("precision") == "16-bit"
    return Setting(bool(values.get("enabled", True)), values.get("kernel", "auto"), overrides, one_pass)
