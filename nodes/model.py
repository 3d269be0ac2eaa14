"""The node for a diffusion model."""

from typing import Any

from comfy_api.latest import io

from ..patches.recognise import describe_model
from ..patches.runs import bind_model
from .controls import controls
from .status import bound_output, schema


class AMDKernelsModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="AMDKernelsModel",
            display_name="AMD Kernels (Model)",
            description="Chooses the kernels that this model samples with. Without the node, a model runs on auto.",
            inputs=[
                io.Model.Input("model", tooltip="The diffusion model, before or after its LoRAs."),
                *controls("rope", "linear", "quantize", "adaln", "conv", "attention", "fusion"),
            ],
            outputs=[io.Model.Output(tooltip="The same model with this setting. Other branches keep their own.")],
        )

    @classmethod
    def execute(cls, model: Any, **values: Any) -> io.NodeOutput:
        return bound_output(cls, bind_model, model, describe_model, values)
