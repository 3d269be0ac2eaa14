"""Every op's own cases, against the accuracy rule."""

import contextlib
import dataclasses
import functools
import itertools
import weakref

import pytest
import torch

from comfyui_amd_kernels.dispatch import backend
from comfyui_amd_kernels.dispatch.candidates import bind, names_of
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.kernels.gpu import INTERPRETED
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.kernels.problems import FLOATS
from comfyui_amd_kernels.ops.sample import Sample
from harness import DEVICE, GPU, assert_accurate, skip_unless_kitchen_reads


def _cases():
    """The dtypes take turns. The interpreter cuts the medium and the large `time` case to the same few rows."""
    for turn, op in enumerate(OPS.values()):
        timed = [case for case in op.cases if case.use == "time"]
        cases = [case for case in timed if not (INTERPRETED and case is timed[2])]
        cases += [case for case in op.cases if case.use == "check"]
        if op.name.startswith("gguf_") and op.name != "gguf_q4_k_linear":  # they differ only in their `load`
            cases = cases[turn % 4 :: 4]
        for at, case in enumerate(cases, turn):
            dtype = FLOATS[at % 3]
            marks = [pytest.mark.every_pair] if case is cases[1] and not op.stock else []
            yield pytest.param(
                op, case, dtype, marks=marks, id=f"{op.name}-{case.name}-{str(dtype).removeprefix('torch.')}"
            )


@pytest.mark.parametrize(("op", "case", "dtype"), list(_cases()))
def test_a_case_meets_the_accuracy_rule(op, case, dtype):
    call = case.build(Sample(DEVICE, dtype))
    skip_unless_kitchen_reads(call)
    assert_accurate(op.name, call)


def test_a_corrected_w4a8_weight_meets_it_with_fp32_rows():
    """A failure in one dtype would bar the kernel in all."""
    (case,) = (case for case in OPS["w4a8_int8_linear"].cases if case.name == "correction")
    test_a_case_meets_the_accuracy_rule(OPS["w4a8_int8_linear"], case, torch.float32)


@pytest.mark.parametrize("op", OPS.values(), ids=lambda op: op.name)
def test_no_candidate_keeps_a_tensor_of_its_call_alive(op):
    """Decisions outlast a run, one for each shape, so each would hold a layer's input or its weight for good."""
    cases = [case for case in op.cases if case.use in ("time", "check")]
    for case, dtype in itertools.product(cases, (torch.bfloat16, torch.float32)):
        call, runners = case.build(Sample(DEVICE, dtype)), []
        for name in names_of(op):
            with contextlib.suppress(Declined):
                runners.append(bind(op, name, GPU, call, withheld=[]))
        held = {key: weakref.ref(x.untyped_storage()) for key, x in call.items() if isinstance(x, torch.Tensor)}
        del call
        assert not [key for key, storage in held.items() if storage() is not None], (case.name, dtype)


def _swapping(problem, first, second):
    @functools.wraps(problem)
    def misread(**call):
        return problem(**call | {first: call[second], second: call[first]})

    return misread


# The op, its case, and two arguments of one shape.
SWAPS = [
    ("adaln", "two images", "scale", "shift"),
    ("rms_adaln", "two images", "scale", "shift"),
    ("apply_rope", "views of a projection", "xq", "xk"),
    ("rms_rope_split_half", "1 rows", "q_scale", "k_scale"),
    ("int8_linear", "SwiGLU and residual", "bias", "residual_scale"),
    ("attention", OPS["attention"].cases[1].name, "k", "v"),
]


@pytest.mark.parametrize(("name", "case", "first", "second"), SWAPS, ids=[swap[0] for swap in SWAPS])
def test_eager_shows_arguments_that_we_misread(monkeypatch, name, case, first, second):
    """The kernel and the formula then agree with each other, so the accuracy rule alone would pass."""
    call = next(each for each in OPS[name].cases if each.name == case).build(Sample(DEVICE, torch.bfloat16))
    with monkeypatch.context() as patch:
        patch.setitem(OPS, name, dataclasses.replace(OPS[name], problem=_swapping(OPS[name].problem, first, second)))
        backend.register()
        try:
            with pytest.raises(AssertionError, match="from our formula"):
                assert_accurate(name, call)
        finally:
            patch.undo()
            backend.register()
