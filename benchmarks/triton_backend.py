"""Krea2 at full size, 8 steps at 1024x1024, under `--enable-triton-backend`: with the pack and without it.

comfy-kitchen 0.2.20 faults the GPU there, so each run has a process of its own. Choose the versions with
COMFYUI_PATH and PYTHONPATH.
"""

import importlib
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ..display import progress
from ..testbed.comfyui import import_comfyui
from .choices import difference, pack

REFERENCE = "stock, flag off"
RUNS = {REFERENCE: (False, False), "pack, flag on": (True, True), "stock, flag on": (False, True)}  # pack, flag

_CHILD = (
    "import runpy, sys; runpy.run_path(sys.argv[1])['load_package'](); "
    f"from {__name__} import sample_once; sample_once(*sys.argv[2:])"
)


def sample_once(run: str, file: str) -> None:
    """In the child."""
    with_pack, flag = RUNS[run]
    import_comfyui(*["--enable-triton-backend"] * flag)
    from ..testbed import models
    from ..testbed.sampling import Job, timed_run

    model, job = models.diffusion_model("krea2", "fp8"), Job(steps=8)
    with pack() if with_pack else nullcontext() as scope:
        step_ms, _, latent = timed_run(model, job, models.conditioning(model))
    row = {
        "ComfyUI": importlib.import_module("comfyui_version").__version__,
        "steps": job.steps,
        "step ms": step_ms,
        "our ops": sorted({op for op, how in scope.served if how.startswith("triton")}) if scope else None,
    }
    torch.save((latent.cpu(), row), file)


def measure() -> list[dict[str, Any]]:
    """`difference` is that of the final latent from stock's without the flag."""
    root, latents, rows = Path(__file__).resolve().parents[1] / "__init__.py", {}, []
    with tempfile.TemporaryDirectory() as folder:
        for run in progress("Sampling", RUNS):
            file = Path(folder, run)
            command = [sys.executable, "-c", _CHILD, str(root), run, str(file)]
            child = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=folder)
            if child.returncode:
                errors = [line for line in child.stderr.splitlines() if "Error" in line.partition(" ")[0]]
                rows.append({"run": run, "fault": errors[0] if errors else f"exit status {child.returncode}"})
                continue
            latents[run], row = torch.load(file)
            if not latents[run].isfinite().all():
                row["fault"] = "the latent is not finite"
            elif REFERENCE in latents:
                row["difference"] = difference(latents[run], latents[REFERENCE])
            rows.append({"run": run, **row})
    return rows
