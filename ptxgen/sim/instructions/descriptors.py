"""Matrix descriptors, by which `wgmma` and `tcgen05` find an operand in shared memory."""

import functools

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.tensor_maps import swizzled

K_BYTES = 32
"""What one MMA takes of each row."""


@functools.lru_cache(maxsize=1024)
def chunk_addresses(descriptor: int, span: int, lines: int, chunks: int, transposed: bool) -> Array:
    """Where a matrix's 16-byte chunks lie, as [lines, chunks], under a swizzle of `span` bytes.

    A line is a row, and k runs along it. If the matrix is `transposed`, a line is one k of all rows.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    line, chunk = np.ogrid[:lines, :chunks]
    if span:
        offsets = line // 8 * stride + line % 8 * span + chunk * 16 // span * leading + chunk * 16 % span
    elif transposed:
        offsets = line // 8 * leading + line % 8 * 16 + chunk * stride
    else:
        offsets = line // 8 * stride + line % 8 * 16 + chunk * leading
    return swizzled(start + offsets, span, descriptor >> 49 & 7)
