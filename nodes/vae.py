"""The node for a VAE."""

from typing import Any

from comfy_api.latest import io

from ..patches.recognise import describe_vae
from ..patches.runs import bind_copy
from .controls import controls
from .status import bound_output, schema


class AMDKernelsVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            node_id="AMDKernelsVAE",
            display_name="AMD Kernels (VAE)",
            description="Chooses the kernels that this VAE encodes and decodes with. "
            "Without the node, it runs on auto.",
            inputs=[io.Vae.Input("vae", tooltip="The VAE, for images or for video."), *controls("conv")],
            outputs=[io.Vae.Output(tooltip="The same VAE with this setting. Other branches keep their own.")],
        )

    @classmethod
    def execute(cls, vae: Any, **values: Any) -> io.NodeOutput:
        return bound_output(cls, bind_copy, vae, describe_vae, values)
