"""How fast a kernel ran, in bytes and floating-point operations a second."""

from dataclasses import dataclass
from typing import Any

from ptxgen.checking.comparison import Report
from ptxgen.runtime.timing import Timing

_PLAUSIBLE_SHARE = 1.1
"""A kernel that seems faster than this share of the ceiling touches only part of its buffers."""


@dataclass(frozen=True)
class Measurement:
    report: Report
    timing: Timing | None
    """None if the kernel's numbers are wrong: its time would mean nothing."""
    nbytes: int
    """The total size of the kernel's buffers."""
    flops: int | None

    @property
    def bytes_per_second(self) -> float | None:
        return self.nbytes / self.timing.seconds if self.timing else None

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.timing.seconds if self.timing and self.flops else None

    def to_json(self, ceiling: float) -> dict[str, Any]:
        """The figures beside `ceiling`, the result of `read_ceiling`. One that means nothing is None."""
        rate, flops = self.bytes_per_second, self.flops_per_second
        if rate and rate > _PLAUSIBLE_SHARE * ceiling:
            rate = None
        return {
            "ok": self.report.ok,
            "microseconds": self.timing and self.timing.microseconds,
            "bytes": self.nbytes,
            "gigabytes_per_second": rate and rate / 1e9,
            "ceiling_gigabytes_per_second": ceiling / 1e9,
            "share_of_ceiling": rate and rate / ceiling,
            "teraflops": flops and flops / 1e12,
        }
