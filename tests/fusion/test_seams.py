"""What serves a model whose block we do not know: `linear_input_act`, and the calls of Qwen-Image 2.1 and Flux3."""

import comfy_kitchen
import pytest
import torch
from fusing import OFF, OURS, difference, paths
from host.helpers import written_in
from torch.nn import functional

from comfyui_amd_kernels.dispatch.scope import Scope

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture(autouse=True)
def _has_the_seam(comfyui):
    if not hasattr(comfyui.ops, "linear_input_act"):
        pytest.skip("this ComfyUI has no linear_input_act")


@torch.inference_mode()
def layer(tiny, format, device):
    """256 by 256."""
    return (
        tiny.model("krea2", format)
        .model.diffusion_model.blocks[0]
        .attn.wo.to(device, torch.bfloat16 if format == "bf16" else None)
    )


def under(setting, function, *args, **kwargs):
    with torch.inference_mode(), Scope(setting).active() as scope:
        return function(*args, **kwargs), scope.served


def random(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device, torch.bfloat16)


@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_native", "nvfp4", "int8", "w4a8"])
def test_the_activation_is_one_launch_in_every_format(comfyui, tiny, device, launches, format):
    linear, x = layer(tiny, format, device), random(device, 2, 9, 512)
    before = x.clone()
    ours, served = under(OURS, comfyui.ops.linear_input_act, linear, x, "swiglu")
    assert ("linear_input_act", "fused") in served and torch.equal(x, before)
    assert [launch.kernel.__name__ for launch in launches].count("rows_kernel") == 1
    assert difference(ours, under(OFF, comfyui.ops.linear_input_act, linear, x, "swiglu")[0]) < 0.04


def test_a_hooked_layer_and_a_bad_call_are_stocks(comfyui, tiny, device, launches):
    linear, x = layer(tiny, "bf16", device), random(device, 18, 256)
    with linear.register_forward_hook(lambda *_: x):
        assert under(OURS, comfyui.ops.linear_input_act, linear, x, "gelu_tanh")[0] is x and not launches
    with pytest.raises(KeyError):
        under(OURS, comfyui.ops.linear_input_act, linear, x, "tanh")


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("activation", ["swiglu", "rms_norm", None])
def test_the_newer_form_with_a_residual(comfyui, tiny, device, installed, monkeypatch, format, activation):
    """Flux3 adds its attention to its MLP in this way."""

    def newer(linear, x, input_act, act_weight=None, act_eps=0.0, residual=None, residual_scale=None):
        if input_act == "rms_norm":
            x = functional.rms_norm(x, x.shape[-1:], act_weight, act_eps)
        elif input_act:
            x = functional.silu(x[..., :256]) * x[..., 256:]
        return residual + linear(x) * residual_scale

    installed.uninstall()
    with monkeypatch.context() as patch:
        patch.setattr(comfyui.ops, "linear_input_act", written_in(comfyui.ops, newer))
        installed.install()
        x, vector = random(device, 2, 9, 512 if activation == "swiglu" else 256), random(device, 256)
        call = layer(tiny, format, device), x, activation, vector, 0.5, random(device, 2, 9, 256) / 4, vector.flip(0)
        ours, served = under(OURS, comfyui.ops.linear_input_act, *call)
        installed.uninstall()
    assert ("linear_input_act", "fused") in served and difference(ours, under(OFF, newer, *call)[0]) < 0.03


def test_the_norms_and_rope_of_qwen_image_2_1_and_flux3_are_ours(device, launches):
    """Both modulate a slice of the tokens again, with one vector for the batch. Flux3's q and k share a projection."""
    x, scales, gain = random(device, 2, 9, 768), random(device, 3, 1, 256), random(device, 128)
    angles = random(device, 1, 9, 1, 64).float()
    freqs = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    q, k, stream = x.chunk(3, -1)
    calls = [
        (comfy_kitchen.adaln, stream, scales[:-1], torch.zeros_like(scales[:1]), 1e-6),
        (comfy_kitchen.adaln, stream[:, :4], scales[-1:], torch.zeros_like(scales[:1]), 1e-6),
        (comfy_kitchen.rms_rope, q.view(2, 9, 2, 128), k.view(2, 9, 2, 128), freqs, gain, gain.flip(0), 1e-6),
    ]
    for count, call in enumerate(calls, 1):
        (ours, served), (stock, _) = (under(setting, *call) for setting in (OURS, OFF))
        assert list(served) == [(call[0].__name__, "triton")] and len(launches) == count
        assert difference(torch.stack(list(ours)), torch.stack(list(stock))) < 0.01


@pytest.mark.parametrize(
    ("prefix", "packed", "dtype"), [(3, True, torch.float32), (0, True, torch.float16), (7, False, torch.float32)]
)
def test_qwen_image_2_1s_block(families, device, monkeypatch, compiled_ahead, prefix, packed, dtype):
    """Its attention function may fill a cache, so the dry run and the comparison must not call it."""
    from host import newer

    from comfyui_amd_kernels.fusion.guard import Guard
    from comfyui_amd_kernels.models.qwen_image21 import BLOCK
    from comfyui_amd_kernels.patches.undo import Patches

    kind, calls = newer.qwen_image21(monkeypatch), []
    block, arguments = families.qwen_image21_call(kind, device, dtype, prefix, fused_mlp=packed)
    x, mod, pe, attend, *rest = arguments()
    with Patches() as patches:
        Guard(BLOCK).install(patches)
        ours, served = under(OURS, block, x, mod, pe, lambda *a, **k: calls.append(1) or attend(*a, **k), *rest)
        patched = under(OURS, block, *arguments({"patches": {"attn1_patch": [print]}}))[1]
    assert paths(served) == ({"qwen_image21_block"}, set()) and ours is x and calls == [1] and compiled_ahead
    assert "attn1_patch" in patched["qwen_image21_block", "stock"]
    assert difference(ours, under(OFF, block, *arguments())[0]) < (1e-4 if dtype == torch.float32 else 5e-3)
