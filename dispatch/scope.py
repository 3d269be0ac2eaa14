"""A setting, and what was decided under it.

The setting is scoped, not global: ComfyUI caches node outputs, and two branches of a graph can share one model.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from ..kernels.plan import Launch
from .candidates import Runner
from .verdicts import Ranking, Subject, Trial, Verdict

KERNELS = ("auto", "triton", "eager")


@dataclass(frozen=True)
class Setting:
    enabled: bool = True
    kernel: str = "auto"
    overrides: Mapping[str, str] = field(default_factory=dict)  # a family's own kernel
    one_pass: bool = False  # a text encoder's fp32 rows are rounded to 16 bits for each GEMM

    def __post_init__(self) -> None:
        for kernel in (self.kernel, *self.overrides.values()):
            if kernel not in KERNELS:
                raise ValueError(f"kernel must be one of {', '.join(KERNELS)}, not {kernel!r}")

    def kernel_for(self, family: str) -> str:
        return self.overrides.get(family, self.kernel)


class Decision(NamedTuple):
    implementation: str
    reason: str
    run: Runner


class Scope:
    """Lasts for one run. A decision made in it is not made again, so a run never switches kernels midway."""

    def __init__(self, setting: Setting | None = None) -> None:
        self.setting = setting or Setting()
        self.decisions: dict[Hashable, Decision] = {}  # by call signature
        self.trials: dict[Hashable, Mapping[Subject, Trial]] = {}  # by GPU, at the last look
        self.verdicts: dict[Hashable, Verdict] = {}  # each as it stood when the run first needed it
        self.rankings: dict[Hashable, Ranking] = {}
        self.served: dict[tuple[str, str], str] = {}  # (op, implementation) to the reason
        self.withheld: list[Launch] | None = None  # in a dry run, the launches that were left out

    def dry_run(self) -> "Scope":
        """One that chooses as this one does, and launches nothing of ours."""
        dry = Scope(self.setting)
        dry.trials, dry.verdicts, dry.rankings, dry.withheld = self.trials, self.verdicts, self.rankings, []
        return dry

    @contextmanager
    def active(self) -> Iterator["Scope"]:
        """For the current thread or task. Several threads may be inside one scope."""
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)


_active: ContextVar[Scope | None] = ContextVar("amd_kernels_scope", default=None)
_ambient = Scope()  # the latest, for a thread that has inherited no context
_own_ambient: ContextVar[list[Scope] | None] = ContextVar("amd_kernels_ambient_scope", default=None)


def _ambient_scope() -> Scope:
    return own[0] if (own := _own_ambient.get()) else _ambient


def current_scope() -> Scope:
    return _active.get() or _ambient_scope()


def renew_ambient_scope(setting: Setting | None = None) -> Scope:
    """Begins a new run for the calls that no node covers. They keep their setting unless one is given."""
    global _ambient
    _ambient = Scope(setting or _ambient_scope().setting)
    if own := _own_ambient.get():
        own[0] = _ambient
    return _ambient


@contextmanager
def ambient_setting(setting: Setting) -> Iterator[Scope]:
    """For the current task and those that it starts. ComfyUI can run several prompts by turns."""
    token = _own_ambient.set([_ambient])
    try:
        yield renew_ambient_scope(setting)
    finally:
        renew_ambient_scope(Setting())
        _own_ambient.reset(token)
