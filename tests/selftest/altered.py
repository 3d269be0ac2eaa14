"""Copies of the pack with other plans for `apply_rope`, so that faults happen in real child processes."""

import importlib.util
import json
import shutil
import sys
import time
import uuid
from pathlib import Path

import psutil
import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PATIENCE = 240  # seconds

_TABLE = """
from dataclasses import replace
from ..kernels import faults
from ..ops.op import case

_ROPE = (case("tiny", rope.rope_call, "time", rows=3, norm=False, single=False, heads=(2, 1)),)
_LINEAR = (case("tiny", int8.linear_call, "time", rows=3, outputs=32, depth=256),)
OPS["apply_rope"] = replace(OPS["apply_rope"], plans={{name: getattr(faults, name) for name in {plans}}}, cases=_ROPE)
OPS["int8_linear"] = replace(OPS["int8_linear"], cases=_LINEAR)
"""
# In the interpreter `auto` means `triton`, so there the copy passes for a card. Only a named one gets its
# own tiles, which are slow there.
_CARD = """
_real_gpu_of = gpu_of

@cache
def gpu_of(device):
    gpu = _real_gpu_of(device)
    if not (gpu and INTERPRETED):
        return gpu
    return Gpu.named(device, {arch!r}) if {arch!r} else Gpu(device, 'gfx1100', gpu.tuning)
"""
_TUNED = """
if os.environ.get("TRITON_INTERPRET") == "1":
    tune_interpreter(__import__("types").SimpleNamespace(setattr=setattr))
"""


def alter(folder, *plans, arch=None, extra=None):
    """`extra` has lines to append, by file. Returns the copy's root."""
    root = Path(folder, "AMD Kernels (altered)")
    shutil.copytree(ROOT, root, ignore=shutil.ignore_patterns(".*", "tests", "docs", "build", "*.png"))
    shutil.copy(HERE / "faults.py", root / "kernels")
    lines = {"dispatch/table.py": _TABLE.format(plans=plans), "kernels/gpu.py": _CARD.format(arch=arch)}
    if not torch.cuda.is_available():  # the other tests keep the CPU busy
        lines["selftest/timing.py"] = "MOST_ROUNDS = 2; SLOWEST_ANSWER = 1"
        lines["selftest/guards.py"] = "BAND = 2**14"
        lines["selftest/worker.py"] = (HERE.parent / "host/testing_nodes/interpreter.py").read_text() + _TUNED
    for file, text in (*lines.items(), *(extra or {}).items()):
        with open(root / file, "a") as source:
            print(text, file=source)
    return root


def with_cases(count):
    """For `extra`: that many tiny cases of `apply_rope`, the nth with n + 1 tokens."""
    cases = f"tuple(case(f'tiny {{n}}', _ROPE[0].build, 'time', rows=n + 1) for n in range({count}))"
    return {"dispatch/table.py": f"OPS['apply_rope'] = replace(OPS['apply_rope'], cases={cases})"}


def launches(root):
    log = root / "launches.log"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    """A copy, loaded into this process under a name of its own, as a program that has just started would have it."""

    def __init__(self, root, device, verdicts=None):
        self.root, self.name = root, f"altered_{uuid.uuid4().hex}"
        spec = importlib.util.spec_from_file_location(self.name, root / "__init__.py")
        sys.modules[self.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[self.name])
        self.service, self.ops = self.module("selftest.service"), self.module("dispatch.table").OPS
        self.gpu = self.module("kernels.gpu").gpu_of(device)
        self.module("dispatch.store").keep_in(verdicts or root.parent / "verdicts")
        self.store = self.module("dispatch.store").store_for(self.gpu)

    def __enter__(self):
        self.module("selftest.backlog").FIRST_PAUSE = 0
        self.service.start()
        return self

    def __exit__(self, *error):
        self.service.stop()

    def module(self, name):
        return importlib.import_module(f"{self.name}.{name}")

    def scope(self, kernel="auto"):
        scopes = self.module("dispatch.scope")
        return scopes.Scope(scopes.Setting(kernel=kernel))

    def call(self, op="apply_rope", scope=None, dtype=torch.bfloat16, **options):
        """Makes the op's call, asserts that the result is right, and returns the decision."""
        op, decide = self.ops[op], self.module("dispatch.decide")
        call = op.cases[0].build(self.module("ops.sample").Sample(self.gpu.device, dtype, seed=1), **options)
        exact = self.module("ops.reference").formula(op.problem(**call))
        with (scope or self.scope()).active():
            result, decision = decide.run(op, call), decide.decision_for(op, call)
        assert self.module("ops.accuracy").error_of(op.problem(**call), result, exact).rms < 0.012
        return decision

    def task(self, op="apply_rope"):
        return self.module("selftest.task").Task(self.ops[op], torch.bfloat16)

    def forbid_children(self, monkeypatch):
        monkeypatch.setattr(self.module("selftest.supervisor"), "Child", None)

    def trials(self, op="apply_rope"):
        return self.store.verdict(self.ops[op], torch.bfloat16).trials
