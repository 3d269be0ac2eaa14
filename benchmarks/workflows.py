"""The official templates' models, sizes and steps in a real server, stage by stage, with our nodes on and off.

The weights are random. Krea2's come from files, as in `server`. The others are made on the GPU and stay there.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..display import BadInput, progress
from ..testbed.comfyui import find_gguf_pack
from ..testbed.server import PACK, Graph, Server
from .choices import difference
from .server_files import UPSCALER, model_file, write_files
from .server_prompt import Image, krea2_graph, make_image, sample_and_decode

STAGES = ("encoding", "sampling", "decoding", "upscaling")
TOKENS = 256
AS_ON_AMD = "cudnn off"
# Whether cuDNN convolves and attends. On AMD only the first is run: MIOpen would start its search.
SET_UPS = {AS_ON_AMD: False, "cuDNN": True}


class Template(NamedTuple):
    model: str
    format: str
    sizes: Mapping[str, int]
    encoder: tuple[str, str]  # its name and its format
    vae: str
    latent: tuple[int, ...]
    steps: int
    scale: float = 1  # the template's sampling takes this many times as long
    encoder_sizes: Mapping[str, int] = {}

    def graph(self, enabled: bool, seed: int) -> Graph:
        graph, setting, name = Graph(), {"enabled": enabled, "kernel": "auto"}, self.model
        loaded = graph.add("RandomModel", name=name, format=self.format, sizes=json.dumps(self.sizes))
        kind, format = self.encoder
        encoder = graph.add("RandomEncoder", name=kind, format=format, sizes=json.dumps(self.encoder_sizes))
        text = graph.add(
            "RandomPrompt", encoder=encoder, model=loaded, name=name, tokens=TOKENS, seed=seed, enabled=enabled
        )
        sample_and_decode(
            graph, graph.add("AMDKernelsModel", model=loaded, **setting), text,
            graph.add("EmptyLatentOf", model=loaded, name=name, shape=json.dumps(self.latent)),
            graph.add("AMDKernelsVAE", vae=graph.add("RandomVAE", name=self.vae), **setting),
            seed, self.steps, "WithoutAudio",
        )  # fmt: skip
        return graph


# Where a template has a turbo LoRA, these are its steps with that. LTX's first 8 are at a quarter of the size.
TEMPLATES = {
    "Z-Image": Template("z-image", "bf16", {"n_layers": 30}, ("qwen3-4b", "bf16"), "flux", (128, 128), 8),
    "Qwen-Image": Template(
        "qwen-image", "fp8", {"num_layers": 60}, ("qwen2.5-vl-7b", "fp8"), "krea2", (1, 166, 166), 8
    ),
    "Flux.1": Template("flux", "bf16", {}, ("t5-xxl", "bf16"), "flux", (128, 128), 20),
    "Wan 2.2": Template("wan", "fp8", {"num_layers": 40}, ("umt5-xxl", "fp8"), "krea2", (21, 80, 80), 1, scale=4),
    "LTX 2": Template("ltx", "fp8", {"num_layers": 48}, ("gemma3-12b", "nvfp4"), "ltx", (16, 22, 40), 1, scale=5),
    "MiniMax H3": Template(
        "minimax-h3", "int8", {"num_layers": 50}, ("qwen3-vl-32b", "nvfp4"), "minimax-h3", (17, 48, 84), 1, scale=6
    ),
}
KREA2 = {"Krea2 int8": "int8", "Krea2 fp8": "fp8", "Krea2 Q4_K, LoRA": "Q4_K"}


def upscale_graph(enabled: bool, seed: int, pixels: int = 1024) -> Graph:
    """On NVIDIA, `auto` would choose cuDNN's TF32, which the self-test times and this server has off."""
    graph, kernel = Graph(), "auto" if torch.version.hip else "triton"
    model = graph.add("UpscaleModelLoader", model_name=UPSCALER)
    model = graph.add("AMDKernelsUpscaleModel", upscale_model=model, enabled=enabled, kernel=kernel)
    picture = graph.add("EmptyImage", width=pixels, height=pixels, batch_size=1, color=seed)
    graph.add("PreviewAny", source=graph.add("ImageUpscaleWithModel", upscale_model=model, image=picture))
    return graph


