"""Each kind of array that a call takes: how to describe it, whose stream it follows, how to make another."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ptxgen.dtypes import DType, parse_dtype
from ptxgen.errors import UsageError
from ptxgen.runtime import dlpack, driver
from ptxgen.runtime.arrays import DeviceArray, Memory
from ptxgen.runtime.devices import gpu_at
from ptxgen.runtime.gpu import Gpu
from ptxgen.runtime.layout import Layout, dense_strides
from ptxgen.runtime.streams import LEGACY_STREAM, stream_handle

Signature: TypeAlias = tuple[Any, ...]
"""All that the checks of a call depend on, in the framework's own terms, which are the quickest to get."""
Maker: TypeAlias = Callable[[], tuple[Any, int]]
"""Makes an array, and gives its address too."""

_LOW_ADDRESSES = 1 << 40
"""No storage is this long, so a tensor whose storage starts at a null pointer has a lower address."""


class Framework(ABC):
    borrowed = False
    """Whether the arrays' owner knows nothing of the stream that we launch on."""

    @abstractmethod
    def peek(self, array: Any) -> tuple[Signature, int]:
        """The array's signature and address. Every call comes through here.

        The address is good for as long as both it and the array are held.
        """

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    def stream_getter(self, array: Any, gpu: Gpu) -> Callable[[], int] | None:
        """A function that gives the owner's current stream, if the owner has one."""
        return None

    def lender(self, gpu: Gpu) -> Callable[[int], tuple[Any, int]] | None:
        """A function that gives bytes and their address, if the owner reuses memory in stream order."""
        return None

    def maker(self, layout: Layout, label: str) -> Maker:
        device = layout.device

        def make() -> tuple[Any, int]:
            if device is None:
                host = np.empty(layout.shape, layout.dtype.numpy)
                return host, host.ctypes.data
            array = DeviceArray(Memory(device, layout.bounds[1], label), layout)
            return array, array.address

        return make


def _element(dtype: object) -> DType:
    try:
        return parse_dtype(dtype)
    except UsageError:
        raise UsageError(f"holds {dtype}, a type that no kernel takes") from None


class Numpy(Framework):
    def peek(self, array: Any) -> tuple[Signature, int]:
        return (self, array.dtype, array.shape, array.strides, array.flags.writeable), array.ctypes.data

    def layout(self, array: Any) -> Layout:
        return Layout(_element(array.dtype), array.shape, array.strides, None, array.flags.writeable)


class Masked(Numpy):
    def peek(self, array: Any) -> tuple[Signature, int]:
        if np.ma.is_masked(array):
            raise UsageError("has a mask, which no kernel reads. Pass its `.filled(value)`")
        return super().peek(array)


class Ours(Framework):
    def peek(self, array: DeviceArray) -> tuple[Signature, int]:
        return array.signature, array.address

    def layout(self, array: DeviceArray) -> Layout:
        return array.layout


