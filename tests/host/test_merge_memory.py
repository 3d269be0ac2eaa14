"""The memory that merging a LoRA takes, against stock's."""

import pytest
import torch

from .helpers import Allocations, bound, ours


@pytest.mark.parametrize("format", ["fp8", "fp8_unscaled", "int8"])
def test_a_merge_takes_no_more_than_stocks_and_keeps_only_the_weight(installed, tiny, no_launches, format):
    def load(enabled):
        model, binding = bound(tiny.with_lora(tiny.model("krea2", format)), enabled=enabled)
        (key,) = model.patches
        with torch.inference_mode(), Allocations() as watch:
            merged = model.patch_weight_to_device(key, model.load_device, return_weight=True)
        assert merged.shape == (128, 256)
        return watch.peak, watch.live, ours(binding)

    load(True)  # whatever is cached for good
    (peak, kept, ran), (stock_peak, stock_kept, _) = load(True), load(False)
    assert ran & {"stochastic_rounding_fp8", "quantize_int8_convrot_weight"}
    assert peak <= stock_peak and kept <= stock_kept
