"""int8 weights in the order that comfy-kitchen gives them on RDNA4, under dynamic VRAM."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfyui_amd_kernels.dispatch.scope import Setting
from comfyui_amd_kernels.kernels.gpu import Gpu

from .helpers import bound, difference, ours
from .layers import *  # noqa: F403
from .layers import rows, stock


def tiled(weight):
    """comfy-kitchen reorders only on such a card, but reads the order back on any."""
    outputs, depth = weight.shape
    data = weight._qdata.view(outputs // 256, 256, depth // 64, 64).transpose(1, 2).reshape(outputs, depth)
    result = QuantizedTensor(data, weight._layout_cls, dataclasses.replace(weight._params, tiled=True))
    assert torch.equal(result.layout_cls.get_plain_tensors(result)[0], weight._qdata)
    return torch.nn.Parameter(result, False)


def lent(layer, input):
    """As dynamic VRAM lends it: the loan is made for the layer's own weight, and brings the reordered one."""
    from comfyui_amd_kernels.patches.borrow import borrow

    loan = borrow(layer, input)
    layer.weight, layer.bias_function = tiled(layer.weight), [torch.clone]
    return loan


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize("format", ["int8", "int8_unrotated"])
@torch.inference_mode()
def test_a_layer_gives_what_it_gave_before(make, device, triton, format, count):
    layer, input = make(format, 512, 768, emulated=False), rows(device, count, 768, dtype=torch.bfloat16)
    before = layer(input)
    with lent(layer, input) as borrowed:
        assert torch.equal(borrowed.linear(input), before)
        assert torch.equal(borrowed.outputs(slice(256, None)).linear(input), before[:, 256:])
        assert borrowed.outputs(slice(128)) is None
    assert ("int8_linear_tiled_weight", "triton") in triton.served


@torch.inference_mode()
def test_a_text_encoders_rows_are_still_not_quantized(make, device):
    """It has generated text first, which is when its weights were reordered."""
    layer, input = make("int8", 256), rows(device, 3, 256)
    wanted = stock(layer, input)
    with lent(layer, input) as borrowed:
        assert difference(borrowed.linear(input), wanted) < 1e-5


@pytest.mark.parametrize("name", ["krea2", "minimax-h3"])
@torch.inference_mode()
def test_a_fused_block_gives_what_it_gave_before(tiny, families, monkeypatch, name):
    monkeypatch.setattr("comfyui_amd_kernels.fusion.linear.HALVED_FROM", 0)
    model = tiny.model(name, "int8") if name == "krea2" else families.model(name, "int8")
    fused, binding = bound(model, fusion="triton")

    def sample():
        return tiny.sample(fused) if name == "krea2" else families.sample(name, fused)

    before = sample()
    for layer in model.model.diffusion_model.blocks.modules():
        if isinstance(getattr(layer, "weight", None), QuantizedTensor) and layer.out_features % 256 == 0:
            layer.weight = tiled(layer.weight)
    assert torch.equal(sample(), before) and "fused_tiled_int8_product" in ours(binding)


@pytest.mark.parametrize(
    ("arch", "dynamic", "tested"), [("gfx1201", True, 2), ("gfx1201", False, 0), ("gfx1100", True, 0)]
)
def test_their_ops_are_tested_before_the_load_where_they_will_run(tiny, device, monkeypatch, arch, dynamic, tested):
    from comfyui_amd_kernels.patches import needs

    monkeypatch.setattr(needs, "reorders_weights", lambda: True)
    monkeypatch.setattr("comfy.model_management.should_use_bf16", lambda *_, **__: True)
    patcher = SimpleNamespace(model=tiny.model("krea2", "int8").model, patches={}, is_dynamic=lambda: dynamic)
    tasks = needs.tasks_of(patcher, Gpu.named(device, arch), Setting())
    assert sum("tiled" in task.op.name for task in tasks) == tested
