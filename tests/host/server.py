"""A real ComfyUI server on loopback, and graphs for it."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import torch
from safetensors.torch import save_file

from comfyui_amd_kernels.testbed.comfyui import find_comfyui

HERE = Path(__file__).resolve().parent
PACK = HERE.parents[1]
PATIENCE = 300  # seconds

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """`with Server(folder) as server:` starts `main.py` with the testing nodes and, unless `packs` is empty, ours."""

    def __init__(self, folder, *flags, packs=("ComfyUI-AMD-Kernels",), env=None, python=sys.executable):
        self.folder = Path(folder)
        for name in ("custom_nodes", "output"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for name, target in {"testing_nodes": HERE / "testing_nodes", **dict.fromkeys(packs, PACK)}.items():
            if not (link := self.folder / "custom_nodes" / name).exists():
                link.symlink_to(target, target_is_directory=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [python, find_comfyui() / "main.py", "--listen", "127.0.0.1", "--port", str(port)]
        command += ["--base-directory", self.folder, "--database-url", "sqlite:///:memory:", "--disable-api-nodes"]
        command += [*flags, *([] if torch.cuda.is_available() else ["--cpu"])]
        with open(self.folder / "server.log", "w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, cwd=self.folder, env=os.environ | (env or {})
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        text = (self.folder / "server.log").read_text(errors="replace")
        return re.sub(r"(?m)^Extension modules: .*", "", text)  # after a crash, this would crowd out the traceback

    def _wait(self, attempt):
        deadline = time.monotonic() + PATIENCE
        while not (result := attempt()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-4000:]
            time.sleep(0.05)
        return result

    def request(self, route, body=None):
        """The JSON answer to a GET, or with a body a POST. Waits for the server to be up."""

        def attempt():
            data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
            try:
                with _direct.open(self.url + route, data, timeout=PATIENCE) as answer:
                    return [json.loads(answer.read() or "null")]
            except urllib.error.HTTPError as error:
                raise AssertionError(f"{route}: {error.code} {error.read().decode()}") from None
            except urllib.error.URLError:
                return None

        return self._wait(attempt)[0]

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
        history = self._wait(lambda: self.request(f"/history/{prompt}").get(prompt))
        assert history["status"]["status_str"] == "success", self.log[-4000:]
        return history["outputs"]


class Graph:
    """A prompt in ComfyUI's API format. Each method returns a link to its node's first output."""

    def __init__(self):
        self.nodes, self.reports = {}, {}

    def add(self, class_type, **inputs):
        node = str(len(self.nodes))
        self.nodes[node] = {"class_type": class_type, "inputs": inputs}
        return [node, 0]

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
