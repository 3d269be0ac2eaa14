"""What the self-test needs from the program around it."""

from collections.abc import Callable
from dataclasses import dataclass

from ..kernels.gpu import Gpu
from .schedule import Progress
from .task import Task


@dataclass(frozen=True)
class Host:
    new_progress: Callable[[], Progress] = lambda: lambda done, total: None  # shows one wait, and raises to cancel it
    busy: Callable[[], bool] = lambda: False  # whether it has work for the GPU
    promised: Callable[[Gpu], float] = lambda gpu: 0  # bytes that are free now, but that the running model counts on
    held: Callable[[Gpu], float] = lambda gpu: 0  # bytes of its models that torch's allocator does not count
    prompt: Callable[[], object] = object  # equal for the waits that share one time limit
    check_cancel: Callable[[], None] = lambda: None  # raises, once the user has cancelled
    # What most runs will need. With this, the tests go on in the background whenever the host is idle.
    usual_tasks: Callable[[], dict[Gpu, list[Task]]] | None = None
    end_progress: Callable[[], None] = lambda: None  # after each wait, however it ended
    unload: Callable[[], None] = lambda: None  # asks it to take its idle models off the GPU, soon
