"""Fair timing, on a clock that the test moves, and the memory that a test may take."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from comfyui_amd_kernels.kernels.gpu import Gpu
from comfyui_amd_kernels.selftest import room, timing

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, reading=0.0)

    def read():
        clock.now += clock.reading
        return clock.now

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=read))
    return clock


@pytest.mark.parametrize("start", [0.0, 0.01, 0.03])
@pytest.mark.parametrize("length", [0.01, 0.03, 9])
def test_a_busy_spell_does_not_fall_on_one_candidate_alone(clock, start, length):
    def taking(seconds):
        def call():
            clock.now += seconds * (8 if start <= clock.now < start + length else 1)

        return call

    times = timing.time_in_turns({"eager": taking(0.0016), "ours": taking(0.004)}, CPU)
    assert times["ours"].seconds / times["eager"].seconds == pytest.approx(2.5)


def test_a_slow_call_is_not_repeated_for_long(clock):
    def call():
        clock.now += 25

    assert timing.time_in_turns({"slow": call}, CPU)["slow"].seconds == clock.now == 25


@pytest.mark.parametrize(("answer", "busy"), [(0.0001, False), (0.002, True)])
def test_a_card_that_is_slow_to_answer_is_busy(clock, answer, busy):
    clock.reading = answer
    assert timing.is_busy(CPU) == busy


@pytest.mark.parametrize(("arch", "has_room"), [("gfx1103", True), ("gfx1100", False)])
def test_an_integrated_gpu_is_not_held_to_its_carve_out(monkeypatch, arch, has_room):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**28, 2**29))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=12 * 2**30))
    assert room.has_room(Gpu.named(torch.device("cuda", 0), arch)) == has_room
