"""What a graph's capture and comfy-kitchen's attention over a fixed cache do, for a machine without a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from comfyui_amd_kernels.kernels.plan import Launch


def attention_over_a_fixed_cache(q, k, v, kv_lengths):
    visible = torch.arange(k.shape[1]) < kv_lengths[:, None]
    k, v = (x.where(visible[:, :, None, None], 0).transpose(1, 2) for x in (k, v))
    mixed = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, visible[:, None, None], enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous()


class Tape(TorchDispatchMode):
    """Notes every operation with its very tensors. As in a graph, a replay runs none of the Python that chose them."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default), "it waits"
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op._schema.is_mutable:
            self.steps.append(lambda: op(*args, **kwargs))
        elif made := fresh(result, (args, kwargs)):
            self.steps.append(lambda: _refill(made, tree_leaves(op(*args, **kwargs))))
        return result


def _storages(values):
    return {
        x.untyped_storage().data_ptr() for x in tree_leaves(values) if type(x) in (torch.Tensor, torch.nn.Parameter)
    }


def fresh(result, inputs):
    """The results that are no views, by their place."""
    given = _storages(inputs)
    return {at: x for at, x in enumerate(tree_leaves(result)) if _storages(x) - given}


def _refill(tensors, values):
    for at, tensor in tensors.items():
        tensor.copy_(values[at])


def taped(work):
    """As `testbed.generation.cuda_graph`, but the work runs as it is captured, so the first replay does nothing."""
    tape, launch, replays = Tape(), Launch.__call__, []

    def noted(self, *tensors):
        with _disable_current_modes():
            launch(self, *tensors)
        tape.steps.append(lambda: launch(self, *tensors))

    Launch.__call__ = noted
    try:
        with tape:
            work()
    finally:
        Launch.__call__ = launch

    def replay():
        for step in tape.steps if replays else ():
            step()
        replays.append(True)

    return replay
