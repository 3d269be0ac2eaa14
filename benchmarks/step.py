"""A whole sampling step of a full-size model at 1024x1024, through the node, beside stock."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from .. import install
from ..dispatch.scope import Setting, current_scope
from ..dispatch.store import store_for
from ..dispatch.table import OPS
from ..dispatch.verdicts import FAILED, Trial
from ..kernels.gpu import gpu_of
from ..testbed.comfyui import import_comfyui
from .choices import difference

MODELS = (("krea2", "int8"), ("krea2", "fp8"), ("krea2", "bf16"), ("flux", "int8"), ("flux", "fp8"))


def _without_our_products(executor: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """No setting leaves the products to stock and nothing else, so this tells the run that ours have failed."""
    scope, gpu = current_scope(), gpu_of(x.device)
    assert gpu is not None
    op = OPS["int8_linear"]
    verdict = store_for(gpu).verdict(op, torch.bfloat16)
    failures = dict.fromkeys(op.plans, Trial(FAILED, "turned off by the benchmark"))
    scope.verdicts[op, gpu, torch.bfloat16] = replace(verdict, trials={**verdict.trials, **failures})
    return executor(x, *args, **kwargs)


def _sample(model: Any) -> tuple[float, float, torch.Tensor]:
    """Milliseconds of a step in the better of two runs, MiB at the last block's peak, and the latent."""
    from ..testbed import models
    from ..testbed.sampling import Job, timed_run

    # Hooks inside a block would stop its fusion. Those on the block itself do not.
    network, peaks = model.model.diffusion_model, []
    block = (network.blocks if hasattr(network, "blocks") else network.single_blocks)[-1]

    def enter(*_: Any) -> None:
        torch.cuda.reset_peak_memory_stats()
        peaks.append(-torch.cuda.memory_allocated())

    def leave(*_: Any) -> None:
        peaks[-1] += torch.cuda.max_memory_allocated()

    prompt = models.conditioning(model)
    with block.register_forward_pre_hook(enter), block.register_forward_hook(leave):
        run = min((timed_run(model, Job(), prompt) for _ in range(2)), key=lambda run: run.step_ms)
    return run.step_ms, peaks[-1] / 2**20, run.latent


def measure_model(name: str, format: str) -> dict[str, Any]:
    from comfy.patcher_extension import WrappersMP

    from ..testbed import models
    from ..testbed.sampling import OFF, through_the_node

    model = models.diffusion_model(name, format)
    stock_ms, stock_peak, expected = _sample(through_the_node(model, OFF))
    ms, peak, latent = _sample(through_the_node(model, Setting()))
    row = {"model": f"{name} {format}", "stock ms": stock_ms, "ms": ms, "speed-up": stock_ms / ms}
    others = {"stock attention": through_the_node(model, Setting(overrides={"attention": "eager"}))}
    if format == "int8":  # the others use torch's product at this size anyway
        others["stock product"] = through_the_node(model, Setting())
        others["stock product"].add_wrapper(WrappersMP.APPLY_MODEL, _without_our_products)
    row |= {f"with {label}": stock_ms / _sample(other)[0] for label, other in others.items()}
    return row | {"stock block MiB": stock_peak, "block MiB": peak, "difference": difference(latent, expected)}


def measure() -> list[dict[str, Any]]:
    import_comfyui()
    install()
    from ..testbed import models

    rows = []
    for name, format in MODELS:
        rows.append(measure_model(name, format))
        models.free()
    return rows
