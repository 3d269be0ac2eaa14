"""Which model and formats a .safetensors file holds, from its header. No weight is read."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..dispatch.table import usable_ops
from ..display import BadInput
from ..selftest.needs import LINEARS, diffusion_ops
from ..selftest.supervisor import Check, Task

HEAD_SIZE = 128
TOKENS = 2101
LONGEST_MARKER = 4096

_DTYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BF16": "bf16", "F16": "fp16", "F32": "fp32"}
_OTHER_FILES = {
    b"version https://git-lfs": "a git-lfs pointer, not the file itself: download it again",
    b"<": "a web page, not a checkpoint: download it again",
    b"GGUF": "a GGUF file, not safetensors",
    b"PK\x03\x04": "a zip archive or a pickled checkpoint, not safetensors",
}


class Entry(NamedTuple):
    dtype: str
    shape: list[int]


class Layer(NamedTuple):
    format: str
    options: tuple[tuple[str, Any], ...]  # for the builder of the linear's cases
    rotation: int  # ConvRot's group size, or 0

    @property
    def label(self) -> str:
        return self.format + " ConvRot" * bool(dict(self.options).get("convrot"))

    def check(self, rows: int) -> Check:
        options = dict(self.options, rows=rows)
        name = "M {rows}, N {outputs}, K {depth}".format_map(options) + ", bias" * options["bias"]
        name += f", {options['bits']} bits" if "bits" in options else ""
        if not self.rotation:
            return Check(name, 0, options)
        return Check(
            f"{name}, ConvRot {self.rotation}", 0, options | {"arguments": {"convrot_groupsize": self.rotation}}
        )


@dataclass(frozen=True)
class Checkpoint:
    file: str
    model: str
    rope: dict[str, Any] | None  # options for the builder of apply_rope's cases
    layers: Counter[Layer]
    convolutions: bool

    def summary(self) -> dict[str, Any]:
        formats = Counter(layer.label for layer in self.layers.elements())
        return {"file": self.file, "model": self.model, "formats": dict(formats.most_common())}

    def __str__(self) -> str:
        formats = ", ".join(f"{count} in {label}" for label, count in self.summary()["formats"].items())
        return f"{self.file}: {self.model}; linear layers: {formats or 'none'}"

    def tasks(self, dtype: torch.dtype) -> list[Task]:
        """Each op that the model calls, with the table's cases and then its own shapes."""
        shapes: dict[str, list[Check]] = {}
        if self.rope:
            name = "{} and {} heads".format(*self.rope["heads"])
            shapes["apply_rope"] = [Check(name, 0, self.rope | {"rows": TOKENS})]
        for layer in self.layers:
            if linear := LINEARS.get(layer.format.removesuffix(" unscaled")):
                shapes.setdefault(linear, []).extend(map(layer.check, (1, TOKENS)))
        ops = [op for op in usable_ops() if op.name in shapes or (self.convolutions and op.family == "conv")]
        if self.rope:
            ops += [op for op in diffusion_ops({layer.format for layer in self.layers}, fused=True) if op not in ops]
        return [Task(op, dtype, tuple(shapes.get(op.name, ()))) for op in ops]


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with path.open("rb"):  # for the system's own word on a missing file, a folder or a lack of permission
            pass
        with safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            entries = {key: Entry(part.get_dtype(), part.get_shape()) for key, part in slices.items()}
            layers = Counter(_layers(entries, _markers(file, entries)))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise BadInput(f"{path}: {_diagnosis(path, error)}") from None
    convolutions = any(key.endswith(".weight") and len(entry.shape) > 3 for key, entry in entries.items())
    checkpoint = Checkpoint(path.name, *_model(entries), layers, convolutions)
    if any("lora_" in key for key in entries):
        raise BadInput(f"{path}: a LoRA, not a model. Check the model that it is for.")
    if not checkpoint.tasks(torch.float32):
        raise BadInput(f"{path}: neither Krea2 nor Flux, and it has no layer in a format that our kernels take")
    return checkpoint


