"""Which model and formats a .safetensors file holds, from its header. No weight is read."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..dispatch.table import usable_ops
from ..display import BadInput
from ..formats.table import BY_QUANT_FORMAT
from ..selftest.needs import diffusion_ops
from ..selftest.task import Check, Task
from .safetensors_header import Entry, Header, read_header

HEAD_SIZE = 128
TOKENS = 2101
LONGEST_MARKER = 4096
PREFIX = "model.diffusion_model."

_FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
_FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
# The factors of a LoRA and its kin, in each trainer's spelling. A model's own layer may have "lora_" in its name too.
_ADAPTER = re.compile(r"[._]lora(_linear_layer)?[._](up|down|mid|A|B)(\.|$)|\.(lokr|hada|oft)_")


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
    unknown: Counter[str]  # layers that cannot be tested, by their format or by what is wrong with their marker

    def summary(self) -> dict[str, Any]:
        formats = Counter(layer.label for layer in self.layers.elements())
        counts = {"formats": dict(formats.most_common()), "unknown": dict(self.unknown.most_common())}
        return {"file": self.file, "model": self.model, **counts}

    def __str__(self) -> str:
        summary = self.summary()
        text = f"{self.file}: {self.model}; linear layers: {_listed(summary['formats']) or 'none'}"
        return f"{text}; unknown and untested: {_listed(summary['unknown'])}" if self.unknown else text

    def tasks(self, dtype: torch.dtype) -> list[Task]:
        """Each op that the model calls, with the table's cases and then its own shapes."""
        shapes: dict[str, list[Check]] = {}
        if self.rope:
            name = "{} and {} heads".format(*self.rope["heads"])
            shapes["apply_rope"] = [Check(name, 0, self.rope | {"rows": TOKENS})]
        for layer in self.layers:
            if linear := _linear_op(layer.format.removesuffix(" unscaled")):
                shapes.setdefault(linear, []).extend(map(layer.check, (1, TOKENS)))
        ops = [op for op in usable_ops() if op.name in shapes or (self.convolutions and op.family == "conv")]
        if self.rope:
            ops += [op for op in diffusion_ops({layer.format for layer in self.layers}, fused=True) if op not in ops]
        return [Task(op, dtype, tuple(shapes.get(op.name, ()))) for op in ops]


def read_checkpoint(path: Path) -> Checkpoint:
    header = read_header(path)
    entries = {key: entry for key, entry in header.entries.items() if not _ADAPTER.search(key)}
    found = list(_layers(entries, _markers(header)))
    layers = Counter(layer for layer in found if isinstance(layer, Layer))
    unknown = Counter(layer for layer in found if isinstance(layer, str))
    convolutions = any(key.endswith(".weight") and len(entry.shape) > 3 for key, entry in entries.items())
    checkpoint = Checkpoint(path.name, *_model(entries), layers, convolutions, unknown)
    if checkpoint.tasks(torch.float32):
        return checkpoint
    if len(entries) < len(header.entries):
        raise BadInput(f"{path}: a LoRA, not a model. Check the model that it is for.")
    others = f" (unknown and untested: {_listed(unknown)})" if unknown else ""
    raise BadInput(f"{path}: neither Krea2 nor Flux, and it has no layer in a format that our kernels take{others}")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} in {label}" for label, count in counts.items())


def _linear_op(quant_format: str) -> str | None:
    format = BY_QUANT_FORMAT.get(quant_format)
    return None if format is None else format.int8_linear or format.float_linear


def _markers(header: Header) -> dict[str, Any]:
    """Each quantized layer's settings: a few bytes of JSON, in the header or in a tensor of their own."""
    markers: dict[str, Any] = {}
    for key, entry in header.entries.items():
        name, _, last = key.rpartition(".")
        if last == "comfy_quant":
            markers[name] = None  # unless it can be read
            if entry.end - entry.start <= LONGEST_MARKER:
                with suppress(ValueError, RecursionError):
                    markers[name] = json.loads(header.read(entry))
    if "_quantization_metadata" in header.metadata:
        try:
            markers |= json.loads(header.metadata["_quantization_metadata"])["layers"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise BadInput(
                f"{header.path}: its list of quantized layers is damaged, so ComfyUI cannot load it"
            ) from None
    return markers


def _layers(entries: Mapping[str, Entry], markers: Mapping[str, Any]) -> Iterator[Layer | str]:
    """Each linear layer, or for one that cannot be tested, what it is stored in."""
    tensors: dict[str, dict[str, Entry]] = defaultdict(dict)
    for key, entry in entries.items():
        name, _, last = key.rpartition(".")
        tensors[name][last] = entry
    for name, own in tensors.items():
        weight = own.get("weight")
        if weight is None or len(weight.shape) != 2 or 0 in weight.shape or "embed_tokens" in name:
            continue
        # The header's list may name layers without the prefix that their tensors have.
        listed = name if name in markers else name.removeprefix(PREFIX)
        yield _marked_layer(own, markers[listed]) if listed in markers else _unmarked_layer(own)


def _marked_layer(tensors: Mapping[str, Entry], marker: Any) -> Layer | str:
    weight = tensors["weight"]
    if not isinstance(marker, dict):
        return f"{weight.dtype} with an unreadable marker"
    if not marker.get("format"):
        return f"{weight.dtype} whose marker names no format"
    name = str(marker["format"])
    if name not in BY_QUANT_FORMAT:
        return name if name.isprintable() else repr(name)
    if _linear_op(name) not in {op.name for op in usable_ops()}:
        return f"{name} (too new for this comfy-kitchen)"
    settings = (marker["params"] if isinstance(marker.get("params"), dict) else {}) | marker
    shapes = {last: entry.shape for last, entry in tensors.items()}
    depth, rotation, form = BY_QUANT_FORMAT[name].in_checkpoint(weight.shape[1], settings, shapes)
    if rotation and depth % rotation:
        return f"{name} whose ConvRot group does not divide its width"
    return _layer(name, tensors, rotation, depth=depth, **form)


def _unmarked_layer(tensors: Mapping[str, Entry]) -> Layer | str:
    weight = tensors["weight"]
    if weight.dtype in _FLOATS:
        return _layer(_FLOATS[weight.dtype], tensors, 0, depth=weight.shape[1])
    if weight.dtype not in _FP8:
        return f"{weight.dtype} with no marker"
    scaled = "scale_weight" in tensors or "weight_scale" in tensors  # as the older scaled fp8 has
    return _layer(_FP8[weight.dtype] + ("" if scaled else " unscaled"), tensors, 0, depth=weight.shape[1])


def _layer(format: str, tensors: Mapping[str, Entry], rotation: int, **options: Any) -> Layer:
    options |= {"outputs": tensors["weight"].shape[0], "bias": "bias" in tensors}
    return Layer(format, tuple(options.items()), rotation)


def _model(entries: Mapping[str, Entry]) -> tuple[str, dict[str, Any] | None]:
    def heads(suffix: str) -> int:
        found = (entry for key, entry in entries.items() if key.removeprefix(PREFIX) == suffix)
        return next((max(entry.shape[0] // HEAD_SIZE, 1) for entry in found if entry.shape), 0)

    if heads("txtfusion.projector.weight"):
        return "Krea2", {"heads": [heads(f"blocks.0.attn.{name}.weight") or 1 for name in ("wq", "wk")]}
    if heads("img_in.weight") and (count := heads("double_blocks.0.img_attn.proj.weight")):
        return "Flux", {"heads": [count, count], "packed": True}
    return "a text encoder" if any("embed_tokens" in key for key in entries) else "another model", None
