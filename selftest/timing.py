"""Wall-clock timing, which counts a launch's overhead as a model's run does."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

FEWEST_ROUNDS, MOST_ROUNDS = 7, 21
TURN_SECONDS = 0.003
STEADY = 0.05  # noise under which more rounds would change nothing
MOST_SECONDS = 4.0  # after which a slow card gets no further round
TURN = "turn of "  # the child prints it before each candidate's, so that a crash can be traced

PROBES = 12
PROBE_BYTES = 2**25
SLOWEST_ANSWER = 0.001  # seconds. An idle card answers in a tenth of that, and a time slice takes longer.

_fastest_copy: dict[torch.device, float] = {}


class Timing(NamedTuple):
    seconds: float  # of one call: the median round
    noise: float  # the rounds' interquartile range, as a share of `seconds`


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _seconds(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """For each of several calls, queued back to back."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def _timing(rounds: list[float]) -> Timing:
    if len(rounds) == 1:
        return Timing(rounds[0], STEADY)
    low, median, high = statistics.quantiles(rounds, method="inclusive")
    return Timing(median, (high - low) / median)


def time_in_turns(
    calls: Mapping[str, Callable[[], object]],
    device: torch.device,
    turn_seconds: float = TURN_SECONDS,
    announce: Callable[[str], None] = lambda name: None,
) -> dict[str, Timing]:
    """For calls that have run before. They take turns, so that whatever slows the machine down meets them all."""

    def turn(name: str, count: int) -> float:
        announce(name)
        return _seconds(calls[name], device, count)

    deadline = time.perf_counter() + MOST_SECONDS
    rounds = {name: [turn(name, 1)] for name in calls}
    counts = {name: max(1, int(turn_seconds / first)) for name, (first,) in rounds.items()}
    for done in range(MOST_ROUNDS):
        steady = done >= FEWEST_ROUNDS and all(_timing(each).noise < STEADY for each in rounds.values())
        if steady or time.perf_counter() > deadline:
            break
        for name, each in rounds.items():
            each[done:] = [turn(name, counts[name])]  # the first replaces the one that only sized the turns
    return {name: _timing(each) for name, each in rounds.items()}


def time_call(call: Callable[[], object], device: torch.device, budget: float = 0.05) -> Timing:
    """Takes at least about `budget` seconds."""
    call()
    return time_in_turns({"": call}, device, budget / FEWEST_ROUNDS)[""]


def is_busy(device: torch.device) -> bool:
    """Whether something else is running on it.

    Cards that share themselves by time slices are then slow to answer. Those that run both at once copy more slowly.
    """

    def probe(call: Callable[[], object]) -> list[float]:
        call()
        return sorted(_seconds(call, device) for _ in range(PROBES))

    typical = PROBES * 2 // 3
    if probe(torch.zeros(1, device=device).zero_)[typical] > SLOWEST_ANSWER:
        return True
    if device.type != "cuda":
        return False
    source, target = torch.empty(2, PROBE_BYTES, dtype=torch.uint8, device=device)
    copies = probe(lambda: target.copy_(source))
    fastest = _fastest_copy[device] = min(copies[0], _fastest_copy.get(device, math.inf))
    return copies[typical] > 2 * fastest + SLOWEST_ANSWER / 4
