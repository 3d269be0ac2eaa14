"""What `check --model` makes of a file."""

import json
import re
import sys
from contextlib import suppress

import pytest
import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import save, save_file

from comfyui_amd_kernels.cli import main as cli
from comfyui_amd_kernels.cli.checkpoint import read_checkpoint
from comfyui_amd_kernels.cli.safetensors_header import read_header
from comfyui_amd_kernels.dispatch.candidates import problem_of
from comfyui_amd_kernels.display import BadInput
from comfyui_amd_kernels.ops.sample import Sample
from harness import Draw, seeds

INT8 = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}


def krea2(dtype=torch.int8, marker=INT8, scale="weight_scale"):
    weights = {"txtfusion.projector.weight": torch.zeros(1, 12)}
    for name, outputs in (("blocks.0.attn.wq", 256), ("blocks.0.attn.wk", 128)):
        weights |= {f"{name}.weight": torch.zeros(outputs, 512, dtype=dtype), f"{name}.{scale}": torch.ones(outputs, 1)}
        if marker:
            weights[f"{name}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return weights


def prefixed(weights):
    return {f"model.diffusion_model.{key}": value for key, value in weights.items()}


def listed(prefix=""):
    layers = {f"{prefix}blocks.0.attn.{name}": INT8 for name in ("wq", "wk")}
    return {"_quantization_metadata": json.dumps({"layers": layers})}


@pytest.mark.parametrize(
    ("weights", "metadata", "format"),
    [
        (krea2(), None, "int8_tensorwise ConvRot"),
        (prefixed(krea2()), None, "int8_tensorwise ConvRot"),
        (krea2(marker={"format": "int8_tensorwise", "params": {"convrot": True}}), None, "int8_tensorwise ConvRot"),
        (krea2(marker=None), listed(), "int8_tensorwise ConvRot"),
        (prefixed(krea2(marker=None)), listed(), "int8_tensorwise ConvRot"),
        (prefixed(krea2(marker=None)), listed("model.diffusion_model."), "int8_tensorwise ConvRot"),
        (krea2(torch.float8_e4m3fn, None, "scale_weight"), None, "float8_e4m3fn"),
        (krea2(torch.float8_e4m3fn, None, "bias"), None, "float8_e4m3fn unscaled"),
        (krea2(torch.bfloat16, None), None, "bf16"),
    ],
)
def test_each_way_of_marking_a_format(tmp_path, weights, metadata, format):
    save_file(weights, path := tmp_path / "Modèle (1).SAFETENSORS", metadata)
    checkpoint = read_checkpoint(path)
    formats = {format: 2, "fp32": 1}
    assert checkpoint.summary() == {"file": path.name, "model": "Krea2", "formats": formats, "unknown": {}}
    assert checkpoint.rope == {"heads": [2, 1]} and "unknown" not in str(checkpoint)


@pytest.mark.parametrize(
    ("marker", "label"),
    [
        ({"format": "int8_blockwise"}, "int8_blockwise"),
        ({"convrot": True}, "I8 whose marker names no format"),
        ([1], "I8 with an unreadable marker"),
        (None, "I8 with no marker"),
        (INT8 | {"convrot_groupsize": 1024}, "int8_tensorwise whose ConvRot group does not divide its width"),
    ],
)
def test_layers_that_cannot_be_tested_are_counted(tmp_path, marker, label):
    save_file(krea2(marker=marker), path := tmp_path / "model.safetensors")
    checkpoint = read_checkpoint(path)
    assert checkpoint.unknown == checkpoint.summary()["unknown"] == {label: 2}
    assert str(checkpoint).endswith(f"linear layers: 1 in fp32; unknown and untested: 2 in {label}")
    assert not any(task.op.family == "linear" for task in checkpoint.tasks(torch.bfloat16))


@pytest.mark.parametrize("key", ["blocks.0.adaln_lora_1.weight", "blocks.0.attn.wq.lora_down.weight"])
def test_a_model_with_lora_in_a_key_is_still_a_model(tmp_path, key):
    save_file(krea2() | {key: torch.zeros(4, 8)}, path := tmp_path / "model.safetensors")
    assert read_checkpoint(path).summary()["formats"]["int8_tensorwise ConvRot"] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space, and a sparse file")
def test_a_file_larger_than_the_address_space_is_read(tmp_path):
    import resource

    size = 2**40
    header = json.dumps({"fc.weight": {"dtype": "F8_E4M3", "shape": [2**20] * 2, "data_offsets": [0, size]}}).encode()
    with (path := tmp_path / "huge.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size // 2, limits[1]))
    try:
        assert read_checkpoint(path).summary()["formats"] == {"float8_e4m3fn unscaled": 1}
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        path.unlink()


@seeds(40)
def test_a_damaged_header_is_read_as_the_library_reads_it_or_refused(tmp_path, seed):
    draw, content = Draw(seed), bytearray(save(krea2(), listed()))
    for _ in range(draw.pick(0, 1, 1, 3)):
        content[draw.random.randrange(8 + int.from_bytes(content[:8], "little"))] = draw.pick(*b'019-.e"[{},\0\xff')
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with suppress(BadInput):
        read_checkpoint(path)
    with suppress(SafetensorError):
        theirs = {key: (part["dtype"], part["shape"], part["data"]) for key, part in deserialize(bytes(content))}
        header = read_header(path)
        assert {key: (*entry[:2], header.read(entry)) for key, entry in header.entries.items()} == theirs


@pytest.mark.parametrize("name", ["krea2", "flux"])
def test_the_shapes_are_those_of_the_model_that_comfyui_loads(tiny, tmp_path, name):
    for format in tiny.FORMATS:
        save_file(
            {key: value.contiguous() for key, value in tiny.weights(name, format).items()}, path := tmp_path / format
        )
        checkpoint = read_checkpoint(path)
        layers = [layer for layer in tiny.model(name, format).model.modules() if getattr(layer, "quant_format", None)]
        linears = [task for task in checkpoint.tasks(torch.bfloat16) if task.op.family == "linear"]
        assert checkpoint.model.lower() == name
        shapes = {(check.options["outputs"], check.options["depth"]) for task in linears for check in task.shapes}
        assert format == "fp8_unscaled" or shapes == {(layer.out_features, layer.in_features) for layer in layers}
        for op, dtype, checks in checkpoint.tasks(torch.bfloat16):
            for check in checks:
                options = {name: value for name, value in check.options.items() if name != "arguments"}
                assert problem_of(op, op.cases[check.case].build(Sample("meta", dtype), **options))


def saved(weights, change=lambda content: content):
    def write(path):
        save_file(weights, path)
        path.write_bytes(change(path.read_bytes()))

    return write


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory|denied"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "git-lfs pointer"),
        (lambda path: path.write_text("\n<!DOCTYPE html><html>Sign in</html>"), "web page"),
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(99)), "GGUF"),
        (lambda path: torch.save({}, path), "pickled"),
        (lambda path: path.write_text("Invalid username or password."), "not a safetensors file"),
        (saved(krea2(), lambda content: content[:-1]), "cut off"),
        (saved(krea2(), lambda content: content[:50]), "cut off after 50 of at least"),
        (saved(krea2(), lambda content: content.replace(b"shape", b"shap\n")), "damaged"),
        (saved({"blocks.0.attn.wq.lora_down.weight": torch.zeros(4, 8)}), "LoRA"),
        (saved({"lora_unet_conv.lora_up.weight": torch.zeros(4, 8, 1, 1)}), "LoRA"),
        (saved({"fc.lora_A.weight": torch.zeros(4, 8, dtype=torch.float8_e4m3fn)}), "LoRA"),
        (saved(krea2(), lambda content: content + b"\n"), "damaged"),
        (lambda path: save_file(krea2(), path, {"_quantization_metadata": "{"}), "list of quantized layers"),
        (saved({"fc.weight": torch.zeros(4, 8, dtype=torch.int8)}), "untested: 1 in I8 with no marker"),
        (saved({"fc.weight": torch.zeros(4, 8)}), "neither Krea2 nor Flux"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, capsys, write, cause):
    write(path := tmp_path / "model.safetensors")
    assert cli.main(["check", "--model", str(path)]) == 2
    out, error = capsys.readouterr()
    assert not out and re.fullmatch(f"{re.escape(str(path))}: .*({cause}).*\n", error)
