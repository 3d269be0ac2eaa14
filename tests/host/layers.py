"""For the tests of single layers. They run under `triton`."""

import pytest
import torch

from comfyui_amd_kernels.dispatch.scope import Scope, Setting

__all__ = ["make", "triton"]


@pytest.fixture(autouse=True)
def triton(installed):
    with Scope(Setting(kernel="triton")).active() as scope, torch.no_grad():
        yield scope


@pytest.fixture
def make(comfyui, tiny, device):
    def make(format, outputs=64, depth=256, emulated=True):
        """`format` is a name of the testbed's, or the dtype of a dense weight."""
        generator = torch.Generator().manual_seed(0)
        weight, bias = (torch.randn(*shape, generator=generator) for shape in ((outputs, depth), (outputs,)))
        if isinstance(format, torch.dtype):
            layer = comfyui.ops.manual_cast.Linear(depth, outputs, dtype=format)
            layer.load_state_dict({"weight": weight * depth**-0.5, "bias": bias})
            return layer.to(device)
        tiny.require(format)
        operations = comfyui.ops.mixed_precision_ops({}, torch.bfloat16, full_precision_mm=emulated)
        holder = torch.nn.ModuleDict({"layer": operations.Linear(depth, outputs)})
        holder.load_state_dict(tiny.models.quantized(weight * depth**-0.5, format, "layer") | {"layer.bias": bias})
        return holder["layer"].to(device)

    return make


def rows(device, *shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def stock(layer, input):
    with Scope(Setting(enabled=False)).active():
        return layer(input)


def lora_patch(outputs=64, depth=256, rank=4, strength=1.0, alpha=None, offset=None, seed=2, **others):
    """As a `ModelPatcher` holds one. `others` are `dora`, `base_strength` and `function`."""
    from comfy.weight_adapter import LoRAAdapter

    generator = torch.Generator().manual_seed(seed)
    up, down = (
        torch.randn(shape, generator=generator) * shape[1] ** -0.5 for shape in ((outputs, rank), (rank, depth))
    )
    adapter = LoRAAdapter(set(), (up.half(), down.half(), alpha, None, others.get("dora"), None))
    return strength, adapter, others.get("base_strength", 1.0), offset, others.get("function")


def kernels(launches):
    return [launch.kernel.__name__ for launch in launches]


def gguf_layer(pack, data, type, shape, bias=None):
    import gguf

    kinds, layer = gguf.GGMLQuantizationType, pack.ops.GGMLOps.Linear(shape[1], shape[0])
    state = {"weight": pack.ops.GGMLTensor(data, tensor_type=kinds[type], tensor_shape=torch.Size(shape))}
    if bias is not None:
        state["bias"] = pack.ops.GGMLTensor(bias, tensor_type=kinds.F32, tensor_shape=bias.shape)
    layer.load_state_dict(state)
    return layer
