"""Context managers for the path of every layer, where one made from a generator would take several times as long."""

from contextvars import ContextVar
from typing import Any


class holding:
    """Sets a context variable inside a `with`."""

    def __init__(self, variable: ContextVar[Any], value: Any) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


class no_fallback:
    """An error from inside reaches the block's caller, where any other would make the guard run the stock block.

    For calls of other people's code, whose errors stock would raise too, and for work that follows a change of state.
    """

    _MARK = "_amd_kernels_no_fallback"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            vars(error)[self._MARK] = True

    @classmethod
    def raised(cls, error: BaseException) -> bool:
        return bool(vars(error).pop(cls._MARK, False))
