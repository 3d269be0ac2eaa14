"""What 2,000 prompts of changing sizes, models and LoRAs leave behind, on a small Krea2."""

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
NEW_MODEL_EVERY, NEW_LORA_EVERY = 100, 20
FORMATS = ("int8", "fp8", "bf16", "w4a8")  # each row is then taken with the same one loaded
SIZES = {"features": 256, "heads": 2, "kvheads": 1, "layers": 2, "txtdim": 40}


def measure() -> list[dict[str, Any]]:
    import_comfyui()
    install()
    from ..testbed import models
    from ..testbed.sampling import Job, sample

    draw, rows = random.Random(0), []
    for before in progress("Sampling", range(PROMPTS)):
        if before % NEW_MODEL_EVERY == 0:
            plain = models.diffusion_model("krea2", FORMATS[before // NEW_MODEL_EVERY % len(FORMATS)], **SIZES)
        if before % NEW_LORA_EVERY == 0:
            model = models.with_lora(plain, "blocks.0.attn.wo", seed=before)
        job = Job(16 * draw.randint(4, 64), 16 * draw.randint(4, 64), batch=draw.randint(1, 2), steps=1)
        prompt = models.conditioning(model, draw.randint(1, 1000))
        sample(model, job, prompt, prompt)
        if (done := before + 1) % EVERY == 0:
            gc.collect()
            gpu, ram = torch.cuda.memory_allocated() / 2**20, psutil.Process().memory_info().rss / 2**20
            rows.append({"prompts": done, "compiled kernels": compiled_kernels(), "GPU MiB": gpu, "RAM MiB": ram})
    return rows
