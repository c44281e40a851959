"""Matching a call's arrays with the shapes that a manifest declares, and reading its sizes off them."""

from collections.abc import Mapping

from ptxgen import expr
from ptxgen.device import Device
from ptxgen.errors import UsageError
from ptxgen.expr import Expr, Size, leaves
from ptxgen.runtime.layout import MAX_BYTES, Layout
from ptxgen.runtime.manifest import Buffer, Manifest


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    try:
        return int(expr.evaluate(size, values))
    except ZeroDivisionError:
        raise UsageError(f"the kernel's size `{size}` divides by zero with these arguments.") from None


def _lone_argument(size: Size) -> str | None:
    return size.name if isinstance(size, Expr) and size.op == "arg" else None


class Shapes:
    """`sizes` holds each integer that shapes the call; `layouts`, how each buffer lies on the device."""

    def __init__(
        self, manifest: Manifest, device: Device, given: Mapping[str, Layout], integers: Mapping[str, int]
    ) -> None:
        self._manifest, self._device, self._given = manifest, device, given
        self.sizes = {**integers, expr.MULTIPROCESSORS.name: device.multiprocessors}
        self._sources = dict.fromkeys(integers, "the call")
        self._omitted_axes: set[Size] = set()

        for name, layout in given.items():
            self._read(manifest.buffers[name], layout)
        for name, scalar in manifest.scalars.items():
            if name in manifest.shaping and scalar.default is not None:
                self.sizes.setdefault(name, scalar.check(scalar.default))
        for buffer in manifest.buffers.values():
            self._choose_strides(buffer)
        for name in sorted(manifest.shaping):
            self._check_size(name)
        self.layouts = {name: self._lay_out(buffer) for name, buffer in manifest.buffers.items()}

    def _omits_axis(self, buffer: Buffer) -> bool:
        if buffer.name in self._given:
            return len(self._given[buffer.name].shape) < len(buffer.shape)
        return bool(buffer.shape) and buffer.shape[0] in self._omitted_axes

    def _read(self, buffer: Buffer, layout: Layout) -> None:
        name, missing = buffer.name, len(buffer.shape) - len(layout.shape)
        if layout.dtype != buffer.dtype:
            raise UsageError(
                f"{name} must hold {buffer.dtype.numpy.name}, not {layout.dtype.numpy.name}. "
                "Convert it, or build the kernel for that dtype."
            )
        if missing == 1 and _lone_argument(buffer.shape[0]):
            self._omitted_axes.add(buffer.shape[0])
        elif missing:
            raise self._wrong_shape(buffer)
        for size, extent in zip(buffer.shape, (1,) * missing + layout.shape, strict=True):
            self._note(size, extent, f"the shape of {name}")
        if layout.device and 0 not in layout.shape:
            for size, extent, stride in zip(
                buffer.strides[missing:], layout.shape, layout.strides, strict=True
            ):
                if extent > 1:
                    self._note(size, stride // buffer.dtype.bytes, f"the strides of {name}")

    def _note(self, size: Size, value: int, source: str) -> None:
        """The first reading stands. A later one that differs shows up as a wrong shape or stride."""
        if (name := _lone_argument(size)) and name not in self.sizes:
            self.sizes[name], self._sources[name] = value, source

    def _choose_strides(self, buffer: Buffer) -> None:
        """A stride that no array on the device settles is the tightest that the kernel takes."""
        covered = 1
        for size, stride in zip(buffer.shape[::-1], buffer.strides[::-1], strict=True):
            if (name := _lone_argument(stride)) and name not in self.sizes:
                self.sizes[name] = covered + -covered % self._manifest.scalars[name].multiple_of
            if all(leaf.name in self.sizes for part in (size, stride) for leaf in leaves(part)):
                covered = max(covered, evaluate(size, self.sizes) * evaluate(stride, self.sizes))

    def _check_size(self, name: str) -> None:
        if name not in self.sizes:
            raise UsageError(f"{self._manifest.kernel} needs {name}: pass {name}=, an integer.")
        try:
            self._manifest.scalars[name].check(self.sizes[name])
        except UsageError as error:
            source = self._sources.get(name, "the shapes")
            cure = "Pass a contiguous copy." if "strides" in source else "Build the kernel for this size."
            raise UsageError(f"{error} It comes from {source}. {cure}") from None

    def _lay_out(self, buffer: Buffer) -> Layout:
        first, itemsize = int(self._omits_axis(buffer)), buffer.dtype.bytes
        shape = tuple(evaluate(size, self.sizes) for size in buffer.shape)
        strides = tuple(evaluate(size, self.sizes) * itemsize for size in buffer.strides)
        wanted = Layout(buffer.dtype, shape[first:], strides[first:], self._device)
        given = self._given.get(buffer.name)
        if given and shape != (1,) * first + given.shape:
            raise self._wrong_shape(buffer)
        if given and given.device:
            if 0 not in shape and given.steps != wanted.steps:
                have, need = (tuple(f"{s / itemsize:.15g}" for s in each.strides) for each in (given, wanted))
                raise UsageError(
                    f"{buffer.name} has strides ({', '.join(have)}) in elements, but this kernel needs "
                    f"({', '.join(need)}). Pass a contiguous copy."
                )
        elif wanted.repeats_elements or not all(0 <= n <= MAX_BYTES for n in shape + strides + wanted.bounds):
            raise UsageError(
                f"{buffer.name} cannot be laid out with shape {shape} and byte strides {strides}."
            )
        return wanted

    def _wrong_shape(self, buffer: Buffer) -> UsageError:
        used = {leaf.name for size in buffer.shape for leaf in leaves(size)}
        known = [
            f"{name} = {self.sizes[name]} from {self._sources[name]}"
            for name in sorted(used & self._sources.keys())
        ]
        where = f", with {' and '.join(known)}" if known else ""
        return UsageError(
            f"{buffer.name} must have shape {buffer.shape}{where}, but has {self._given[buffer.name].shape}. "
            "Pass an array of that shape, or build the kernel for these sizes."
        )
