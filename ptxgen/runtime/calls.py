"""A kernel with its arguments checked and packed, ready to be launched any number of times."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.runtime import frameworks, lifetimes, streams
from ptxgen.runtime.arrays import DeviceArray, Memory
from ptxgen.runtime.layout import pack, unpack
from ptxgen.runtime.manifest import holds_constants
from ptxgen.runtime.plan import CallPlan, unwritable_export
from ptxgen.runtime.workspaces import Workspaces
from ptxgen.utils.dynamo import DYNAMO, if_watched, never_inlined

_GUARD_BYTE = 0xFF
"""A NaN in every float type, so that a stray read shows in the result."""

_COMPARED_BYTES = 1 << 20


class Bound:
    """Calling it launches the kernel on the same arrays again, and returns the same outputs."""

    __slots__ = (
        "_arrays", "_exports", "_parameters", "_plan", "_result", "_stream", "_tensors", "_values",
        "_workspaces",
    )  # fmt: skip

    def __init__(
        self,
        plan: CallPlan,
        workspaces: Workspaces,
        arrays: dict[str, Any],
        values: dict[str, Any],
        stream: Any,
        result: Callable[[dict[str, Any]], Any],
    ) -> None:
        """`values` holds the addresses and the scalars. `result` picks the outputs from the arrays."""
        self._plan, self._workspaces, self._stream, self._result = plan, workspaces, stream, result
        self._arrays, self._values = arrays, values
        self._tensors: Sequence[tuple[str, Callable[[], int], int]] = ()
        if plan.exported:
            self._exports = {name: values[name] for name in plan.exported}
        plan.check_addresses(values)
        for name, make in plan.makers.items():
            arrays[name], values[name] = make()
        values |= plan.constants
        self._prepare()

    def _prepare(self) -> None:
        values = self._values
        for name, buffer, encode in self._plan.encoders:
            values[name] = encode(int(values[buffer]))  # the encoder's cache must not hold a DLPack capsule
        self._parameters = self._plan.pack(values)

    def watch_tensors(self) -> "Bound":
        """Check the tensors at each launch, since torch may free or replace their storage after `bind`."""
        self._tensors = [
            (name, array.data_ptr, array.data_ptr())
            for name, array in self._arrays.items()
            if frameworks.BY_TYPE.get(type(array)) is frameworks.TORCH
        ]
        return self

    @never_inlined
    def __call__(self, stream: Any = None) -> Any:
        if DYNAMO in sys.modules and (eagerly := if_watched(Bound.__call__)):
            return eagerly(self, stream)
        for name, current, address in self._tensors:
            if current() != address:
                raise UsageError(f"the storage of {name} was freed or replaced after `bind`. Bind again.")
        return self.launch(stream)

    def launch(self, stream: Any = None) -> Any:
        """The same as a call, for a caller that has only just read the arrays' addresses."""
        plan = self._plan
        handle = plan.stream(self._stream if stream is None else stream)
        capture = lifetimes.capture_on(plan.gpu, handle) if handle and plan.gpu else None
        if capture:
            kept = [a for a in self._arrays.values() if capture.keeps_all_arrays or type(a) is DeviceArray]
            capture.keep(*plan.functions, *kept, *(self._arrays[name] for name in plan.borrowed))
        elif streams.entered.captures:
            streams.check_recorded(plan.device, handle)
        if plan.exported:
            self._export_again(handle, capture)
        if plan.borrowed:
            return self._launch_on_borrowed(handle, capture)
        self._launch(handle, capture)
        return self._result(self._arrays)

    def _launch(self, stream: int, capture: lifetimes.Capture | None) -> None:
        plan = self._plan
        if not plan.workspaces:
            for launcher in plan.launchers:
                launcher(self._parameters, stream)
            return
        # torch's allocator reuses memory in stream order, and the graphs of one of its pools share theirs.
        is_own_capture = capture and capture.keeps_all_arrays
        lend = None if plan.borrowed or is_own_capture else plan.lend
        lend = lend if lend and stream == plan.owners_stream() else None
        workspaces, lent = self._workspaces.on(plan.device, stream, capture), {}
        values = self._values.copy()  # Another thread may be launching this call on another stream.
        with workspaces.lock:
            for workspace, nbytes in plan.workspaces:
                if lend and not workspace.zeroed:
                    lent[workspace.name], address = lend(nbytes)
                else:
                    address = workspaces.address(workspace, nbytes, capture)
                values[workspace.name] = address
            parameters = plan.pack(values)
            for launcher in plan.launchers:
                launcher(parameters, stream)

    def _export_again(self, stream: int, capture: lifetimes.Capture | None) -> None:
        """This orders our stream after each DLPack producer's work, and renews what it exports as a copy."""
        plan, exports = self._plan, dict(self._exports)
        for name, bound in plan.exported.items():
            # A captured stream cannot wait for work outside its graph.
            signature, address = frameworks.DLPACK.peek(self._arrays[name], 0 if capture else stream)
            if signature != bound:
                raise UsageError(f"{name} has changed its type, shape or strides since it was checked.")
            if address != exports[name] and plan.manifest.buffers[name].written:
                raise unwritable_export(name)
            if address != exports[name] and capture:
                raise UsageError(
                    f"{name} is exported as a copy, so a CUDA graph would never see it change. "
                    "Pass an array that shares its memory."
                )
            exports[name] = address
        moved = {name: address for name, address in exports.items() if address != self._exports[name]}
        if moved:
            self._move(moved)
        self._exports = exports
        if capture:
            capture.keep(exports)

    def _move(self, addresses: dict[str, int]) -> None:
        """Point the launch at new copies of these inputs."""
        self._plan.check_alignments(addresses)
        self._values |= addresses
        Bound._prepare(self)

    def _launch_on_borrowed(self, stream: int, capture: lifetimes.Capture | None) -> Any:
        """Launch on arrays that we know only by a protocol, whose owner knows nothing of our stream."""
        plan, arrays = self._plan, dict(self._arrays)
        assert plan.gpu
        if capture:
            self._launch(stream, capture)
            return self._result(arrays)
        kept = [arrays[name] for name in plan.borrowed], self._exports if plan.exported else None
        self._launch(stream, None)
        lifetimes.keep_until_done(plan.gpu, stream, kept)
        if plan.leader in plan.borrowed and hasattr(arrays[plan.leader], "__array_namespace__"):
            namespace = arrays[plan.leader].__array_namespace__()
            with streams.using(plan.gpu, stream):
                arrays |= {name: namespace.from_dlpack(arrays[name]) for name in plan.makers}
        return self._result(arrays)


