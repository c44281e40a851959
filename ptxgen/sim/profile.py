"""What a kernel's launches did, counted by source line: a profile that needs no GPU."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.source import Site, SourceText
from ptxgen.sim.threads import WARP

SECTOR_BYTES = 32
BANKS = 32
BANK_BYTES = 4
_KEY_BITS = 36


@dataclass
class Traffic:
    """Traffic to global memory. Sectors are counted for each warp's request, as if there were no cache."""

    sectors: int = 0
    bytes_used: int = 0

    @property
    def bytes_moved(self) -> int:
        return self.sectors * SECTOR_BYTES

    @property
    def efficiency(self) -> float:
        return self.bytes_used / self.bytes_moved if self.sectors else 1.0


@dataclass
class Banking:
    """Passes (wavefronts) through shared memory: one for each 128 bytes at best, more with bank conflicts."""

    passes: int = 0
    ideal_passes: int = 0

    @property
    def conflicts(self) -> int:
        return self.passes - self.ideal_passes


class Profile:
    """`traffic` and `banking` are keyed by source ("file:line", or else "PTX line N") and opcode."""

    def __init__(self) -> None:
        self.instructions: Counter[str] = Counter()
        """How often a warp ran each opcode."""
        self.traffic: dict[tuple[str, str], Traffic] = {}
        self.banking: dict[tuple[str, str], Banking] = {}
        self._origins: dict[int, str] = {}

    @property
    def total_traffic(self) -> Traffic:
        rows = self.traffic.values()
        return Traffic(sum(row.sectors for row in rows), sum(row.bytes_used for row in rows))

    @property
    def bank_conflicts(self) -> int:
        return sum(row.conflicts for row in self.banking.values())

    def start(self, source: SourceText) -> None:
        self._origins = source.origins

    def _key(self, step: Site) -> tuple[str, str]:
        return self._origins.get(step.line, f"PTX line {step.line}"), step.opcode

    def count_instruction(self, step: Site, warps: int) -> None:
        self.instructions[step.opcode] += warps

    def count_global(self, step: Site, ids: Array, offsets: Array, size: int) -> None:
        row = self.traffic.setdefault(self._key(step), Traffic())
        distinct = np.unique((ids // WARP << _KEY_BITS) + offsets)
        row.bytes_used += len(distinct) * size
        row.sectors += len(np.unique(distinct // SECTOR_BYTES))

    def count_shared(self, step: Site, ids: Array, offsets: Array, size: int) -> None:
        row = self.banking.setdefault(self._key(step), Banking())
        # Wide accesses are served a half or a quarter of a warp at a time.
        width = max(size, BANK_BYTES)
        lanes, columns = WARP * BANK_BYTES // width, BANKS * BANK_BYTES // width
        distinct = np.unique((ids // lanes << _KEY_BITS) + offsets // width)
        _, phase = np.unique(distinct >> _KEY_BITS, return_inverse=True)
        phases = int(phase[-1]) + 1
        depth = np.bincount(phase * columns + distinct % columns, minlength=phases * columns)
        row.passes += int(depth.reshape(phases, columns).max(axis=1).sum())
        row.ideal_passes += phases

    def __str__(self) -> str:
        total, count = self.total_traffic, self.instructions.total()
        lines = [f"instructions: {count} by warps"]
        lines += [f"  {n:>10} {n / count:>6.1%}  {opcode}" for opcode, n in self.instructions.most_common(15)]
        lines.append(f"global memory: {total.bytes_used} bytes used of {total.bytes_moved} moved")
        lines += [
            f"  {row.sectors:>10} sectors, {row.efficiency:>4.0%} used  {opcode}  {source}"
            for (source, opcode), row in sorted(self.traffic.items(), key=lambda item: -item[1].sectors)
        ]
        lines.append(f"shared memory: {self.bank_conflicts} passes lost to bank conflicts")
        lines += [
            f"  {row.passes:>10} passes for {row.ideal_passes}  {opcode}  {source}"
            for (source, opcode), row in sorted(self.banking.items(), key=lambda item: -item[1].conflicts)
            if row.conflicts
        ]
        return "\n".join(lines)
