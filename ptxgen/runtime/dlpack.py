"""Reading and writing DLPack capsules."""

import ctypes
from typing import Any

from ptxgen.dtypes import ELEMENT_TYPES, DType
from ptxgen.runtime.layout import Layout, dense_strides

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13

_NAMED_CODES = {"bf16": 4, "e4m3": 10, "e5m2": 12}
_KIND_CODES = {"signed": 0, "unsigned": 1, "float": 2}

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _code(dtype: DType) -> int:
    return _NAMED_CODES.get(dtype.name, _KIND_CODES[dtype.kind])


_TYPE_NAMES = {(_code(dtype), dtype.bits, 1): dtype.name for dtype in ELEMENT_TYPES.values()}


def read(capsule: object) -> tuple[int, str, tuple[int, ...], tuple[int, ...]]:
    """The address, type name, shape and byte strides. The capsule is not consumed, so it cleans up itself."""
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    shape, itemsize = tuple(tensor.shape[: tensor.ndim]), tensor.bits // 8
    strides = dense_strides(shape, itemsize)
    if tensor.strides:
        strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim])
    unknown = f"DLPack type {tensor.code} of {tensor.bits} bits"
    name = _TYPE_NAMES.get((tensor.code, tensor.bits, tensor.lanes), unknown)
    return tensor.data + tensor.byte_offset, name, shape, strides


def export(address: int, layout: Layout, ordinal: int, owner: object) -> Any:
    """numpy makes the capsule, so that C code releases `owner`; we correct its device and type."""
    capsule = layout.window(address, owner).view(f"u{layout.dtype.bytes}").__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.data, tensor.device_type, tensor.device_id = address, CUDA, ordinal
    tensor.code = _code(layout.dtype)
    return capsule
