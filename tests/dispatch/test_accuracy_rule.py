"""The rule passes a right result and fails each kind of wrong one."""

import pytest
import torch

from comfyui_amd_kernels.dispatch.candidates import problem_of
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.ops.accuracy import acceptable, error_of
from comfyui_amd_kernels.ops.int8 import linear_call
from harness import Draw, eager, exact


def _with(result, value):
    result = result.clone()
    result[0, -1, -1] = value
    return result


FAULTS = {
    "one NaN": lambda result: _with(result, torch.nan),
    "one infinity": lambda result: _with(result, torch.inf),
    "one stray value": lambda result: _with(result, result[0, -1, -1] + 0.5),
    "2% too large": lambda result: result * 1.02,
    "a row short": lambda result: result[:, 1:],
    "all zeros": torch.zeros_like,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    call = linear_call(Draw(0, torch.bfloat16), 200, 256, 256)
    problem, want, right = (
        problem_of(OPS["int8_linear"], call),
        exact("int8_linear", call),
        eager("int8_linear", **call),
    )
    allowed = error_of(problem, right, want)
    assert allowed.rms < 0.01 and acceptable(allowed, allowed, torch.bfloat16)
    assert not acceptable(error_of(problem, FAULTS[fault](right), want), allowed, torch.bfloat16)
