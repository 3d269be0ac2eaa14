"""Runs single steps in the self-test's child, and decides whose fault it is when one goes wrong.

Wrong numbers, a stray write and a bad access are proof against the candidate in flight. Anything else must happen
twice, the second time in a new child that has passed the preflight. The machine's own trouble is nobody's fault.
"""

import re
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..children import blame
from ..children.child import Child, Crashed, Killed, Lost
from ..children.serving import Reply
from ..dispatch.freezes import in_flight
from ..dispatch.store import Store
from ..dispatch.verdicts import Subject
from ..kernels.gpu import Gpu
from ..kernels.plan import Declined
from . import peers
from .timing import TURN
from .toolchain import Trouble, diagnose

STEP_SECONDS = {"start": 120, "preflight": 120, "build": 90, "compile": 120, "run": 45, "time": 180, "rest": 10}
STALL_SECONDS = 1.5  # in one launch, after which a kill of every process may have been for a freeze

Tick = Callable[[], None]  # is called several times a second, and may raise


class Deferred(Exception):
    """No verdict for now, through no fault of a candidate's. The message says why."""


class NoChild(Deferred):
    """Nothing can be tested on this card just now."""


class Broken(NoChild):
    """The preflight failed."""

    def __init__(self, trouble: Trouble) -> None:
        super().__init__(" ".join(trouble))
        self.trouble = trouble


class Unproved(Exception):
    """Something went wrong for the first time. The child has gone, and the case is to be tried again."""


class Guilty(Exception):
    def __init__(self, name: str, what: str, in_numbers: bool = False) -> None:
        super().__init__(what)
        self.name, self.in_numbers = name, in_numbers


class _Mishap(NamedTuple):
    what: str
    trouble: str | None = None  # the machine's, that explains it
    proved: bool = False  # whether once is enough
    harmless: bool = False  # an exception that has left the GPU well
    in_numbers: bool = False


def _of_loss(lost: Lost, output: str, launches: bool) -> _Mishap:
    """A bare segfault proves nothing: native code also ends so when it is refused memory."""
    crashed = launches and isinstance(lost, Crashed) and blame.names_a_fault(output)
    trouble = blame.trouble_in_text(output) or blame.shortage()
    return _Mishap(f"{'' if launches else 'the compiler '}{lost}", trouble, proved=crashed)


def _of_reply(reply: Reply, output: str, launches: bool) -> _Mishap | None:
    if "wrong" in reply:
        return _Mishap(reply["wrong"], proved=True, in_numbers=reply.get("in_numbers", False))
    complaint = None if launches else blame.COMPILER_ERROR.search(output)
    printed = f"the compiler printed {complaint[0]}" if complaint else ""
    if "raised" in reply:
        what = "; ".join(filter(None, (f"raised {reply['raised']}", printed)))
        trouble = reply["trouble"] or blame.trouble_in_text(output) or blame.shortage()
        return _Mishap(what, trouble, proved=blame.names_a_fault(what), harmless=not reply["faulted"])
    # Its binary is in the cache now, and would draw no second complaint.
    return _Mishap(printed, blame.trouble_in_text(output), proved=True) if complaint else None


class Supervisor:
    """For one card, and one thread at a time."""

    def __init__(self, gpu: Gpu, store: Store) -> None:
        self.gpu, self.store = gpu, store
        self._child: Child | None = None
        self._mark: Path | None = None
        self._peers: object = None  # that the child was started for
        self._ready = False
        self._first_times: set[Hashable] = set()
        self._stopping = threading.Lock()

    @property
    def has_child(self) -> bool:
        return bool(self._child and not self._child.gone and self._peers == peers.for_child(self.gpu))

    def start(self) -> None:
        """Returns at once, while the child imports its libraries."""
        if not self.has_child:
            self.stop()
            self._mark, self._peers = self.store.freezes.new_mark(), peers.for_child(self.gpu)
            try:
                self._child = Child(".selftest.worker", self._mark, peers.child_environment())
            except OSError as error:
                raise NoChild(f"the test process did not start: {error}") from None

    def get_ready(self, tick: Tick) -> None:
        """Starts a child if need be, and takes it through the preflight."""
        self.start()
        assert self._child
        for step, arguments in () if self._ready else (("start", peers.for_child(self.gpu)), ("preflight", {})):
            try:
                reply = self._child.ask({"step": step, **arguments}, STEP_SECONDS[step], tick)
            except Lost as lost:
                reply = {"raised": f"it {lost}", "killed": not isinstance(lost, Crashed)}
            if error := reply.get("raised"):
                output = self._child.output
                self.stop()
                if step == "start" or reply.get("killed") or blame.passes_by_itself(error + output):
                    raise NoChild(f"the test process did not start: {error}")
                raise Broken(diagnose("\n".join([error, reply.get("whole", ""), output])))
        self._ready = True

    def rest(self) -> None:
        """The child keeps only its context."""
        with suppress(Lost):
            if self._child and self._ready:
                self._child.ask({"step": "rest"}, STEP_SECONDS["rest"], lambda: None)
                return
        self.stop()

    def stop(self) -> None:
        with self._stopping:
            child, self._child, self._ready = self._child, None, False
            if child:
                child.stop()

    def step(
        self, step: str, suspects: Sequence[Subject], case: str, tick: Tick, may_raise: bool = False,
        launches: bool = True, **arguments: Any,
    ) -> Reply:  # fmt: skip
        """`suspects` are those in flight. With `may_raise`, an exception that leaves the GPU well is a refusal."""
        assert self._child
        child, attempt = self._child, (step, case, *suspects)
        seconds = STEP_SECONDS[step] * (2 if attempt in self._first_times else 1)
        try:
            reply = self._ask({"step": step, **arguments}, seconds, suspects if launches else (), case, tick)
        except Killed as lost:
            self.stop()
            raise Deferred(f"the test process {lost}") from None
        except Lost as lost:
            mishap: _Mishap | None = _of_loss(lost, child.output, launches)
        else:
            if "declined" in reply:
                raise Declined(reply["declined"])
            if (mishap := _of_reply(reply, child.output, launches)) is None:
                self._first_times.discard(attempt)
                return reply
        assert mishap
        if mishap.harmless and may_raise and not mishap.trouble:
            raise Declined(mishap.what)
        if not mishap.in_numbers:
            self.stop()  # a stray write may have reached anything in it
        if mishap.trouble:
            raise Deferred(mishap.trouble)
        if not mishap.proved and attempt not in self._first_times:
            self._first_times.add(attempt)
            raise Unproved(mishap.what)
        self._first_times.discard(attempt)
        turns = re.findall(rf"^{TURN}(\S+)", child.output, re.MULTILINE)
        raise Guilty(turns[-1] if turns else suspects[0][2], mishap.what, mishap.in_numbers)

    def _ask(self, request: Reply, seconds: float, suspects: Sequence[Subject], case: str, tick: Tick) -> Reply:
        assert self._child
        child, stalls_at = self._child, time.monotonic() + STALL_SECONDS
        with in_flight(self._mark if suspects else None, suspects, case) as note_stall:

            def watch() -> None:
                nonlocal stalls_at
                tick()
                if time.monotonic() > stalls_at:
                    stalls_at = float("inf")
                    if not child.is_suspended():
                        note_stall()

            return child.ask(request, seconds, watch)
