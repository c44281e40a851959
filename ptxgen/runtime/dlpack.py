"""Reading and writing DLPack capsules."""

import ctypes
from typing import Any

from ptxgen.dtypes import ELEMENT_TYPES, DType
from ptxgen.errors import UsageError
from ptxgen.runtime.layout import Layout, dense_strides

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13

_VERSION = (1, 1)
"""The first DLPack version with FP8 types. Later minor versions keep the same structures."""
_READ_ONLY, _IS_COPIED = 1, 2
_IMMUTABLE = {"jax", "jaxlib", "tensorflow"}
"""Packages whose arrays must never change, but whose capsules are too old to have a flag that says so."""

_NAMED_CODES = {"bf16": 4, "e4m3": 10, "e5m2": 12}
_KIND_CODES = {"signed": 0, "unsigned": 1, "float": 2}

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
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


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class CapsuleAddress(int):
    """An address that holds its capsule. A producer may export a copy, which is freed with the capsule."""

    capsule: object


def _code(dtype: DType) -> int:
    return _NAMED_CODES.get(dtype.name, _KIND_CODES[dtype.kind])


_TYPE_NAMES = {(_code(dtype), dtype.bits, 1): dtype.name for dtype in ELEMENT_TYPES.values()}


def read(
    array: Any, stream: int | None
) -> tuple[CapsuleAddress, str, tuple[int, ...], tuple[int, ...], bool]:
    """Export an array for use on `stream`: its address, type name, shape, byte strides and writability.

    The capsule is not consumed, so it cleans up after itself.
    """
    export = array.__dlpack__
    try:
        capsule = export(stream=stream, max_version=_VERSION)
    except TypeError:  # the producer predates DLPack 1.0
        capsule = export(stream=stream)
    tensor, flags = _open(capsule)
    owner = getattr(export, "__self__", array)  # a proxy hands out the method of the array within
    immutable = type(owner).__module__.partition(".")[0] in _IMMUTABLE
    address = CapsuleAddress(tensor.data + tensor.byte_offset)
    address.capsule = capsule
    shape, itemsize = tuple(tensor.shape[: tensor.ndim]), tensor.bits // 8
    strides = dense_strides(shape, itemsize)
    if tensor.strides:
        strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim])
    unknown = f"DLPack type {tensor.code} of {tensor.bits} bits"
    name = _TYPE_NAMES.get((tensor.code, tensor.bits, tensor.lanes), unknown)
    if not tensor.data and 0 not in shape:
        raise UsageError("has no memory behind it: its DLPack capsule holds a null pointer")
    return address, name, shape, strides, not (immutable or flags & (_READ_ONLY | _IS_COPIED))


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer_in(capsule, b"dltensor")), 0
    if not _is_named(capsule, b"dltensor_versioned"):
        raise UsageError(f"exports {capsule!r:.60}, which is not an unused DLPack capsule")
    versioned = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
    if versioned.major != _VERSION[0]:
        raise UsageError(f"exports DLPack {versioned.major}.{versioned.minor}, but only 1.x can be read")
    return versioned.tensor, versioned.flags


def export(address: int, layout: Layout, ordinal: int, owner: object) -> Any:
    """numpy makes the capsule, so that C code releases `owner`; we correct its device and type."""
    capsule = layout.window(address, owner).view(f"u{layout.dtype.bytes}").__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.data, tensor.device_type, tensor.device_id = address, CUDA, ordinal
    tensor.code = _code(layout.dtype)
    return capsule
