"""Each fault, injected into a real child process."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch

from .altered import Program, alter, is_running, launches, wait_for

REASONS = {
    "AbortsCompiler": "the compiler ended the process .*LLVM ERROR: Cannot select",
    "CompilerComplains": "the compiler printed error: invalid instruction",
    "Faults": "ended the process|illegal memory access",
    "Hangs": "gave no answer",
    "WritesPastOutput": "wrote outside its buffers",
    "WritesBeforeInput": "wrote outside its buffers",
    "WritesIntoInput": "wrote into its input xq",
    "WrongNumbers": "returned wrong numbers",
    "LeavesUnwritten": "returned NaN",
}
SHORT_HANGS = {"selftest/supervisor.py": "STEP_SECONDS['run'] = 15"}


@pytest.fixture(scope="module")
def tested(tmp_path_factory, device):
    root = alter(tmp_path_factory.mktemp("faults"), *REASONS, "Right", extra=SHORT_HANGS)
    with Program(root, device) as program:
        program.service.WAIT_SECONDS = 900
        program.call()
        yield program


@pytest.mark.parametrize("plan", REASONS)
def test_a_fault_is_blamed_on_its_kernel(tested, plan):
    trial = tested.trials()[plan]
    assert trial.outcome == "failed" and re.search(REASONS[plan], trial.reason)


def test_testing_resumes_after_each_fault(tested):
    passed = {name for name, trial in tested.trials().items() if trial.outcome == "passed"}
    assert passed - {"cuda", "hip"} == {"eager", "Right"}
    assert tested.trials()["Right"].times["small"][0] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_what_failed_is_never_launched_here_in_any_dtype(tested, dtype):
    assert tested.call(scope=tested.scope("triton"), dtype=dtype).implementation == "Right"
    assert {launch["plan"] for launch in launches(tested.root) if launch["pid"] == os.getpid()} == {"Right"}


def test_a_failure_costs_that_op_alone(tested):
    assert tested.call("rms_rope", tested.scope("triton")).implementation == "triton"


def test_each_launch_is_on_disk_first(tested):
    in_children = [launch for launch in launches(tested.root) if launch["pid"] != os.getpid()]
    assert len(in_children) > len(REASONS)
    assert all(launch["marks"] == [["apply_rope", "bfloat16", launch["plan"]]] for launch in in_children)
    assert not list(tested.root.parent.rglob("*.in-flight"))


def test_a_warm_start_starts_no_child(tested, device, monkeypatch):
    with Program(tested.root, device) as again:
        monkeypatch.setattr(again.module("selftest.supervisor"), "Child", None)
        assert again.call()[:2] == tested.call()[:2]
        assert "not tested" not in again.call().reason


def test_out_of_memory_means_later_and_a_run_never_switches(tmp_path, device):
    with Program(alter(tmp_path, "RunsOutOfMemory"), device) as program:
        program.service.FIRST_PAUSE = 0
        run = program.scope()
        assert program.call(scope=run).reason == "not tested yet: out of memory"
        assert "RunsOutOfMemory" not in program.trials()
        assert [entry["reason"] for entry in program.service.status()["put_off"]] == ["out of memory"]

        program.service.catch_up(lambda device: (program.root / "room").touch())
        assert program.trials()["RunsOutOfMemory"].outcome == "passed"
        assert not program.service.status()["put_off"]
        assert program.call(scope=run, rows=5).reason == "not tested yet: out of memory"
        assert "not tested" not in program.call().reason


def test_a_crash_of_the_parallel_compile_alone_blames_nobody(tmp_path, device):
    with Program(alter(tmp_path, "AbortsOnThreads"), device) as program:
        program.call()
        assert program.trials()["AbortsOnThreads"].outcome == "passed"


def test_a_full_gpu_starts_no_child(tmp_path, device, monkeypatch):
    with Program(alter(tmp_path, "Right"), device) as program:
        monkeypatch.setattr(program.module("selftest.supervisor"), "_free_memory", lambda gpu: 2**30)
        monkeypatch.setattr(program.module("selftest.supervisor"), "Child", None)
        assert "2 GiB" in program.call().reason


class Cancelled(BaseException):
    pass


def test_cancelling_ends_the_child_and_blames_nobody(tmp_path, device):
    with Program(alter(tmp_path, "Hangs"), device) as program:
        seen = []

        def tick(done, total):
            seen.append((done, total, program.service.status()["testing"]))
            if launches(program.root):
                raise Cancelled

        program.service.set_host(program.service.Host(new_tick=lambda: tick))
        with pytest.raises(Cancelled):
            program.call()
        done, total, (status,) = seen[-1]
        assert 0 < done == total - 1 and status["task"] == "apply_rope in bfloat16"
        assert not is_running(launches(program.root)[0]["pid"])
        assert "Hangs" not in program.trials() and program.trials()["eager"].outcome == "passed"


def test_after_the_time_limit_stock_runs_and_the_next_op_does_not_wait(tmp_path, device, monkeypatch):
    with Program(alter(tmp_path, "Hangs"), device) as program:
        program.service.WAIT_SECONDS = 0.2
        assert program.call().reason == "not tested yet: it took over 0.2 s"
        monkeypatch.setattr(program.module("selftest.supervisor"), "Child", None)
        assert program.call("rms_rope").implementation in ("eager", "cuda", "hip")


def test_a_child_that_cannot_start_is_no_verdict(tmp_path, device):
    root = alter(tmp_path, "Right", extra={"selftest/worker.py": "raise ImportError('DLL load failed')"})
    with Program(root, device) as program:
        assert "DLL load failed" in program.call().reason
        assert not program.trials()


@pytest.fixture
def hanging(tmp_path):
    """Another program, whose child hangs in a launch. Gives the pack's root, the program, its keeper and its worker."""
    root = alter(tmp_path, "Hangs", "Right")
    script = "import runpy, sys; runpy.run_path(sys.argv[1] + '/__init__.py')['load_package']();"
    script += "from comfyui_amd_kernels.dispatch import store; from comfyui_amd_kernels.cli import main as cli;"
    script += "store._cache_folder = lambda: store.Path(sys.argv[2]); cli.main(['check', '--op', 'apply_rope'])"
    with subprocess.Popen([sys.executable, "-c", script, root, tmp_path / "verdicts"], cwd=tmp_path) as program:
        try:
            worker = psutil.Process(wait_for(lambda: launches(root))[0]["pid"])
            yield root, program, worker.parent(), worker
        finally:
            program.kill()


