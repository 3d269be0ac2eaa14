"""`check` and `report`, run as users run them."""

import getpass
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_amd_kernels.cli import main as cli
from comfyui_amd_kernels.selftest.anonymous import anonymous
from comfyui_amd_kernels.testbed.comfyui import find_comfyui

from .altered import ROOT, Program, alter, launches
from .test_checkpoints import krea2

UNROTATED = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)


def command(root, *arguments, **variables):
    """Isolated, as embedded Python is: PYTHONPATH means nothing."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    line = [sys.executable, "-I", root, *arguments]
    return subprocess.run(line, env=env, cwd=root, capture_output=True, text=True, check=False)


def test_check_calls_comfy_kitchen_with_the_pack_installed(tmp_path):
    done = command(ROOT, "check", "--op", "apply_rope", "--user-directory", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"op +dtype +size +choice +error +speed-up +reason", done.stdout)
    ran = "(triton|cuda|hip)" if torch.cuda.is_available() else "triton"
    assert re.search(rf"apply_rope +Krea2 +{ran} +1\.\de-03 +\S+ +ok", done.stdout)
    assert "Self-test" in done.stderr


def test_check_tests_a_models_own_shapes_and_a_failure_bars_that_shape_alone(tmp_path, device):
    (tmp_path / "custom_nodes").mkdir()
    only_at_length = "WrongNumbers.spoil = lambda self, p, q, k: k.shape[2] > 3 and k.zero_()"
    two_ops = "OPS = {name: OPS[name] for name in ('apply_rope', 'int8_linear')}"
    lines = {"kernels/faults.py": only_at_length, "dispatch/table.py": two_ops}
    root = alter(tmp_path / "custom_nodes", "WrongNumbers", extra=lines)
    misfit = {
        "odd.weight": torch.zeros(8, 100, dtype=torch.int8),
        "odd.comfy_quant": krea2()["blocks.0.attn.wq.comfy_quant"],
    }
    few = {"few.weight": torch.zeros(1, 12, dtype=torch.int8), "few.comfy_quant": UNROTATED}
    save_file(krea2() | misfit | few, model := tmp_path / "krea2.safetensors")
    done = command(root, "check", "--model", model, "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 1 and not result["ok"] and result["model"]["model"] == "Krea2"
    failures = {row["op"]: row["failures"] for row in result["choices"]}
    assert "on '2 and 1 heads'" in failures["apply_rope"]["WrongNumbers"] and not failures["int8_linear"]
    errors = {row["shape"]: row["errors"] for row in result["shapes"]}
    assert errors["M 2101, N 128, K 512, ConvRot 256"]["triton"] < 0.02 and len(result["model"]["unknown"]) == 1
    assert {"eager", "triton"} <= set(errors["M 1, N 1, K 12"])
    assert len(list((tmp_path / "user" / "__amd_kernels").glob("*.json"))) == 1

    with Program(root, device, tmp_path / "user" / "__amd_kernels") as program:
        for heads, ours in (((2, 1), False), ((4, 2), True)):
            decision = program.call(scope=program.scope("triton"), heads=heads)
            assert (decision.implementation == "WrongNumbers") == ours

    def long_launches():
        return sum(launch["tokens"] > 3 for launch in launches(root))

    before = long_launches()
    assert "on '2 and 1 heads'" in command(root, "check", "--op", "apply_rope", "--retry").stdout
    assert long_launches() > before

    home, interpret = str(Path.home()), str(int(not torch.cuda.is_available()))
    variables = {"MIOPEN_USER_DB_PATH": f"{home}/db", "HIP_API_TOKEN": "hunter2", "HSA_OVERRIDE_GFX_VERSION": "11.0.0"}
    done = command(root, "report", TRITON_INTERPRET=interpret, **variables)
    assert done.returncode == 1
    for line in ("FAILED apply_rope, WrongNumbers", "MIOPEN_USER_DB_PATH", "- HSA_OVERRIDE_GFX_VERSION is set"):
        assert line in done.stdout
    assert not re.search(rf"{re.escape(home)}|\b{getpass.getuser()}\b|hunter2", done.stdout)


def test_check_without_triton_says_so(tmp_path):
    root = alter(tmp_path, "Right", extra={"__init__.py": "import sys; sys.modules['triton'] = None"})
    done = command(root, "check", "--op", "apply_rope", "--json", "--user-directory", tmp_path)
    result = json.loads(done.stdout)
    assert done.returncode == 1 and result["trouble"]["cause"].startswith("Triton does not load")
    assert result["choices"][0]["choice"] != "Right" and not list(tmp_path.glob("__amd_kernels/*.json"))


def test_check_does_not_say_that_unknown_layers_passed(tmp_path):
    unknown = torch.tensor(list(b'{"format": "int8_blockwise"}'), dtype=torch.uint8)
    layers = {"a": UNROTATED, "b": unknown}
    tensors = {f"{name}.weight": torch.zeros(16, 32, dtype=torch.int8) for name in layers}
    save_file(tensors | {f"{name}.comfy_quant": marker for name, marker in layers.items()}, tmp_path / "m.safetensors")
    done = command(
        alter(tmp_path, "Right"), "check", "--model", tmp_path / "m.safetensors", "--user-directory", tmp_path
    )
    assert done.returncode == 3 and "1 of the model's layers are unknown" in done.stdout
    assert "Everything passed" not in done.stdout


def test_check_times_against_the_servers_own_attention_and_the_server_takes_its_verdict(tmp_path, device, comfyui):
    noting = f"""
