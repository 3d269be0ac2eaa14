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
    """Two steps through the node. Gives what served, too."""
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


def build(comfyui, device, kind, dtype=torch.float32, flux2=False, seed=0, tokens=21):
    """A block, and a maker of its arguments."""
    from comfy.ldm.flux import layers
    from comfy.ldm.krea2 import model

    torch.manual_seed(seed)
    options = {"operations": comfyui.ops.disable_weight_init}
    if flux2:
        options |= {"modulation": False, "mlp_silu_act": True}
    block = {
        "krea2": lambda: model.SingleStreamBlock(256, 4, 2, kvheads=2, **options),
        "double": lambda: layers.DoubleStreamBlock(256, 4, 2.0, qkv_bias=not flux2, proj_bias=not flux2, **options),
        "single": lambda: layers.SingleStreamBlock(256, 4, 2.0, bias=not flux2, **options),
    }[kind]()
    for parameter in block.parameters():
        parameter.data = torch.randn(parameter.shape) * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.7)
    block.to(device, dtype)

    def random(*shape):
        return torch.randn(shape).to(device, dtype)

    def modulation():
        return layers.ModulationOut(*random(2, 1, 768).chunk(3, -1))

    x = random(2, tokens, 256)
    pe = layers.EmbedND(64, 1000, [64])(torch.arange(float(tokens), device=device).expand(2, tokens)[..., None])
    if kind == "krea2":
        vec = random(2, 1, 6 * 256)
        return block, lambda: {"x": x.clone(), "vec": vec, "freqs": pe}
    if kind == "single":
        vec = modulation() if flux2 else random(2, 256)
        return block, lambda: {"x": x.clone(), "vec": vec, "pe": pe}
    vec = [(modulation(), modulation()) for _ in range(2)] if flux2 else random(2, 256)
    return block, lambda: {"img": x[:, 5:].clone(), "txt": x[:, :5].clone(), "vec": vec, "pe": pe}


def joined(result):
    return torch.cat(result, 1) if isinstance(result, tuple) else result


def assert_left_alone(block, arguments, why):
    ours, served = call(block, OURS, arguments)
    fused, (reason,) = paths(served)
    assert not fused and why in reason
    assert difference(joined(ours), joined(call(block, OFF, arguments)[0])) < 1e-5
