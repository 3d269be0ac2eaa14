"""From trials to a choice."""

import comfy_kitchen
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_amd_kernels.dispatch import candidates, decide, store
from comfyui_amd_kernels.dispatch.candidates import NATIVE
from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from comfyui_amd_kernels.dispatch.table import OPS, usable_ops
from comfyui_amd_kernels.dispatch.verdicts import OUTCOMES, SIZES, Trial, Verdict
from comfyui_amd_kernels.kernels.gpu import Gpu
from comfyui_amd_kernels.ops.accuracy import Error, error_of
from comfyui_amd_kernels.ops.reference import formula
from comfyui_amd_kernels.ops.sample import Sample
from comfyui_amd_kernels.selftest.judge import wrongness

OP = OPS["fp8_linear"]
NAMES = ("eager", NATIVE, "triton", "triton-expanded")


def passed(noise=0.0, **seconds):
    return Trial("passed", times={size: (time, noise) for size, time in seconds.items()})


def verdict(*trials):
    return Verdict(OP, dict(zip(NAMES, trials, strict=False)))


def test_each_size_has_its_own_winner():
    found = verdict(*(passed(small=small, large=large) for small, large in ((9, 9), (4, 2), (1, 5), (3, 3))))
    assert found.fastest_first("small") == (("triton", "triton-expanded", NATIVE, "eager"), f"faster than {NATIVE}", 4)
    assert found.fastest_first("large").names == (NATIVE, "triton-expanded", "triton", "eager")
    assert found.ours_first("large", "").names == ("triton-expanded", "triton", "eager")


@pytest.mark.parametrize(
    ("ours", "noise", "wins"), [(0.99, 0, False), (0.9, 0, True), (0.9, 0.1, False), (0.6, 5, False), (0.4, 5, True)]
)
def test_ours_must_win_by_more_than_the_noise(ours, noise, wins):
    found = verdict(passed(small=9), passed(noise, small=1), passed(noise, small=ours), Trial("skipped"))
    assert found.fastest_first("small").names[0] == ("triton" if wins else NATIVE)


@pytest.mark.parametrize(("other", "first"), [(0.99, "triton"), (0.9, "triton-expanded")])
def test_another_plan_must_clearly_beat_the_usual_one(other, first):
    found = verdict(passed(small=9), passed(small=5), passed(small=1), passed(small=other))
    assert found.fastest_first("small").names[0] == first


@pytest.mark.every_pair
@pytest.mark.parametrize("op", usable_ops(), ids=lambda op: op.name)
def test_eager_is_not_blamed_for_its_own_rounding(op, device):
    call = op.cases[0].build(Sample(device, torch.bfloat16))
    problem = candidates.problem_of(op, call)
    exact = formula(problem)
    error = error_of(problem, candidates.kitchen_runner(op, "eager", call)(**call), exact)
    assert wrongness(op, "eager", problem, error, None) is None


def test_a_coarse_eager_does_not_lower_the_bar_for_ours(device):
    op, coarse = OPS["convrot_w4a4_linear"], Error(0.16, 0.7, 3.0)
    problem = candidates.problem_of(op, op.cases[0].build(Sample(device, torch.bfloat16)))
    assert "wrong numbers" in wrongness(op, "triton", problem, coarse, coarse)


@pytest.mark.parametrize(("ours", "order"), [(1, ("triton", NATIVE, "eager")), (9, (NATIVE, "eager", "triton"))])
def test_a_native_backend_that_declined_every_case_keeps_stocks_position(ours, order):
    found = verdict(passed(small=5), Trial("skipped"), passed(small=ours), Trial("skipped"))
    assert found.fastest_first("small").names == order and found.fallbacks(native=True) == (NATIVE, "eager")


def test_half_a_verdict_runs_what_stock_would():
    found = verdict(passed(small=9), passed(small=5), passed(small=1))
    assert found.fastest_first("small").names == (NATIVE, "eager")


def test_kitchens_triton_backend_is_never_a_candidate():
    for op in usable_ops():
        assert set(candidates.names_of(op)) - set(op.plans) <= {"eager", "torch", NATIVE}


_times = st.dictionaries(st.sampled_from(SIZES), st.tuples(st.floats(1e-6, 1), st.floats(0, 1)))
_trials = st.builds(Trial, st.sampled_from(OUTCOMES), times=_times)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(NAMES), _trials), st.sampled_from(SIZES))
def test_auto_takes_only_proved_kernels_of_ours_and_nothing_takes_a_failed_one(trials, size):
    found = Verdict(OP, trials)
    auto = found.fastest_first(size)
    assert all(trials[name].outcome == "passed" for name in auto.names if name in OP.plans)
    assert not set(found.failures) & {*auto.names, *found.ours_first(size, "").names}
    assert auto.speedup is None or auto.speedup >= 1


