"""The GEMM's other kinds of rows: fp32 in 16-bit parts, int8 as fp16, and rows that also pass through a LoRA."""

import pytest
import torch

from comfyui_amd_kernels.dispatch.candidates import plan_of
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.formats.dense import BF16, FP16
from comfyui_amd_kernels.formats.fp8 import E4M3
from comfyui_amd_kernels.formats.int8 import INT8
from comfyui_amd_kernels.formats.table import FORMATS
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.kernels.problems import Weight
from comfyui_amd_kernels.kernels.tuning import RDNA2, RDNA3, RDNA4
from comfyui_amd_kernels.ops.float_linears import float_call
from comfyui_amd_kernels.ops.int8 import linear_call
from harness import GPU, Draw, assert_same, eager, kitchen_reads, planned, seeds, tuned

KITCHENS = [format for format in FORMATS if format.dequantizer and format.float_linear]


def _error(got, want):
    """Of the worst row."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).max())


def _matrix(weight):
    """By comfy-kitchen, or as it lies."""
    format = weight.format
    if not format.dequantizer:
        return weight.data.double()
    if format.dequantizer == "dequantize_w4a8_int8_weight" and not kitchen_reads(format.bits):
        pytest.skip("this comfy-kitchen has no storage of this width")
    return eager(format.dequantizer_for(weight), **format.dequantizer_call(weight, torch.float32)).double()


def _constants(launch):
    return dict(launch.variant[3])


@pytest.mark.parametrize("format", [FP16, BF16, *KITCHENS])
def test_fp32_rows_of_any_size_keep_their_precision_in_two_parts(format, launches):
    draw = Draw(0, torch.float32)
    weight, x = format.sample(draw, 9, 256), draw.normal(5, 256)
    x *= torch.tensor([1e-30, 1e-6, 1, 3e5, 1e30], device=x.device)[:, None]
    x[2, 7] = 2e4
    result = planned(format.float_linear, float_call(x, weight), tuned(RDNA4))
    assert _constants(launches[-1])["PARTS"] == 2 and launches[-2].kernel.__name__ == "parts_kernel"
    assert _error(result, x.double() @ _matrix(weight).T) < 1e-5


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(value):
    draw = Draw(0, torch.float32)
    x, weight = draw.normal(3, 64), FP16.sample(draw, 4, 64)
    x[1, 9], x[2] = value, 0
    result = planned(FP16.float_linear, float_call(x, weight))
    assert result.isfinite().sum(1).tolist() == [4, 0, 4] and not result[2].any()


@pytest.mark.parametrize(("format", "bound"), [(FP16, 1e-3), (BF16, 8e-3)])
def test_one_pass_rounds_the_rows_once_whatever_their_range(format, bound, launches):
    draw = Draw(0, torch.float32)
    x, weight = draw.normal(3, 256) * 1e6, format.sample(draw, 16, 256)
    result = planned(format.float_linear, float_call(x, weight) | {"one_pass": True})
    assert _constants(launches[-1])["PARTS"] == 1 and 1e-5 < _error(result, x.double() @ _matrix(weight).T) < bound


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rdna2_multiplies_int8_exactly_without_its_int8_dot(dtype, launches):
    call, gpu = linear_call(Draw(0, dtype), 19, 20, 512), tuned(RDNA2)
    assert plan_of(OPS["int8_linear"], "triton-fp16", gpu, call).risk is None
    result = planned("int8_linear", call, gpu, "triton-fp16")
    assert [launch.kernel.__name__ for launch in launches] == ["rows_kernel", "gemm_kernel"]
    assert _constants(launches[-1])["AS"] == "fp16"
    assert_same(result, planned("int8_linear", call, gpu))
    with pytest.raises(Declined, match="no int8 dot to avoid"):
        planned("int8_linear", call, tuned(RDNA3), "triton-fp16")


def test_rdna2_takes_bf16_rows_beyond_the_range_of_fp16(launches):
    draw = Draw(0, torch.bfloat16)
    x, weight = draw.normal(19, 64) * 1e9, E4M3.sample(draw, 8, 64)
    result = planned("fp8_linear", float_call(x, weight), tuned(RDNA2))
    assert launches[-1].variant[2][0] == torch.float16
    assert _error(result, x.double() @ _matrix(weight).T) < 4e-3


@seeds(24)
def test_a_lora_gives_what_merging_it_would(seed, launches, bounds_checked):
    draw = Draw(seed)
    format, outputs, rank = draw.pick(*KITCHENS), draw.pick(3, 16, 35), draw.pick(1, 4, 16, 33, 80)
    weight, x = format.sample(draw, outputs, 256), draw.view(draw.normal(*draw.pick((1,), (2, 3), (19,), (260,)), 256))
    down, up, bias = draw.normal(rank, 256) / 16, draw.normal(outputs, rank) * rank**-0.5, draw.normal(outputs)
    plan = "triton" if draw.dtype == torch.float32 else draw.pick(*OPS[format.float_linear].plans)
    gpu = GPU if len(x) > 99 else tuned(draw.pick(RDNA3, RDNA4))
    result = planned(format.float_linear, float_call(x, weight, bias) | {"down": down, "up": up}, gpu, plan)
    want = x.double() @ (_matrix(weight) + up.double() @ down.double()).T + bias
    assert launches and (result - want).norm() < (2 * torch.finfo(draw.dtype).eps + 1e-5) * want.norm()


@seeds(6)
def test_a_lora_joins_a_fused_gemm_whose_rows_are_rotated_and_quantized(seed):
    draw = Draw(seed)
    gpu, plan = draw.pick((tuned(RDNA4), "triton"), (tuned(RDNA2), "triton-fp16"))
    weight, x, gate, residual = INT8.sample(draw, 20, 256), draw.normal(1, 19, 256), *draw.normal(2, 1, 19, 20)
    down, up = draw.normal(16, 256) / 16, draw.normal(20, 16)
    codes, row_scales = planned("fused_rows", {"x": x, "rotation": 256, "levels": 127})
    call = {"codes": codes, "row_scales": row_scales, "dtype": x.dtype, "residual": residual, "gate": gate}
    result = planned(INT8.fused_gemm, call | weight._asdict() | {"down": down, "up": up}, gpu, plan)
    want = residual + gate * (x.double() @ (_matrix(weight) + up.double() @ down.double()).T)
    assert (result - want).norm() < 0.015 * want.norm()


def test_a_lora_that_does_not_fit_is_refused():
    draw = Draw(0, torch.float16)
    call = float_call(draw.normal(2, 64), E4M3.sample(draw, 8, 64))
    for lora in ({"down": draw.normal(4, 64)}, {"down": draw.normal(4, 32), "up": draw.normal(8, 4)}):
        with pytest.raises(ValueError, match="LoRA"):
            planned("fp8_linear", call | lora)


def test_a_transposed_input_needs_no_binary_for_each_length():
    draw = Draw(0, torch.float16)
    calls = [float_call(draw.normal(64, rows).T, Weight(FP16, draw.normal(8, 64))) for rows in (33, 35, 37)]
    assert len({plan_of(OPS[FP16.float_linear], "triton", GPU, call).launches[-1].variant for call in calls}) == 1
