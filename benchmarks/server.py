"""Krea2 from full-size files in real servers on a small card, with our nodes off and on.

Each side of each set-up has a server of its own, with no verdicts. Its first image is cold, and its second warm. The
set-ups of one format share Triton's cache, so the first of them compiles. The files take 39 GB in the temporary folder.
"""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from ..display import BadInput, progress
from ..testbed.comfyui import NO_GGUF_PACK, find_gguf_pack
from ..testbed.server import PACK, Server
from .choices import difference
from .server_files import model_file, write_files
from .server_prompt import Image, krea2_graph, make_image
from .small_card import GIB, PeakUse, leaving

STAGES = ("loading", "encoding", "sampling", "decoding")
IDLE_SECONDS = 120
MOST_DIFFERENCE = 0.1  # of the latents. Leaving the LoRA out makes several times that.
NOISE, NOISE_SECONDS = 0.1, 0.25  # of a stage's time: it includes moving weights, which varies
NOISE_GIB = 0.25  # the peak counts the allocator's cache, which grows in steps


class SetUp(NamedTuple):
    loader: str
    gib: float
    format: str
    lora: bool
    idle: bool = False  # whether the first prompt waits for the tests in the background

    def __str__(self) -> str:
        card = "whole card" if self.gib == torch.inf else f"{self.gib:g} GiB"
        return f"{self.loader} loader, {card}, {self.format}{', LoRA' * self.lora}{', idle first' * self.idle}"


SET_UPS = (
    *(
        SetUp(loader, 12, format, lora)
        for lora, loader, format in product((True, False), ("older", "dynamic"), ("fp8", "int8", "Q4_K"))
    ),
    SetUp("older", 8, "fp8", True),
    SetUp("dynamic", torch.inf, "int8", True, idle=True),  # the background leaves a card alone that is mostly taken
)


class Run(NamedTuple):
    image: Image
    peak_gib: float
    compiles: bool = False  # whether its server began with no binaries


def _cache(server_folder: Path, set_up: SetUp) -> Path:
    return server_folder.with_name(f"triton-{set_up.format}-{set_up.idle}")


def start_server(folder: Path, models: Path, set_up: SetUp, packs: dict[str, Path]) -> Server:
    folder.mkdir()
    (folder / "models").symlink_to(models, target_is_directory=True)
    flag = "--disable-dynamic-vram" if set_up.loader == "older" else "--enable-dynamic-vram"
    return Server(folder, flag, packs=packs, env={"TRITON_CACHE_DIR": str(_cache(folder, set_up))})


def _suspend_once_up(server: Server) -> None:
    server.request("/queue")
    psutil.Process(server.process.pid).suspend()


def two_images(server: Server, set_up: SetUp, enabled: bool, context_gib: float) -> list[Run]:
    """For a server that was suspended as it came up, and has taken `context_gib` so far."""
    runs, compiles = [], not _cache(server.folder, set_up).exists()
    with leaving(set_up.gib - context_gib), server:
        use = PeakUse()
        psutil.Process(server.process.pid).resume()
        deadline = time.monotonic() + IDLE_SECONDS * (set_up.idle and enabled)
        server.wait(lambda: time.monotonic() > deadline or "the tests have finished\n" in server.log)
        for seed in (1, 2):
            with use.watching():
                try:
                    image = make_image(server, krea2_graph(model_file(set_up.format), set_up.lora, enabled, seed))
                except Exception as error:  # the server has died or hangs, and the other rows are still of use
                    image = Image({}, None, f"{type(error).__name__}, after: {server.log[-200:]!r}")
            runs.append(Run(image, use.gib + context_gib, compiles))
    return runs


def started(
    folder: Path, models: Path, jobs: Sequence[tuple[SetUp, bool]], packs: dict[str, Path]
) -> Iterator[tuple[Server, float]]:
    """A suspended server for each job, and the GiB that it holds. As many start together as there is room for."""
    spare = (torch.cuda.mem_get_info()[0] / GIB - 16, (psutil.virtual_memory().available / GIB - 48) / 2)
    together = max(1, int(min(*spare, 1.25 * (os.cpu_count() or 1))))
    for first in range(0, len(jobs), together):
        with ExitStack() as running, ThreadPoolExecutor(together) as threads:
            free = torch.cuda.mem_get_info()[0]
            servers = [
                running.enter_context(start_server(folder / f"server-{at}", models, set_up, packs))
                for at, (set_up, _) in enumerate(jobs[first : first + together], first)
            ]
            list(threads.map(_suspend_once_up, servers))
            context_gib = (free - torch.cuda.mem_get_info()[0]) / len(servers) / GIB
            yield from ((server, context_gib) for server in servers)


def _faults(stock: Run, ours: Run, warm: bool) -> Iterator[str]:
    off, on = stock.image, ours.image
    if off.error or off.latent is None:
        if not re.search("OutOfMemory|ERROR lora", off.error or ""):
            yield "nothing to compare with"
        return
    if on.error or on.latent is None:
        yield on.error or "no image"
        return
    if not difference(on.latent, off.latent) <= MOST_DIFFERENCE:
        yield "another latent"
    if ours.peak_gib > stock.peak_gib + NOISE_GIB:
        yield "more memory"
    for stage in STAGES if warm else ():
        if on.seconds.get(stage, 0) > off.seconds.get(stage, 0) * (1 + NOISE) + NOISE_SECONDS:
            yield f"slower {stage}"


def rows_of(set_up: SetUp, off: list[Run], on: list[Run]) -> Iterator[dict[str, Any]]:
    def total(run: Run) -> float:
        return sum(run.image.seconds.values())

    for at, start in enumerate(("cold", "warm")):
        for nodes, run in (("off", off[at]), ("on", on[at])):
            row: dict[str, Any] = {"set-up": str(set_up), "image": start, "nodes": nodes}
            row |= {f"{stage} s": run.image.seconds.get(stage) for stage in STAGES}
            row |= {"total s": total(run), "peak GiB": run.peak_gib, "error": run.image.error}
            if nodes == "on":
                if run.image.latent is not None and (stock := off[at].image.latent) is not None:
                    row["difference"] = difference(run.image.latent, stock)
                if start == "cold":  # beyond what stock's own first image takes longer
                    row["binaries"] = "none" if run.compiles else "cached"
                    row["extra s"] = total(on[0]) - total(on[1]) - (total(off[0]) - total(off[1]))
                row["faults"] = ", ".join(_faults(off[at], run, start == "warm")) or None
            yield row


def measure(only: str = "") -> list[dict[str, Any]]:
    """`only` is a pattern for the set-ups' names. Those with a GGUF file need ComfyUI-GGUF."""
    if not (set_ups := [set_up for set_up in SET_UPS if re.search(only, str(set_up))]):
        raise BadInput(f"no set-up matches {only!r}. There are: {'; '.join(map(str, SET_UPS))}")
    packs = {"amd-kernels": PACK}
    if gguf_pack := find_gguf_pack():
        packs["ComfyUI-GGUF"] = gguf_pack
    elif not (set_ups := [set_up for set_up in set_ups if not set_up.format.isupper()]):
        raise BadInput(NO_GGUF_PACK)
    jobs = list(product(set_ups, (True, False)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        models = Path(name, "models")
        write_files(models, list({set_up.format for set_up in set_ups}))
        servers = started(Path(name), models, jobs, packs)
        runs = {
            job: two_images(server, job[0], job[1], context_gib)
            for (server, context_gib), job in zip(servers, progress("Servers", jobs), strict=True)
        }
    return [row for set_up in set_ups for row in rows_of(set_up, runs[set_up, False], runs[set_up, True])]