def test_the_child_never_outlives_the_server_and_is_not_blamed_for_its_end(hanging, device):
    root, program, keeper, worker = hanging
    watcher = Program(root, device)
    assert "Hangs" not in watcher.trials()  # its mark is on disk, but its owner is alive
    program.kill()
    wait_for(lambda: not is_running(worker.pid) and not is_running(keeper.pid))
    assert watcher.trials()["eager"].outcome == "passed" and "Hangs" not in watcher.trials()


def test_a_freeze_is_not_repeated_after_a_reboot(hanging, device):
    root, program, keeper, worker = hanging
    everything = [psutil.Process(program.pid), keeper, worker]
    for stop in (psutil.Process.suspend, psutil.Process.kill):
        for process in everything:
            with suppress(psutil.NoSuchProcess):
                stop(process)
    program.wait()
    with Program(root, device) as rebooted:
        assert rebooted.call(scope=rebooted.scope("triton")).implementation == "Right"
        assert rebooted.service.test_again()
        wait_for(lambda: not rebooted.service.status()["testing_again"])
        assert (rebooted.trials()["Hangs"].outcome, rebooted.trials()["Right"].outcome) == ("froze", "passed")
    assert [launch["plan"] for launch in launches(root)].count("Hangs") == 1


def test_testing_again_gives_way_to_a_prompt_and_never_piles_up(tmp_path, device):
    with Program(alter(tmp_path, "Right"), device) as program:
        service, busy = program.service, [False]
        with program.store.locked():
            failed = program.module("dispatch.verdicts").Trial("failed", "no compiler")
            program.store.record(("apply_rope", "bfloat16", "Right"), failed)
        others = set(psutil.Process().children())
        service.set_host(service.Host(busy=lambda: busy[0]))
        assert [service.test_again() for _ in range(3)] == [True, False, False]
        assert len(wait_for(lambda: set(psutil.Process().children()) - others)) == 1
        busy[0] = True
        wait_for(lambda: not set(psutil.Process().children()) - others)
        assert service.status()["testing_again"] and program.trials()["Right"].failed
        busy[0] = False
        wait_for(lambda: not service.status()["testing_again"])
        assert program.trials()["Right"].outcome == "passed"
        assert not set(psutil.Process().children()) - others


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can pass for another card")
def test_rdna2_runs_int8_without_int_mm_and_without_our_gemm(tmp_path, device):
    root = alter(
        tmp_path, "Right", arch="gfx1030", extra={"selftest/worker.py": "torch._int_mm = lambda *_: os.abort()"}
    )
    with Program(root, device) as program:
        decision = program.call("int8_linear")
        assert (decision.implementation, decision.reason) == ("torch", program.gpu.tuning.int8_gemm_risk)
        assert {name: trial.outcome for name, trial in program.trials("int8_linear").items()} == {
            "eager": "skipped",
            "torch": "passed",
            **dict.fromkeys(program.ops["int8_linear"].plans, "skipped"),
        }
        assert program.call("int8_linear", program.scope("triton")).implementation == "triton"


def test_a_stock_kernel_that_crashes_is_avoided_too(tmp_path, device):
    root = alter(tmp_path, "Right", extra={"selftest/worker.py": "torch._int_mm = lambda *_: os.abort()"})
    with Program(root, device) as program:
        assert program.call("int8_linear").implementation != "eager"
        trials = program.trials("int8_linear")
        assert trials["eager"].failed and trials["torch"].outcome == trials["triton"].outcome == "passed"
