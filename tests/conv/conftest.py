import os

import pytest
import torch

from comfyui_amd_kernels.kernels.conv.convolution import ConvPlan
from comfyui_amd_kernels.kernels.conv.norm import NormPlan
from comfyui_amd_kernels.kernels.gpu import INTERPRETED
from comfyui_amd_kernels.kernels.plan import allocate
from comfyui_amd_kernels.ops.reference import formula

_launched = set()


@pytest.fixture
def inference():
    with torch.inference_mode():
        yield


def _kind_of_conv(p):
    return (
        p.x.ndim,
        p.transposed,
        p.depthwise,
        p.groups > 1,
        p.padding_mode,
        p.upsample,
        p.out is None,
        max(p.stride) > 1,
    )


def _kind_of_norm(p):
    return p.x.ndim, p.kind, p.out is None


@pytest.fixture
def few_launches(monkeypatch):
    """The interpreter would take minutes over every layer of every model. So each is planned, but only the first of
    its kind is launched, and the formula stands in for the others. `EVERY_LAUNCH=1` launches all, as a GPU does.
    """

    def thin_out(plan, kind_of):
        launch = plan.__call__

        def call(self, p):
            if (kind := kind_of(p)) not in _launched and not self.launches[0].withheld:
                _launched.add(kind)
                return launch(self, p)
            return (allocate(self.out, p.x.device) if p.out is None else p.out).copy_(formula(p, torch.float32)[0])

        monkeypatch.setattr(plan, "__call__", call)

    if INTERPRETED and not os.environ.get("EVERY_LAUNCH"):
        thin_out(ConvPlan, _kind_of_conv)
        thin_out(NormPlan, _kind_of_norm)
