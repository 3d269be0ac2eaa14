"""Sampling under `auto` beside stock, on shapes, formats and models that nothing was tuned to. Worst first."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from ..dispatch.scope import Setting
from ..display import progress
from ..testbed.comfyui import import_comfyui
from .choices import difference, in_turns, pack, stock, stock_backends

STEPS = 8  # as in the templates; a job of more pixels takes 3
SHALLOW: dict[str, dict[str, int]] = {"krea2": {"layers": 4}, "flux": {"depth": 2, "depth_single_blocks": 4}}
SIZES: tuple[dict[str, Any], ...] = (
    {"width": 256, "height": 256, "tokens": 1},
    {"width": 512, "height": 512, "tokens": 77, "batch": 4, "cfg": 4.0},
    {"width": 1488, "height": 592, "tokens": 1000},
    {"width": 816, "height": 1200, "tokens": 19, "batch": 3},
    {"width": 2048, "height": 2048},
)
USUAL: tuple[dict[str, Any], ...] = (SIZES[0], {"width": 1152, "height": 896, "tokens": 131})
TEN_TIMES = {"width": 3328, "height": 3328}
VIDEO = {"width": 832, "height": 480, "frames": 9}

# Model, weight format, what else is done to it, and the jobs.
GROUPS: tuple[tuple[str, str, str, tuple[dict[str, Any], ...]], ...] = (
    ("krea2", "int8", "", (*SIZES, TEN_TIMES)),
    ("krea2", "fp8", "", SIZES[:4]),
    ("flux", "int8", "", SIZES),
    ("flux", "bf16", "", USUAL),
    *(("krea2", format, "fp16", USUAL) for format in ("bf16", "int8")),
    *(("krea2", format, "", USUAL) for format in ("fp8_native", "fp8_e5m2", "nvfp4", "mxfp8", "w4a8", "w4a4")),
    *(("krea2", format, how, USUAL[1:]) for format in ("int8", "fp8") for how in ("LoRA", "low-VRAM LoRA")),
    ("wan", "int8", "", (VIDEO,)),
    ("wan", "fp8", "", (VIDEO | {"frames": 1},)),
    *((name, format, "", USUAL) for name in ("qwen-image", "z-image") for format in ("int8", "bf16")),
    ("sdxl", "bf16", "fp16", ({"width": 512, "height": 512, "tokens": 77}, USUAL[1] | {"cfg": 7.0})),
)


@torch.inference_mode()
def _model(name: str, format: str, how: str) -> Any:
    import comfy.sd

    from ..testbed import models, other_models

    if name in SHALLOW:
        model = models.diffusion_model(name, format, **SHALLOW[name])
    else:
        model = other_models.diffusion_model(name, format)
    if how == "fp16" and model.model.get_dtype() != torch.float16:
        model.model.diffusion_model.half().dtype = torch.float16
    if "LoRA" not in how:
        return model
    lora = {}
    for path, layer in model.model.named_modules():
        if ".blocks." in path and hasattr(layer, "in_features"):
            lora[f"{path}.lora_up.weight"] = torch.randn(layer.out_features, 16) * 0.01
            lora[f"{path}.lora_down.weight"] = torch.randn(16, layer.in_features) * 0.01
    if how != "LoRA":
        model.offload_device = torch.device("cpu")
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]


@contextmanager
def _without_vram() -> Iterator[None]:
    import comfy.model_management as management

    before, management.vram_state = management.vram_state, management.VRAMState.NO_VRAM
    try:
        yield
    finally:
        management.vram_state = before


def measure_group(name: str, format: str, how: str, jobs: tuple[dict[str, Any], ...]) -> Iterator[dict[str, Any]]:
    from ..testbed import models, other_models
    from ..testbed.sampling import Job, Run, through_the_node, timed_run

    model = _model(name, format, how)

    def run(choice: str, job: Job, prompt: Any) -> tuple[Run, int]:
        with pack() if choice == "ours" else stock(choice), _without_vram() if "low" in how else nullcontext():
            chosen = through_the_node(model, Setting()) if choice == "ours" else model
            if choice == "ours":  # a block is inspected and compared after each install, which a server does once
                timed_run(chosen, job._replace(steps=2), prompt)
            if how == "LoRA":
                chosen.patches_uuid = uuid.uuid4()  # so that every run includes the merge
            torch.cuda.reset_peak_memory_stats()
            done = timed_run(chosen, job, prompt)
        return done, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    for sizes in jobs:
        job = Job(**sizes)
        job = job._replace(steps=STEPS if job.width * job.height * job.batch * max(job.frames, 1) <= 2**20 else 3)
        prompt = (
            models.conditioning(model, job.tokens) if name in SHALLOW else other_models.conditioning(name, job.tokens)
        )
        ours, theirs = in_turns([partial(run, choice, job, prompt) for choice in ("ours", stock_backends()[0])])
        step = [min(done.step_ms for done, _ in runs) for runs in (ours, theirs)]
        total = [min(done.total_ms for done, _ in runs) for runs in (ours, theirs)]
        yield {
            "model": f"{name} {format} {how}".strip(),
            "job": ", ".join(f"{key} {value}" for key, value in sizes.items()),
            "step ms": step[0],
            "step speed-up": step[1] / step[0],
            "run speed-up": total[1] / total[0],
            "memory over stock": ours[-1][1] / theirs[-1][1],
            "difference": difference(ours[-1][0].latent, theirs[-1][0].latent),
        }


def measure() -> list[dict[str, Any]]:
    import_comfyui()
    from ..testbed import models

    rows: list[dict[str, Any]] = []
    for group in progress("Sampling", GROUPS):
        rows += measure_group(*group)
        models.free()
    return sorted(rows, key=lambda row: min(row["step speed-up"], row["run speed-up"]))
