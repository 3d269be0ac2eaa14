"""A text encoder's layers: fp32 rows by a 16-bit weight."""

import pytest
import torch

from comfyui_amd_kernels.dispatch.scope import Scope, Setting

from .helpers import Allocations, difference
from .layers import *  # noqa: F403
from .layers import kernels, rows, stock

pytestmark = pytest.mark.every_pair
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@each_half
def test_fp32_rows_keep_their_precision(make, device, launches, dtype):
    from comfyui_amd_kernels.patches.layer_ops import linear_ops

    layer, input = make(dtype), rows(device, 2, 10, 256) * 1e6  # T5's pass fp16's range
    assert difference(layer(input), stock(layer, input)) < 1e-5
    assert kernels(launches) == ["parts_kernel", "gemm_kernel"]
    assert linear_ops(layer, torch.float32) == {f"{'fp16' if dtype == torch.float16 else 'bf16'}_weight_linear"}


@each_half
def test_one_pass_rounds_the_rows_to_16_bits(make, device, launches, dtype):
    layer, input = make(dtype), rows(device, 20, 256) * 1e6
    with Scope(Setting(kernel="triton", one_pass=True)).active():
        assert 1e-5 < difference(layer(input), stock(layer, input)) < torch.finfo(dtype).eps
    assert dict(launches[-1].variant[3])["PARTS"] == 1


@each_half
def test_16_bit_rows_and_the_eager_setting_stay_with_torch(make, device, launches, dtype):
    layer, input = make(dtype), rows(device, 20, 256)
    assert torch.equal(layer(input.to(dtype)), stock(layer, input.to(dtype)))
    with Scope(Setting(overrides={"linear": "eager"})).active():
        assert torch.equal(layer(input), stock(layer, input))
    assert not launches


def test_many_rows_go_in_pieces(make, device, launches, monkeypatch):
    monkeypatch.setattr("comfyui_amd_kernels.patches.borrow._FEWEST_AT_ONCE", 20)
    layer, input = make(torch.float16, outputs=16), rows(device, 3, 15, 256)
    assert difference(layer(input), stock(layer, input)) < 1e-5
    assert kernels(launches).count("gemm_kernel") == 3


@pytest.mark.parametrize("count", [100, 9000])
def test_it_takes_no_more_memory_than_stock(make, device, no_launches, count):
    layer, input, peaks = make(torch.bfloat16, 2048, 64), rows(device, count, 64), []
    for call in (layer, lambda x: stock(layer, x)):
        with Allocations() as allocations:
            call(input)
        peaks.append(allocations.peak)
    assert peaks[0] <= peaks[1] + 2048 * 4  # a scale for each row
