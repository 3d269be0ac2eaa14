"""GGUF's types, against the `gguf` package."""

import gguf
import pytest
import torch

from comfyui_amd_kernels.formats.gguf import BY_TYPE
from comfyui_amd_kernels.kernels.decode import DecodePlan
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.kernels.problems import Decode, Weight
from comfyui_amd_kernels.ops.float_linears import float_call
from harness import DEVICE, GPU, TUNINGS, Draw, assert_rounded, planned, run_plan, seeds, tuned

each_type = pytest.mark.parametrize("name", BY_TYPE)


def _theirs(name, weight):
    values = gguf.quants.dequantize(weight.data.cpu().numpy(), gguf.GGMLQuantizationType[name])
    return torch.from_numpy(values).to(DEVICE).double()


@each_type
def test_any_bytes_decode_as_the_gguf_package_decodes_them(name, bounds_checked):
    format = BY_TYPE[name]
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] == (format.length, format.size)
    weight = format.sample(Draw(0, torch.float32), 5, 3 * format.length)
    want, p = _theirs(name, weight), Decode(weight, torch.float32)
    assert 0.2 < float(want.square().sum(1).mean().sqrt()) < 5
    assert_rounded(format.codes(weight), want, noise=2e-7)
    assert_rounded(run_plan(DecodePlan(GPU, p), p), want, noise=2e-7)


@each_type
@seeds(2)
def test_any_shape_and_dtype_on_any_card(name, seed, launches, bounds_checked):
    draw, format = Draw(len(BY_TYPE) * seed + list(BY_TYPE).index(name)), BY_TYPE[name]
    gpu = tuned(draw.pick(*(each for each in TUNINGS if each.dot)))
    weight = format.sample(draw, draw.pick(1, 3, 5), format.length * draw.pick(1, 3 if format.length == 32 else 2))
    x = draw.view(draw.normal(*draw.pick((1,), (2, 3), (19,)), weight.columns))
    result, w = planned(format.float_linear, float_call(x, weight), gpu), _theirs(name, weight)
    assert launches[-1].kernel.__name__ == "gemm_kernel"
    # Each weight is rounded to 16 bits.
    rounding = max(torch.finfo(x.dtype).eps, torch.finfo(torch.float16).eps)
    assert_rounded(result, x.double() @ w.T, rounding, 2 * float((x.double().square() @ w.square().T).max().sqrt()))


def test_rows_that_are_not_whole_blocks_and_blocks_off_a_word_are_refused():
    draw, format = Draw(0, torch.float16), BY_TYPE["Q4_K"]
    x = draw.normal(2, 256)
    with pytest.raises(ValueError, match="whole q4_k blocks"):
        planned(format.float_linear, float_call(x, Weight(format, draw.bytes(2, 150))))
    with pytest.raises(Declined, match="whole word"):
        planned(format.float_linear, float_call(x, Weight(format, draw.bytes(290)[2:].view(2, 144))))
