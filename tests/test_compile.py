"""Compilation for AMD cards on the installed Triton. Each run is a process of its own, outside the interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_amd_kernels.kernels.gpu import triton_version

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
TARGETS = ["gfx1030", "gfx1100", "gfx1103", "gfx1151", "gfx1200", "gfx1201", "gfx942"]
UNSUPPORTED = "unsupported: eager"
TRITON = triton_version()


def _run(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def _json(*arguments):
    done = _run(*arguments, "--json")
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_every_kernel_compiles_for_every_target(pytestconfig):
    few = ["gfx1030", "gfx1151", "gfx1201"] * pytestconfig.getoption("--brief")
    status, report = _json(ROOT, "compile", "--quick", *(["--arch", *few] if few else []))
    assert [str(row) for row in report["binaries"] if row["faults"]] == [] and status == 0
    assert list(report["targets"]) == (few or TARGETS)
    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py") if path.stem != "preflight")
    kernels = set(re.findall(r"^def (\w+)_kernel\(", source, re.MULTILINE))
    for arch, verdict in report["targets"].items():
        if verdict == UNSUPPORTED:
            assert arch == "gfx1030" and TRITON >= (3, 9)
            continue
        rows = [row for row in report["binaries"] if row["arch"] == arch]
        assert {row["kernel"] for row in rows} == kernels - ({"transpose_values"} if arch == "gfx1030" else set())
        used = {name.split("_")[1] for row in rows for name in row["matrix"]}
        assert used == {"gfx1030": set(), "gfx942": {"mfma"}}.get(arch, {"wmma"})


def test_wide_rows_do_not_spill_and_load_128_bits():
    ops = ("--op", "quantize_int8_rowwise", "quantize_and_rotate_rowwise")
    status, report = _json(ROOT, "compile", "--arch", "gfx1151:xnack-", "gfx1201", *ops, "--dtype", "bfloat16")
    wide = [(row["spills"], list(row["loads"])) for row in report["binaries"] if row["case"] == "wide rows"]
    assert status == 0 and wide == [(0, ["128"])] * 4


@pytest.mark.skipif(TRITON >= (3, 9), reason="it has no RDNA2")
def test_bf16_on_rdna2_does_not_spill():
    ops = ("--op", "attention", "vae_attention")
    status, report = _json(ROOT, "compile", "--arch", "gfx1032", *ops, "--dtype", "bfloat16", "--jobs", "1")
    kernels = {"attention", "sort_tiles", "parts", "scores", "mix"}
    assert status == 0 and {row["kernel"] for row in report["binaries"]} == kernels
    assert not any(row["spills"] for row in report["binaries"])


def test_the_comparison_with_kitchen_measures_both():
    status, report = _json(ROOT, "compile", "--peers", "--arch", "gfx1151")
    ours = [row for row in report["binaries"] if row["by"] == "triton"]
    assert status == 0 and {row["op"] for row in ours} > {"apply_rope1", "int8_linear"}
    assert all(row["cost"] > 1 and not row["faults"] for row in ours)
    costs = {row["by"]: row["cost"] for row in report["binaries"] if row["op"] == "apply_rope1"}
    assert 2 * costs["triton"] < costs["kitchen"]


def test_a_new_length_needs_no_new_binary():
    done = _run(TESTS / "binaries_by_length.py")
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert "int8_linear, 2101 rows, triton" in counts
    assert [name for name, count in counts.items() if count != 1] == []


def test_a_launch_calls_tritons_launcher_as_triton_does():
    done = _run(TESTS / "launcher_arguments.py")
    assert done.returncode == 0, done.stderr


def test_each_rule_fails_a_faulty_kernel():
    arguments = ("--op", "examples", "--arch", "gfx1100", "--dtype", "float16", "--jobs", "1")
    status, report = _json(TESTS / "faulty_kernels.py", *arguments)
    rows = {row["op"]: row for row in report["binaries"]}
    faults = {name: "; ".join(row["faults"]) for name, row in rows.items()}
    assert status == 1 and report["targets"]["gfx1100"].startswith("FAILED")
    assert "power of 2" in faults["source"]
    assert "error:" in faults["ptx"]
    assert "bytes of LDS" in faults["lds"] and rows["lds"]["lds"] > 65536
    assert "spills inside a loop" in faults["spills"]
    assert "without matrix instructions" in faults["scalar"] or TRITON < (3, 6)  # which has no fp64 product
    sound = rows["sound"]
    assert not sound["faults"] and not sound["spills"] and "128" in sound["loads"]
    assert 0 < sound["registers"] <= 256 and sound["occupancy"] > 0 and sound["loop"] > 0 and sound["matrix"]


@pytest.mark.skipif(TRITON != (3, 8), reason="this abort is known from Triton 3.8")
def test_an_abort_of_llvm_is_reported_and_the_rest_goes_on():
    arguments = ("--op", "sound", "--arch", "gfx1010", "gfx1030", "--dtype", "float16", "--jobs", "1")
    done = _run(TESTS / "faulty_kernels.py", *arguments)
    assert done.returncode == 1
    assert re.search(r"^gfx1010 .* FAILED: the compiler ended the process \(SIGABRT", done.stdout, re.MULTILINE)
    assert re.search(r"^gfx1030 +ok: 1 binaries", done.stdout, re.MULTILINE)


@pytest.mark.parametrize(("option", "value"), [("--arch", "sm_90"), ("--op", "ropes"), ("--jobs", "0")])
def test_bad_input_gets_one_line(option, value):
    done = _run(ROOT, "compile", option, value)
    assert done.returncode == 2 and not done.stdout
    assert (value if option != "--jobs" else option) in done.stderr.splitlines()[-1]
