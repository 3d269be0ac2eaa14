"""Running and timing ComfyUI's sampler. Call `import_comfyui` first."""

import statistics
import time
from itertools import pairwise
from typing import Any, NamedTuple

import comfy.sample
import torch

from ..dispatch.scope import Setting
from ..patches.runs import Binding, bind_model

OFF = Setting(enabled=False)


class Job(NamedTuple):
    width: int = 1024
    height: int = 1024
    frames: int = 0  # of the latent, for a video
    batch: int = 1
    cfg: float = 1.0
    tokens: int = 256
    steps: int = 5


class Run(NamedTuple):
    step_ms: float  # the median step after the first, which loads the model and compares fused blocks
    total_ms: float
    latent: torch.Tensor


def through_the_node(model: Any, setting: Setting) -> Any:
    return bind_model(model, Binding(setting))


@torch.inference_mode()
def sample(model: Any, job: Job, positive: Any, negative: Any, latent: Any = None, **options: Any) -> Any:
    """As the templates do, by default from an empty latent of the job's size. Video and audio come back joined."""
    if latent is None:
        channels = model.get_model_object("latent_format").latent_channels
        latent = torch.zeros(job.batch, channels, *[job.frames] * bool(job.frames), job.height // 8, job.width // 8)
    latent = comfy.sample.fix_empty_latent_channels(model, latent)
    noise = comfy.sample.prepare_noise(latent, 0)
    options = {"seed": 0, "disable_pbar": True} | options
    result = comfy.sample.sample(
        model, noise, job.steps, job.cfg, "euler", "simple", positive, negative, latent, **options
    )
    return torch.cat([part.flatten(1) for part in result.unbind()], 1) if result.is_nested else result


def timed_run(model: Any, job: Job, prompt: Any, **options: Any) -> Run:
    """Steps are timed between events. Waiting for the GPU after each would add a pause that sampling does not have."""
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(job.steps)]
    start = time.perf_counter()
    latent = sample(model, job, prompt, prompt, callback=lambda step, *_: ends[step].record(), **options)
    torch.cuda.synchronize()
    total = time.perf_counter() - start
    return Run(statistics.median(earlier.elapsed_time(later) for earlier, later in pairwise(ends)), total * 1e3, latent)
