"""GGUF files for ComfyUI-GGUF's loaders. This needs the `gguf` package, which that pack installs."""

from collections.abc import Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor

from ..formats.gguf import BY_TYPE
from ..ops.sample import Sample


def write_gguf(path: Path, weights: Mapping[str, Tensor], type: str, quantize: tuple[str, ...]) -> None:
    """Matrices whose names start with one of `quantize` become random blocks: `gguf` cannot quantize the K types."""
    writer = gguf.GGUFWriter(path, "flux")  # the loader wants a name that it knows, and then goes by the keys
    format, kinds = BY_TYPE[type], gguf.GGMLQuantizationType
    for seed, (name, tensor) in enumerate(weights.items()):
        linear = tensor.ndim == 2 and name.endswith(".weight")
        if linear and name.startswith(quantize) and tensor.shape[1] % format.length == 0:
            blocks = format.sample(Sample(tensor.device, torch.float32, seed), *tensor.shape).data
            writer.add_tensor(name, blocks.cpu().numpy(), raw_dtype=kinds[type])
        elif linear:
            writer.add_tensor(name, tensor.bfloat16().view(torch.uint8).cpu().numpy(), raw_dtype=kinds.BF16)
        else:
            writer.add_tensor(name, tensor.float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
