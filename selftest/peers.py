"""Making a child, or `check`, see the stock kernels that the server sees."""

import importlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from comfy_kitchen import registry

from ..dispatch.ledger import UNREADABLE, write_whole
from ..dispatch.store import store_for
from ..kernels.gpu import Gpu, gpu_of
from ..ops import peers
from ..ops.peers import AOTRITON, SDPA, Peers

_VARIABLES = (AOTRITON, "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# TunableOp, and MIOpen if it is told to tune, would search for minutes on each new shape. The allocator is the server's
# choice for whole models.
_NOT_INHERITED = {"PYTORCH_TUNABLEOP_ENABLED": "0", "MIOPEN_FIND_ENFORCE": "NONE"} | dict.fromkeys(
    ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
)

_places: dict[Gpu, str] = {}  # a card's name among the devices that the server sees, if those are not ours


def of_this_process(**of_comfyui: Any) -> Peers:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.version.hip else 0)]
    cards = tuple(sorted({gpu.arch for device in devices if (gpu := gpu_of(device))}))
    disabled = tuple(sorted(name for name, backend in registry.list_backends().items() if backend["disabled"]))
    environment = {name: os.environ.get(name) for name in _VARIABLES}
    return Peers(disabled=disabled, cards=cards, environment=environment, **of_comfyui)


def publish(gpu: Gpu) -> None:
    """Leaves the server's peers for `check`."""
    if path := store_for(gpu).peers_path:
        with suppress(OSError):
            write_whole(path, for_child(gpu))


def follow_server(gpu: Gpu) -> None:
    """For a command: takes the peers of the server that last used this card, or else those of a default one."""
    own, path = of_this_process(), store_for(gpu).peers_path
    found = replace(own, environment={**own.environment, AOTRITON: "1"})  # as ComfyUI's main.py sets it
    with suppress(*UNREADABLE):
        if path:
            published = json.loads(path.read_bytes())
            found, _places[gpu] = _parsed(published["peers"]), str(published["device"])
    _adopt(found)


def for_child(gpu: Gpu) -> dict[str, Any]:
    """The arguments of `set_up_child`."""
    return {"device": _places.get(gpu, str(gpu.device)), "peers": asdict(peers.current)}


def child_environment() -> dict[str, str | None]:
    return {
        **{name: value for name, value in peers.current.environment.items() if name in _VARIABLES},
        **_NOT_INHERITED,
    }


def set_up_child(fields: dict[str, Any]) -> None:
    _adopt(found := _parsed(fields))
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # as ComfyUI does
    if found.attention != SDPA:
        sys.path.append(found.comfyui)
        importlib.import_module("comfy.cli_args").args.cpu = not torch.cuda.is_available()
        peers.attention_function = getattr(importlib.import_module("comfy.ldm.modules.attention"), found.attention)
    if torch.version.hip:
        torch.backends.cudnn.enabled = found.miopen


def _parsed(fields: dict[str, Any]) -> Peers:
    found = Peers(**fields)
    return replace(found, disabled=tuple(found.disabled), cards=tuple(found.cards), environment=dict(found.environment))


def _adopt(found: Peers) -> None:
    peers.current = found
    for name in found.disabled:
        registry.disable(name)
