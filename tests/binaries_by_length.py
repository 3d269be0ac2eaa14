"""A script that prints, as JSON, how many binaries each op's large case needs over several prompt lengths."""

import json
import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "__init__.py"))["load_package"]()

import torch

from comfyui_amd_kernels.cli.compile_worker import binary_of, stand_in
from comfyui_amd_kernels.dispatch.candidates import plan_of
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.ops.sample import Sample

LENGTHS = (4352, 4353, 4359, 4360, 4608)

gpu, counts = stand_in("gfx1151"), {}
for op in OPS.values():
    for case in op.cases:
        length = {"rows", "queries"} & set(getattr(case.build, "keywords", ()))
        if case.use in ("check", "time") and length:
            calls = [case.build(Sample("meta", torch.bfloat16), **dict.fromkeys(length, size)) for size in LENGTHS]
            for plan in op.plans:
                try:
                    binaries = {tuple(map(binary_of, plan_of(op, plan, gpu, call).launches)) for call in calls}
                except Declined as refusal:
                    unoffered = "no such tile" in str(refusal) or "no int8 dot to avoid" in str(refusal)
                    assert unoffered or (op.name == "attention" and plan != "triton"), f"{op.name}, {plan}: {refusal}"
                    continue
                assert all(binary for launches in binaries for binary in launches)
                counts[f"{op.name}, {case.name}, {plan}"] = len(binaries)
print(json.dumps(counts))
