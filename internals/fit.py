"""Whether private names still mean what we take them for, and the record of what is left out where they do not."""

import logging
from collections.abc import Callable
from functools import cached_property

log = logging.getLogger("comfyui_amd_kernels")

_known: list["Names"] = []
_left_out: dict[str, str] = {}


class Misfit(Exception):
    pass


class Names:
    """Private names that are used together. Their probe returns False, or raises, where they do not fit."""

    def __init__(self, package: str, names: str, loss: str, probe: Callable[[], object]) -> None:
        self.package, self.names, self._loss, self._probe = package, names, loss, probe
        _known.append(self)

    @cached_property
    def misfit(self) -> str | None:
        try:
            if self._probe():
                return None
            cause = ""
        except Exception as error:  # a library that has changed may raise anything
            cause = f" ({type(error).__name__}: {error})"
        return f"this {self.package} has changed {self.names}{cause}, so {self._loss}"


def private(package: str, names: str, loss: str) -> Callable[[Callable[[], object]], Names]:
    """Makes `Names` of a probe. `loss` tells the user what happens without them."""
    return lambda probe: Names(package, names, loss, probe)


def require(*needs: Names) -> None:
    for names in needs:
        if names.misfit:
            raise Misfit(f"it needs {names.package}'s {names.names}")


def probe_names() -> None:
    """Those of each library whose file has been imported."""
    for names in _known:
        if names.misfit:
            leave_out(f"{names.package}'s {names.names}", names.misfit)


def leave_out(part: str, reason: str) -> None:
    if part not in _left_out:
        log.warning("AMD Kernels: %s is left out: %s", part, reason)
    _left_out[part] = reason


def left_out() -> dict[str, str]:
    """The names, patches and models that do not fit, each with the reason."""
    return _left_out.copy()


def forget() -> None:
    _left_out.clear()
    for names in _known:
        vars(names).pop("misfit", None)
