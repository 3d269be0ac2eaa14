"""Living with ComfyUI's record of allocations, which after 0.33 plans the memory of a repeated step ahead."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def unrecorded() -> AbstractContextManager[Any]:
    """For memory that outlasts a step, or that only one step takes. comfy-kitchen does the same for its own."""
    pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)
    return pause()
