"""What stock would run in this program, where that depends on more than the card. Ours is timed against it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

SDPA = "attention_pytorch"
TIMED_ATTENTION = (SDPA, "attention_sub_quad", "attention_split", "attention_basic")  # any other is the user's choice
AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


@dataclass(frozen=True)
class Peers:
    """As JSON, it goes from the server to its child and to `check`."""

    attention: str = SDPA  # the name of ComfyUI's attention function
    comfyui: str = ""  # its folder
    miopen: bool = False  # whether it is on, as on RDNA2 or by the user's choice
    kitchen_conv: bool = False  # whether ComfyUI uses comfy-kitchen's HIP convolution
    disabled: tuple[str, ...] = ()  # comfy-kitchen's backends
    cards: tuple[str, ...] = ()  # the kinds that are visible, which decide what comfy-kitchen's HIP backend offers
    environment: Mapping[str, str | None] = field(default_factory=dict)

    def of(self, family: str) -> str:
        """What is unusual about stock in this family. Times that were taken under other words do not count."""
        if family == "attention":
            no_aotriton = torch.version.hip and self.environment.get(AOTRITON) != "1"
            words = [self.attention != SDPA and self.attention, no_aotriton and "without experimental AOTriton"]
        else:
            words = [len(self.cards) > 1 and f"with {' and '.join(self.cards)} visible"]
        if family == "conv":
            words += [self.miopen and "MIOpen", self.kitchen_conv and "fp16_conv3d"]
        return ", ".join(word for word in words if word)


current = Peers()
# In the child, the function that `current.attention` names, unless that is SDPA.
attention_function: Callable[..., Tensor] | None = None
