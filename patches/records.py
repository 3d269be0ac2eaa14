"""What ran in each of the server's latest prompts. A record holds no model, and other threads may read it."""

import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ..dispatch.scope import Scope, Setting

MOST_PROMPTS, MOST_RESULTS = 1024, 4096

Served = dict[tuple[str, str], str]


@dataclass
class Stage:
    """One node's runs of one model, such as a sampler's."""

    name: str  # in the user's words
    model: str = ""
    setting: Setting = field(default_factory=Setting)
    node: str | None = None  # ours, if one has bound the model
    served: Served = field(default_factory=dict)
    scope: Scope | None = None  # while it runs

    def all_served(self) -> Served:
        scope = self.scope
        return self.served | (scope.served.copy() if scope else {})


class Record:
    def __init__(self, prompt_id: str) -> None:
        self.id, self.began = prompt_id, time.perf_counter()
        self.ended: float | None = None
        self.messages: dict[str, dict[str, Any]] = {}  # ComfyUI's own, of how the prompt went, by their event
        self.our_nodes: dict[str, str] = {}  # their classes, by id
        self.stages: dict[tuple[str, Hashable], Stage] = {}  # by the running node's id, and what tells its stages apart
        self.earlier: dict[str, list[Stage]] = {}  # by node, those that made the result that ComfyUI may have cached
        self.elsewhere: list[Served] = []  # between the stages
        self.seconds: dict[str, float] = {}  # by the name of the stage
        self.peak_memory: int | None = None  # bytes
        self.is_measured = False
        self.testing: dict[str, Any] | None = None  # while it waits for the self-test
        self.has_waited = False

    @property
    def state(self) -> str:
        if self.ended is None:
            return "running"
        if "execution_interrupted" in self.messages:
            return "cancelled"
        return "finished" if "execution_success" in self.messages else "failed"

    def cached_stages(self) -> list[Stage]:
        cached = self.messages.get("execution_cached", {}).get("nodes", ())
        return [stage for node in cached for stage in self.earlier.get(node, ())]


current: ContextVar[Record | None] = ContextVar("amd_kernels_record", default=None)
current_stage: ContextVar[Stage | None] = ContextVar("amd_kernels_stage", default=None)

_records: dict[str, Record] = {}  # oldest first, as are the next
_results: dict[int, list[Stage]] = {}  # by the fingerprint of the node that ran them


def find(prompt_id: str) -> Record | None:
    return _records.get(prompt_id)


def latest(prompt_ids: Iterable[str]) -> Record | None:
    """The last of these prompts to have begun."""
    return max(filter(None, map(find, prompt_ids)), key=lambda record: record.began, default=None)


@contextmanager
def recording(record: Record, fingerprints: Mapping[str, int]) -> Iterator[None]:
    record.earlier = {node: _results[key] for node, key in fingerprints.items() if key in _results}
    _keep(_records, record.id, record, MOST_PROMPTS)
    token = current.set(record)
    try:
        yield
    finally:
        current.reset(token)
        record.ended, record.testing = time.perf_counter(), None
        made: dict[str, list[Stage]] = {}
        for (node, _), stage in record.stages.items():
            made.setdefault(node, []).append(stage)
        for node, stages in (record.earlier | made).items():
            if node in fingerprints:
                _keep(_results, fingerprints[node], stages, MOST_RESULTS)


def _keep(kept: dict[Any, Any], key: Hashable, value: object, most: int) -> None:
    kept.pop(key, None)
    kept[key] = value
    if len(kept) > most:
        del kept[next(iter(kept))]
