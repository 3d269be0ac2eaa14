"""When ComfyUI's attention is sent to our kernel."""

import pytest
import torch
from fusing import OFF, OURS, difference, sample

from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from comfyui_amd_kernels.ops.sample import Sample


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({}, True),
        ({"scale": 0.05, "skip_output_reshape": True}, True),
        ({"mask": torch.ones(9, 7).tril().log()}, False),
        ({"window": 3}, False),
    ],
)
def test_comfyuis_calls(installed, device, launches, options, ours):
    from comfy.ldm.modules.attention import attention_pytorch

    from comfyui_amd_kernels.patches.attention import OVERRIDE, override

    s = Sample(device, torch.float16)
    options = {name: value.to(device, s.dtype) if name == "mask" else value for name, value in options.items()}
    arguments = (s.normal(2, 9, 128), s.normal(2, 7, 128), s.normal(2, 7, 128), 2)
    with Scope(OURS).active():
        result = attention_pytorch(*arguments, transformer_options={OVERRIDE: override}, **options)
    assert len(launches) == ours
    assert difference(result, attention_pytorch(*arguments, **options)) < 2e-3


@pytest.mark.parametrize("fusion", ["triton", "eager"])
def test_a_model_reaches_the_kernel_fused_or_not(installed, tiny, fusion):
    model = tiny.model("krea2").clone()
    model.set_model_compute_dtype(torch.bfloat16)
    ours, served = sample(model, Setting(kernel="triton", overrides={"fusion": fusion}))
    assert ("attention", "triton") in served
    assert difference(ours, sample(model, OFF)[0]) < 0.03
    assert not any(
        op == "attention"
        for op, _ in sample(model, Setting(overrides={"attention": "eager", "fusion": "eager"}, kernel="triton"))[1]
    )


def attend_once(device, setting):
    from comfy.ldm.modules.attention import attention_pytorch

    from comfyui_amd_kernels.patches.attention import OVERRIDE, override

    q = Sample(device, torch.float16).normal(1, 9, 128)
    with Scope(setting).active():
        return attention_pytorch(q, q, q, 2, transformer_options={OVERRIDE: override}), attention_pytorch(q, q, q, 2)


def test_auto_keeps_an_sdpa_that_another_pack_put_in(installed, device, launches, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, **_: 2 * v)
    assert torch.equal(*attend_once(device, Setting())) and not launches


def test_comfyui_runs_the_call_when_every_candidate_has_failed(installed, device, launches, monkeypatch):
    from comfyui_amd_kernels.dispatch.store import Store
    from comfyui_amd_kernels.dispatch.verdicts import FAILED, Trial, Verdict

    failures = dict.fromkeys(("eager", "triton"), Trial(FAILED, "it faulted"))
    monkeypatch.setattr(Store, "verdict", lambda self, op, dtype, trials: Verdict(op, failures))
    assert torch.equal(*attend_once(device, OURS)) and not launches
