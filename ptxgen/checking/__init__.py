"""Checking a kernel: its numbers against a reference, its speed, its text and what ptxas makes of it."""

from typing import TYPE_CHECKING, Any

from ptxgen.checking.comparison import BF16_LIMIT, EXACT, F16_LIMIT, Report, compare, f32_limit, limit_for

if TYPE_CHECKING:
    from ptxgen.checking.verification import check

__all__ = ["BF16_LIMIT", "EXACT", "F16_LIMIT", "Report", "check", "compare", "f32_limit", "limit_for"]


def __getattr__(name: str) -> Any:
    if name == "check":  # It needs the runtime, which emitting a kernel must not wait for.
        from ptxgen.checking.verification import check

        return check
    raise AttributeError(f"module 'ptxgen.checking' has no attribute {name!r}")
