"""The CLIP node's setting, in encoding and in text generation."""

import weakref

import pytest
import torch

from .helpers import bound, difference, ours

TOKENS = {"qwen3vl_4b": [[(token, 1.0) for token in (5, 17, 99)]]}


@pytest.fixture(autouse=True)
def _inference(installed):
    with torch.inference_mode():
        yield


def generate(clip, tokens=2):
    """The logits of the first tokens, with the choice among them held fixed."""
    transformer, logits = clip.cond_stage_model.qwen3vl_4b.transformer, []

    def choose(scores, *args, **kwargs):
        logits.append(scores)
        return torch.tensor([[7]], device=scores.device)

    transformer.sample_token = choose
    assert clip.generate(TOKENS, max_length=tokens, seed=0) == [7] * tokens
    return torch.cat(logits)


@pytest.mark.parametrize(
    ("format", "embedding"),
    [
        pytest.param("fp8", True, marks=pytest.mark.every_pair),
        ("fp8_unscaled", True),
        ("nvfp4", False),
        pytest.param("int8", False, marks=pytest.mark.every_pair),
        ("w4a8", False),
    ],
)
def test_generation_expands_no_weight(tiny, launches, format, embedding):
    clip = tiny.clip(format, embedding=embedding)
    triton, binding = bound(clip)
    logits = generate(triton)

    kernels = [launch.kernel.__name__ for launch in launches]
    assert kernels.count("gemm_kernel") == 2 * (3 * 7 + (embedding or logits.dtype == torch.float32))
    assert "decode_kernel" not in kernels
    assert not any(op.startswith("dequantize") for op, _ in binding.scope.served)
    assert close(logits, generate(bound(clip, "eager")[0]))


def close(logits, expected):
    return difference(logits, expected) < (1e-4 if logits.dtype == torch.float32 else 0.06)


@pytest.mark.parametrize("format", ["bf16", pytest.param("fp8", marks=pytest.mark.every_pair)])
def test_new_tokens_run_fused(comfyui, tiny, launches, format):
    clip = tiny.clip(format)
    fused, binding = bound(clip, fusion="triton")
    assert close(generate(fused, 4), generate(bound(clip, enabled=False)[0], 4))
    assert ("qwen3_token", "fused") in binding.scope.served
    for_the_prompt = hasattr(comfyui.text_encoders.llama, "rope_matrix")  # later releases give it to comfy-kitchen
    assert [launch.kernel.__name__ for launch in launches].count("rope_kernel") == 3 * (3 + for_the_prompt)


@pytest.mark.parametrize(
    ("change", "gemms"), [(None, 4), ("paged in", 4), ("streamed", 7), ("another format", 6), ("patched later", 4)]
)
def test_a_norm_and_its_linears_share_a_launch_if_they_can(tiny, launches, monkeypatch, change, gemms):
    clip = tiny.clip("fp8", num_hidden_layers=1, embedding=True)
    model = clip.cond_stage_model.qwen3vl_4b.transformer.model
    block, tokens = model.layers[0], []
    if change == "another format":
        other = tiny.clip("fp8_e5m2", num_hidden_layers=1).cond_stage_model.qwen3vl_4b.transformer.model
        block.self_attn.k_proj = other.layers[0].self_attn.k_proj

    def after_token(*_):
        tokens.append([launch.kernel.__name__ for launch in launches].count("gemm_kernel"))
        if change == "patched later" and len(tokens) == 2:
            block.mlp.up_proj.weight_function = [torch.neg]

    def logits(clip):
        tokens.clear()
        block.mlp.up_proj.weight_function = []
        return generate(clip, 3)

    model.norm.register_forward_hook(after_token)
    wanted = logits(bound(clip, enabled=False)[0])
    if change in ("paged in", "streamed"):  # as dynamic VRAM marks its layers
        monkeypatch.setattr("comfyui_amd_kernels.patches.borrow.Loan.resident", False)
        for layer in block.modules():
            vars(layer)["_prefetch"] = {"resident": change == "paged in"}
    assert all(map(close, logits(bound(clip, fusion="triton")[0]), wanted))
    assert tokens[1] - tokens[0] == gemms + 1  # for the logits


def test_no_weight_is_held_after_a_generation(tiny):
    clip, binding = bound(tiny.clip("fp8"), fusion="triton")
    generate(clip, 3)
    assert ("qwen3_token", "fused") in binding.scope.served
    layer = clip.cond_stage_model.qwen3vl_4b.transformer.model.layers[1].mlp.up_proj
    weight = weakref.ref(layer.weight)
    del layer.weight
    assert weight() is None


@pytest.mark.parametrize("change", ["hook", "block"])
def test_an_altered_block_runs_as_it_is(comfyui, tiny, change):
    class Rectified(comfyui.text_encoders.llama.RMSNorm):
        forward, inplace = torch.nn.ReLU.forward, False

    clip = tiny.clip()
    blocks = clip.cond_stage_model.qwen3vl_4b.transformer.model.layers
    for block in blocks:
        if change == "hook":
            block.mlp.register_forward_hook(lambda module, args, output: -output)
        else:  # stock code that computes something else, as a later release may
            block.post_attention_layernorm.__class__ = Rectified
    fused, binding = bound(clip, fusion="triton", linear="eager", rope="eager")
    assert torch.equal(generate(fused, 3), generate(bound(clip, enabled=False)[0], 3))
    assert {"hook": "hooked", "block": "did not match"}[change] in binding.scope.served["qwen3_token", "stock"]


@pytest.mark.every_pair
def test_branches_encode_with_a_lora_before_or_after(comfyui, tiny, installed):
    def with_lora(clip):
        return comfyui.sd.load_lora_for_models(None, clip, tiny.lora("qwen"), 0.0, 1.0)[1]

    def encode(clip):
        return clip.encode_from_tokens_scheduled(TOKENS)[0][0]

    clip = tiny.clip("fp8")
    merged = with_lora(clip)
    (before, first), (after, second) = bound(merged), bound(clip)
    results = [encode(before), encode(with_lora(after))]
    off, third = bound(merged, enabled=False)
    results.append(encode(off))
    installed.uninstall()
    stock = encode(with_lora(clip))

    assert ours(first) == ours(second) >= {"fp8_linear", "stochastic_rounding_fp8"} and not third.scope.served
    assert torch.equal(results[0], results[1]) and torch.equal(results[2], stock)
    assert difference(results[0], stock) < 0.1 < difference(encode(clip), stock)
