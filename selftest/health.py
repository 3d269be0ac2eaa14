"""Whether the pack works on this machine, in one line, and what is known to break without it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from comfy_kitchen import registry

from ..dispatch.candidates import triton_fault
from ..dispatch.fingerprint import versions
from ..dispatch.store import INTERPRETER
from ..dispatch.table import OPS
from ..kernels.gpu import triton_version
from .results import gpus
from .schedule import SCHEDULES
from .toolchain import Trouble, get_triton, known_trouble

_STAGES = ("sampling", "text encoding", "decoding")

Row = Mapping[str, Any]  # of `results.choices`


def troubles() -> list[Trouble]:
    """With any of these, no kernel of ours runs."""
    return [each for each in (known_trouble(), *(each.trouble for each in list(SCHEDULES.values()))) if each]


def health(cards: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """From the report's `gpus`. The `state` is working, limited or broken. The last two have a `remedy`."""
    for trouble in troubles():
        return {"state": "broken", "line": f"Not working. {trouble.cause}", "remedy": trouble.remedy}
    if not cards:
        return {"state": "broken", "line": "Not working. There is no GPU.", "remedy": "Start ComfyUI on an AMD card."}
    if all(card["arch"] == INTERPRETER for card in cards):
        return {
            "state": "working",
            "line": "Working, slowly: there is no GPU, so Triton's interpreter runs our kernels.",
        }
    rows = [row for card in cards for row in card["choices"]]
    failed = [row for row in rows if _failures(row) and not _has_passed(row)]
    if failed and not any(map(_has_passed, rows)):
        line = f"Not working. None of our kernels has passed its test on this card: {_failures(failed[0])[0]}."
        return {"state": "broken", "line": line, "remedy": f"{get_triton()} Then restart ComfyUI and click Test again."}
    if not rows:
        return {"state": "working", "line": "Working. Each kernel is tested on this card before its first use."}
    faster = _stages_of(row for row in rows if row["choice"] in OPS[row["op"]].plans)
    line = f"Working. Our kernels speed up {faster}." if faster else "Working, but so far stock's kernels are as fast."
    if failed:
        remedy = (
            f"Some for {_stages_of(failed)} failed their test, so stock's run in their place. Please send the report."
        )
        return {"state": "limited", "line": line, "remedy": remedy}
    return {"state": "working", "line": line}


def _failures(row: Row) -> list[str]:
    return [reason for name, reason in row["failures"].items() if name in OPS[row["op"]].plans]


def _has_passed(row: Row) -> bool:
    return any(name in OPS[row["op"]].plans for name in row["seconds"])


def _stages_of(rows: Iterable[Row]) -> str:
    def stage(row: Row) -> str:
        if OPS[row["op"]].family == "conv":
            return "decoding"
        return "text encoding" if row["dtype"] == "float32" else "sampling"

    *others, last = sorted(set(map(stage, rows)), key=_STAGES.index) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def stock_faults() -> Iterator[str]:
    """How stock ComfyUI is known to fail on this machine."""
    amd = [gpu for gpu in gpus() if gpu.amd]
    if registry.is_available("triton") and not triton_fault():
        if versions()["kitchen"].endswith(" 0.2.20"):
            yield "With Krea2, comfy-kitchen 0.2.20's Triton rope faults the GPU, which ends ComfyUI."
        if amd and triton_version() < (3, 7):
            yield "With an int8 or W4A8 model, comfy-kitchen's Triton kernels fail: this Triton has no rint on AMD."
    for arch in {gpu.arch for gpu in amd if not gpu.tuning.torch_int_mm}:
        yield f"With an int8 or W4A8 model, torch's int8 product fails on {arch}, and may end ComfyUI."
