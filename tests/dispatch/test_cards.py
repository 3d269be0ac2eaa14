"""Cards that are unlisted, or that lack something."""

from types import SimpleNamespace

import pytest
import torch

from comfyui_amd_kernels.dispatch.candidates import plan_of, problem_of
from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.kernels import gpu as gpu_module
from comfyui_amd_kernels.kernels import tuning
from comfyui_amd_kernels.kernels.gpu import Gpu
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.ops.accuracy import error_of
from comfyui_amd_kernels.ops.int8 import linear_call
from comfyui_amd_kernels.ops.sample import Sample
from comfyui_amd_kernels.selftest import toolchain
from harness import DEVICE, Draw, each_tuning, exact, public, tuned


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("gfx1010", tuning.RDNA1),
        ("gfx1032", tuning.RDNA2),
        ("gfx1102", tuning.RDNA3),
        ("gfx1103", tuning.RDNA3_INTEGRATED),
        ("gfx1151:xnack-", tuning.RDNA3_5),
        ("gfx1201", tuning.RDNA4),
        ("gfx942:sramecc+:xnack-", tuning.CDNA),
        ("gfx1310", tuning.DEFAULT),
        ("sm_120", tuning.NVIDIA),
    ],
)
def test_a_card_gets_the_tuning_of_its_family(arch, expected):
    gpu = Gpu.named(DEVICE, arch)
    assert gpu.tuning is expected and ":" not in gpu.arch


@pytest.fixture
def card(monkeypatch):
    """What the pack makes of a card that torch describes in this way."""

    def describe(hip, **properties):
        usual = {"name": "AMD Radeon Graphics", "is_integrated": 0, "major": 8, "minor": 8}
        found = SimpleNamespace(**usual | properties)
        for module in (gpu_module, toolchain):
            monkeypatch.setattr(module, "INTERPRETED", False)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        return gpu_module.gpu_of.__wrapped__(torch.device("cuda", 0))

    return describe


@pytest.mark.parametrize(
    ("arch", "listed"),
    [("gfx1032", True), ("gfx1153", True), ("gfx942:sramecc+:xnack-", True)]
    + [(arch, False) for arch in ("gfx1171", "gfx1154", "gfx1250", "gfx1310", "gfx1010", "gfx90c")],
)
def test_only_a_card_that_we_know_by_name_is_listed(card, arch, listed):
    assert card("7.2", gcnArchName=arch).listed == listed


@pytest.mark.parametrize(
    ("arch", "says_so", "integrated"), [("gfx1103", 0, True), ("gfx1171", 1, True), ("gfx1102", 0, False)]
)
def test_an_integrated_gpu_is_known_by_its_name_or_by_its_drivers_word(card, arch, says_so, integrated):
    assert card("7.2", gcnArchName=arch, is_integrated=says_so).integrated is integrated


def test_we_stand_aside_under_zluda_and_say_so(card):
    assert card(None, name="NVIDIA GeForce RTX 3060").listed and toolchain.known_trouble() is None
    assert card(None, name="AMD Radeon RX 6800 [ZLUDA]") is None
    assert "ZLUDA" in toolchain.known_trouble().cause


@pytest.mark.parametrize("name", ["conv", "vae_attention", "attention"])
def test_the_rx_6600_gets_our_kernels_in_bf16(name):
    gpu, op = Gpu.named(torch.device("meta"), "gfx1032"), OPS[name]
    for case in op.cases:
        assert plan_of(op, "triton", gpu, case.build(Sample("meta", torch.bfloat16))).launches


@pytest.mark.parametrize("arch", ["gfx1010", "gfx906"])
def test_a_product_that_would_abort_the_compiler_is_declined(arch):
    with pytest.raises(Declined, match=arch):
        plan_of(OPS["int8_linear"], "triton", Gpu.named(DEVICE, arch), linear_call(Draw(0), 37, 32, 256))


@each_tuning
def test_the_int8_product_is_marked_as_a_risk_only_before_rdna3(tuning):
    plan = plan_of(OPS["int8_linear"], "triton", tuned(tuning), linear_call(Draw(0), 2, 32, 256))
    assert bool(plan.risk) == (not tuning.matrix_units)


@pytest.mark.parametrize(("kernel", "runs"), [("triton", "triton"), ("eager", "torch")])
def test_int8_checkpoints_run_without_int_mm(kernel, runs, monkeypatch):
    def missing(*args):
        raise RuntimeError("HIPBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(torch, "_int_mm", missing)
    call = linear_call(Draw(0, torch.float16), 37, 512, 256)
    with Scope(Setting(kernel=kernel)).active() as scope:
        result = public("int8_linear", **call)
    assert list(scope.served) == [("int8_linear", runs)]
    assert result.dtype == torch.float16
    assert error_of(problem_of(OPS["int8_linear"], call), result, exact("int8_linear", call)).rms < 0.01
