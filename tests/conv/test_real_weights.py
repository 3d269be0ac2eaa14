"""A released VAE, fetched by name."""

import importlib

import pytest
import torch
from conv.watching import assert_all_ours

from comfyui_amd_kernels.kernels.gpu import INTERPRETED
from harness import DEVICE

pytestmark = pytest.mark.usefixtures("comfyui", "inference", "few_launches")

SIDE = 64 if INTERPRETED else 256


@pytest.fixture(scope="module")
def weights(comfyui):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    return importlib.import_module("comfy.utils").load_torch_file(file)


def test_stable_diffusions_vae_agrees_with_stock_and_gives_the_picture_back(weights):
    vae = importlib.import_module("comfy.sd").VAE(dict(weights), DEVICE, dtype=torch.float32)
    ramp = torch.linspace(0.1, 0.9, SIDE)
    picture = torch.stack([*torch.meshgrid(ramp, ramp, indexing="ij"), ramp[:, None] * ramp], -1)[None]

    def round_trip():
        torch.manual_seed(0)  # the encoder samples
        return vae.decode(vae.encode(picture))

    got, _ = assert_all_ours(round_trip, "VAE encoder", "VAE decoder", "VAE block", "vae_attention")
    assert (got.cpu() - picture).abs().mean() < 0.1
