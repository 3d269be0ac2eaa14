"""Every op's own cases, against the accuracy rule."""

import pytest

from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.kernels.gpu import INTERPRETED
from comfyui_amd_kernels.kernels.problems import FLOATS
from comfyui_amd_kernels.ops.sample import Sample
from harness import DEVICE, assert_accurate, skip_unless_kitchen_reads


def _cases():
    """The dtypes take turns. The interpreter cuts the medium and the large `time` case to the same few rows."""
    for turn, op in enumerate(OPS.values()):
        timed = [case for case in op.cases if case.use == "time"]
        cases = [case for case in timed if not (INTERPRETED and case is timed[2])]
        cases += [case for case in op.cases if case.use == "check"]
        for at, case in enumerate(cases, turn):
            dtype = FLOATS[at % (2 if op.family == "attention" else 3)]  # fp32 attention stays with torch
            marks = [pytest.mark.every_pair] if case is cases[1] and not op.stock else []
            yield pytest.param(
                op, case, dtype, marks=marks, id=f"{op.name}-{case.name}-{str(dtype).removeprefix('torch.')}"
            )


@pytest.mark.parametrize(("op", "case", "dtype"), list(_cases()))
def test_a_case_meets_the_accuracy_rule(op, case, dtype):
    call = case.build(Sample(DEVICE, dtype))
    skip_unless_kitchen_reads(call)
    assert_accurate(op.name, call)
