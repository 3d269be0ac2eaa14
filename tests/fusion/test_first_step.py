"""What a fused model's first step compiles, and the memory that it and later steps take."""

import gc

import pytest
import torch
from fusing import OURS, build, call, paths
from host.helpers import Allocations, bound

pytestmark = pytest.mark.usefixtures("installed")


def through_the_node(model, enabled=True):
    return bound(model, enabled=enabled, fusion="triton", attention="triton")


def peaks(tiny, model, enabled):
    """Of the first step and the second, what is alive after the run, and what served."""
    (model, binding), found = through_the_node(model, enabled), []

    def step_ends(*_):
        found.append(watch.peak)
        watch.peak = 0

    gc.disable()  # or it might hide a cycle that holds tensors
    try:
        with Allocations() as watch:
            tiny.sample(model, steps=2, pixels=512, tokens=64, callback=step_ends)
    finally:
        gc.enable()
    return found, watch.live, binding.scope.served


@pytest.fixture
def sdpa(comfyui, monkeypatch):
    """As on a GPU. The attention that ComfyUI picks for a CPU takes so much memory that it would hide ours."""
    from comfy.ldm.flux import math
    from comfy.ldm.krea2 import model
    from comfy.ldm.modules.attention import attention_pytorch

    monkeypatch.setattr(math, "optimized_attention", attention_pytorch)
    monkeypatch.setattr(model, "optimized_attention_masked", attention_pytorch)


@pytest.mark.parametrize("name", ["krea2", "flux"])
def test_no_step_takes_more_memory_than_stocks(tiny, compiled_ahead, no_launches, sdpa, name):
    """In bf16, since `Allocations` cannot see a weight that stock expands inside a `QuantizedTensor`'s dispatch."""
    model = tiny.model(name)
    model.set_model_compute_dtype(torch.bfloat16)
    peaks(tiny, model, enabled=False)  # loads it
    (first, later), kept, served = peaks(tiny, model, enabled=True)
    (stock_first, stock_later), stock_kept, _ = peaks(tiny, model, enabled=False)
    assert paths(served)[0] and not paths(served)[1] and compiled_ahead
    assert first <= stock_first and later <= stock_later
    assert kept <= stock_kept + 64  # a few cached scalars


def test_a_failed_run_keeps_no_tensor(tiny):
    def fail(*_):
        raise torch.OutOfMemoryError

    def kept(enabled):
        patcher, _ = through_the_node(model, enabled)
        with Allocations() as watch, pytest.raises(torch.OutOfMemoryError):
            tiny.sample(patcher, steps=2, callback=fail)
        gc.collect()
        return watch.live

    model = tiny.model("krea2")
    kept(False)
    assert kept(True) <= kept(False)


def test_krea2s_prompt_is_uploaded_once(tiny):
    model, prompts = tiny.model("krea2").clone(), []

    def note(apply_model, args):
        prompts.append(args["c"]["c_crossattn"])
        return args["input"]

    model.set_model_unet_function_wrapper(note)
    tiny.sample(through_the_node(model)[0], steps=3, batch=2)
    assert len(prompts) == 3 and prompts[0] is prompts[1] is prompts[2] and len(prompts[0]) == 2


@pytest.mark.parametrize("kind", ["krea2", "double"])
def test_a_blocks_binaries_compile_together_and_once(comfyui, device, launches, compiled_ahead, kind):
    block, arguments = build(comfyui, device, kind, torch.float16, tokens=7)
    ours = call(block, OURS, arguments)[0]
    call(block, OURS, arguments)
    (together,) = compiled_ahead
    assert {launch.variant for launch in launches} <= together
    assert all(torch.isfinite(stream).all() for stream in ours)


def test_a_dry_run_merges_no_lora(comfyui, device, compiled_ahead):
    """Dynamic VRAM would keep the merged weight, which in a dry run is uninitialised memory."""
    block, arguments = build(comfyui, device, "single", tokens=7)
    merges = []
    for layer in (block.linear1, block.norm.query_norm):
        layer.weight_function = [lambda weight: merges.append(1) or weight]
    assert paths(call(block, OURS, arguments)[1])[0] and compiled_ahead
    assert len(merges) == 4
