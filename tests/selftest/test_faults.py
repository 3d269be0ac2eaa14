"""Each fault, injected into a real child process."""

import os
import re

import psutil
import pytest
import torch

from .altered import Program, alter, is_running, launches, wait_for, with_cases

REASONS = {
    "AbortsCompiler": "the compiler ended the process .*LLVM ERROR: Cannot select",
    "CompilerComplains": "the compiler printed error: invalid instruction",
    "Faults": "ended the process|illegal memory access",
    "FaultsWhenTimed": "ended the process|illegal memory access",
    "Hangs": "gave no answer",
    "WritesPastOutput": "wrote outside its buffers",
    "WritesBeforeInput": "wrote outside its buffers",
    "WritesIntoInput": "wrote into its input xq",
    "WrongNumbers": "returned wrong numbers",
    "LeavesUnwritten": "returned NaN",
}
SHORT_HANGS = {"selftest/supervisor.py": "STEP_SECONDS['run'] = 4"}

pytestmark = pytest.mark.windows


@pytest.fixture(scope="module")
def tested(tmp_path_factory, device):
    root = alter(
        tmp_path_factory.mktemp("faults"), *REASONS, "Right", "HangsOnce", "AbortsCompilerOnce", extra=SHORT_HANGS
    )
    with Program(root, device) as program:
        program.service.WAIT_SECONDS = 900
        program.call()
        yield program


@pytest.mark.parametrize("plan", REASONS)
def test_a_fault_is_blamed_on_its_kernel(tested, plan):
    trial = tested.trials()[plan]
    assert trial.outcome == "failed" and re.search(REASONS[plan], trial.reason)


def test_testing_resumes_after_each_fault_and_one_mishap_is_no_proof(tested):
    passed = {name for name, trial in tested.trials().items() if trial.outcome == "passed"}
    assert passed - {"cuda", "hip"} == {"eager", "Right", "HangsOnce", "AbortsCompilerOnce"}
    assert tested.trials()["Right"].times["small"][0] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_what_failed_is_never_launched_here_in_any_dtype(tested, dtype):
    assert tested.call(scope=tested.scope("triton"), dtype=dtype).implementation in set(
        tested.ops["apply_rope"].plans
    ) - set(REASONS)
    assert not {launch["plan"] for launch in launches(tested.root) if launch["pid"] == os.getpid()} & set(REASONS)


def test_a_failure_costs_that_op_alone(tested):
    assert tested.call("rms_rope", tested.scope("triton")).implementation == "triton"


def test_each_launch_is_on_disk_first(tested):
    in_children = [launch for launch in launches(tested.root) if launch["pid"] != os.getpid()]
    assert len(in_children) > len(REASONS)
    for launch in in_children:
        assert launch["marks"] == 1 or ["apply_rope", "bfloat16", launch["plan"]] in launch["marks"][0]
    assert not list(tested.root.parent.rglob("*.in-flight"))


def test_a_warm_start_starts_no_child(tested, device, monkeypatch):
    with Program(tested.root, device) as again:
        again.forbid_children(monkeypatch)
        assert again.call()[:2] == tested.call()[:2]
        assert "not tested" not in again.call().reason


def test_out_of_memory_means_later_and_a_run_never_switches(tmp_path, device):
    with Program(alter(tmp_path, "RunsOutOfMemory"), device) as program:
        run = program.scope()
        assert program.call(scope=run).reason == "not tested yet: out of memory"
        assert "RunsOutOfMemory" not in program.trials()
        assert [entry["reason"] for entry in program.service.status()["put_off"]] == ["out of memory"]

        program.service.test_before_load(program.gpu, [], (program.root / "room").touch)
        assert program.trials()["RunsOutOfMemory"].outcome == "passed"
        assert not program.service.status()["put_off"]
        assert program.call(scope=run, rows=5).reason == "not tested yet: out of memory"
        assert "not tested" not in program.call().reason


def test_a_full_gpu_starts_no_child(tmp_path, device, monkeypatch):
    with Program(alter(tmp_path, "Right"), device) as program:
        monkeypatch.setattr(program.module("selftest.room"), "free_memory", lambda *_: 2**30)
        program.forbid_children(monkeypatch)
        assert "no GPU memory to spare" in program.call().reason
        program.service.test_before_load(program.gpu, [], lambda: None)
        assert ["2 GiB" in entry["reason"] for entry in program.service.status()["put_off"]] == [True]


