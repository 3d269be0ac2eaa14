"""A sampling step of each fused model at its template's size, through the node, beside the fastest stock set-up."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..dispatch.scope import Setting, current_scope
from ..dispatch.store import store_for
from ..dispatch.table import OPS
from ..dispatch.verdicts import FAILED, Trial
from ..display import progress
from ..kernels.gpu import gpu_of
from ..testbed.comfyui import import_comfyui
from .choices import CLOSE, cudnn_attention, difference, pack, stock_set_ups

# The formats, and the latent. Those with no latent here are whole, at 1024x1024. The others are a few blocks deep.
MODELS = {
    "krea2": (("int8", "fp8", "bf16"), ()),
    "flux": (("int8", "fp8"), ()),
    "minimax-h3": (("int8",), (17, 48, 84)),
    "ltx": (("int8", "fp8"), (16, 22, 40)),
    "qwen-image": (("int8", "fp8"), (1, 166, 166)),
    "wan": (("int8", "fp8"), (21, 80, 80)),
    "z-image": (("int8", "bf16"), (128, 128)),
}
TOKENS = 256
_BLOCKS = ("blocks", "single_blocks", "transformer_blocks", "layers")


def _without_our_products(executor: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """No setting leaves the products to stock and nothing else, so this tells the run that ours have failed."""
    scope, gpu = current_scope(), gpu_of(x.device)
    assert gpu is not None
    op = OPS["int8_linear"]
    verdict = store_for(gpu).verdict(op, torch.bfloat16)
    failures = dict.fromkeys(op.plans, Trial(FAILED, "turned off by the benchmark"))
    scope.verdicts[op, gpu, torch.bfloat16] = replace(verdict, trials={**verdict.trials, **failures})
    return executor(x, *args, **kwargs)


def _sample(model: Any, prompt: Any, latent: Any, steps: int = 5, runs: int = 2) -> tuple[float, float, torch.Tensor]:
    """Milliseconds of a step in the best of the runs, MiB at the last block's peak, and the latent."""
    from ..testbed.sampling import Job, timed_run

    # Hooks inside a block would stop its fusion. Those on the block itself do not.
    network, peaks = model.model.diffusion_model, []
    block = next(getattr(network, name) for name in _BLOCKS if hasattr(network, name))[-1]

    def enter(*_: Any) -> None:
        torch.cuda.reset_peak_memory_stats()
        peaks.append(-torch.cuda.memory_allocated())

    def leave(*_: Any) -> None:
        peaks[-1] += torch.cuda.max_memory_allocated()

    with block.register_forward_pre_hook(enter), block.register_forward_hook(leave):
        done = [timed_run(model, Job(steps=steps), prompt, latent=latent) for _ in range(runs)]
    run = min(done, key=lambda run: run.step_ms)
    return run.step_ms, peaks[-1] / 2**20, run.latent


def measure_model(name: str, format: str, shape: tuple[int, ...]) -> dict[str, Any]:
    from comfy.patcher_extension import WrappersMP

    from ..testbed import models, other_models
    from ..testbed.sampling import through_the_node

    model = (other_models if shape else models).diffusion_model(name, format)
    prompt = other_models.conditioning(name, TOKENS) if shape else models.conditioning(model, TOKENS)
    sample = partial(_sample, prompt=prompt, latent=other_models.latent(name, model, *shape) if shape else None)
    glances = {set_up: sample(model, steps=2, runs=1)[0] for set_up in stock_set_ups()}
    close = [set_up for set_up, ms in glances.items() if ms <= CLOSE * min(glances.values())]
    peers = {set_up: sample(model) for set_up in stock_set_ups() if set_up in close}
    peer = min(peers, key=lambda set_up: peers[set_up][0])
    stock_ms, stock_peak, expected = peers[peer]
    with pack():
        ms, peak, latent = sample(through_the_node(model, Setting()))
        row = {"model": f"{name} {format}", "stock": peer, "stock ms": stock_ms, "ms": ms, "speed-up": stock_ms / ms}
        others = {"stock attention": through_the_node(model, Setting(overrides={"attention": "eager"}))}
        if format == "int8":  # the others use torch's product at this size anyway
            others["stock product"] = through_the_node(model, Setting())
            others["stock product"].add_wrapper(WrappersMP.APPLY_MODEL, _without_our_products)
        with cudnn_attention() if "cuDNN" in peer else nullcontext():
            row |= {f"with {label}": stock_ms / sample(other)[0] for label, other in others.items()}
    return row | {"stock block MiB": stock_peak, "block MiB": peak, "difference": difference(latent, expected)}


def measure() -> list[dict[str, Any]]:
    import_comfyui()
    import comfy.supported_models

    from ..testbed import models
    from ..testbed.other_models import OTHERS

    known = [name for name in MODELS if name not in OTHERS or hasattr(comfy.supported_models, OTHERS[name].config)]
    jobs, rows = [(name, format) for name in known for format in MODELS[name][0]], []
    for name, format in progress("Steps", jobs):
        rows.append(measure_model(name, format, MODELS[name][1]))
        models.free()
    return rows
