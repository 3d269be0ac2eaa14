"""What 2,000 prompts of changing sizes leave behind, on a small int8 Krea2."""

import gc
import random
from typing import Any

import psutil
import torch

from .. import install
from ..display import progress
from ..testbed.binaries import compiled_kernels
from ..testbed.comfyui import import_comfyui

PROMPTS, EVERY = 2000, 400


def measure() -> list[dict[str, Any]]:
    import_comfyui()
    install()
    from ..testbed import models
    from ..testbed.sampling import Job, sample

    model = models.diffusion_model("krea2", "int8", features=256, heads=2, kvheads=1, layers=2, txtdim=40)
    draw, rows = random.Random(0), []
    for done in progress("Sampling", range(1, PROMPTS + 1)):
        job = Job(16 * draw.randint(4, 64), 16 * draw.randint(4, 64), batch=draw.randint(1, 2), steps=1)
        prompt = models.conditioning(model, draw.randint(1, 1000))
        sample(model, job, prompt, prompt)
        if done % EVERY == 0:
            gc.collect()
            gpu, ram = torch.cuda.memory_allocated() / 2**20, psutil.Process().memory_info().rss / 2**20
            rows.append({"prompts": done, "compiled kernels": compiled_kernels(), "GPU MiB": gpu, "RAM MiB": ram})
    return rows