class Torch(Framework):
    """torch's `__cuda_array_interface__` is slow, names no stream and cannot spell bf16, so we ask torch."""

    def peek(self, array: Any) -> tuple[Signature, int]:
        if (address := array.data_ptr()) < _LOW_ADDRESSES:
            _check_memory(array, address)
        return (array.dtype, array.shape, array.stride(), array.device, array.is_neg()), address

    def layout(self, array: Any) -> Layout:
        _check_device(array)
        if sys.modules["torch"].jit.is_tracing():
            raise UsageError("is being traced by torch.jit, which would miss this call. Use torch.ops.ptxgen")
        if array.is_neg() and array.is_cuda:
            raise UsageError("has torch's negative bit set, which no kernel reads. Pass its `.resolve_neg()`")
        dtype, device = _element(array.dtype), gpu_at(array.device.index) if array.is_cuda else None
        strides = tuple(step * dtype.bytes for step in array.stride())
        layout = Layout(dtype, tuple(array.shape), strides, device, negated=array.is_neg())
        reach = array.storage_offset() * dtype.bytes + layout.bounds[1]
        if array.numel() and reach > (nbytes := array.untyped_storage().nbytes()):
            raise UsageError(f"reaches byte {reach} of a storage that was cut to {nbytes}")
        return layout

    def stream_getter(self, array: Any, gpu: Gpu) -> Callable[[], int]:
        torch = sys.modules["torch"]
        if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            return functools.partial(quick, gpu.ordinal)
        return lambda: int(torch.cuda.current_stream(gpu.ordinal).cuda_stream)

    def lender(self, gpu: Gpu) -> Callable[[int], tuple[Any, int]]:
        torch = sys.modules["torch"]
        device = torch.device("cuda", gpu.ordinal)

        def lend(nbytes: int) -> tuple[Any, int]:
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
            return tensor, tensor.data_ptr()

        return lend

    def maker(self, layout: Layout, label: str) -> Maker:
        torch, shape = sys.modules["torch"], layout.shape
        allocate, dtype = torch.empty_strided, getattr(torch, layout.dtype.numpy.name)
        device = torch.device(str(layout.device or "cpu"))
        strides = tuple(stride // layout.dtype.bytes for stride in layout.strides)

        def make() -> tuple[Any, int]:
            tensor = allocate(shape, strides, dtype=dtype, device=device)
            if not (address := tensor.data_ptr()) and tensor.numel():
                raise UsageError(
                    f"torch made {label} with no memory, as under a FakeTensorMode. Use torch.ops.ptxgen."
                )
            return tensor, address

        return make


def _check_device(tensor: Any) -> None:
    if tensor.device.type not in ("cpu", "cuda"):
        raise UsageError(f"is on torch's device {tensor.device}; move it to the CPU or a CUDA device")


def _check_memory(tensor: Any, address: int) -> None:
    """torch adds a view's offset to its storage's pointer even when that is null."""
    if address != tensor.storage_offset() * tensor.element_size() or not tensor.numel():
        return
    _check_device(tensor)
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        raise UsageError("has no memory behind it: its storage was freed, or never allocated")
    raise UsageError(
        f"is a {type(tensor).__name__}, which has no memory of its own. "
        "Pass a plain tensor, such as a DTensor's `.to_local()`"
    )


class Cupy(Framework):
    def peek(self, array: Any) -> tuple[Signature, int]:
        return (self, array.dtype, array.shape, array.strides, array.data.device_id), array.data.ptr

    def layout(self, array: Any) -> Layout:
        return Layout(_element(array.dtype), array.shape, array.strides, gpu_at(array.data.device_id))

    def stream_getter(self, array: Any, gpu: Gpu) -> Callable[[], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: stream_handle(current(gpu.ordinal).ptr, gpu)

    def maker(self, layout: Layout, label: str) -> Maker:
        cupy = sys.modules["cupy"]
        assert isinstance(layout.device, Gpu)
        ordinal = layout.device.ordinal

        def make() -> tuple[Any, int]:
            with cupy.cuda.Device(ordinal):
                memory = cupy.cuda.alloc(layout.bounds[1])
                return cupy.ndarray(layout.shape, layout.dtype.numpy, memory, layout.strides), memory.ptr

        return make


class CudaInterface(Framework):
    borrowed = True

    def peek(self, array: Any) -> tuple[Signature, int]:
        interface = array.__cuda_array_interface__
        (address, read_only), shape = interface["data"], tuple(interface["shape"])
        if interface.get("mask") is not None:
            raise UsageError("has a mask, which no kernel reads")
        if not address and 0 not in shape:
            raise UsageError("has no memory behind it: its CUDA interface holds a null pointer")
        dtype = np.dtype(interface["typestr"])
        strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
        # A typestr cannot spell bf16 or FP8. Never guess between them: the array must say.
        name = str(getattr(array, "dtype", dtype) if dtype.kind == "V" else dtype)
        attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        ordinal = driver.call("cuPointerGetAttribute", attribute, address) if address else 0
        return (self, name, shape, strides, ordinal, bool(read_only), interface.get("stream")), address

    def layout(self, array: Any) -> Layout:
        (_, name, shape, strides, ordinal, read_only, _), _ = self.peek(array)
        return Layout(_element(name), shape, strides, gpu_at(ordinal), not read_only)

    def stream_getter(self, array: Any, gpu: Gpu) -> Callable[[], int] | None:
        stream = array.__cuda_array_interface__.get("stream")
        return None if stream is None else functools.partial(stream_handle, stream, gpu)


class Dlpack(Framework):
    borrowed = True

    def peek(self, array: Any, stream: int = 0) -> tuple[Signature, int]:
        """The producer orders `stream` after its own work on the array."""
        kind, ordinal = array.__dlpack_device__()
        if kind not in (dlpack.CPU, dlpack.PINNED, dlpack.CUDA, dlpack.MANAGED):
            raise UsageError(f"is on DLPack device type {int(kind)}; move it to the CPU or a CUDA device")
        on_gpu = kind in (dlpack.CUDA, dlpack.MANAGED)
        address, *described = dlpack.read(array, (stream or LEGACY_STREAM) if on_gpu else None)
        return (self, *described, ordinal if on_gpu else None), address

    def layout(self, array: Any) -> Layout:
        (_, name, shape, strides, writable, ordinal), address = self.peek(array)
        # Not every producer flags its copies, but two that are alive at once lie at different addresses.
        writable = writable and self.peek(array)[1] == address
        return Layout(_element(name), shape, strides, None if ordinal is None else gpu_at(ordinal), writable)


NUMPY, OURS, TORCH, CUPY, CUDA_INTERFACE, DLPACK = Numpy(), Ours(), Torch(), Cupy(), CudaInterface(), Dlpack()

BY_TYPE: dict[type, Framework] = {np.ndarray: NUMPY, DeviceArray: OURS}
_CLASSES = (
    ("numpy.ma", "MaskedArray", Masked()),
    ("numpy", "ndarray", NUMPY),
    ("torch", "Tensor", TORCH),
    ("cupy", "ndarray", CUPY),
)


def framework_of(array: object) -> Framework | None:
    """None if it is not an array. A framework that made an array is already imported, so we import none."""
    kind = type(array)
    if kind in BY_TYPE:
        return BY_TYPE[kind]
    for module, name, framework in _CLASSES:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return BY_TYPE.setdefault(kind, framework)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPACK
    return CUDA_INTERFACE if hasattr(array, "__cuda_array_interface__") else None
