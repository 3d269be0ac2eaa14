"""Finding ComfyUI and importing it outside its server."""

import os
import sys
from pathlib import Path

import torch

from ..display import BadInput

NOT_FOUND = "ComfyUI was not found: set COMFYUI_PATH, or put this pack in its custom_nodes folder"
NO_GGUF_PACK = "ComfyUI-GGUF was not found: set COMFYUI_GGUF_PATH, or put it in ComfyUI's custom_nodes folder"


def find_comfyui() -> Path | None:
    """COMFYUI_PATH, the install that this pack is in, or ~/ComfyUI."""
    if named := os.environ.get("COMFYUI_PATH"):
        places = [Path(named).expanduser()]
    else:
        places = [*Path(__file__).absolute().parents, Path.home() / "ComfyUI"]
    return next((place for place in places if (place / "comfy" / "ops.py").is_file()), None)


def find_gguf_pack() -> Path | None:
    """COMFYUI_GGUF_PATH, ComfyUI's custom_nodes, or ~/ComfyUI-GGUF."""
    places = [folder / "ComfyUI-GGUF" for folder in ((find_comfyui() or Path.home()) / "custom_nodes", Path.home())]
    if named := os.environ.get("COMFYUI_GGUF_PATH"):
        places = [Path(named).expanduser()]
    return next((place for place in places if (place / "dequant.py").is_file()), None)


def import_comfyui(*flags: str) -> None:
    """With these command-line flags, which count only the first time in a process. It does not install the pack."""
    if "comfy.sd" in sys.modules:
        return
    if (path := find_comfyui()) is None:
        raise BadInput(NOT_FOUND)
    sys.path.insert(0, str(path))
    import comfy.cli_args

    comfy.cli_args.parser.parse_args([*flags, *([] if torch.cuda.is_available() else ["--cpu"])], comfy.cli_args.args)
    import comfy.sample
    import comfy.sd
