"""Triton, or where it does not load, a stand-in under which kernels can be defined and nothing more.

A format's file holds its kernel code beside its torch code, and the table names its plans, so all of them are imported
at start-up. Without Triton the pack must still load, to say why and to fall back; no plan is made then.
"""

from typing import Any

__all__ = ["tl", "triton"]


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