def test_the_machines_trouble_is_stored_nowhere_and_the_repair_works(tmp_path, device):
    root = alter(tmp_path, "NeedsTheMachine")
    troubles = {
        "a C compiler that fails": "CalledProcessError",
        "no RAM": "out of memory",
        "no RAM in LLVM": "out of memory",
    } | ({"a full disk": "No space left"} if os.path.exists("/dev/full") else {})
    with Program(root, device) as program:
        for trouble, words in troubles.items():
            (root / "trouble").write_text(trouble)
            assert words in program.call().reason
            assert not any(trial.failed for trial in Program(root, device).store.trials().values())
        (root / "trouble").write_text("no RAM")
        assert "just now" in program.call(scope=program.scope("triton")).reason
        (root / "trouble").unlink()
        assert program.call(scope=program.scope("triton")).implementation == "NeedsTheMachine"
        program.call()
        assert program.trials()["NeedsTheMachine"].outcome == "passed"


def test_a_failed_preflight_names_the_remedy_stores_nothing_and_is_waited_for_once(
    tmp_path, device, monkeypatch, caplog
):
    real_error = "def preflight(gpu): import triton.runtime.build as b; "
    real_error += " b.compile_module_from_src('int x;', os.urandom(8).hex())"
    monkeypatch.setenv("CC", "no-such-cc")
    root = alter(tmp_path, "Right", extra={"selftest/toolchain.py": real_error})
    with Program(root, device) as program:
        assert "C compiler" in program.call().reason
        program.forbid_children(monkeypatch)
        assert "C compiler" in program.call("rms_rope").reason
        program.service.test_before_load(program.gpu, [program.task("adaln")], pytest.fail)
        (trouble,) = program.service.status()["trouble"]
        report = program.module("selftest.report").report()
        assert "unset it" in trouble["remedy"] and trouble["remedy"] in caplog.text
        assert any(trouble["remedy"] in trap for trap in report["traps"])
        assert not program.store.trials() and not launches(root)


def test_without_triton_nobody_waits(tmp_path, device, monkeypatch):
    root = alter(tmp_path, "Right", extra={"dispatch/candidates.py": "triton_fault = lambda: 'Triton does not load'"})
    with Program(root, device) as program:
        program.forbid_children(monkeypatch)
        assert "Triton does not load" in program.call().reason


def test_no_child_starts_in_a_load_or_outlasts_a_wait_where_its_memory_is_counted_on(tmp_path, device, monkeypatch):
    with Program(alter(tmp_path, "Right"), device) as program:
        service, free = program.service, iter([3 * 2**30] * 2 + [2**30])
        with service.loading():
            assert program.call().reason == "not tested yet: a model is loading"
        service.set_host(service.Host(promised=lambda gpu: 2 * 2**30))
        monkeypatch.setattr(program.module("selftest.room"), "free_memory", lambda *_: next(free))
        assert "no GPU memory to spare" in program.call().reason and not launches(program.root)
        service.test_before_load(program.gpu, [], lambda: None)
        assert program.trials()["Right"].outcome == "passed" and not is_running(launches(program.root)[0]["pid"])


def test_the_background_leaves_a_gpu_alone_that_another_program_uses(tmp_path, device, monkeypatch):
    with Program(alter(tmp_path, "Right"), device) as program:
        program.forbid_children(monkeypatch)
        monkeypatch.setattr(program.module("selftest.background"), "is_busy", lambda device: True)
        program.service.set_host(program.service.Host(usual_tasks=lambda: {program.gpu: [program.task()]}))
        (entry,) = wait_for(lambda: program.service.status()["put_off"])
        assert entry["reason"] == "another program is using the GPU"


class Cancelled(BaseException):
    pass


def test_cancelling_ends_the_child_and_blames_nobody(tmp_path, device):
    with Program(alter(tmp_path, "Hangs"), device) as program:
        seen = []

        def tick(done, total):
            seen.append((done, total, program.service.status()["testing"]))
            if launches(program.root):
                raise Cancelled

        program.service.set_host(program.service.Host(new_progress=lambda: tick))
        with pytest.raises(Cancelled):
            program.call()
        done, total, (status,) = seen[-1]
        assert (done, total) == (0, 1) and status["task"] == "apply_rope in bfloat16"
        assert not is_running(launches(program.root)[0]["pid"])
        assert not program.trials() and not list(tmp_path.rglob("*.in-flight"))


