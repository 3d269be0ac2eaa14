"""Whether every private name, patch and fused block fits the ComfyUI at COMFYUI_PATH.

Where one does not, the pack runs stock's code and gives the right picture, so a test of results alone would pass.
"""

import importlib
from functools import partial

import pytest
import torch
from conv import architectures

from comfyui_amd_kernels import models, patches
from comfyui_amd_kernels.dispatch.scope import Scope, Setting

from .helpers import bound, difference
from .test_text_encoder import generate

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.every_pair, pytest.mark.latest]

FUSED = {"fusion": "triton", "attention": "triton"}
UNET = {
    "model_channels": 32, "channel_mult": [1, 1], "num_res_blocks": [1, 1], "num_head_channels": 16,
    "adm_in_channels": 8, "context_dim": 8, "transformer_depth": [0, 0], "transformer_depth_middle": -1,
    "transformer_depth_output": [0, 0, 0, 0],
}  # fmt: skip


def sampled(name, tiny, device):
    model, binding = bound(tiny.model(name, "fp8"), **FUSED)
    model.set_model_compute_dtype(torch.bfloat16)  # which our attention takes
    tiny.sample(model)
    return binding.scope.served


def of_family(name, tiny, device):
    from . import families

    model, binding = bound(families.model(name, "fp8"), **FUSED)
    model.set_model_compute_dtype(torch.bfloat16)
    families.sample(name, model)
    with Scope(binding.setting).active() as scope:
        for _, block, arguments in families.wan_calls(device).values() if name == "wan" else ():
            block(**arguments())
    return binding.scope.served | scope.served


def of_qwen_image21(tiny, device):
    from comfy.ldm.qwen_image21.model import QwenImage21TransformerBlock

    from . import families

    block, arguments = families.qwen_image21_call(QwenImage21TransformerBlock, device)
    with Scope(Setting(kernel="triton")).active() as scope:
        block(*arguments())
    return scope.served


def generated(tiny, device):
    clip, binding = bound(tiny.clip("fp8"), **FUSED)
    generate(clip)
    return binding.scope.served


def coded(name, width, tiny, device):
    from comfyui_amd_kernels.patches.runs import Binding, bind_copy
    from comfyui_amd_kernels.testbed import vae_models

    binding = Binding(Setting(kernel="triton"))
    vae = bind_copy(vae_models.vae(name, device, torch.float32, width), binding)
    latent = vae.encode(torch.rand(1, 16, 16, 3))
    encoding = binding.scope.served
    vae.decode(latent)
    return encoding | binding.scope.served


def through(builds, tiny, device):
    """Encodes and decodes a video with each network."""
    served = {}
    for build in builds:
        network = architectures.randomised(build())
        with Scope(Setting(kernel="triton")).active() as scope:
            latent = network.encode(torch.rand(1, 3, 9, 8, 8, device=device))
            network.decode(latent)
        served |= scope.served
    return served


def upscaled(tiny, device):
    from spandrel import ModelLoader

    from comfyui_amd_kernels.patches.runs import Binding, bind_copy

    model = ModelLoader(device).load_from_state_dict(architectures.UPSCALERS["ESRGAN"]().state_dict())
    bind_copy(model, binding := Binding(Setting(kernel="triton")))(torch.rand(1, 3, 4, 4, device=device))
    return binding.scope.served


def denoised(tiny, device):
    from comfyui_amd_kernels.testbed import vae_models

    unet = vae_models.unet(device, torch.float32, **UNET)
    with Scope(Setting(kernel="triton")).active() as scope:
        unet(*(torch.randn(shape, device=device) for shape in ((1, 4, 4, 4), (1,), (1, 3, 8), (1, 8))))
    return scope.served


# For each file in models/: a run that reaches all of its blocks, and ops that must be ours in it.
RUNS = {
    "flux": (partial(sampled, "flux"), {"attention", "fp8_linear"}),
    "krea2": (partial(sampled, "krea2"), {"attention", "fp8_linear"}),
    **{
        name.replace("-", "_"): (partial(of_family, name), {"attention", "fp8_linear"})
        for name in ("ltx", "minimax-h3", "qwen-image", "wan", "z-image")
    },
    "qwen_image21": (of_qwen_image21, {"fused_rows"}),
    "qwen3": (generated, {"fp8_linear"}),
    "kl_vae": (partial(coded, "flux", 32), {"conv", "vae_attention"}),
    "wan_vae": (partial(through, [architectures.wan, architectures.wan_22]), {"conv", "vae_attention"}),
    "ltx_vae": (partial(through, [architectures.ltx]), {"conv", "image_norm"}),
    "hunyuan_vae": (
        partial(through, [architectures.hunyuan, architectures.VIDEO_VAES["HunyuanVideo"].build]),
        {"conv", "vae_attention"},
    ),
    "minimax_vae": (partial(through, [architectures.minimax]), {"conv", "attention"}),
    "esrgan": (upscaled, {"conv"}),
    "unet": (denoised, {"conv"}),
}
# Where a block is newer than the oldest ComfyUI that we support: a model that came with it.
SINCE = dict.fromkeys(("ltx", "minimax_h3", "minimax_vae"), "MiniMaxH3") | {"qwen_image21": "QwenImage21"}


def test_no_name_patch_or_model_is_left_out():
    assert patches.left_out() == {}


@pytest.mark.parametrize("file", models.FILES)
@torch.inference_mode()
def test_every_block_is_fused(comfyui, tiny, device, no_launches, file):
    """Each passes the guard's comparison with the stock block, which needs no kernel."""
    run, ops = RUNS[file]
    blocks = {fusion.name for fusion in importlib.import_module(f"{models.__name__}.{file}").MODEL.fusions}
    if not blocks:
        assert not any(name.startswith(SINCE[file]) for name in vars(comfyui.supported_models))
        return
    served = run(tiny, device)
    assert {key: why for key, why in served.items() if key[1] in ("stock", "unfused", "registry")} == {}
    assert {name for name, how in served if how == "fused"} >= blocks
    assert {name for name, how in served if how.startswith("triton")} >= ops


@torch.inference_mode()
def test_the_patches_alone_reach_our_kernels_and_give_stocks_result(tiny):
    model = tiny.model("flux", "fp8")
    ours, binding = bound(model)
    assert difference(tiny.sample(ours), tiny.sample(bound(model, enabled=False)[0])) < 0.03
    assert {("apply_rope", "triton"), ("fp8_linear", "triton")} <= binding.scope.served.keys()


@torch.inference_mode()
def test_a_language_models_logits_come_from_the_stored_weight(tiny, no_launches):
    clip, binding = bound(tiny.clip("fp8", embedding=True))
    generate(clip, 1)
    transformer = clip.cond_stage_model.qwen3vl_4b.transformer
    with Scope(binding.setting).active() as scope:
        transformer.logits(torch.randn(1, 1, tiny.QWEN["hidden_size"], device=clip.patcher.load_device))
    assert {name for name, _ in scope.served} == {"fp8_linear"}