def _announce(name):
    from ..ops import peers
    with open({str(tmp_path / "peer")!r}, "w") as note:
        print(peers.attention_function.__name__, os.environ[peers.AOTRITON], file=note)
"""
    one_case = "OPS['attention'] = replace(OPS['attention'], cases=OPS['attention'].cases[:1])"
    root = alter(tmp_path, "Right", extra={"selftest/worker.py": noting, "dispatch/table.py": one_case})
    with Program(root, device, tmp_path / "__amd_kernels") as server:
        peers = server.module("ops.peers")
        peers.current = peers.Peers("attention_sub_quad", str(find_comfyui()), environment={peers.AOTRITON: "1"})
        server.module("selftest.peers").publish(server.gpu)
        assert command(root, "check", "--op", "attention", "--user-directory", tmp_path).returncode == 0
        assert (tmp_path / "peer").read_text() == "attention_sub_quad 1\n"
        assert server.trials("attention")["eager"].times
        peers.current = peers.Peers()
        assert not server.trials("attention")


@pytest.fixture
def report_beside(tmp_path, capsys, monkeypatch):
    def run(comfyui):
        monkeypatch.setenv("COMFYUI_PATH", str(comfyui))
        assert cli.main(["report", "--json", "--user-directory", str(tmp_path)]) in (0, 1)
        return json.loads(capsys.readouterr().out)

    return run


def test_report_as_json(tmp_path, report_beside):
    system = report_beside(tmp_path)["system"]
    assert system["torch"].startswith(torch.__version__) and system["ComfyUI"].startswith("not found")


@pytest.fixture
def changed_comfyui(comfyui, tmp_path):
    """Copies ComfyUI's code, and adds a line to one file."""

    def change(file, line):
        left = shutil.ignore_patterns(".*", "custom_nodes", "tests*", "*.json", "*.model")
        root = shutil.copytree(find_comfyui(), tmp_path / "ComfyUI", ignore=left)
        with (root / file).open("a") as source:
            print(f"\n{line}", file=source)
        return root

    return change


def test_report_lists_what_does_not_fit_comfyui(changed_comfyui, report_beside):
    data = report_beside(changed_comfyui("comfy/ops.py", "del resolve_cast_module_with_vbar"))
    assert re.fullmatch(r"[\d.]+", data["system"]["ComfyUI"])
    assert list(data["left_out"]) == ["lora"] and "resolve_cast_module_with_vbar" in data["left_out"]["lora"]


@pytest.mark.parametrize(
    ("line", "said"), [("import os; os.abort()", "it ended the process"), ("open(__file__ + 'x')", "FileNotFoundError")]
)
def test_report_outlives_a_comfyui_that_does_not_load(changed_comfyui, report_beside, tmp_path, line, said):
    version = report_beside(changed_comfyui("comfy/cli_args.py", line))["system"]["ComfyUI"]
    assert version.startswith(f"does not load ({said}") and tmp_path.name not in version


@pytest.mark.parametrize(
    "text",
    [
        r"OSError: 'C:\\Users\\Ann Lee\\.triton\\x.pyd'",
        r"cannot open C:\Users\Ann Lee\AppData\x.dll, on 'tiny'",
        r"cache=\\nas\Ann Lee\cache",
        "/opt/rocm:/home/Ann Lee/lib",
        "-I/home/Ann/include",
        r"C:\Users\O'Lee (Ann)\x",
    ],
)
def test_no_path_reaches_a_report(text):
    assert not re.search("Ann|Lee", anonymous(text))


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("cannot copy /home/Ann/a.so to /tmp/b.so: disk full", "cannot copy <path> to <path>: disk full"),
        (r"'C:\Ann Lee\a' is newer than 'D:\b c\d', so it stays", "'<path>' is newer than '<path>', so it stays"),
        (r"no access to C:\Users\Ann Mary Lee", "no access to <path>"),
        ("/home/Ann Mary Lee is not writable", "<path> is not writable"),
        (r"C:\Users\Ann van der Lee\x.py failed with 3", "<path> failed with 3"),
    ],
)
def test_the_words_around_a_path_stay(text, left):
    assert anonymous(text) == left


@pytest.mark.parametrize("arguments", [["--op", "nonesuch"], ["--device", "99"], ["--user-directory", "nonesuch"]])
def test_bad_arguments_get_one_line(capsys, arguments):
    assert cli.main(["check", *arguments]) == 2
    assert arguments[1] in capsys.readouterr().err.removesuffix("\n").splitlines()[-1]