Workflow = Callable[[bool, int], Graph]  # takes `enabled` and a seed


def _warm(server: Server, workflow: Workflow, enabled: bool, set_up: str) -> Image:
    server.request("/workflows/set_up", {"cudnn": SET_UPS[set_up]})
    make_image(server, workflow(enabled, 1))
    return make_image(server, workflow(enabled, 2))


def _free(server: Server) -> None:
    """ComfyUI may first run a prompt that comes right after the request, so this gives it one to spare."""
    server.request("/free", {"unload_models": True, "free_memory": True})
    graph = Graph()
    graph.add("PreviewImage", images=graph.add("EmptyImage", width=8, height=8, batch_size=1, color=0))
    make_image(server, graph)


def rows_of(server: Server, name: str, workflow: Workflow, scale: float = 1) -> Iterator[dict[str, Any]]:
    """The pack runs with cudnn off, as on AMD. The fastest stock set-up is chosen for each stage apart."""
    logged = len(server.log)
    ours = _warm(server, workflow, True, AS_ON_AMD)
    set_ups = SET_UPS if torch.cuda.is_available() and not torch.version.hip else [AS_ON_AMD]
    stock = {set_up: _warm(server, workflow, False, set_up) for set_up in set_ups}
    _free(server)
    if ours.error or stock[AS_ON_AMD].error:
        yield {"workflow": name, "faults": ours.error or f"stock: {stock[AS_ON_AMD].error}"}
        return

    def row(stage: str, seconds: float, as_on_amd: float, fastest: float) -> dict[str, Any]:
        times = {"s": seconds, f"{AS_ON_AMD} s": as_on_amd, "fastest s": fastest}
        ratios = {f"over {AS_ON_AMD}": as_on_amd / seconds, "over fastest": fastest / seconds}
        return {"workflow": name, "stage": stage} | times | ratios

    stages = []
    for stage in (stage for stage in STAGES if stage in ours.seconds):
        factor = scale if stage == "sampling" else 1
        fastest = min(image.seconds[stage] for image in stock.values() if not image.error)
        stages.append([factor * each for each in (ours.seconds[stage], stock[AS_ON_AMD].seconds[stage], fastest)])
        yield row(stage if factor == 1 else f"{stage}, scaled by {factor:g}", *stages[-1])
    whole = row("whole", *map(sum, zip(*stages, strict=True)))
    if ours.latent is not None and (expected := stock[AS_ON_AMD].latent) is not None:
        whole["difference"] = difference(ours.latent, expected)
    yield whole | {"faults": "; ".join(re.findall(r"\w+ is not fused: .*", server.log[logged:])) or None}


def start_server(folder: Path) -> Server:
    packs = {"amd-kernels": PACK, "workflow_nodes.py": Path(__file__).with_name("workflow_nodes.py")}
    if gguf_pack := find_gguf_pack():
        packs["ComfyUI-GGUF"] = gguf_pack
    # Models that are built in place have no file for dynamic VRAM to read. Only the latest prompt may be cached.
    return Server(folder, "--disable-dynamic-vram", "--cache-classic", packs=packs)


def measure(only: str = "") -> list[dict[str, Any]]:
    """`only` is a pattern for the workflows' names. The one with a GGUF file needs ComfyUI-GGUF."""
    formats = {name: format for name, format in KREA2.items() if not format.isupper() or find_gguf_pack()}
    workflows: dict[str, Workflow] = {
        **{name: partial(krea2_graph, model_file(format), "LoRA" in name) for name, format in formats.items()},
        **{name: template.graph for name, template in TEMPLATES.items()},
        "ESRGAN x4": upscale_graph,
    }
    if not (names := [name for name in workflows if re.search(only, name)]):
        raise BadInput(f"no workflow matches {only!r}. There are: {'; '.join(workflows)}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_files(Path(folder, "models"), [formats[name] for name in names if name in formats])
        with start_server(Path(folder)) as server:
            return [
                row
                for name in progress("Workflows", names)
                for row in rows_of(server, name, workflows[name], TEMPLATES[name].scale if name in TEMPLATES else 1)
            ]
