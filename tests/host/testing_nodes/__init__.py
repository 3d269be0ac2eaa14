"""A node pack for the test server: random conditioning in, results and what ran out. It works without our pack."""

import operator
import sys
from collections import Counter
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from .interpreter import tune_interpreter

launches = Counter()  # of our kernels, by name


def widen_tiles(setitem=operator.setitem):
    """A tiny model on the CPU multiplies row by row, and the interpreter's time goes by the number of tiles."""
    from comfyui_amd_kernels.kernels import gpu, tuning

    setitem(tuning.BY_PREFIX, "interpreter", tuning.INTERPRETER._replace(one_row=tuning.Tile(1, 1024, 256, 4)))
    gpu.gpu_of.cache_clear()


def skip_narrow_heads(setattr=setattr):
    """A tiny Krea2 reads its prompt with 20 heads of 2 channels, each a program that the interpreter runs apart."""
    from comfyui_amd_kernels.kernels.attention.plan import AttentionPlan
    from comfyui_amd_kernels.kernels.gpu import INTERPRETED
    from comfyui_amd_kernels.ops.reference import formula

    attend = AttentionPlan.__call__

    def call(self, p):
        if (p.q.shape[1], p.q.shape[3]) != (20, 2):
            return attend(self, p)
        return torch.empty_like(self._out, device=p.q.device).copy_(formula(p, torch.float32)[0])

    if INTERPRETED:
        setattr(AttentionPlan, "__call__", call)


@cache
def watch_launches():
    from comfyui_amd_kernels.kernels.gpu import INTERPRETED
    from comfyui_amd_kernels.kernels.plan import Launch

    if INTERPRETED:
        tune_interpreter(pytest.MonkeyPatch())
    skip_narrow_heads()
    launch = Launch.__call__

    def counted(self, *args, **kwargs):
        launches[self.kernel.__name__] += 1
        return launch(self, *args, **kwargs)

    Launch.__call__ = counted


def multiply_int8_anywhere():
    """On a CPU, later releases expand int8 weights, which they do on no AMD card."""
    import comfy.model_management

    if hasattr(comfy.model_management, "supports_int8_compute"):
        comfy.model_management.supports_int8_compute = lambda device=None: True


@cache
def accept_tiny_text_encoders():
    """ComfyUI hard-codes Qwen3-VL's sizes. After this it reads them from the checkpoint."""
    import comfy.sd
    import comfy.text_encoders.qwen3vl as qwen3vl

    detect, config = comfy.sd.detect_te_model, qwen3vl.QWEN3VL_CONFIGS["qwen3vl_4b"]
    vision = {"hidden_size": 64, "intermediate_size": 16, "depth": 1, "deepstack_visual_indexes": [0]}
    qwen3vl.QWEN3VL_VISION["qwen3vl_4b"] = vision

    def detect_tiny(weights):
        if "model.visual.deepstack_merger_list.0.norm.weight" not in weights:
            return detect(weights)
        vocabulary, width = weights["model.embed_tokens.weight"].shape
        qwen3vl.QWEN3VL_CONFIGS["qwen3vl_4b"] = partial(
            config,
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=len(weights["model.layers.0.mlp.up_proj.weight"]),
            num_hidden_layers=sum(key.endswith("input_layernorm.weight") for key in weights),
            num_attention_heads=2,
            num_key_value_heads=1,
        )
        return comfy.sd.TEModel.QWEN3VL_4B

    comfy.sd.detect_te_model = detect_tiny


class RandomConditioning:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"width": ("INT", {}), "tokens": ("INT", {})}}

    def run(self, width, tokens):
        random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        return ([[random(1, tokens, width), {"pooled_output": random(1, 768)}]],)


class Report:
    """Saves its input, the launches since the last report, and what served each node and each stage."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "name": ("STRING", {})}}

    def run(self, value, name):
        import folder_paths
        from comfy_execution.utils import get_executing_context

        report = {"value": value["samples"] if isinstance(value, dict) else value, "launches": dict(launches)}
        launches.clear()
        if "comfyui_amd_kernels.nodes" in sys.modules:
            from comfyui_amd_kernels.nodes.status import last_prompt, last_runs

            nodes = {run["node"]: run for run in last_runs().values()}
            report |= {"nodes": nodes, "stages": last_prompt([get_executing_context().prompt_id])["stages"]}
        torch.save(report, Path(folder_paths.get_output_directory(), f"{name}.pt"))
        return ()


NODE_CLASS_MAPPINGS = {"RandomConditioning": RandomConditioning, "Report": Report}


def _before_prompt(request):
    """By now every pack has loaded, in whatever order."""
    if "comfyui_amd_kernels.nodes" in sys.modules:
        watch_launches()
        widen_tiles()
    return request


async def _take_launches(request):
    from aiohttp import web

    answer = web.json_response(launches)
    launches.clear()
    return answer


if server := getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None):
    accept_tiny_text_encoders()
    multiply_int8_anywhere()
    server.add_on_prompt_handler(_before_prompt)
    server.routes.post("/testing/take_launches")(_take_launches)
