"""The nodes."""

from comfy_api.latest import ComfyExtension, io

from .clip import AMDKernelsCLIP
from .model import AMDKernelsModel
from .routes import add_routes
from .upscale import AMDKernelsUpscaleModel
from .vae import AMDKernelsVAE


class Extension(ComfyExtension):
    async def on_load(self) -> None:
        add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [AMDKernelsModel, AMDKernelsCLIP, AMDKernelsVAE, AMDKernelsUpscaleModel]
