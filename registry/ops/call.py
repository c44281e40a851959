"""What an op sees of a call when it chooses a kernel, and how it hands the arrays to that kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.device import Device
from ptxgen.dtypes import DType, bf16, f16, f32
from ptxgen.errors import UsageError
from ptxgen.registry.ops.placeholders import Placeholder
from ptxgen.runtime import native_target, resolve_device
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.frameworks import BY_TYPE
from ptxgen.runtime.layout import Layout
from ptxgen.runtime.plan import inspect

FLOATS = (f32, f16, bf16)

_MAX_LAYOUTS = 4096
_layouts: dict[Any, Layout] = {}


def size_class(count: int, classes: Sequence[int]) -> int:
    """The first of `classes` that holds `count`, or else the last."""
    return next((size for size in classes if count <= size), classes[-1])


def layout_of(name: str, array: Any) -> tuple[Layout, int]:
    """An array's layout and address, quickly enough for every call of an op."""
    framework = BY_TYPE.get(type(array)) or inspect(name, array)[0]
    try:
        signature, address = framework.peek(array)
    except Exception:
        inspect(name, array)  # says what is wrong with it
        raise
    if type(array) is Placeholder:
        return array.layout, address
    if (layout := _layouts.get(signature)) is None:
        if len(_layouts) >= _MAX_LAYOUTS:
            _layouts.clear()
        layout = _layouts[signature] = inspect(name, array)[1]
    return layout, int(address)


@dataclass(frozen=True)
class FlatRows:
    """An array whose leading axes count as one."""

    dtype: DType
    leading: tuple[int, ...]
    trailing: tuple[int, ...]
    dense: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leading + self.trailing

    @property
    def count(self) -> int:
        return math.prod(self.leading)

    @property
    def columns(self) -> int:
        return self.trailing[-1]


def split_axes(name: str, layout: Layout, axes: int) -> FlatRows:
    """Split an array's shape before its last `axes` axes."""
    if (split := len(layout.shape) - axes) < 0:
        raise UsageError(f"{name} has shape {layout.shape}, but needs at least {axes} dimension(s).")
    is_dense = layout.dense or layout.device is None  # A host array is made dense on its way to the device.
    return FlatRows(layout.dtype, layout.shape[:split], layout.shape[split:], is_dense)


def flattened(name: str, layout: Layout, split: int) -> Layout:
    """Merge an array's first `split` axes into one, if its rows are evenly spaced."""
    leading, trailing = layout.shape[:split], layout.shape[split:]
    steps = replace(layout, shape=leading, strides=layout.strides[:split]).steps
    even = all(outer == extent * inner for (_, outer), (extent, inner) in pairwise(steps))
    if not even and 0 not in layout.shape:
        raise UsageError(f"the rows of {name} are not evenly spaced in memory. Pass a contiguous copy.")
    stride = steps[-1][1] if steps else math.prod(trailing) * layout.dtype.bytes
    return replace(layout, shape=(math.prod(leading), *trailing), strides=(stride, *layout.strides[split:]))


class Call:
    """One call of an op: its arrays, and how the chosen kernel is to see each of them.

    An array goes unchanged to the buffer of the same name, unless a method here says otherwise.
    No method copies anything. An array that was None is not `in` the call.
    """

    def __init__(self, arrays: Mapping[str, Any], device: DeviceLike) -> None:
        found = {name: inspect(name, array) for name, array in arrays.items()}
        self._layouts = {name: layout for name, (_, layout) in found.items()}
        self._addresses = {name: int(found[name][0].peek(array)[1]) for name, array in arrays.items()}
        devices = [layout.device for layout in self._layouts.values() if layout.device]
        self.device: Device = devices[0] if devices else resolve_device(device)
        self.target = native_target(self.device)
        self.buffers = {name: name for name in arrays}
        """The buffer that each array goes to."""
        self.views = dict(self._layouts)
        """Each array as its buffer sees it."""
        self.results: dict[str, tuple[int, ...]] = {}
        """The shape that the caller gets, for each output buffer that is to be made."""
        self.scalars: dict[str, Any] = {}
        """Run-time arguments of the kernel that follow from the arrays' shapes and the op's options."""

    def __contains__(self, name: str) -> bool:
        return name in self._layouts

    def __getitem__(self, name: str) -> Layout:
        if name not in self:
            raise UsageError(f"{name} must be an array (numpy, torch, CuPy or DLPack), not None.")
        return self._layouts[name]

    def dtype(self, name: str, among: Sequence[DType] = FLOATS) -> DType:
        if (dtype := self[name].dtype) not in among:
            wanted = " or ".join(option.numpy.name for option in among)
            raise UsageError(f"{name} must hold {wanted}, not {dtype.numpy.name}. Convert it.")
        return dtype

    def whole(self, name: str, buffer: str = "", shape: tuple[int, ...] | None = None) -> Layout:
        """Pass an array as it is. It must have `shape`, if that is given."""
        if shape is not None and self[name].shape != shape:
            raise UsageError(f"{name} must have shape {shape}, but has {self[name].shape}.")
        self.buffers[name] = buffer or name
        return self[name]

    def rows(
        self, name: str, buffer: str = "", shape: tuple[int, ...] | None = None, axes: int = 1
    ) -> FlatRows:
        """Pass an array with its last `axes` axes as they are, and all the others as one."""
        layout = self.whole(name, buffer, shape)
        rows = split_axes(name, layout, axes)
        self.views[name] = flattened(name, layout, len(rows.leading))
        return rows

    def result(self, name: str, buffer: str, shape: tuple[int, ...], axes: int = 1) -> None:
        """Pass an output of this shape as rows: the array `name` if the caller gave one, else a new one."""
        if name in self:
            self.rows(name, buffer, shape, axes)
        else:
            self.results[buffer] = shape

    def widen(self, name: str, layout: Layout) -> None:
        """Take an array to be part of a larger one at the same address, which the caller has checked."""
        self._layouts[name] = self.views[name] = layout

    def address(self, name: str) -> int:
        return self._addresses[name]

    def alignment(self, *names: str) -> int:
        """Find the largest power of two, up to 16 bytes, that divides each row's length and address."""
        multiples = [VECTOR_BYTES]
        for name, view in self.views.items():
            if name in names and view.shape:
                multiples.append(view.shape[-1] * view.dtype.bytes)
                if view.device:  # the host's arrays are laid out anew on their way to the device
                    outer = zip(view.shape[:-1], view.strides, strict=False)
                    multiples += [self._addresses[name], *(stride for extent, stride in outer if extent > 1)]
        return math.gcd(*multiples)
