"""A script: a tiny Qwen3 generates under dynamic VRAM, through ComfyUI's own graphs, with the pack on and off."""

import importlib
import runpy
from pathlib import Path
from unittest import mock

import comfy_aimdo.control


def start():
    """As `main.py` starts dynamic VRAM, which begins before torch is imported."""
    comfy_aimdo.control.init()
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "__init__.py"))["load_package"]()
    importlib.import_module("comfyui_amd_kernels.testbed.comfyui").import_comfyui()
    import comfy.memory_management
    import comfy.model_patcher
    from host import tiny

    tiny.weights("qwen", "fp8")  # now: under dynamic VRAM a new layer has no weight to take the shape of
    assert comfy_aimdo.control.init_devices([(0, 0)])
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
    importlib.import_module("comfyui_amd_kernels").install()


def compare(quantized_matmul):
    import comfy.model_management
    import comfy.model_prefetch
    from host import tiny
    from host.helpers import bound, difference, ours
    from host.test_text_encoder import generate

    from comfyui_amd_kernels.kernels.plan import Launch

    clip = tiny.clip("fp8")
    model = clip.cond_stage_model.qwen3vl_4b.transformer.model
    model.fixed_kv = model.prefetch_dynamic_vbars = model.graph_dynamic_vbar_blocks = True
    clip.cond_stage_model.get_dynamic_vram__units = model.get_dynamic_vram__units

    def replayed(clip):
        logits = generate(clip, 8)
        assert all(hasattr(block, "_comfy_graph") for block in model.layers)
        comfy.model_management.reset_cast_buffers()  # as after each node
        comfy.model_prefetch.cleanup_prefetch_queues()
        return logits

    wanted = replayed(bound(clip, enabled=False)[0])
    for layer in model.layers.modules():
        if quantized_matmul and hasattr(layer, "quant_format"):
            layer._full_precision_mm = False
    fused, binding = bound(clip, fusion="triton")
    constants, launch = set(), Launch.__call__

    def noted(self, *tensors):
        constants.update(self.variant[3])
        launch(self, *tensors)

    with mock.patch.object(Launch, "__call__", noted):
        errors = list(map(difference, replayed(fused), wanted))
    assert ("GATED", True) in constants, "gate and up did not share a launch"
    print(errors, binding.scope.served)
    assert [way for name, way in binding.scope.served if name == "qwen3_token"] == ["fused"]
    assert ours(binding) >= {"fp8_linear", "fused_rope"} and max(errors) < (0.15 if quantized_matmul else 0.06)


if __name__ == "__main__":
    start()
    import torch
    from comfy.model_management import supports_fp8_compute

    with torch.inference_mode():
        compare(quantized_matmul=False)
        if supports_fp8_compute():
            compare(quantized_matmul=True)
