"""A node pack for the server of `workflows`: models with random weights, and a route that sets stock up.

ComfyUI may load it before our pack, so each function imports what it needs of that.
"""

import json
from contextlib import ExitStack
from typing import Any

import torch
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS: dict[str, type] = {}

_set_up = ExitStack()


def _node(gives: str, **inputs: str) -> Any:
    def register(function: Any) -> None:
        required: dict[str, Any] = {name: (kind, {}) for name, kind in inputs.items()}
        members = {"RETURN_TYPES": (gives,), "FUNCTION": "run", "run": lambda _, **given: (function(**given),)}
        NODE_CLASS_MAPPINGS[function.__name__] = type(
            function.__name__, (), members | {"INPUT_TYPES": staticmethod(lambda: {"required": required})}
        )

    return register


@_node("MODEL", name="STRING", format="STRING", sizes="STRING")
def RandomModel(name: str, format: str, sizes: str) -> Any:
    from comfyui_amd_kernels.testbed import models, other_models

    return (other_models if name in other_models.OTHERS else models).diffusion_model(name, format, **json.loads(sizes))


@_node("ENCODER", name="STRING", format="STRING", sizes="STRING")
def RandomEncoder(name: str, format: str, sizes: str) -> Any:
    from comfyui_amd_kernels.testbed.encoders import text_encoder

    return text_encoder(name, format, **json.loads(sizes))


@_node("VAE", name="STRING")
def RandomVAE(name: str) -> Any:
    import comfy.sd
    from comfy.model_management import get_torch_device

    from comfyui_amd_kernels.testbed.vae_models import vae_weights

    return comfy.sd.VAE(vae_weights(name, get_torch_device()))


@_node("CONDITIONING", encoder="ENCODER", model="MODEL", name="STRING", tokens="INT", seed="INT", enabled="BOOLEAN")
def RandomPrompt(encoder: Any, model: Any, name: str, tokens: int, seed: int, enabled: bool) -> Any:
    """The encoder runs for its time alone. What joins it to the model differs by family, and is left out."""
    from comfyui_amd_kernels.dispatch.scope import Setting
    from comfyui_amd_kernels.patches.runs import Binding, begin_run
    from comfyui_amd_kernels.testbed import models, other_models

    with begin_run(Binding(Setting(enabled))):
        encoder.encode([list(range(1, tokens + 1))])[0].cpu()
    if name in other_models.OTHERS:
        return other_models.conditioning(name, tokens, seed=seed)
    return models.conditioning(model, tokens, seed)


@_node("LATENT", model="MODEL", name="STRING", shape="STRING")
def EmptyLatentOf(model: Any, name: str, shape: str) -> Any:
    from comfyui_amd_kernels.testbed import other_models

    if name in other_models.OTHERS:
        return {"samples": other_models.latent(name, model, *json.loads(shape))}
    return {"samples": torch.zeros(1, 16, *json.loads(shape))}


@_node("LATENT", samples="LATENT")
def WithoutAudio(samples: Any) -> Any:
    latent = samples["samples"]
    return {"samples": latent.unbind()[0] if latent.is_nested else latent}


@PromptServer.instance.routes.post("/workflows/set_up")
async def _switch(request: web.Request) -> web.Response:
    from comfyui_amd_kernels.benchmarks.choices import cudnn, cudnn_attention

    wanted = (await request.json())["cudnn"]
    _set_up.close()
    _set_up.enter_context(cudnn(wanted))
    if wanted:
        _set_up.enter_context(cudnn_attention())
    return web.json_response(None)
