"""Named barriers: the numbered barriers of a CTA, at which some of its warps meet."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ptxgen.ptx.origin import mistake
from ptxgen.ptx.pointers import Index

if TYPE_CHECKING:
    from ptxgen.ptx.code import Code

BARRIERS = 16


@dataclass(frozen=True, eq=False)
class NamedBarrier:
    """`count` barriers with consecutive ids, each for `threads` threads. `barriers[i]` picks one of them."""

    code: Code
    first: Index
    threads: int
    count: int = 1

    def __getitem__(self, index: Index) -> NamedBarrier:
        if isinstance(index, int) and not 0 <= index < self.count:
            raise mistake(f"index {index} is outside these {self.count} barriers.")
        return replace(self, first=index + self.first, count=1)

    def sync(self) -> None:
        """Arrive, and wait until `threads` threads have."""
        self._meet("bar.sync")

    def arrive(self) -> None:
        """Arrive without waiting, as a producer does for the consumers that `sync`."""
        self._meet("bar.arrive")

    def _meet(self, opcode: str) -> None:
        if self.count > 1:
            raise mistake(f"these are {self.count} barriers; pick one with `[i]`.")
        self.code.asm(opcode, self.first, self.threads)
