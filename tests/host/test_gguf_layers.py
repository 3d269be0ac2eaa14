"""ComfyUI-GGUF's own layers and loader. Its own results are the reference."""

from pathlib import Path

import pytest
import torch
from fusion.fusing import BLOCKS, OFF, both, paths, sample

from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from comfyui_amd_kernels.formats.gguf import BY_TYPE
from comfyui_amd_kernels.ops.sample import Sample

from .helpers import Allocations, difference
from .layers import *  # noqa: F403
from .layers import gguf_layer, kernels, lora_patch, rows, stock


@pytest.fixture
def layer_of(gguf_pack, device):
    def make(type, outputs=8, depth=256):
        draw = Sample("cpu", torch.float32)
        dense = {"F16": torch.float16, "BF16": torch.bfloat16}.get(type)
        data = (
            (draw.normal(outputs, depth) / 16).to(dense) if dense else BY_TYPE[type].sample(draw, outputs, depth).data
        )
        data = data.view(torch.uint8) if type == "BF16" else data
        return gguf_layer(gguf_pack, data, type, (outputs, depth), draw.normal(outputs)).to(device)

    return make


@pytest.mark.parametrize("type", [*BY_TYPE, "F16", "BF16"])
def test_each_type_is_multiplied_as_it_is_stored(layer_of, device, launches, triton, type):
    from comfyui_amd_kernels.patches.layer_ops import linear_ops

    layer, input = layer_of(type), rows(device, 1, 3, 256)
    result = layer(input)
    assert difference(result, stock(layer, input)) < 2e-3 and result.__class__ is torch.Tensor
    assert kernels(launches) == ["parts_kernel", "gemm_kernel"]
    assert linear_ops(layer, torch.float32) == set(dict(list(triton.served)))


@pytest.mark.parametrize("count", [1, 7, 300])
@pytest.mark.parametrize("type", ["Q4_K", "BF16"])
def test_loras_are_applied(layer_of, device, triton, type, count):
    layer, input = layer_of(type), rows(device, count, 256, dtype=torch.bfloat16)
    plain = layer(input)
    layer.weight.patches = [([lora_patch(8), lora_patch(4, strength=-0.5, offset=(0, 2, 4), seed=3)], "weight")]
    want = stock(layer, input)
    assert difference(layer(input), want) < 0.01 < 0.2 < difference(plain, want)
    assert type == "BF16" or set(dict(list(triton.served))) == {"gguf_q4_k_linear"}


def test_a_function_that_the_pack_passes_over_is_not_applied(layer_of, device, launches):
    layer, input = layer_of("Q8_0"), rows(device, 1, 256)
    layer.weight_function = [torch.neg]
    assert difference(layer(input), stock(layer, input)) < 2e-3 and launches


def _fork(layer, monkeypatch):
    theirs = type(layer).get_weight
    monkeypatch.setattr(type(layer), "get_weight", lambda self, *arguments: 1.001 * theirs(self, *arguments))


def _another_layout(layer, monkeypatch):
    table = type(layer).get_weight.__globals__["dequantize_tensor"].__globals__["dequantize_functions"]
    theirs = table[layer.weight.tensor_type]
    monkeypatch.setitem(table, layer.weight.tensor_type, lambda *arguments: theirs(*arguments).flip(-1))
    layer.__class__ = type("Linear", (type(layer),), {})


def _unknown_type(layer, monkeypatch):
    import gguf

    layer.weight.data = torch.zeros(8, 66, dtype=torch.uint8, device=layer.weight.device)
    layer.weight.tensor_type = gguf.GGMLQuantizationType.TQ2_0


CHANGES = {
    "a replaced method": _fork,
    "another layout": _another_layout,
    "a type that we lack": _unknown_type,
    "a method on the layer": lambda layer, _: setattr(layer, "get_weight", layer.get_weight),
    "an unknown tag": lambda layer, _: setattr(layer.weight, "rotation", 64),
    "fp32 asked for": lambda layer, _: setattr(layer, "dequant_dtype", "target"),
    "DoRA": lambda layer, _: setattr(layer.weight, "patches", [([lora_patch(8, dora=torch.ones(8, 1))], "weight")]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_anything_else_stays_with_that_pack(layer_of, device, launches, monkeypatch, change):
    layer, input = layer_of("Q4_0"), rows(device, 2, 256)
    layer(input), launches.clear()
    CHANGES[change](layer, monkeypatch)
    assert torch.equal(layer(input), stock(layer, input)) and not launches


def test_the_eager_setting_is_that_packs_code(layer_of, device):
    layer, input = layer_of("Q6_K"), rows(device, 2, 256)
    with Scope(Setting(kernel="eager")).active() as scope:
        assert torch.equal(layer(input), stock(layer, input)) and not scope.served


@pytest.mark.parametrize(("count", "copies"), [(4, 0), (1100, 1)])
def test_it_takes_at_most_one_copy_of_the_weight(layer_of, device, no_launches, count, copies):
    """With a LoRA, that pack's code holds three, one of them in fp32."""
    layer, input = layer_of("Q4_K", 1024, 1024), rows(device, count, 1024, dtype=torch.bfloat16)
    layer.weight.patches = [([lora_patch(1024, 1024, 32)], "weight")]
    layer(input)
    with Allocations() as allocations:
        layer(input)
    assert allocations.peak < input.nbytes + (copies + 0.1) * 2 * 1024**2


@pytest.mark.parametrize(("name", "type"), [("krea2", "Q4_K"), ("flux", "Q8_0")])
def test_a_model_from_its_loader_runs_fused_with_a_lora(gguf_pack, tiny, name, type):
    import folder_paths

    from comfyui_amd_kernels.patches.recognise import describe_model
    from comfyui_amd_kernels.testbed.gguf_files import write_gguf

    folder = Path(folder_paths.models_dir, "diffusion_models")
    folder.mkdir(parents=True, exist_ok=True)
    write_gguf(folder / f"{name}.gguf", tiny.weights(name), type, ("blocks.", "double_blocks.", "single_blocks."))
    with torch.inference_mode():
        (plain,) = gguf_pack.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(f"{name}.gguf")
    ours, theirs, served = both(tiny.with_lora(plain, name))
    assert paths(served) == (BLOCKS[name], set())
    assert any(op == BY_TYPE[type].float_linear and how.startswith("triton") for op, how in served)
    assert difference(ours, theirs) < 0.02 < difference(sample(plain, OFF)[0], theirs) / 3
    assert type in describe_model(plain)
