"""The node for an upscale model."""

from typing import Any

from comfy_api.latest import io

from ..patches.recognise import describe_upscaler
from ..patches.runs import bind_copy
from .controls import controls
from .status import bound_output, schema


class AMDKernelsUpscaleModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="AMDKernelsUpscaleModel",
            display_name="AMD Kernels (Upscale Model)",
            description="Chooses the kernels that this upscale model runs with. Without the node, it runs on auto.",
            inputs=[io.UpscaleModel.Input("upscale_model", tooltip="From Load Upscale Model."), *controls("conv")],
            outputs=[
                io.UpscaleModel.Output(tooltip="The same model with this setting. Other branches keep their own.")
            ],
        )

    @classmethod
    def execute(cls, upscale_model: Any, **values: Any) -> io.NodeOutput:
        return bound_output(cls, bind_copy, upscale_model, describe_upscaler, values)
