"""A launch on host arrays whose copies on the device are no better aligned than the manifest asks."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ptxgen.device import Device
from ptxgen.dtypes import Array
from ptxgen.runtime import Program
from ptxgen.runtime.arrays import DeviceArray, Memory
from ptxgen.runtime.layout import pack
from ptxgen.runtime.manifest import holds_constants

_FILL = 0xFF
"""A NaN in every float type, so that a stray read shows in the result."""


class Shifted:
    """Like `Program.stage`'s call, but each buffer in `shifted` is at an odd multiple of its alignment."""

    def __init__(
        self,
        program: Program,
        device: Device,
        arguments: Mapping[str, Any],
        guard: int,
        shifted: Collection[str],
    ) -> None:
        declared = program.declared
        self._program, self._device, self._arguments = program, device, dict(arguments)
        self._on_device: dict[str, DeviceArray] = {}
        # Staging says how each array lies on the device, and which of them are one.
        staged = {
            name: (a.memory.address or name, a.layout)
            for name, a in program.stage(device, arguments).on_device.items()
        }
        for identity in dict.fromkeys(identity for identity, _ in staged.values()):
            layouts = {name: layout for name, (shared, layout) in staged.items() if shared == identity}
            buffers = [declared.buffers[name] for name in layouts]
            step = math.lcm(*map(declared.alignment, buffers))
            lead = step if any(name in shifted for name in layouts) else 0
            # Without guard bytes the allocation ends where the array does, so the simulator finds an overrun.
            nbytes = lead + layouts[buffers[0].name].bounds[1] + (2 * (guard + step) if guard else 0)
            memory = Memory(device, nbytes, buffers[0].name, constant=holds_constants(buffers))
            offset = guard + (lead - memory.address - guard) % (2 * step)
            self._on_device |= {name: DeviceArray(memory, layout, offset) for name, layout in layouts.items()}

    def __call__(self) -> None:
        """Copy the arrays to the device, launch, and copy the outputs back."""
        for memory, name in {array.memory: name for name, array in self._on_device.items()}.items():
            if memory.nbytes:
                self._device.upload(memory.address, self._image(name))
        self._program(self._device, **self._arguments | self._on_device)
        for name in self._on_device.keys() & self._program.declared.outputs:
            self._arguments[name][...] = self._on_device[name].numpy()

    def damaged(self) -> list[str]:
        """After a launch: the inputs that it changed, and the arrays around which it wrote."""
        return [name for name in self._on_device if not np.array_equal(self._found(name), self._image(name))]

    def _image(self, name: str) -> Array:
        """All that the array's allocation should hold."""
        array = self._on_device[name]
        image = np.full(array.memory.nbytes, _FILL, np.uint8)
        packed = pack(np.asarray(self._arguments[name]), array.layout, _FILL)
        image[array.address - array.memory.address :][: packed.size] = packed
        return image

    def _found(self, name: str) -> Array:
        memory = self._on_device[name].memory
        image = np.empty(memory.nbytes, np.uint8)
        if memory.nbytes:
            self._device.download(memory.address, image)
        return image
