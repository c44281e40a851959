"""What the simulator reports: text that it cannot run, and faults in a kernel that it ran."""

from typing import Literal, TypeAlias

from ptxgen.device import Dim3
from ptxgen.errors import SimulatorError

Kind: TypeAlias = Literal[
    "malformed",
    "unsupported",
    "out-of-bounds",
    "misaligned",
    "race",
    "uninitialized",
    "barrier",
    "deadlock",
    "async",
    "proxy-fence",
    "thread-fence",
    "grid-dependency",
    "invalid",
    "trap",
    "step-limit",
]

IGNORABLE = ("race", "uninitialized", "async", "proxy-fence", "thread-fence", "grid-dependency")
"""The kinds that can be turned off, because a kernel can go on running after them."""


class Finding(SimulatorError):
    """A fault, with its PTX line, its source line, its CTA (`block`) and its thread where these are known."""

    def __init__(self, kind: Kind, problem: str, line: int | None = None) -> None:
        super().__init__(kind, problem)
        self.kind = kind
        self.problem = problem
        self.line = line
        """The line of the PTX text, counted from 1."""
        self.text = ""
        self.origin: str | None = None
        """The "file:line" of the source that the PTX line came from."""
        self.block: Dim3 | None = None
        self.thread: Dim3 | None = None
        self.buffer: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.problem}"]
        if self.line is not None:
            lines.append(f"PTX line {self.line}" + (f": {self.text}" if self.text else ""))
        if self.origin:
            lines.append(f"from {self.origin}")
        if self.block is not None:
            lines.append(f"block {self.block}, thread {self.thread}")
        if self.buffer:
            lines.append(f"buffer {self.buffer}")
        return "\n  ".join(lines)
