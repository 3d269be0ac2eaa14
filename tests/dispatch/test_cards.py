"""Cards that are unlisted, or that lack something."""

import pytest
import torch

from comfyui_amd_kernels.dispatch.candidates import plan_of, problem_of
from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.kernels import tuning
from comfyui_amd_kernels.kernels.gpu import Gpu
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.ops.accuracy import error_of
from comfyui_amd_kernels.ops.int8 import linear_call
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
