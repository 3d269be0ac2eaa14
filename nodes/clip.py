"""The node for a text encoder."""

from typing import Any

from comfy_api.latest import io

from ..patches.recognise import describe_clip
from ..patches.runs import bind_clip
from .controls import controls
from .status import bound_output, schema


class AMDKernelsCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="AMDKernelsCLIP",
            display_name="AMD Kernels (CLIP)",
            description="Chooses the kernels that this text encoder encodes and generates text with. "
            "Without the node, it runs on auto.",
            inputs=[
                io.Clip.Input("clip", tooltip="The text encoder, before or after its LoRAs."),
                *controls("rope", "linear", "quantize", "fusion", "attention"),
                io.Combo.Input(
                    "precision",
                    options=["fp32", "16-bit"],
                    default="fp32",
                    optional=True,
                    advanced=True,
                    tooltip="fp32: as exact as stock ComfyUI. 16-bit: each linear rounds its input to 16 bits, "
                    "which halves its work and changes the conditioning slightly.",
                ),
            ],
            outputs=[io.Clip.Output(tooltip="The same text encoder with this setting. Other branches keep their own.")],
        )

    @classmethod
    def execute(cls, clip: Any, **values: Any) -> io.NodeOutput:
        return bound_output(cls, bind_clip, clip, describe_clip, values)
