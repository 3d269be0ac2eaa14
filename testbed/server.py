"""A real ComfyUI server on loopback, and prompts for it."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from .comfyui import find_comfyui

PACK = Path(__file__).resolve().parents[1]
PATIENCE = 300  # seconds

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    """With the end of its log, or its answer."""


class Server:
    """`with Server(folder, packs=...) as server:` starts `main.py`, with a link in custom_nodes for each pack."""

    def __init__(
        self,
        folder: Path,
        *flags: str,
        packs: Mapping[str, Path],
        env: Mapping[str, str] | None = None,
        python: str = sys.executable,
    ) -> None:
        self.folder = Path(folder)
        for name in ("custom_nodes", "output"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for name, target in packs.items():
            if not (link := self.folder / "custom_nodes" / name).exists():
                link.symlink_to(target, target.is_dir())
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [python, f"{find_comfyui()}/main.py", "--listen", "127.0.0.1", "--port", str(port)]
        command += ["--base-directory", str(folder), "--database-url", "sqlite:///:memory:", "--disable-api-nodes"]
        command += [*flags, *([] if torch.cuda.is_available() else ["--cpu"])]
        with open(self.folder / "server.log", "w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, cwd=self.folder, env={**os.environ, **(env or {})}
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def log(self) -> str:
        text = (self.folder / "server.log").read_text(errors="replace")
        return re.sub(r"(?m)^Extension modules: .*", "", text)  # after a crash, this would crowd out the traceback

    def wait(self, attempt: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (result := attempt()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ServerError(self.log[-4000:])
            time.sleep(0.05)
        return result

    def request(self, route: str, body: Any = None) -> Any:
        """The JSON answer to a GET, or with a body a POST. Waits for the server to be up."""

        def attempt() -> list[Any] | None:
            data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
            try:
                with _direct.open(self.url + route, data, timeout=PATIENCE) as answer:
                    return [json.loads(answer.read() or "null")]
            except urllib.error.HTTPError as error:
                raise ServerError(f"{route}: {error.code} {error.read().decode()}") from None
            except urllib.error.URLError:
                return None

        return self.wait(attempt)[0]

    def history(self, prompt: str) -> dict[str, Any]:
        """Waits for a queued prompt to end."""
        history: dict[str, Any] = self.wait(lambda: self.request(f"/history/{prompt}").get(prompt))
        return history


class Graph:
    """A prompt in ComfyUI's API format."""

    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, Any]] = {}

    def add(self, class_type: str, **inputs: Any) -> list[Any]:
        """Returns a link to the node's first output."""
        node = str(len(self.nodes))
        self.nodes[node] = {"class_type": class_type, "inputs": inputs}
        return [node, 0]
