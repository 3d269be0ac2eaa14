"""`check` and `report`, run as users run them."""

import getpass
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_amd_kernels.cli import main as cli
from comfyui_amd_kernels.selftest.report import _anonymous

from .altered import ROOT, alter, launches
from .test_checkpoints import krea2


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


def test_check_tests_a_models_own_shapes_and_report_shows_it(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    only_at_length = "WrongNumbers.spoil = lambda self, p, q, k: k.shape[2] > 3 and k.zero_()"
    two_ops = "OPS = {name: OPS[name] for name in ('apply_rope', 'int8_linear')}"
    lines = {"kernels/faults.py": only_at_length, "dispatch/table.py": two_ops}
    root = alter(tmp_path / "custom_nodes", "WrongNumbers", extra=lines)
    misfit = {
        "odd.weight": torch.zeros(8, 100, dtype=torch.int8),
        "odd.comfy_quant": krea2()["blocks.0.attn.wq.comfy_quant"],
    }
    save_file(krea2() | misfit, model := tmp_path / "krea2.safetensors")
    done = command(root, "check", "--model", model, "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 1 and not result["ok"] and result["model"]["model"] == "Krea2"
    failures = {row["op"]: row["failures"] for row in result["choices"]}
    assert "on '2 and 1 heads'" in failures["apply_rope"]["WrongNumbers"] and not failures["int8_linear"]
    errors = {row["shape"]: row["errors"] for row in result["shapes"]}
    assert errors["M 2101, N 128, K 512, ConvRot 256"]["triton"] < 0.02 and not errors["M 1, N 8, K 100, ConvRot 256"]
    assert len(list((tmp_path / "user" / "__amd_kernels").glob("*.json"))) == 1

    before = len(launches(root))
    assert command(root, "check", "--op", "apply_rope").returncode == 1
    assert len(launches(root)) == before
    assert "on '2 and 1 heads'" in command(root, "check", "--op", "apply_rope", "--retry").stdout
    assert len(launches(root)) > before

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
    (row,) = json.loads(done.stdout)["choices"]
    assert done.returncode == 1 and row["reason"].startswith("Triton does not load") and row["choice"] != "Right"


def test_report_as_json(tmp_path, capsys):
    assert cli.main(["report", "--json", "--user-directory", str(tmp_path)]) in (0, 1)
    assert json.loads(capsys.readouterr().out)["system"]["torch"].startswith(torch.__version__)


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
    assert not re.search("Ann|Lee", _anonymous(text))


@pytest.mark.parametrize("arguments", [["--op", "nonesuch"], ["--device", "99"], ["--user-directory", "nonesuch"]])
def test_bad_arguments_get_one_line(capsys, arguments):
    assert cli.main(["check", *arguments]) == 2
    assert arguments[1] in capsys.readouterr().err.removesuffix("\n").splitlines()[-1]
