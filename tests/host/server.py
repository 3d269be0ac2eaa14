"""A real ComfyUI server with the testing nodes, and graphs for it."""

import uuid
from pathlib import Path

import torch
from safetensors.torch import save_file

from comfyui_amd_kernels.testbed import server

HERE = Path(__file__).resolve().parent
PACK = server.PACK


class Server(server.Server):
    """With the testing nodes and, unless `packs` is empty, ours."""

    def __init__(self, folder, *flags, packs=("ComfyUI-AMD-Kernels",), **options):
        links = {"testing_nodes": HERE / "testing_nodes", **dict.fromkeys(packs, PACK)}
        super().__init__(folder, *flags, packs=links, **options)

    def add(self, kind, name, weights):
        """Saves a checkpoint under models/KIND, and returns the name that its loader takes."""
        path = self.folder / "models" / kind / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            save_file({key: tensor.contiguous() for key, tensor in weights.items()}, path)
        return path.name

    def run(self, graph):
        """Runs a `Graph`. Returns what its `report`s saved, by name, and under "outputs" what the nodes showed."""
        outputs = self.outputs(self.request("/prompt", {"prompt": graph.nodes})["prompt_id"])
        reports = {name: torch.load(self.folder / "output" / f"{file}.pt") for name, file in graph.reports.items()}
        return reports | {"outputs": outputs}

    def outputs(self, prompt):
        """Waits for a queued prompt to succeed."""
        history = self.history(prompt)
        assert history["status"]["status_str"] == "success", self.log[-4000:]
        return history["outputs"]


class Graph(server.Graph):
    """Each method returns a link to its node's first output."""

    def __init__(self):
        super().__init__()
        self.reports = {}

    def sample(self, model, name="krea2", steps=1, seed=0):
        """The latent of a 32x32 image from a tiny "krea2" or "flux"."""
        prompt = self.add("RandomConditioning", width={"krea2": 12 * 40, "flux": 64}[name], tokens=2)
        latent = self.add("EmptySD3LatentImage", width=32, height=32, batch_size=1)
        options = {"seed": seed, "steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
        return self.add(
            "KSampler", model=model, positive=prompt, negative=prompt, latent_image=latent, denoise=1.0, **options
        )

    def report(self, name, value):
        self.reports[name] = uuid.uuid4().hex
        self.add("Report", value=value, name=self.reports[name])
