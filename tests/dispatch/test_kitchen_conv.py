"""comfy-kitchen's convolution as the peer of ours. Its eager backend stands where a ROCm machine has HIP's."""

import pytest
import torch
from comfy_kitchen import registry

from comfyui_amd_kernels.dispatch.candidates import kitchen_runner
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.ops import peers
from comfyui_amd_kernels.ops.accuracy import error_of
from comfyui_amd_kernels.ops.conv import CONV
from comfyui_amd_kernels.ops.reference import formula
from comfyui_amd_kernels.ops.sample import Sample

pytestmark = pytest.mark.skipif("fp16_conv3d" not in registry._capabilities["eager"], reason="an older comfy-kitchen")

NOT_KITCHENS = {"a patch embedding", "circular, in groups", "audio, 31 taps", "transposed", "transposed, depthwise"}


@pytest.fixture(autouse=True)
def hip(monkeypatch):
    monkeypatch.setitem(registry._backends, "hip", registry._backends["eager"])
    monkeypatch.setitem(registry._capabilities, "hip", {"fp16_conv3d"})
    monkeypatch.setattr(registry, "_disabled", set())
    monkeypatch.setattr(peers, "current", peers.Peers(kitchen_conv=True))


@pytest.mark.parametrize("case", [case for case in CONV.cases if case.use == "check"], ids=lambda case: case.name)
def test_it_computes_or_declines_each_case(device, case):
    call = case.build(Sample(device, torch.float16))
    problem = CONV.problem(**call)
    if case.name in NOT_KITCHENS:
        with pytest.raises(Declined):
            kitchen_runner(CONV, "hip", call)
        return
    assert error_of(problem, kitchen_runner(CONV, "hip", call)(**call), formula(problem)).rms < 2e-3


@pytest.mark.parametrize("why", ["this ComfyUI never calls it", "a visible card has no WMMA"])
def test_it_is_no_peer_where_stock_would_not_run_it(device, monkeypatch, why):
    if why.startswith("this"):
        monkeypatch.setattr(peers, "current", peers.Peers())
    else:
        monkeypatch.setitem(registry._capabilities, "hip", set())
    with pytest.raises(Declined):
        kitchen_runner(CONV, "hip", CONV.cases[0].build(Sample(device, torch.float16)))


def test_eager_is_timed_with_miopen_only_where_the_user_has_it_on(device, monkeypatch):
    seen, convolve = [], torch.nn.functional.conv2d
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda *args: seen.append(torch.backends.cudnn.enabled) or convolve(*args)
    )
    for miopen in (False, True):
        monkeypatch.setattr(peers, "current", peers.Peers(miopen=miopen))
        call = CONV.cases[0].build(Sample(device, torch.float32))
        kitchen_runner(CONV, "eager", call)(**call)
    assert seen == [False, True]
