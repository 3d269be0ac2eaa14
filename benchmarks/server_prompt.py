"""One image through a server's API, timed by stage."""

import asyncio
import time
from collections import Counter
from typing import Any, NamedTuple

import aiohttp
from safetensors.torch import load_file
from torch import Tensor

from ..testbed.server import PATIENCE, Graph, Server
from .server_files import LORA, TEXT_ENCODER, VAE

STAGES = {  # any other node is "loading"
    "CLIPTextEncode": "encoding", "RandomPrompt": "encoding", "KSampler": "sampling", "VAEDecode": "decoding",
    "ImageUpscaleWithModel": "upscaling",
}  # fmt: skip


class Image(NamedTuple):
    seconds: dict[str, float]  # by stage
    latent: Tensor | None
    error: str | None


def krea2_graph(model_file: str, lora: bool, enabled: bool, seed: int, pixels: int = 1024, steps: int = 8) -> Graph:
    """The example workflow. Each seed has a prompt of its own, so that every stage runs."""
    graph, setting = Graph(), {"enabled": enabled, "kernel": "auto"}
    if model_file.endswith(".gguf"):
        model = graph.add("UnetLoaderGGUF", unet_name=model_file)
    else:
        model = graph.add("UNETLoader", unet_name=model_file, weight_dtype="default")
    if lora:
        model = graph.add("LoraLoaderModelOnly", model=model, lora_name=LORA, strength_model=1.0)
    model = graph.add("AMDKernelsModel", model=model, **setting)
    clip = graph.add("AMDKernelsCLIP", clip=graph.add("CLIPLoader", clip_name=TEXT_ENCODER, type="krea2"), **setting)
    vae = graph.add("AMDKernelsVAE", vae=graph.add("VAELoader", vae_name=VAE), **setting)
    text = graph.add("CLIPTextEncode", clip=clip, text=f"{seed} lighthouses on a basalt cliff, in sea mist. " * 6)
    empty = graph.add("EmptySD3LatentImage", width=pixels, height=pixels, batch_size=1)
    sample_and_decode(graph, model, text, empty, vae, seed, steps)
    return graph


def sample_and_decode(
    graph: Graph, model: Any, text: Any, empty: Any, vae: Any, seed: int, steps: int, between: str | None = None
) -> None:
    """From links. The latent goes through a node of the class `between`, if there is one."""
    latent = graph.add(
        "KSampler", model=model, positive=text, negative=graph.add("ConditioningZeroOut", conditioning=text),
        latent_image=empty, seed=seed, steps=steps, cfg=1.0, sampler_name="euler", scheduler="simple", denoise=1.0,
    )  # fmt: skip
    latent = graph.add(between, samples=latent) if between else latent
    graph.add("SaveLatent", samples=latent, filename_prefix="latent")
    frames = graph.add("VAEDecode", samples=latent, vae=vae)
    graph.add("PreviewImage", images=graph.add("ImageFromBatch", image=frames, batch_index=0, length=1))


async def _follow(server: Server, graph: Graph) -> tuple[str, dict[str, float]]:
    seconds: dict[str, Any] = Counter()
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId=bench") as socket:
        stage, since = "loading", time.perf_counter()
        prompt = server.request("/prompt", {"prompt": graph.nodes, "client_id": "bench"})["prompt_id"]
        while True:
            message = await socket.receive_json(timeout=PATIENCE)
            if message["type"] == "executing" and message["data"].get("prompt_id") == prompt:
                seconds[stage] += time.perf_counter() - since
                if (node := message["data"]["node"]) is None:
                    return prompt, dict(seconds)
                stage, since = STAGES.get(graph.nodes[node]["class_type"], "loading"), time.perf_counter()


def make_image(server: Server, graph: Graph) -> Image:
    server.request("/queue")
    logged = len(server.log)
    prompt, seconds = asyncio.run(_follow(server, graph))
    history = server.history(prompt)
    errors = [data["exception_type"] for kind, data in history["status"]["messages"] if kind == "execution_error"]
    if "ERROR lora" in server.log[logged:]:
        errors.append("ERROR lora")
    saved = [file["filename"] for output in history["outputs"].values() for file in output.get("latents", ())]
    latent = load_file(server.folder / "output" / saved[0])["latent_tensor"].clone() if saved else None
    return Image(seconds, latent, ", ".join(errors) or None)
