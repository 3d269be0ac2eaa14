"""What a bug report needs, and nothing that says who sent it."""

import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from comfy_kitchen import registry

from ..dispatch.candidates import triton_fault
from ..dispatch.fingerprint import ROOT, versions
from ..dispatch.store import store_for
from ..display import format_table
from ..internals.fit import left_out, probe_names
from ..kernels.gpu import Gpu, triton_version
from .anonymous import anonymous
from .health import stock_faults, troubles
from .results import choices, format_choices, gpus

_VARIABLES = re.compile(r"(AMD|COMFYUI|CUDA|GPU|HIP|HIPBLASLT|HSA|MIOPEN|PYTORCH|ROCBLAS|ROCR|TORCH|TRITON)_")
_SECRETS = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|URL")


def report(host: Mapping[str, str] | None = None, misfits: Mapping[str, str] | None = None) -> dict[str, Any]:
    """As JSON. `host` adds lines about the program around us, and `misfits` what it leaves out. Nothing is tested."""
    backends = [name for name in registry.list_backends() if registry.is_available(name)]
    system = {"python": platform.python_version(), "pack": _version(), **versions()}
    variables = [name for name in sorted(os.environ) if _VARIABLES.match(name) and not _SECRETS.search(name)]
    probe_names()
    cards = []
    for gpu in gpus():
        rows = [
            row | {"reason": anonymous(row["reason"]), "failures": _all_anonymous(row["failures"])}
            for row in choices(gpu)
        ]
        name = store_for(gpu).key["gpu"]
        cards.append({"name": name, "arch": gpu.arch, "tuning": gpu.tuning.name, "choices": rows})
    return {
        "system": system | {"kitchen backends": ", ".join(sorted(backends))} | dict(host or {}),
        "environment": _all_anonymous({name: os.environ[name] for name in variables}),
        "gpus": cards,
        "left_out": _all_anonymous(left_out() | dict(misfits or {})),
        "traps": [anonymous(trap) for trap in dict.fromkeys(_traps())],
        "stock_faults": list(stock_faults()),
    }


def format_report(data: Mapping[str, Any]) -> str:
    parts = [format_table(("ComfyUI AMD Kernels", ""), [*data["system"].items(), *data["environment"].items()])]
    for card in data["gpus"]:
        parts.append(f"{card['name']} ({card['arch']}, tuned as {card['tuning']})")
        parts.append(format_choices(card["choices"]) if card["choices"] else "Nothing has been tested on it yet.")
    if not data["gpus"]:
        parts.append("No GPU.")
    if data["left_out"]:
        parts.append("\n- ".join(["Left out:", *(f"{part}: {reason}" for part, reason in data["left_out"].items())]))
    return "\n\n".join([*parts, "\n- ".join(["Known traps that apply:", *(data["traps"] or ["none"])])])


def _version() -> str:
    with suppress(OSError):
        if found := re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE):
            return found[1]
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version("comfyui-amd-kernels")
    return "unknown"


def _traps() -> Iterator[str]:
    for trouble in troubles():
        yield f"None of our kernels can run. {trouble.cause} {trouble.remedy}"
    if "HSA_OVERRIDE_GFX_VERSION" in os.environ:
        yield "HSA_OVERRIDE_GFX_VERSION is set: kernels are compiled for the card it names, not for the real one."
    if versions()["kitchen"].endswith(" 0.2.20"):
        yield "comfy-kitchen 0.2.20's Triton rope faults the GPU on Krea2. It runs only if this pack is switched off."
    triton = "" if triton_fault() else ".".join(map(str, triton_version()))
    for gpu in gpus():
        if gpu.amd:
            yield from _amd_traps(gpu, triton)


def _amd_traps(gpu: Gpu, triton: str) -> Iterator[str]:
    tuning = gpu.tuning
    if tuning.int8_gemm_risk:
        yield f"{tuning.int8_gemm_risk}, so `auto` does not try ours."
    if not tuning.torch_int_mm:
        yield f"torch._int_mm does not work on {gpu.arch}: int8 linears take a plain torch path."
    if not tuning.dot:
        yield f"Triton aborts on GEMMs for {gpu.arch}, so ours are never compiled."
    if gpu.arch.startswith("gfx10") and triton == "3.9":
        yield f"Triton 3.9 does not support {gpu.arch}. Triton 3.8 and earlier do."
    if gpu.arch == "gfx1151" and triton == "3.7":
        yield "Triton 3.7.0 has miscompiled loops with a run-time count on gfx1151."
    if triton in ("3.4", "3.5", "3.6"):
        yield f"Triton {triton} has no libdevice.rint on AMD, which comfy-kitchen's Triton int8 kernels need."
    if not gpu.listed:
        yield f"{gpu.arch} is not in our table, so each kernel is first compiled in a child, which takes longer."
    if gpu.arch == "gfx1103" and os.environ.get("COMFYUI_ENABLE_MIOPEN") == "1":
        yield "MIOpen is on. On gfx1103 it has caused launch failures and black screens."
    if sys.platform == "win32":
        yield "Windows resets a GPU that spends about 2 s in one kernel."


def _all_anonymous(texts: Mapping[str, str]) -> dict[str, str]:
    return {name: anonymous(text) for name, text in texts.items()}
