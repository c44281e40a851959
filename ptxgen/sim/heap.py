"""Global memory. Buffers lie far apart, so that an out-of-bounds address still identifies its buffer."""

from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import SimulatorError

WINDOW_BITS = 36
"""The generic address space is cut into windows. Each holds one state space, or one buffer in its middle."""
SHARED_WINDOW, LOCAL_WINDOW, PARAMETER_WINDOW, _FIRST_BUFFER_WINDOW = 1, 2, 3, 4
WINDOW_STARTS = {"shared": SHARED_WINDOW << WINDOW_BITS, "local": LOCAL_WINDOW << WINDOW_BITS}
MAX_BUFFER_BYTES = 1 << (WINDOW_BITS - 1)

FRESH_BYTE = 0xFF
"""New memory is filled with this byte, which makes a NaN in every float type."""


def window_middle(window: int) -> int:
    return (window << WINDOW_BITS) + MAX_BUFFER_BYTES


def fresh_bytes(nbytes: int) -> Array:
    """New memory, padded so that it can be viewed as vectors of any size."""
    return np.full(-(-nbytes // 32) * 32, FRESH_BYTE, np.uint8)


@dataclass(frozen=True)
class HeapBuffer:
    address: int
    nbytes: int
    data: Array
    label: str
    constant: bool = False
    """Whether it may be read before `griddepcontrol.wait`, except where a kernel still in flight wrote it."""
    writable: bool = True


class Heap:
    def __init__(self) -> None:
        self.buffers: dict[int, HeapBuffer] = {}
        """Keyed by window. A window is never reused, so a use after free is found."""
        self._next = _FIRST_BUFFER_WINDOW

    def allocate(
        self, nbytes: int, label: str, *, constant: bool = False, writable: bool = True
    ) -> HeapBuffer:
        if not 0 <= nbytes < MAX_BUFFER_BYTES:
            raise SimulatorError(
                f"cannot allocate {nbytes} bytes: a buffer is under {MAX_BUFFER_BYTES >> 30} GiB."
            )
        window, self._next = self._next, self._next + 1
        address = window_middle(window)
        buffer = HeapBuffer(
            address, nbytes, fresh_bytes(nbytes), label or f"{address:#x}", constant, writable
        )
        self.buffers[window] = buffer
        return buffer

    def free(self, address: int, label: str | None = None) -> None:
        """Free the buffer that starts at an address. If `label` is given, refuse a buffer with another."""
        buffer = self.buffers.get(address >> WINDOW_BITS)
        if buffer is None or buffer.address != address or label not in (None, buffer.label):
            raise SimulatorError(f"cannot free {address:#x}: no buffer starts there.")
        del self.buffers[address >> WINDOW_BITS]

    def view(self, address: int, nbytes: int) -> Array:
        """The bytes at an address, for a copy to or from the host."""
        if not nbytes:
            return np.empty(0, np.uint8)
        buffer = self.buffers.get(address >> WINDOW_BITS)
        if buffer is None or not 0 <= address - buffer.address <= buffer.nbytes - nbytes:
            raise SimulatorError(
                f"cannot copy {nbytes} bytes at {address:#x}: they are not within one buffer."
            )
        return buffer.data[address - buffer.address :][:nbytes]
