"""Text generation as ComfyUI does it after 0.33: a fixed cache, angles updated in place, and blocks replayed."""

import contextlib
import copy
import dataclasses
import gc
import subprocess
import sys
from pathlib import Path

import comfy_kitchen
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from harness import DEVICE, needs_gpu

from . import replay
from .helpers import bound, difference, ours
from .test_text_encoder import close, generate


@pytest.fixture(autouse=True)
def host(comfyui, installed, monkeypatch):
    if not hasattr(comfyui.text_encoders.llama, "FixedKV"):
        pytest.skip("this ComfyUI has no fixed cache")
    from comfyui_amd_kernels.testbed import generation

    if DEVICE.type == "cpu":
        attention = generation.written_in(comfy_kitchen.flash_attention, replay.attention_over_a_fixed_cache)
        monkeypatch.setattr(comfy_kitchen, "flash_attention_decode", attention)
        monkeypatch.setattr(comfy_kitchen, "flash_attention_decode_is_available", lambda device: True)
    elif not comfy_kitchen.flash_attention_decode_is_available(DEVICE):
        pytest.skip("comfy-kitchen has no attention over a fixed cache on this GPU")
    with torch.inference_mode():
        yield generation


@pytest.fixture
def capture(host):
    return replay.taped if DEVICE.type == "cpu" else host.cuda_graph


def model_of(clip):
    return clip.cond_stage_model.qwen3vl_4b.transformer.model


@pytest.mark.parametrize(
    ("format", "quantized_matmul"), [("bf16", False), ("fp8", False), ("fp8", True), ("int8", True)]
)
def test_replayed_tokens_are_stocks(tiny, host, capture, format, quantized_matmul):
    clip, calls = tiny.clip(format), []
    wanted = generate(bound(clip, enabled=False)[0], 5)
    fused, binding = bound(clip, fusion="triton")
    model_of(clip).layers[1].register_forward_pre_hook(lambda *_: calls.append(None))
    with host.newer_generation(clip, capture, quantized_matmul):
        logits = generate(fused, 5)

    assert len(calls) == 3  # the prompt, one token run and one captured; two more are replayed
    assert [way for name, way in binding.scope.served if name == "qwen3_token"] == ["fused"]
    assert ours(binding) >= {"fused_rope", *{"bf16": (), "int8": ("int8_linear",)}.get(format, (f"{format}_linear",))}
    if quantized_matmul:  # the prompt's rows are then quantized
        assert difference(logits, wanted) < 0.15
    else:
        assert all(map(close, logits, wanted))


def test_one_row_is_not_quantized_for_a_card_with_fp8_units(tiny, host, launches):
    clip = tiny.clip("fp8")
    with host.newer_generation(clip, None, quantized_matmul=True):
        generate(bound(clip, fusion="triton")[0], 3)
    kernels = [launch.kernel.__name__ for launch in launches if dict(launch.variant[3]).get("FORMAT") != "bf16"]
    assert kernels.count("encode_kernel") == 3 * 7 and kernels.count("gemm_kernel") == 2 * 3 * 4


def test_with_our_linear_off_one_row_stays_in_the_cards_format(tiny, host):
    clip = tiny.clip("fp8")
    fused, binding = bound(clip, fusion="triton", linear="eager")
    with host.newer_generation(clip, None, quantized_matmul=True):
        generate(fused, 2)
    assert ("qwen3_token", "fused") in binding.scope.served and "fp8_linear" not in dict(list(binding.scope.served))


def test_0_33s_own_fixed_cache_with_angles_that_are_updated_in_place(tiny):
    clip = tiny.clip("fp8")
    wanted = generate(bound(clip, enabled=False)[0], 4)
    model_of(clip).fixed_kv = model_of(clip).graph_dynamic_vbar_blocks = True
    fused, binding = bound(clip, fusion="triton")
    assert all(map(close, generate(fused, 4), wanted))
    assert ("qwen3_token", "fused") in binding.scope.served


def test_a_cache_that_we_do_not_know_is_named(comfyui, tiny, monkeypatch):
    llama, clip = comfyui.text_encoders.llama, tiny.clip()
    paged, model = dataclasses.make_dataclass("Paged", [], bases=(llama.FixedKV,)), model_of(clip)
    model.fixed_kv, caches = True, model.init_kv_cache

    def as_paged(*args):  # later releases share the counters among caches of the plain class alone
        return [paged(**copy.deepcopy(vars(cache))) for cache in caches(*args)]

    monkeypatch.setattr(model, "init_kv_cache", as_paged)
    fused, binding = bound(clip, fusion="triton", linear="eager", rope="eager")
    assert torch.equal(generate(fused, 3), generate(bound(clip, enabled=False)[0], 3))
    assert "Paged" in binding.scope.served["qwen3_token", "stock"]


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        fresh = replay.fresh(result, (args, kwargs)).values()
        self.made += [StorageWeakRef(tensor.untyped_storage()) for tensor in fresh if tensor.device == DEVICE]
        return result


def test_a_token_keeps_no_memory(tiny, host):
    """ComfyUI records each token's allocations, and plans the next one's from them."""
    clip, counts = tiny.clip("fp8"), []

    def watched(work):
        def step():
            with Allocations() as allocations:
                work()
            gc.collect(0)
            counts.append((len(allocations.made), sum(not storage.expired() for storage in allocations.made)))

        return step

    with host.newer_generation(clip, watched):
        generate(bound(clip, fusion="triton")[0], 3)
    assert len(counts) == 3 and all(made and not kept for made, kept in counts)


def test_what_outlasts_a_token_is_made_outside_comfyuis_record(comfyui, tiny, monkeypatch):
    from comfyui_amd_kernels.patches import weights

    paused = []
    monkeypatch.setattr(
        comfyui.model_prefetch, "pause_malloc_graph", lambda: contextlib.nullcontext(paused.append(1)), raising=False
    )
    weights._one.cache_clear()
    weight = torch.zeros(4, 4, device=DEVICE).to(torch.float8_e4m3fn)
    assert weights.stored_weight(weight).scale is weights.stored_weight(weight).scale and paused == [1]


@needs_gpu
def test_0_33s_own_graphs_under_dynamic_vram():
    """In a process of its own, because dynamic VRAM is set up before torch is imported."""
    pytest.importorskip("comfy_aimdo")
    script = Path(__file__).parents[1] / "dynamic_vram_generation.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
