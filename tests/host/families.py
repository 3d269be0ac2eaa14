"""Tiny models of the families in `testbed.other_models`. Import it after ComfyUI, or through the `families` fixture."""

import importlib
from functools import cache

import comfy.ops
import comfy.supported_models
import pytest
import torch

from comfyui_amd_kernels.testbed import other_models, sampling
from comfyui_amd_kernels.testbed.models import with_lora  # noqa: F401

_WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 1, "text_dim": 32}
_LIKE_FLUX = {
    "hidden_size": 256, "num_heads": 2, "mlp_ratio": 2.0, "depth": 1, "depth_single_blocks": 1, "context_in_dim": 32,
}  # fmt: skip
SIZES = {
    "wan": _WAN,
    "wan-5b": _WAN,
    "qwen-image": {"num_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 32},
    "z-image": {
        "dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 1, "n_refiner_layers": 1, "cap_feat_dim": 32,
        "pad_tokens_multiple": 2,
    },
    "minimax-h3": {
        "hidden_size": 256, "num_layers": 1, "token_refiner_num_layers": 1, "num_attention_heads": 2,
        "ffn_hidden_size": 256, "text_dim": 32, "time_embed_hidden_size": 32, "time_embed_dim": 256,
        "adaln_curve_grid": None,
    },
    "ltx": {
        "num_layers": 1, "cross_attention_dim": 256, "audio_cross_attention_dim": 256, "attention_head_dim": 128,
        "num_attention_heads": 2, "audio_attention_head_dim": 64, "audio_num_attention_heads": 4,
        "connector_num_attention_heads": 1,
    },
    "chroma": _LIKE_FLUX | {"out_dim": 256, "hidden_dim": 32, "n_layers": 1},
    "hunyuan-video": _LIKE_FLUX,
}  # fmt: skip
LATENTS = {"qwen-image": (1, 4, 4), "z-image": (4, 4), "chroma": (4, 4), "ltx": (2, 1, 2)}  # or else (2, 2, 4)
AUDIO = {"minimax-h3": (32, 2, 2), "ltx": (8, 3, 16)}


@cache
def _weights(name, format, **sizes):
    if not hasattr(comfy.supported_models, other_models.OTHERS[name].config):
        pytest.skip(f"this ComfyUI has no {name}")
    return other_models.weights(name, format, **SIZES[name] | sizes)


def model(name, format="bf16", **sizes):
    state = {key: tensor.clone() for key, tensor in _weights(name, format, **sizes).items()}
    return other_models.load(name, state, {}, **SIZES[name] | sizes)


def latent(name, model, shape=None):
    return other_models.latent(name, model, *shape or LATENTS.get(name, (2, 2, 4)), audio=AUDIO.get(name, ()))


def sample(name, model, cfg=1.0, cond=None, shape=None, **options):
    """One step. `cond` adds to both prompts."""
    width = model.model.diffusion_model.inner_dim + 256 if name == "ltx" else 32
    prompts = [other_models.conditioning(name, 3, width, seed) for seed in (0, 1)]
    for [(_, extra)] in prompts:
        extra |= cond or {}
    start = latent(name, model, shape)
    return sampling.sample(model, sampling.Job(cfg=cfg, steps=1), *prompts, start, **options)


def _randomised(block, device, dtype):
    for name, parameter in block.named_parameters():
        gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn(parameter.shape) * (parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.3)
        parameter.data += gain
    return block.to(device, dtype).eval()


def wan_calls(device, dtype=torch.float32):
    """By name, for each of Wan's kinds of block: its fusion, a method of a tiny one, and a maker of its arguments."""
    from comfy.ldm.flux.layers import EmbedND

    torch.manual_seed(0)

    def build(file, kind, cross="t2v_cross_attn"):
        kind = getattr(importlib.import_module(f"comfy.ldm.wan.{file}"), kind)
        settings = {"operations": comfy.ops.disable_weight_init}
        return _randomised(kind(cross, 64, 128, 2, cross_attn_norm=True, operation_settings=settings), device, dtype)

    def arguments(tokens=6, frames=2, stream="x", **shapes):
        def make():
            generator = torch.Generator().manual_seed(1)

            def random(shape):
                if isinstance(shape, dict):
                    return {name: random(each) for name, each in shape.items()}
                if isinstance(shape, list):
                    return tuple(map(random, shape))
                return torch.randn(shape, generator=generator).to(device, dtype) if type(shape) is tuple else shape

            freqs = EmbedND(32, 100, [32])(torch.arange(float(tokens), device=device)[None, :, None]).movedim(1, 2)
            usual = {stream: (2, tokens, 64), "e": (2, frames, 6, 64), "context": (2, 5, 64), "context_img_len": None}
            return random(usual | shapes) | {"freqs": freqs}

        return make

    cache = {"k": (2, 9, 2, 32), "v": (2, 9, 2, 32), "end": 3}
    i2v = build("model", "WanAttentionBlock", "i2v_cross_attn")
    calls = {
        "image to video": ("wan_block", i2v, arguments(7, context_img_len=2)),
        "VACE": ("wan_block", build("model", "VaceWanAttentionBlock"), arguments(frames=1, stream="c", x=(2, 6, 64))),
        "HuMo": ("wan_audio_block", build("model", "WanAttentionBlockAudio"), arguments(audio=(2, 32, 1536))),
        "causal": (
            "wan_causal_block", build("ar_model", "CausalWanAttentionBlock"),
            arguments(kv_cache=cache, crossattn_cache={"is_init": False}),
        ),
    }  # fmt: skip
    if hasattr(comfy.supported_models, "WAN_Animate2"):
        block = build("model_animate2", "WanAnimate2Block", "i2v_cross_attn")
        poses = {"k_pose": (2, 4, 2, 32), "v_pose": (2, 4, 2, 32), "f_gen": 3, "hw": 2, "ref_strength": 0.7}
        buffers = [(2, 8, 2, 32), (2, 8, 2, 32), (2, 6, 64)]
        calls["pose"] = "wan_pose_block", block.forward_pose, arguments(context_img_len=2)
        calls["animated"] = "wan_animated_block", block.forward_gen, arguments(buffers=buffers, **poses)
    return calls


def qwen_image21_call(kind, device, dtype=torch.float32, prefix=3, **sizes):
    """A tiny block of this class, and a maker of its arguments. The first `prefix` tokens have a modulation apart."""
    from comfy.ldm.flux.layers import EmbedND
    from comfy.ldm.modules.attention import attention_pytorch

    def attend(q, k, v, heads, preferred_attention):
        return attention_pytorch(*(x.take().flatten(2) for x in (q, k, v)), heads)

    torch.manual_seed(0)
    block = _randomised(kind(64, 2, 32, operations=comfy.ops.disable_weight_init, **sizes), device, dtype)
    x, rows = (torch.randn(shape).to(device, dtype) for shape in ((2, 7, 64), (4, 3, 1, 64)))
    mod = (*((each[-1:], each[:-1]) for each in rows), x.new_zeros(1, 1, 64))
    pe = EmbedND(32, 100, [32])(torch.arange(7.0, device=device)[None, :, None]).transpose(1, 2)
    return block, lambda options=None: (x.clone(), mod, pe, attend, prefix, options or {})
