"""LoRAs that ComfyUI would merge on every call. Its own merging is the reference."""

import random

import pytest
import torch

from comfyui_amd_kernels.dispatch.scope import Scope, Setting

from .helpers import Allocations, difference
from .layers import *  # noqa: F403
from .layers import kernels, lora_patch, rows, stock

pytestmark = pytest.mark.every_pair


def patched(layer, *patches, name="weight"):
    """As the older loader leaves a layer that it does not keep on the GPU."""
    from comfy.model_patcher import LowVramPatch

    setattr(layer, f"{name}_function", [LowVramPatch(name, {name: list(patches)})])
    return layer


@pytest.fixture
def merges(comfyui, monkeypatch):
    """The matrices that ComfyUI has multiplied to merge a LoRA."""
    made, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *arguments: made.append(1) or mm(*arguments))
    return made


@pytest.mark.parametrize("seed", range(10))
@torch.inference_mode()
def test_any_stack_on_any_format(make, device, merges, seed):
    draw, patches = random.Random(seed), []
    format = ["fp8", "fp8_e5m2", "nvfp4", "mxfp8", "int8", "w4a8", torch.float16, torch.float32][seed % 8]
    for at in range(draw.randint(1, 3)):
        shape, offset = [64, 256], draw.choice([None, (0, 16, 32), (1, 128, 64)])
        if offset:
            shape[offset[0]] = offset[2]
        options = draw.choice([1, 5, 16, 33]), draw.choice([1.0, -0.6, 2]), draw.choice([None, 8.0]), offset
        patches.append(lora_patch(*shape, *options, seed=at))
    layer, input = make(format), rows(device, *draw.choice([(1, 1), (2, 9), (260,)]), 256)
    plain, got = layer(input), patched(layer, *patches)(input)
    assert not merges and len(layer.weight_function) == 1
    want = stock(layer, input)
    assert difference(got, want) < 1e-5 and difference(plain, want) > 0.01 and merges


@pytest.mark.parametrize("format", ["int8", "w4a8", "fp8_native"])
@torch.inference_mode()
def test_a_layer_that_quantizes_its_rows_still_does(make, device, merges, triton, format):
    layer, input = make(format, emulated=False), rows(device, 32, 256, dtype=torch.bfloat16)
    if format == "fp8_native":  # whatever this machine multiplies
        layer._full_precision_mm = False
    plain, got = layer(input), patched(layer, patch := lora_patch())(input)
    up, down = (part.to(device).float() for part in patch[1].weights[:2])
    assert not merges and difference(got, plain + input.float() @ down.T @ up.T) < 0.01
    assert difference(got, stock(layer, input)) < 0.05


@torch.inference_mode()
def test_the_loaders_fast_fp8_multiplies_floats_beside_a_lora_as_in_stock(comfyui, device, merges, triton):
    layer, input = comfyui.ops.fp8_ops.Linear(256, 64, device=device), rows(device, 3, 256)
    layer.weight = torch.nn.Parameter((rows(device, 64, 256) / 16).to(torch.float8_e4m3fn), False)
    layer.bias = torch.nn.Parameter(rows(device, 64), False)
    layer(input)
    assert ("fp8_linear", "triton") not in triton.served
    got = patched(layer, lora_patch())(input)
    assert not merges and ("fp8_linear", "triton") in triton.served
    assert difference(got, stock(layer, input)) < 1e-5 and merges


def test_a_change_of_strength_and_a_patch_of_the_bias_are_followed(make, device, merges):
    layer, input = patched(make("fp8"), lora_patch()), rows(device, 3, 256)
    first = layer(input)
    layer.weight_function[0].patches["weight"] = [lora_patch(strength=-1.0)]
    patched(layer, (0.5, (torch.ones(64),), 1.0, None, None), name="bias")
    got = layer(input)
    assert not merges and difference(got, stock(layer, input)) < 1e-5 < 0.1 < difference(got, first)


@pytest.mark.parametrize(
    "options",
    [{"dora": torch.ones(64, 1)}, {"base_strength": 0.5}, {"function": torch.neg}, {"outputs": 256, "depth": 64}],
    ids=["DoRA", "base strength", "function", "another shape"],
)
def test_any_other_patch_is_merged_by_comfyui(make, device, launches, options):
    layer, input = patched(make("fp8"), lora_patch(), lora_patch(**options)), rows(device, 3, 256)
    assert difference(layer(input), stock(layer, input)) < 1e-5 and "gemm_kernel" not in kernels(launches)


def test_another_packs_merging_and_the_eager_setting_are_obeyed(comfyui, make, device, monkeypatch):
    layer, input = patched(make("fp8"), lora_patch()), rows(device, 3, 256)
    with Scope(Setting(kernel="eager")).active():
        assert torch.equal(layer(input), stock(layer, input))
    monkeypatch.setattr(comfyui.lora, "calculate_weight", lambda patches, weight, *_, **__: -weight)
    assert difference(layer(input), stock(layer, input)) < 1e-5


def test_an_error_leaves_the_layer_its_lora(make, device):
    layer = patched(make("fp8"), lora_patch())
    with pytest.raises(ValueError, match="does not fit"):
        layer(rows(device, 3, 100))
    assert len(layer.weight_function) == 1


def test_it_takes_a_fraction_of_stocks_memory(make, device, no_launches):
    layer, peaks = patched(make("fp8", 1024, 1024), lora_patch(1024, 1024, 32)), []
    for call in (layer, lambda x: stock(layer, x)):
        with Allocations() as allocations:
            call(rows(device, 8, 1024, dtype=torch.bfloat16))
        peaks.append(allocations.peak)
    assert peaks[0] < peaks[1] / 10


@pytest.mark.parametrize("room", [False, True], ids=["streamed", "given room"])
def test_dynamic_vram_merges_only_into_a_weight_that_stays(comfyui, make, device, merges, room):
    """It places weights on a GPU alone, so this takes over from where one has arrived."""
    from comfy.memory_management import interpret_gathered_like, tensors_to_geometries, vram_aligned_size
    from comfy.model_patcher import LowVramPatch

    from comfyui_amd_kernels.patches.lora import unmerged

    layer, input, patch = make(torch.float32), rows(device, 3, 256), lora_patch()
    function = layer.weight_lowvram_function = LowVramPatch("weight", {"weight": [patch]})
    geometry = tensors_to_geometries([layer.weight, layer.bias])
    arrived = torch.empty(vram_aligned_size(geometry), dtype=torch.uint8, device=device)
    for place, tensor in zip(interpret_gathered_like(geometry, arrived), (layer.weight, layer.bias), strict=True):
        place.copy_(tensor)
    layer.seed_key = "layer"
    layer._prefetch = {"signature": room or None, "resident": False, "needs_cast": False}
    layer._prefetch |= {"xfer_dest": arrived, "cast_geometry": geometry}
    with unmerged(layer, input) as lora:
        weight, _ = comfyui.ops.resolve_cast_module_with_vbar(layer, input.dtype, device, input.dtype, None, False)
    assert bool(merges) == room == (lora.low_rank is None) and layer.weight_lowvram_function is function
    whole = weight if room else weight + lora.low_rank.up @ lora.low_rank.down
    assert difference(whole, function(layer.weight.clone())) < 1e-6
