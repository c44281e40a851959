"""Programmatic dependent launch (PDL): what earlier grids may still be writing when a grid starts.

A dependent grid starts once each CTA of the grid before it has run `griddepcontrol.launch_dependents` or
exited. If they all do so before their own `griddepcontrol.wait`, the grid before that one may still be
running too, and so on down the chain.
"""

from collections.abc import Iterable

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.heap import HeapBuffer


def _bytes(offsets: Array, size: int) -> Array:
    return np.asarray(offsets[:, None] + np.arange(size))


class GridChain:
    """Which bytes the grids that may still be running have written.

    Only constant buffers are tracked. To read any other before `griddepcontrol.wait` is a finding whatever
    was written, unless the buffer is in `settled`.
    """

    def __init__(self) -> None:
        self._in_flight: dict[int, dict[str, Array]] = {}
        """By a buffer's address and an entry's name, which bytes that entry's earlier grids wrote."""
        self._written: dict[int, Array] = {}
        self.waited = False
        """Whether some CTA of the current grid waits before it lets the next grid start."""
        self.released = False
        """Whether any of its threads has run `griddepcontrol.launch_dependents`."""
        self.settled: set[int] = set()
        """The buffers that were there when a grid waited and let the next start, and are unwritten since."""
        self._writes: set[int] = set()

    def drain(self) -> None:
        """All earlier grids are over, as they are before a copy or a launch that is not dependent."""
        self._in_flight.clear()

    def note(self, buffer: HeapBuffer, writes: bool) -> None:
        if writes:
            self._writes.add(buffer.address)

    def record(self, buffer: HeapBuffer, offsets: Array, size: int) -> None:
        if buffer.address not in self._written:
            self._written[buffer.address] = np.zeros(buffer.nbytes, np.bool_)
        self._written[buffer.address][_bytes(offsets, size)] = True

    def writers(self, buffer: HeapBuffer, offsets: Array, size: int) -> dict[str, Array]:
        """For each entry that may still be writing the buffer, which of these accesses overlap its writes."""
        masks = self._in_flight.get(buffer.address, {})
        return {entry: np.asarray(mask[_bytes(offsets, size)].any(axis=1)) for entry, mask in masks.items()}

    def finish(self, entry: str, buffers: Iterable[HeapBuffer]) -> None:
        """The current grid becomes an earlier one."""
        if self.waited:
            self.drain()
        if self.waited and self.released:
            self.settled = {buffer.address for buffer in buffers}
        self.settled -= self._writes
        self._writes, self.released = set(), False
        for address, mask in self._written.items():
            masks = self._in_flight.setdefault(address, {})
            masks[entry] = mask | masks.get(entry, False)
        self._written, self.waited = {}, False
