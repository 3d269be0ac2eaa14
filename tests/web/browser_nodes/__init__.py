"""Loaded by the browser tests' servers: a sampler that waits for the test, and a node with an optional VAE."""

import time
from pathlib import Path

import comfy.model_management
import comfy.samplers
import folder_paths


class MaybeVAE:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}, "optional": {"vae": ("VAE", {})}}

    def run(self, vae=None):
        return {"ui": {"text": [str(vae is not None)]}}


NODE_CLASS_MAPPINGS = {"MaybeVAE": MaybeVAE}


def _held(*args, _sample=comfy.samplers.KSAMPLER.sample, **kwargs):
    """While the file `hold` is there, sampling waits, and says so in it. The file `fail` makes it raise."""
    hold = Path(folder_paths.base_path, "hold")
    if hold.exists():
        hold.write_text("sampling")
    while hold.exists():
        comfy.model_management.throw_exception_if_processing_interrupted()
        time.sleep(0.02)
    if (fail := hold.with_name("fail")).exists():
        raise RuntimeError(fail.read_text())
    return _sample(*args, **kwargs)


comfy.samplers.KSAMPLER.sample = _held
