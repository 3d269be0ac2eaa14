"""Running a tiny model with and without the pack."""

import torch
from host.helpers import difference

from comfyui_amd_kernels.dispatch.scope import Scope, Setting

OFF, OURS = Setting(enabled=False), Setting(kernel="triton")
BLOCKS = {"krea2": {"krea2_block"}, "flux": {"flux_double_block", "flux_single_block"}}


def assert_close(ours, stock, quantized=False):
    """The CPU samples in fp32, a GPU in bf16."""
    assert difference(ours, stock) < (0.03 if quantized or torch.cuda.is_available() else 1e-4)


def sample(model, setting, **options):
    """Two steps through the node, so that a block runs after the one that was compared. Gives what served, too."""
    from host import tiny

    from comfyui_amd_kernels.patches.runs import Binding, bind_model

    binding = Binding(setting)
    with torch.inference_mode():
        result = tiny.sample(bind_model(model, binding), steps=2, pixels=64, tokens=5, **options)
    return result, binding.scope.served


def both(model, **options):
    """Our latent, stock's, and what served ours."""
    ours, served = sample(model, OURS, **options)
    return ours, sample(model, OFF, **options)[0], served


def call(module, setting, make_arguments):
    """Calls a block or a network twice, on fresh arguments. Gives the second result, and what served."""
    with torch.inference_mode(), Scope(setting).active() as scope:
        results = [module(**make_arguments()) for _ in range(2)]
    return results[1], scope.served


def paths(served):
    """The blocks that ran fused, and the reasons of those that did not."""
    fused = {op for op, implementation in served if implementation == "fused"}
    return fused, {reason for (_, implementation), reason in served.items() if implementation == "stock"}
