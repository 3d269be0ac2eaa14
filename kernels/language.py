"""Triton, or where it does not load, a stand-in under which kernels can be defined and nothing more.

A format's file holds its kernel code beside its torch code, and the table names its plans, so all of them are imported
at start-up. Without Triton the pack must still load, to say why and to fall back; no plan is made then.
"""

from typing import Any

__all__ = ["source_key", "tl", "triton"]


class _Absent:
    """Passes for any decorator, annotation or constant."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self


try:
    import triton
    import triton.language as tl
except Exception:  # a broken install raises whatever its loader does, and `triton_fault` reports it
    triton = tl = _Absent()


def source_key(function: Any, callers: tuple[Any, ...] = ()) -> str:
    """Triton's hash of a function and of all that it calls, which names its binaries on disk.

    Up to 3.6 the hash depends on which callees have been hashed before, so two processes would not share a binary.
    With the callees always first, they do.
    """
    if function.hash is None:
        callers = (*callers, function)
        for name in function.fn.__code__.co_names:
            for callee in (function.fn.__globals__.get(name), getattr(tl, name, None)):
                if isinstance(callee, triton.JITFunction) and not any(callee is each for each in callers):
                    source_key(callee, callers)
    return str(function.cache_key)
