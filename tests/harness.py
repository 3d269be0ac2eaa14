"""Running a row of the table and judging its result, for the tests of kernels and dispatch."""

import copy
import dataclasses
import inspect
import os
import random
from unittest import mock

import comfy_kitchen
import pytest
import torch

from comfyui_amd_kernels.dispatch.backend import public_call
from comfyui_amd_kernels.dispatch.candidates import bind, problem_of
from comfyui_amd_kernels.dispatch.store import dtype_name
from comfyui_amd_kernels.dispatch.table import OPS, usable_ops
from comfyui_amd_kernels.kernels import tuning
from comfyui_amd_kernels.kernels.gpu import INTERPRETED, gpu_of
from comfyui_amd_kernels.kernels.plan import Launch
from comfyui_amd_kernels.kernels.problems import FLOATS, Encode, Linear, Rows
from comfyui_amd_kernels.ops.accuracy import acceptable, error_of
from comfyui_amd_kernels.ops.op import as_tuple
from comfyui_amd_kernels.ops.reference import formula
from comfyui_amd_kernels.ops.sample import Sample

DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")
GPU = gpu_of(DEVICE)
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
TUNINGS = list({each.name: each for each in (tuning.DEFAULT, *tuning.BY_PREFIX.values())}.values())
TUNINGS = [each for each in TUNINGS if each.name != "interpreter"]

needs_gpu = pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
each_tuning = pytest.mark.parametrize("tuning", TUNINGS, ids=lambda each: each.name)


def seeds(count):
    """For a property test. `MORE_SEEDS=20` in the environment runs twenty times as many."""
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("MORE_SEEDS", "1"))))


def kitchen_takes(name, *arguments):
    """Whether the installed comfy-kitchen has the op, with these arguments."""
    if OPS[name] not in usable_ops():
        return False
    return OPS[name].stock or set(arguments) <= set(inspect.signature(_eager(name)).parameters)


def _eager(name):
    return comfy_kitchen.registry.get_implementation(name, "eager")


def _row(name, call):
    if not kitchen_takes(name, *call):
        pytest.skip(f"this comfy-kitchen has no {name}, or not with these arguments")
    return OPS[name]


def public(name, **call):
    return public_call(_row(name, call), call)()


def ours(name, **call):
    """The public call, which must launch a kernel of ours."""
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launch:
        result = public(name, **call)
    assert launch.called, f"{name} fell back"
    return result


def eager(name, **call):
    """Leaves the call's tensors as they are."""
    if name.endswith("_") or OPS[name].family == "fusion" or "out" in call:
        call = copy.deepcopy(call)
    return bind(_row(name, call), "eager", GPU, call)(**call)


def tuned(tuning, **changes):
    """This device under another architecture's numbers."""
    return dataclasses.replace(GPU, tuning=tuning._replace(**changes))


def planned(name, call, gpu=GPU, plan="triton"):
    """One of our plans, with no decision and so no fallback."""
    return bind(_row(name, ()) if OPS[name].guard else OPS[name], plan, gpu, call)(**call)


def run_plan(plan, problem):
    plan.compile()
    return plan(problem)


def exact(name, call):
    return formula(problem_of(OPS[name], call))