def test_a_slow_op_goes_on_by_case_in_later_runs_and_starves_no_other(tmp_path, device):
    extra = with_cases(4) | {"selftest/timing.py": "MOST_SECONDS = 0", "selftest/schedule.py": "SLICE_SECONDS = 0"}
    root = alter(tmp_path, "Slow", extra=extra)
    with Program(root, device) as program:
        program.service.WAIT_SECONDS = 0
        program.service.set_host(program.service.Host(prompt=lambda: "the same"))
        assert program.call().reason == "not tested yet: it took over 0 s"
        assert "0 s of this prompt" in program.call("int8_linear").reason
    with Program(root, device) as restarted:
        order = []
        tasks, schedule = (
            [restarted.task(), restarted.task("int8_linear")],
            restarted.service.schedule_for(restarted.gpu),
        )
        schedule.run(tasks, lambda *_: None, schedule.for_runs, finished=lambda task: order.append(task.op.name))
        assert order == ["int8_linear", "apply_rope"]
        assert list(restarted.trials()["Slow"].errors) == [f"tiny {n}" for n in range(4)]
    assert len({launch["pid"] for launch in launches(root) if launch["tokens"] == 1}) == 1
    assert "unfinished" not in restarted.store.path.read_text()


def test_a_retry_convicts_once_however_many_turns_it_takes(tmp_path, device):
    root = alter(tmp_path, "WrongNumbers", "Right", extra=with_cases(3) | {"selftest/schedule.py": "SLICE_SECONDS = 0"})
    with Program(root, device) as program:
        schedule = program.service.schedule_for(program.gpu)
        schedule.run([program.task()], lambda *_: None, schedule.for_runs, 60, redo=("passed", "failed"))
        assert (program.trials()["WrongNumbers"].outcome, program.trials()["Right"].outcome) == ("failed", "passed")
    assert [launch["plan"] for launch in launches(root)].count("WrongNumbers") == 2  # the first case's two draws


def test_one_reference_serves_all_and_the_child_inherits_no_tunable_op(tmp_path, device, monkeypatch):
    noting = f"""
_formula = formula
def formula(p):
    print(os.environ["PYTORCH_TUNABLEOP_ENABLED"], file=open({str(tmp_path / "references")!r}, "a"), flush=True)
    return _formula(p)
"""
    monkeypatch.setenv("PYTORCH_TUNABLEOP_ENABLED", "1")
    with Program(alter(tmp_path, "Right", "Slow", extra={"selftest/worker.py": noting}), device) as program:
        program.call()
        assert len([trial for trial in program.trials().values() if trial.errors]) >= 3
    assert (tmp_path / "references").read_text() == "0\n"


def test_times_from_a_busy_gpu_serve_this_program_and_are_not_stored(tmp_path, device):
    root = alter(tmp_path, "Right", extra={"selftest/worker.py": "is_busy = lambda device: True"})
    with Program(root, device) as program:
        assert "not tested" not in program.call().reason and program.trials()["Right"].times
    assert not Program(root, device).trials()


def test_when_we_misread_an_op_stock_runs(tmp_path, device):
    swapped = "_adaln = OPS['adaln']; OPS['adaln'] = replace(_adaln, cases=_adaln.cases[:1], "
    swapped += "problem=lambda x, scale, shift, eps=1e-6: _adaln.problem(x, shift, scale, eps))"
    with Program(alter(tmp_path, "Right", extra={"dispatch/table.py": swapped}), device) as program:
        op, decide = program.ops["adaln"], program.module("dispatch.decide")
        call = op.cases[0].build(program.module("ops.sample").Sample(device, torch.bfloat16))
        for kernel in ("auto", "triton"):
            decision = decide.decide(op, call, program.scope(kernel))
            assert decision.implementation not in op.plans and "eager and our formula disagree" in decision.reason
        assert list(program.trials("adaln")) == ["reference"]


def test_a_child_that_cannot_start_is_no_verdict(tmp_path, device):
    root = alter(tmp_path, "Right", extra={"selftest/worker.py": "raise ImportError('DLL load failed')"})
    with Program(root, device) as program:
        assert "DLL load failed" in program.call().reason
        assert not program.trials()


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
def test_rdna2_runs_int8_without_int_mm_or_the_int8_dot(tmp_path, device, monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", None)
    with Program(alter(tmp_path, "Right", arch="gfx1030"), device) as program:
        assert program.call("int8_linear").implementation in ("torch", "triton-fp16")
        trials = program.trials("int8_linear")
        assert (trials["triton"].outcome, trials["triton"].reason) == ("skipped", program.gpu.tuning.int8_gemm_risk)
        assert trials["triton-fp16"].outcome == trials["torch"].outcome == "passed"
        assert program.call("int8_linear", program.scope("triton")).implementation == "triton-fp16"


def test_a_stock_kernel_that_crashes_is_avoided_too(tmp_path, device):
    root = alter(tmp_path, "Right", extra={"selftest/worker.py": "torch._int_mm = lambda *_: os.abort()"})
    with Program(root, device) as program:
        assert program.call("int8_linear").implementation != "eager"
        trials = program.trials("int8_linear")
        assert trials["eager"].failed and trials["torch"].outcome == trials["triton"].outcome == "passed"
