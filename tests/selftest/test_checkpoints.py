"""What `check --model` makes of a file."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from comfyui_amd_kernels.cli import main as cli
from comfyui_amd_kernels.cli.checkpoint import read_checkpoint
from comfyui_amd_kernels.dispatch.candidates import problem_of
from comfyui_amd_kernels.ops.sample import Sample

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
        (krea2(marker={"format": "next_years"}), None, "next_years"),
        (krea2(torch.bfloat16, [1]), {"_quantization_metadata": "{"}, "bf16"),
    ],
)
def test_each_way_of_marking_a_format(tmp_path, weights, metadata, format):
    save_file(weights, path := tmp_path / "Modèle (1).SAFETENSORS", metadata)
    checkpoint = read_checkpoint(path)
    assert checkpoint.summary() == {"file": path.name, "model": "Krea2", "formats": {format: 2, "fp32": 1}}
    assert checkpoint.rope == {"heads": [2, 1]}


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
        (saved({"fc.weight": torch.zeros(4, 8)}), "neither Krea2 nor Flux"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, capsys, write, cause):
    write(path := tmp_path / "model.safetensors")
    assert cli.main(["check", "--model", str(path)]) == 2
    out, error = capsys.readouterr()
    assert not out and re.fullmatch(f"{re.escape(str(path))}: .*({cause}).*\n", error)
