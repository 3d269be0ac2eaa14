"""What the self-test is asked for: an op in one dtype, and the cases that it goes through."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..dispatch.candidates import plan_of
from ..dispatch.store import dtype_name
from ..dispatch.verdicts import Subject, Trial
from ..kernels.gpu import Gpu
from ..kernels.plan import Declined, Launch
from ..ops.op import Call, Op
from ..ops.sample import Sample


class Check(NamedTuple):
    name: str
    case: int = 0  # in `op.cases`
    options: Mapping[str, Any] | None = None  # a checkpoint's shape, in place of the case's own
    timed: bool = False

    def build(self, op: Op, sample: Sample) -> Call:
        """The options go to the case's builder, except `arguments`, which go into the call that it builds."""
        options = dict(self.options or {})
        arguments = options.pop("arguments", {})
        return op.cases[self.case].build(sample, **options) | arguments


class Task(NamedTuple):
    op: Op
    dtype: torch.dtype
    shapes: tuple[Check, ...] = ()  # beyond the table's cases

    def __str__(self) -> str:
        return f"{self.op.name} in {dtype_name(self.dtype)}"

    def subject(self, candidate: str) -> Subject:
        return self.op.name, dtype_name(self.dtype), candidate

    def checks(self, earlier: Iterable[Trial] = (), uses: Collection[str] = ("check", "time")) -> list[Check]:
        """With the shapes that `earlier` trials failed on."""
        table = [Check(c.name, at, None, c.use == "time") for at, c in enumerate(self.op.cases) if c.use in uses]
        barred = [Check(name, 0, bar.get("options")) for trial in earlier for name, bar in (trial.shape or {}).items()]
        return list({check.name: check for check in (*table, *self.shapes, *barred)}.values())

    def launches(self, gpu: Gpu, name: str, checks: Iterable[Check]) -> list[Launch]:
        """What one of our plans would launch. It touches no GPU, and raises `Declined` if it takes none of them."""
        meta = replace(gpu, device=torch.device("meta"))
        launches: list[Launch] = []
        refusals = []
        for check in checks:
            try:
                plan = plan_of(self.op, name, meta, check.build(self.op, Sample(meta.device, self.dtype)))
                if plan.risk:
                    raise Declined(plan.risk)
                launches += plan.launches
            except (Declined, ValueError) as refusal:
                refusals.append(str(refusal))
        if refusals and not launches:
            raise Declined(refusals[0])
        return launches