class Staged(Bound):
    """A call with arrays on the host. Each launch copies them to the device, and the outputs back."""

    __slots__ = ("_guard", "_host", "on_device")

    def __init__(self, *bound: Any, guard: int = 0) -> None:
        """Each array gets an allocation of exactly its size, or with `guard` bytes more at both ends."""
        self._guard = guard
        super().__init__(*bound)

    def _prepare(self) -> None:
        plan, values = self._plan, self._values
        self._host = {name: layout.window(values[name]) for name, layout in plan.on_host.items()}
        self.on_device: dict[str, DeviceArray] = {}
        sharers: dict[Any, list[str]] = {}
        for name, layout in plan.on_host.items():
            identity = (
                values[name],
                layout.dtype.bytes,
                layout.steps,
                layout.negated,
                plan.layouts[name].steps,
            )
            sharers.setdefault(name if 0 in layout.shape else identity, []).append(name)
        for names in sharers.values():
            buffers = [plan.manifest.buffers[name] for name in names]
            nbytes = plan.layouts[names[0]].bounds[1] + 2 * self._guard
            memory = Memory(plan.device, nbytes, names[0], constant=holds_constants(buffers))
            for name in names:
                self.on_device[name] = DeviceArray(memory, plan.layouts[name], self._guard)
                values[name] = self.on_device[name].address
        super()._prepare()

    def _move(self, addresses: dict[str, int]) -> None:
        on_host = self._plan.on_host
        super()._move({name: address for name, address in addresses.items() if name not in on_host})
        self._host |= {name: on_host[name].window(addresses[name]) for name in addresses.keys() & on_host}

    def _signed(self, name: str, values: Array) -> Array:
        """Apply torch's negative bit, if the array has it. This converts memory to elements, or back."""
        return np.negative(values) if self._plan.on_host[name].negated else values

    def _image(self, name: str) -> Array:
        image = pack(self._signed(name, self._host[name]), self._plan.layouts[name], _GUARD_BYTE)
        return np.pad(image, self._guard, constant_values=_GUARD_BYTE) if self._guard else image

    def _download(self, name: str, stream: int) -> Array:
        memory = self.on_device[name].memory
        image = np.empty(memory.nbytes, np.uint8)
        if memory.nbytes:
            memory.device.download(memory.address, image, stream)
        return image

    def upload(self, stream: int = 0) -> None:
        """Copy the inputs to the device, and any given outputs, since a kernel may write only a part."""
        given = {a.memory: name for name, a in self.on_device.items() if name not in self._plan.makers}
        for memory, name in given.items():
            if memory.nbytes:
                memory.device.upload(memory.address, self._image(name), stream)

    def _launch(self, stream: int, capture: lifetimes.Capture | None) -> None:
        if capture:
            raise UsageError(
                f"{next(iter(self._host))} is on the host, so this call cannot be captured in a CUDA graph. "
                "Move it with `to_device` before the capture."
            )
        self.upload(stream)
        super()._launch(stream, None)
        for name in self._plan.manifest.outputs:
            if name in self._host:
                image = self._download(name, stream)[self._guard :]
                self._host[name][...] = self._signed(name, unpack(image, self._plan.layouts[name]))
        if self._plan.gpu:  # a fault belongs to this call, even if it has nothing to copy back
            self._plan.gpu.call("cuStreamSynchronize", stream)

    def damaged(self) -> list[str]:
        """After a launch: the inputs that it changed, and the arrays around which it wrote."""
        return [name for name in self._host if self._differs(name)]

    def _differs(self, name: str) -> bool:
        """Compare in chunks, so that checking a large array needs no further copy of it."""
        memory, image = self.on_device[name].memory, self._image(name)
        for start in range(0, image.size, _COMPARED_BYTES):
            expected = image[start : start + _COMPARED_BYTES]
            found = np.empty_like(expected)
            memory.device.download(memory.address + start, found)
            if not np.array_equal(found, expected):
                return True
        return False
