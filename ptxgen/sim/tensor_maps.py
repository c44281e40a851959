"""The simulator's own encoding of a TMA tensor map, with the checks of `cuTensorMapEncodeTiled`."""

import functools
import struct

from ptxgen.device import TENSOR_MAP_BYTES, TensorMap
from ptxgen.dtypes import ELEMENT_TYPES, Array
from ptxgen.errors import SimulatorError

MAX_AXES = 5
_MAGIC = b"simtmap\0"
_FORMAT = struct.Struct("<8s8sQHH5Q4Q5H")


def swizzled(addresses: Array, span: int, first_line: int = 0) -> Array:
    """Apply a swizzle of `span` bytes: XOR each 16-byte chunk's index with that of its 128-byte line."""
    return addresses ^ ((addresses >> 7) - first_line & span // 16 - 1) << 4 if span else addresses


def encode(view: TensorMap) -> bytes:
    axes = len(view.dims)
    if not (1 <= axes <= MAX_AXES and len(view.box) == axes == len(view.strides) + 1):
        raise SimulatorError(
            f"a tensor map has 1 to {MAX_AXES} axes, a box of as many, and one stride fewer."
        )
    row_bytes = view.box[0] * view.dtype.bytes
    rules = {
        "an element type that is not packed": view.dtype.name in ELEMENT_TYPES,
        "an address that is a multiple of 16": view.address % 16 == 0,
        "sizes from 1 to 2^32": all(1 <= size <= 2**32 for size in view.dims),
        "strides that are multiples of 16": all(
            0 <= each < 2**40 and each % 16 == 0 for each in view.strides
        ),
        "a box of 1 to 256 along each axis": all(1 <= size <= 256 for size in view.box),
        "box rows of a multiple of 16 bytes": row_bytes % 16 == 0,
        "a swizzle of 0, 32, 64 or 128": view.swizzle in (0, 32, 64, 128),
        "box rows no longer than the swizzle": not view.swizzle or row_bytes <= view.swizzle,
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulatorError(f"a tensor map needs {rule}: {view}.")
    unused = (0,) * (MAX_AXES - axes)
    sizes = (*view.dims, *unused, *view.strides, *unused, *view.box, *unused)
    packed = _FORMAT.pack(_MAGIC, view.dtype.name.encode(), view.address, axes, view.swizzle, *sizes)
    return packed.ljust(TENSOR_MAP_BYTES, b"\0")


@functools.lru_cache(maxsize=64)
def decode(encoded: bytes) -> TensorMap | None:
    magic, name, address, axes, swizzle, *sizes = _FORMAT.unpack_from(encoded)
    if magic != _MAGIC:
        return None
    dims, strides, box = sizes[:axes], sizes[MAX_AXES:][: axes - 1], sizes[-MAX_AXES:][:axes]
    dtype = ELEMENT_TYPES[name.rstrip(b"\0").decode()]
    return TensorMap(address, dtype, tuple(dims), tuple(strides), tuple(box), swizzle)