def _diagnosis(path: Path, error: SafetensorError) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] == b"{" and length < 2**27:
            file.seek(8)
            whole = 8 + length
            with suppress(ValueError, TypeError, AttributeError, IndexError):
                whole += max(entry.get("data_offsets", (0, 0))[1] for entry in json.loads(file.read(length)).values())
            if size < whole:
                return (
                    f"cut off after {size:,} of {'at least ' * (size < 8 + length)}{whole:,} bytes: download it again"
                )
            return f"a damaged safetensors file, or one too new for this safetensors ({str(error)[:120]!r})"
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    other = next((what for magic, what in _OTHER_FILES.items() if start.startswith(magic)), "not a safetensors file")
    return other if size else "an empty file"


def _markers(file: Any, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Each quantized layer's settings: a few bytes of JSON, in the header or in a tensor of their own."""
    markers: dict[str, Any] = {}
    for key, entry in entries.items():
        if key.endswith(".comfy_quant") and entry.dtype == "U8" and sum(entry.shape) <= LONGEST_MARKER:
            with suppress(ValueError):
                markers[key.removesuffix(".comfy_quant")] = json.loads(file.get_tensor(key).tobytes())
    with suppress(ValueError, KeyError, TypeError):
        markers |= json.loads((file.metadata() or {})["_quantization_metadata"])["layers"]
    return {name: marker for name, marker in markers.items() if isinstance(marker, dict)}


def _layers(entries: Mapping[str, Entry], markers: Mapping[str, Any]) -> Iterator[Layer]:
    for key, weight in entries.items():
        name = key.removesuffix(".weight")
        if name == key or len(weight.shape) != 2 or 0 in weight.shape or "embed_tokens" in name:
            continue
        # The header's list may name layers without the prefix that their tensors have.
        marker = markers.get(name) or markers.get(name.removeprefix("model.diffusion_model."), {})
        marker = (marker["params"] if isinstance(marker.get("params"), dict) else {}) | marker
        format = str(marker.get("format") or _unmarked_format(name, entries))
        outputs, depth = weight.shape
        form: dict[str, Any] = {}
        if format == "int8_tensorwise":
            form["convrot"] = bool(marker.get("convrot"))
        elif format in ("nvfp4", "convrot_w4a4"):
            depth *= 2
        elif format == "asym_w4a8_int8" and (groups := entries.get(f"{name}.weight_s_rel")) and groups.shape:
            columns = groups.shape[-1] * _size(marker, "group_size", 16) or 2 * depth
            form, depth = {"bits": depth * 8 // columns}, columns
        options = {"outputs": outputs, "depth": depth, "bias": f"{name}.bias" in entries, **form}
        rotated = form.get("convrot") or format in ("convrot_w4a4", "asym_w4a8_int8")
        yield Layer(format, tuple(options.items()), _size(marker, "convrot_groupsize", 256) if rotated else 0)


def _size(marker: Mapping[str, Any], name: str, default: int) -> int:
    return int(marker[name]) if str(marker.get(name)).isdecimal() else default


def _unmarked_format(name: str, entries: Mapping[str, Entry]) -> str:
    """The older scaled fp8 has a scale beside each weight."""
    dtype = entries[f"{name}.weight"].dtype
    scaled = f"{name}.scale_weight" in entries or f"{name}.weight_scale" in entries
    return _DTYPES.get(dtype, dtype) + " unscaled" * (dtype.startswith("F8") and not scaled)


def _model(entries: Mapping[str, Entry]) -> tuple[str, dict[str, Any] | None]:
    def heads(suffix: str) -> int:
        found = (entry for key, entry in entries.items() if key.removeprefix("model.diffusion_model.") == suffix)
        return next((max(entry.shape[0] // HEAD_SIZE, 1) for entry in found if entry.shape), 0)

    if heads("txtfusion.projector.weight"):
        return "Krea2", {"heads": [heads(f"blocks.0.attn.{name}.weight") or 1 for name in ("wq", "wk")]}
    if heads("img_in.weight") and (count := heads("double_blocks.0.img_attn.proj.weight")):
        return "Flux", {"heads": [count, count], "packed": True}
    return "a text encoder" if any("embed_tokens" in key for key in entries) else "another model", None
