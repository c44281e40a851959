"""Arrays in a device's memory, for programs that use no framework."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ptxgen.device import Device
from ptxgen.dtypes import Array, DType, parse_dtype
from ptxgen.errors import UsageError
from ptxgen.runtime import dlpack, driver, lifetimes
from ptxgen.runtime.devices import DeviceLike, device_name, resolve_device
from ptxgen.runtime.gpu import Gpu
from ptxgen.runtime.layout import MAX_BYTES, Layout, dense_strides, pack, unpack
from ptxgen.runtime.streams import LEGACY_STREAM, check_recorded, order, stream_handle


class Memory:
    """One allocation, freed when the last reference to it goes."""

    def __init__(self, device: Device, nbytes: int, label: str = "", *, constant: bool = False) -> None:
        if nbytes > MAX_BYTES:
            raise UsageError(f"{label or 'an array'} would take {nbytes:,} bytes, more than any device has.")
        self.device, self.nbytes, self.address = device, nbytes, 0
        if isinstance(device, Gpu):
            lifetimes.collect()
        if nbytes:
            self.address = device.allocate(nbytes, label, constant=constant)
            driver.release_with(self, device.free, self.address)


class DeviceArray:
    """Make one with `to_device` or `empty`. Indexing and `reshape` give views, as numpy's do.

    torch, CuPy and JAX take it without a copy, through DLPack or `__cuda_array_interface__`.
    """

    def __init__(self, memory: Memory, layout: Layout, offset: int = 0) -> None:
        self.memory, self.layout = memory, layout
        self.device, self.address = memory.device, memory.address + offset
        self.signature = (DeviceArray, layout.dtype.name, layout.shape, layout.strides, self.device)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype.numpy

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.layout.dtype.bytes

    def __repr__(self) -> str:
        return f"DeviceArray({self.layout.dtype}{list(self.shape)} on {device_name(self.device)})"

    def __array__(self, *_: object, **__: object) -> Array:
        raise UsageError("a device array does not turn into a numpy one unasked: copy it with `.numpy()`.")

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(
            type(part) in (int, slice) or isinstance(part, np.integer) or part is ... for part in parts
        ):
            raise UsageError("a device array takes only integers, slices and `...` as indices.")
        # With an ellipsis numpy gives a view even of one element, and never reads it.
        view = self.layout.window(self.address)[parts if ... in parts else (*parts, ...)]
        if any(stride < 0 for stride in view.strides):
            raise UsageError("a device array cannot be reversed: use a positive step.")
        offset = view.ctypes.data - self.memory.address if view.size else 0
        return DeviceArray(self.memory, replace(self.layout, shape=view.shape, strides=view.strides), offset)

    def reshape(self, *shape: Any) -> "DeviceArray":
        if not self.layout.dense:
            raise UsageError("only a dense device array can be reshaped.")
        try:
            view = self.layout.window(self.address).reshape(*shape)
        except (ValueError, TypeError) as error:
            raise UsageError(f"{error}.") from None
        layout = replace(self.layout, shape=view.shape, strides=dense_strides(view.shape, view.itemsize))
        return DeviceArray(self.memory, layout, self.address - self.memory.address)

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        try:
            view = self.layout.window(self.address).swapaxes(first, second)
        except (ValueError, TypeError) as error:
            raise UsageError(f"{error}.") from None
        layout = replace(self.layout, shape=view.shape, strides=view.strides)
        return DeviceArray(self.memory, layout, self.address - self.memory.address)

    def numpy(self, stream: Any = None) -> Array:
        """A copy on the host, once the stream's earlier work is done."""
        return np.asarray(unpack(self._download(stream), self.layout), order="C")

    def copy_from(self, values: "Array | DeviceArray", stream: Any = None) -> None:
        """Overwrite the elements, once the stream's earlier work is done.

        Between dense arrays on one GPU that do not overlap, the host does not wait for that.
        """
        if isinstance(values, DeviceArray):
            is_alike = values.signature == self.signature and self.layout.dense
            are_apart = abs(values.address - self.address) >= self.nbytes
            if isinstance(self.device, Gpu) and is_alike and are_apart:
                self._copy_on_gpu(self.device, values, stream_handle(stream, self.device))
                return
            values = values.numpy(stream if values.device is self.device else None)
        if not isinstance(values, np.ndarray) or (values.shape, values.dtype) != (self.shape, self.dtype):
            raise UsageError(f"{self} can be filled only from an array of the same dtype and shape.")
        if type(values) is not np.ndarray and np.ma.is_masked(values):  # `np.ma` is slow to import
            raise UsageError("a device array has no mask. Pass the masked array's `.filled(value)`.")
        if self.layout.dense:
            image = pack(values, self.layout)
        else:  # the bytes between a strided view's elements must be left as they are
            image = self._download(stream)
            unpack(image, self.layout)[...] = values
        if image.size:
            self.device.upload(self.address, image, stream_handle(stream, self.device))

    def _copy_on_gpu(self, gpu: Gpu, source: "DeviceArray", stream: int) -> None:
        if capture := lifetimes.capture_on(gpu, stream) if stream else None:
            capture.keep(self, source)
        else:
            check_recorded(gpu, stream)
        gpu.call("cuMemcpyDtoDAsync", self.address, source.address, self.nbytes, stream)

    def _download(self, stream: Any) -> Array:
        image = np.empty(self.layout.bounds[1], np.uint8)
        if image.size:
            self.device.download(self.address, image, stream_handle(stream, self.device))
        return image

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not isinstance(self.device, Gpu):
            raise AttributeError("an array in the simulator has no CUDA interface.")
        return {
            "version": 3,
            "data": (self.address, False),
            "typestr": self.dtype.str,
            "shape": self.shape,
            "strides": None if self.layout.dense else self.layout.strides,
            "stream": stream_handle(None, self.device) or LEGACY_STREAM,
        }

    def _gpu(self) -> Gpu:
        if not isinstance(self.device, Gpu):
            raise BufferError("an array in the simulator cannot be shared; copy it with `.numpy()`.")
        return self.device

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu().ordinal

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        gpu = self._gpu()
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("a device array is shared only where it lies; copy it with `.numpy()`.")
        if stream != -1:
            order(gpu, stream_handle(None, gpu), stream_handle(stream or 0, gpu))
        return dlpack.export(self.address, self.layout, gpu.ordinal, self)


def empty(
    shape: int | Sequence[int], dtype: object = "f32", device: DeviceLike = "auto", *, constant: bool = False
) -> DeviceArray:
    """`constant` tells the simulator that kernels may read the array early, as they may constant weights."""
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        extents = (-1,)
    if any(extent < 0 for extent in extents):
        raise UsageError(f"{shape!r:.80} is not a shape: it takes integers, none negative.")
    element: DType = parse_dtype(dtype)
    resolved = resolve_device(device)
    layout = Layout(element, extents, dense_strides(extents, element.bytes), resolved)
    return DeviceArray(Memory(resolved, layout.bounds[1], constant=constant), layout)


def to_device(values: Array, device: DeviceLike = "auto", *, constant: bool = False) -> DeviceArray:
    """A dense copy of a numpy array."""
    if not isinstance(values, np.ndarray):
        raise UsageError(f"to_device takes a numpy array, not {type(values).__name__}.")
    array = empty(values.shape, values.dtype, device, constant=constant)
    array.copy_from(values)
    return array