@pytest.fixture
def card(monkeypatch, tmp_path, device):
    """Stores trials for this device, which in the interpreter passes for a card."""
    gpu = decide.gpu_of(device)
    gpu = Gpu(device, "gfx1100" if gpu.arch == "interpreter" else gpu.arch, gpu.tuning)
    monkeypatch.setattr(decide, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(decide, "self_test", None)
    monkeypatch.setattr(store, "_folder", tmp_path)

    def record(op, **trials):
        with store.store_for(gpu).locked():
            for name in candidates.names_of(op):
                store.store_for(gpu).record((op.name, "bfloat16", name), trials.get(name, Trial("skipped")))

    return record


def rope_call(device, rows=3):
    return OPS["apply_rope"].cases[0].build(Sample(device, torch.bfloat16), rows=rows, heads=(2, 1))


@pytest.mark.parametrize(("ours", "count"), [(1, 1), (3, 0)])
def test_auto_launches_the_winner(card, device, scope, launches, ours, count):
    card(OPS["apply_rope"], eager=passed(small=2), triton=passed(small=ours))
    with Scope().active():
        comfy_kitchen.apply_rope(**rope_call(device))
    assert len(launches) == count


def test_a_new_verdict_holds_from_the_next_run(card, device, launches):
    def runs(scope):
        with scope.active():
            decide.run(OPS["apply_rope"], rope_call(device))
        return scope.served

    card(OPS["apply_rope"], eager=passed(small=2), triton=passed(small=1))
    first = Scope()
    assert list(runs(first)) == list(runs(Scope())) == [("apply_rope", "triton")]
    card(OPS["apply_rope"], eager=passed(small=2), triton=Trial("failed", "crashed"))
    assert list(runs(Scope())) == [("apply_rope", "eager")] and len(launches) == 2
    assert list(runs(first)) == [("apply_rope", "triton")]


def test_a_failure_found_in_a_run_holds_for_its_other_dtypes(card, device, monkeypatch):
    def crash(gpu, op, dtype):
        store.store_for(gpu).record((op.name, "float16", "triton"), Trial("failed", "crashed"))

    op, scope = OPS["apply_rope"], Scope()
    card(op, eager=passed(small=2), triton=passed(small=1))
    monkeypatch.setattr(decide, "self_test", crash)
    for dtype in (torch.float16, torch.bfloat16):
        assert decide.decide(op, op.cases[0].build(Sample(device, dtype)), scope).implementation == "eager"


def test_one_row_and_a_few_have_verdicts_of_their_own(card, device):
    card(OP, eager=passed(single=2, small=2), triton=passed(single=1, small=3))
    calls = (OP.cases[0].build(Sample(device, torch.bfloat16), rows=rows, outputs=16, depth=64) for rows in (1, 2))
    assert [decide.decide(OP, call, Scope()).implementation for call in calls] == ["triton", "eager"]


def test_a_misfit_gets_our_error_whichever_candidate_won(card, device):
    card(OPS["apply_rope"], eager=passed(small=1))
    call = rope_call(device, rows=5) | {"freqs_cis": rope_call(device)["freqs_cis"]}
    with pytest.raises(ValueError, match="shape"):
        decide.decide(OPS["apply_rope"], call, Scope())


def test_a_call_that_ours_declines_goes_to_the_next(card, device):
    card(OPS["apply_rope"], eager=passed(small=2), triton=passed(small=1))
    call = rope_call(device)
    call["xq"].requires_grad_()
    assert decide.decide(OPS["apply_rope"], call, Scope())[:2] == ("eager", "our kernels have no gradient")


def test_triton_and_eager_never_wait(card, device, monkeypatch):
    monkeypatch.setattr(decide, "self_test", pytest.fail)
    for kernel in ("triton", "eager"):
        decision = decide.decide(OPS["apply_rope"], rope_call(device), Scope(Setting(kernel=kernel)))
        assert decision.implementation == kernel


@pytest.mark.parametrize("kernel", ["auto", "triton", "eager"])
@pytest.mark.parametrize("outcome", ["failed", "froze"])
@pytest.mark.parametrize("name", ["apply_rope", "fp8_linear", "image_norm"])
def test_when_every_candidate_is_barred_stock_runs(card, device, launches, name, outcome, kernel):
    op = OPS[name]
    card(op, **dict.fromkeys(candidates.names_of(op), Trial(outcome, "crashed")))
    call = op.cases[0].build(Sample(device, torch.bfloat16))
    problem = candidates.problem_of(op, call)
    exact = formula(problem)
    with Scope(Setting(kernel=kernel)).active():
        assert error_of(problem, decide.run(op, call), exact).rms < 0.01 and not launches