def on_device(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def assert_same(got, want):
    """Equal in value, with NaN where NaN is wanted."""
    torch.testing.assert_close(got.double().cpu(), torch.as_tensor(want).double().cpu(), rtol=0, atol=0, equal_nan=True)


def assert_laid_out_like(result, stock, *inputs):
    """A contiguous result serves wherever eager's does. comfy-kitchen declares rope and adaln to follow `inputs`."""
    for got, want in zip(as_tuple(result), as_tuple(stock), strict=True):
        assert (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device)
        assert got.is_contiguous() or _order(got) in [_order(want), *(_order(torch.empty_like(x)) for x in inputs)]


def _order(tensor):
    return sorted((axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1), key=tensor.stride)


# The RMS error of rounding normal values to each format, with room for rounding at random.
_FORMAT_ERRORS = {"int8": 0.025, "e4m3": 0.05, "e5m2": 0.1, "mxfp8": 0.05, "nvfp4": 0.12, "nvfp4_low_first": 0.12}


def assert_as_eager_reads_it(op, problem, error):
    """Our kernel and our formula share one reading of the op's arguments. Only eager can show that it is wrong."""
    rows = problem.rows if isinstance(problem, Linear) else problem
    levels = op.stock_levels or (rows.levels if isinstance(rows, Rows) else 0)
    bar = max(2 * torch.finfo(problem.workload()[0]).eps, 1e-5) + op.tolerance
    if isinstance(problem, Encode):
        bar += _FORMAT_ERRORS[problem.format]
    elif levels:
        bar += 3 / levels if levels == 127 else 1.5 / levels
    assert error.rms <= bar, f"eager's {op.name} is {error.rms:.1e} from our formula, which allows {bar:.1e}"


def assert_accurate(name, call):
    """The accuracy rule, and eager's shapes, dtypes and layouts. Returns the result."""
    problem, want, stock = problem_of(OPS[name], call), exact(name, call), eager(name, **call)
    result = ours(name, **call)
    assert_laid_out_like(result, stock, *(call[key] for key in ("x", "q", "k", "xq", "xk") if key in call))
    error, allowed = error_of(problem, result, want), error_of(problem, stock, want)
    assert_as_eager_reads_it(OPS[name], problem, allowed)
    assert acceptable(error, allowed, problem.workload()[0], OPS[name].tolerance), f"{error}, and eager's {allowed}"
    return result


def assert_rounded(got, want, noise=1e-5, size=0.0):
    """Each element is the exact one rounded once, give or take `noise` of the largest or of `size`.

    Stricter than the accuracy rule, which compares two averages and so needs many elements.
    """
    assert got.shape == want.shape
    if want.numel():
        limits = torch.finfo(got.dtype)
        least = noise * max(float(want.abs().max()), size) + limits.tiny * limits.eps
        torch.testing.assert_close(got.double(), want, rtol=limits.eps / 2, atol=least)


def assert_quantized(result, want, levels=127, steps=0.5):
    """Each row's scale puts its largest value on the last level, and no value is more than `steps` from its code."""
    codes, scales = result
    assert (codes.dtype, scales.dtype) == (torch.int8, torch.float32)
    assert_rounded(scales, (want.abs().amax(-1, keepdim=True) / levels).clamp(min=1e-30))
    torch.testing.assert_close(codes.double(), want / scales, rtol=0, atol=steps + 2e-3)


def uncommitted(shape, strides, dtype):
    """A view that spans gigabytes. On the CPU, only the pages that are written take memory."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.UntypedStorage((last + 1) * dtype.itemsize, device=DEVICE)
    return torch.empty(0, dtype=dtype, device=DEVICE).set_(storage, 0, shape, strides)


class Draw(Sample):
    """Seeded choices of dtypes, shapes and layouts, with the random tensors to fill them."""

    def __init__(self, seed, dtype=None):
        self.random = random.Random(seed)
        super().__init__(DEVICE, dtype or self.pick(*FLOATS), seed)

    def rows(self, count):
        return count

    def outputs(self, count, multiple=1):
        return count + -count % multiple

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def leading(self, most_axes=3):
        """Now and then one of the axes is empty."""
        sizes = [self.pick(1, 2, 3) for _ in range(self.random.randint(0, most_axes))]
        if sizes and self.chance(0.08):
            sizes[self.random.randrange(len(sizes))] = 0
        return sizes

    def broadcasting(self, shape):
        """A shape that broadcasts to this one, and keeps its last axis."""
        sizes = [self.pick(1, size) for size in shape[:-1]]
        return (*sizes[self.pick(0, 0, self.random.randint(0, len(sizes))) :], shape[-1])

    def flat_view(self, tensor):
        """What the elementwise kernels take: a dense tensor, or a slice of a matrix."""
        sliced = tensor.ndim == 2 and self.chance()
        return self.view(tensor, dense=not sliced, permute=not sliced)

    def view(self, tensor, dense=False, permute=True, channels_apart=True):
        """The same values off alignment, with the axes in any order and, unless `dense`, with gaps."""
        if self.chance(0.25):
            return tensor
        order = list(range(tensor.ndim))
        if permute and self.chance():
            self.random.shuffle(order)
        if not channels_apart:
            order.sort(key=lambda axis: axis == tensor.ndim - 1)
        strides, span = [0] * tensor.ndim, 1 if dense or not channels_apart else self.pick(1, 1, 1, 2)
        for axis in reversed(order):
            strides[axis] = span
            span = span * max(tensor.shape[axis], 1) + (0 if dense else self.pick(0, 0, 1, 16))
        offset = self.pick(0, 0, 4 if tensor.dtype == torch.float8_e4m3fn else 1, 16)  # e4m3 is read by the word
        nans = torch.full(((offset + span) * tensor.itemsize,), 255, dtype=torch.uint8, device=DEVICE)
        return nans.view(tensor.dtype).as_strided(tensor.shape, strides, offset).copy_(tensor)


def kitchen_reads(bits):
    """Older comfy-kitchens know W4A8's storage at 4 bits alone."""
    return bits == 4 or kitchen_takes("w4a8_int8_linear", "residual")


def skip_unless_kitchen_reads(call):
    if "s_rel" in call and not kitchen_reads(call["qdata"].shape[1] // 2 // call["s_rel"].shape[1]):
        pytest.skip("this comfy-kitchen has no storage of this width")
