"""A tiny Krea2 in every format that ComfyUI loads, with and without a LoRA."""

import pytest
import torch

from comfyui_amd_kernels.dispatch.scope import Scope, Setting

from .helpers import bound, difference, ours

# The linear that runs it, and what a LoRA merge calls.
EXPECTED = {
    "fp8": ("fp8_linear", "dequantize_per_tensor_fp8", "stochastic_rounding_fp8"),
    "fp8_e5m2": ("fp8_linear", "dequantize_per_tensor_fp8", "stochastic_rounding_fp8"),
    "fp8_native": ("fp8_linear", "dequantize_per_tensor_fp8", "stochastic_rounding_fp8"),
    "fp8_unscaled": ("fp8_linear", "stochastic_rounding_fp8"),
    "nvfp4": ("nvfp4_linear", "dequantize_nvfp4"),
    "mxfp8": ("mxfp8_linear", "dequantize_mxfp8"),
    "int8": ("int8_linear", "dequantize_int8_convrot_weight_dtype", "quantize_int8_convrot_weight"),
    "int8_unrotated": ("int8_linear", "dequantize_int8_simple_dtype", "quantize_int8_tensorwise"),
    "w4a4": ("convrot_w4a4_linear", "dequantize_convrot_w4a4_weight"),
    "w4a8": ("w4a8_int8_linear", "dequantize_w4a8_int8_weight"),
}
OTHER_WIDTHS = ("w3a8_int8", "w5a8_int8", "w6a8_int8")  # see test_later_features.py
EAGER = Setting(kernel="eager")


def expanded(layer):
    with Scope(EAGER).active():
        weight = layer.weight.to(torch.float32)
        return (weight.dequantize() if hasattr(weight, "_qdata") else weight).double()


def test_these_are_all_the_formats(comfyui, tiny):
    assert set(EXPECTED) == set(tiny.FORMATS) - {"bf16"}
    made = {format.config["format"] for format in tiny.models.FORMATS.values()}
    assert set(comfyui.quant_ops.QUANT_ALGOS) <= made | set(OTHER_WIDTHS)


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize(
    "format",
    [pytest.param(name, marks=[pytest.mark.every_pair] * (name in ("nvfp4", "w4a8"))) for name in EXPECTED],
)
@torch.inference_mode()
def test_samples_within_the_accuracy_rule(comfyui, installed, tiny, launches, format, lora):
    model = tiny.model("krea2", format)
    network, calls = model.model.diffusion_model, []
    patched = network.get_submodule(tiny.LORA_LAYERS["krea2"])
    up, down = tiny.lora("krea2").values()
    wanted = expanded(patched).cpu() + (up @ down).double() * lora
    model = tiny.with_lora(model) if lora else model

    tiny.sample(bound(model, "eager")[0])
    eager_merge = difference(expanded(patched).cpu(), wanted)
    assert not launches

    for layer in network.blocks.modules():
        if hasattr(layer, "in_features"):
            layer.register_forward_hook(lambda layer, args, out: calls.append((layer, args[0].clone(), out.clone())))
    model, binding = bound(model)
    assert tiny.sample(model).isfinite().all()

    linear, *merge = EXPECTED[format]
    if format == "fp8_native" and comfyui.model_management.supports_fp8_compute():
        linear = "quantize_per_tensor_fp8"
    assert {"apply_rope", linear, *merge * lora} <= ours(binding)
    assert difference(expanded(patched).cpu(), wanted) <= 1.05 * eager_merge + 1e-6
    assert len(calls) == 8
    for layer, input, output in calls:
        exact = input.double() @ expanded(layer).T
        with Scope(EAGER).active():
            eager = layer.forward(input)
        allowance = max(torch.finfo(input.dtype).eps / 2, 1e-5)  # fp32 rows are multiplied as two 16-bit parts
        assert difference(output, exact) <= 1.05 * difference(eager, exact) + allowance
