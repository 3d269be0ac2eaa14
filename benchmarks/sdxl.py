"""An SDXL step at 1024x1024 with cfg, in fp16, beside stock with cuDNN, or on AMD with cudnn off.

A fast GPU waits for the CPU here, whose speed drifts. So the choices take turns and each keeps its best, and the time
that the GPU itself is busy stands beside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..dispatch.scope import Setting
from ..testbed.comfyui import import_comfyui
from .choices import cudnn, difference, in_turns, kernel_ms, kernel_profiler, pack, stock, stock_backends

SETTINGS = {"pack": Setting(), "pack, with stock attention": Setting(overrides={"attention": "eager"})}


def _gpu_ms(call: Callable[[], object]) -> float:
    with kernel_profiler() as profiler:
        call()
        torch.cuda.synchronize()
    return sum(kernel_ms(profiler))


@torch.inference_mode()
def measure() -> list[dict[str, Any]]:
    import_comfyui()
    from ..testbed import other_models
    from ..testbed.sampling import Job, Run, through_the_node, timed_run

    model = other_models.diffusion_model("sdxl", "bf16")
    model.model.diffusion_model.half().dtype = torch.float16
    job, prompt = Job(cfg=7.0, steps=4), other_models.conditioning("sdxl", 77)

    def run(name: str) -> Run:
        if name in SETTINGS:
            with pack():
                return timed_run(through_the_node(model, SETTINGS[name]), job, prompt)
        with stock(stock_backends()[0]), cudnn(not torch.version.hip):  # timing MIOpen would start its search
            return timed_run(model, job, prompt)

    names = (*SETTINGS, "stock")
    choices = [partial(run, name) for name in names]
    best = [min(runs, key=lambda run: run.step_ms) for runs in in_turns(choices, 5.0)]
    busy = [_gpu_ms(choice) / job.steps for choice in choices]
    return [
        {"choice": name, "ms": done.step_ms, "speed-up": best[-1].step_ms / done.step_ms}
        | {"GPU ms": ms, "GPU speed-up": busy[-1] / ms, "difference": difference(done.latent, best[-1].latent)}
        for name, done, ms in zip(names, best, busy, strict=True)
    ]
