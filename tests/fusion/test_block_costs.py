"""A block's peak memory, and torch's passes over its activations, counted on narrow blocks of the real proportions."""

import gc

import pytest
import torch
from host.helpers import Allocations, bound
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.usefixtures("installed", "no_launches")

TOKENS, WIDTH = 1024, 768
# Its blocks, its sizes, and a latent of 1,024 tokens.
FAMILIES = {
    "qwen-image": ("transformer_blocks", {"num_attention_heads": 6}, (1, 64, 64)),
    "wan": ("blocks", {"dim": WIDTH, "num_heads": 6, "ffn_dim": 2048}, (4, 32, 32)),
    "wan-5b": ("blocks", {"dim": WIDTH, "num_heads": 6, "ffn_dim": 3584}, (4, 32, 32)),
    "z-image": ("layers", {"dim": WIDTH, "n_heads": 6, "n_kv_heads": 6}, (64, 64)),
    "minimax-h3": ("blocks", {"hidden_size": WIDTH, "num_attention_heads": 8, "ffn_hidden_size": 2048}, (4, 32, 32)),
    "ltx": ("transformer_blocks", {"cross_attention_dim": WIDTH, "num_attention_heads": 6}, (4, 16, 16)),
}


class Costs(Allocations):
    """Leaves out the GEMMs' arithmetic, which is slow on a CPU."""

    def __init__(self):
        super().__init__()
        self.passes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, live = function.overloadpacket.__name__, self.live
        if name == "linear":
            function, args = torch.ops.aten.new_empty.default, (args[0], (*args[0].shape[:-1], len(args[1])))
        result = super().__torch_dispatch__(function, types, args, kwargs)
        large = any(x.numel() >= TOKENS * WIDTH // 4 for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        writes = self.live > live or function._schema.is_mutable
        if large and writes and name != "linear" and "empty" not in name:
            self.passes.append(name)
        return result


def costs(families, name, model, fusion):
    """Of the last block's call. Unfused, it still has our single ops, which take less memory than stock's."""
    from test_families import first_frame_kept

    (blocks, _, shape), found = FAMILIES[name], []
    block = getattr(model.model.diffusion_model, blocks)[-1]

    def measured(*args, **kwargs):
        for _ in range(2):  # the first makes the comparison
            with Costs() as watch:
                result = type(block).forward(block, *args, **kwargs)
        found.append(watch)
        return result

    options = first_frame_kept(families, name, model, shape) if name in ("wan-5b", "ltx") else {}
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setitem(vars(block), "forward", measured)
        families.sample(name, bound(model, fusion=fusion, attention="triton")[0], shape=shape, **options)
    return found[-1]


@pytest.mark.parametrize("format", ["bf16", "int8"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_block_takes_70_percent_of_the_memory_and_two_passes(families, monkeypatch, name, format):
    monkeypatch.setattr("comfyui_amd_kernels.fusion.linear.HALVED_FROM", 0)  # as at full size
    monkeypatch.setattr("comfy.model_management.should_use_bf16", lambda *_, **__: True)  # as on a GPU
    model = families.model(name, format, **FAMILIES[name][1])
    ours, unfused = (costs(families, name, model, fusion) for fusion in ("triton", "eager"))
    print(f"{name} {format}: {ours.peak / unfused.peak:.0%}, {ours.passes} for {len(unfused.passes)} passes")
    assert ours.peak <= 0.7 * unfused.peak
    assert len(ours.passes) <= 2 < len(unfused.passes)


@pytest.mark.latest
@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_h3_takes_less_than_a_stock_block_that_halves_its_mlp(comfyui, families, monkeypatch, format):
    """As later releases do for a long video. Until then the name means nothing."""
    monkeypatch.setattr("comfyui_amd_kernels.fusion.linear.HALVED_FROM", 0)
    monkeypatch.setattr("comfy.model_management.should_use_bf16", lambda *_, **__: True)
    model = families.model("minimax-h3", format, **FAMILIES["minimax-h3"][1])
    monkeypatch.setattr("comfy.ldm.minimax.model.MLP_CHUNK_TOKENS", 0, raising=False)
    ours, unfused = (costs(families, "minimax-h3", model, fusion) for fusion in ("triton", "eager"))
    assert ours.peak < unfused.peak


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_at_a_new_size_leaves_no_tensor_behind(families, name, format):
    model = bound(families.model(name, format), fusion="triton", attention="triton")[0]
    *others, width = families.LATENTS.get(name, (2, 2, 4))
    families.sample(name, model)
    with Allocations() as made:
        families.sample(name, model, shape=(*others, 3 * width))
    gc.collect()
    assert made.live == 0
