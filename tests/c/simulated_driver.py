"""A libcuda for C programs that are loaded into this process. It runs their kernels in the simulator.

Each of its functions is one line of C, which hands its arguments to the method of the same name here.
"""

import ctypes
import inspect

import numpy as np

from ptxgen.device import Launch, TensorMap
from ptxgen.dtypes import parse_dtype
from ptxgen.runtime.module import parse_entries
from ptxgen.sim import Simulator

# The numbers of cuda.h.
MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR = 16, 75
COOPERATIVE, CLUSTER_DIMENSION, STREAM_SERIALIZATION = 2, 4, 6
MAX_DYNAMIC_SHARED = 8
MAP_TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16"]

HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


def memory(address, dtype, count=1):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def numbers(address, dtype, count):
    return tuple(memory(address, dtype, count).tolist())


def read_config(address):
    """A CUlaunchConfig, whose attributes are 72 bytes each: an id, padding and a value."""
    words = numbers(address, "u4", 13)
    first = words[10] | words[11] << 32
    attributes = [numbers(first + 72 * i, "u4", 5) for i in range(words[12])]
    values = {attribute[0]: attribute[2:] for attribute in attributes}
    flags = (values.get(name, [0])[0] == 1 for name in (STREAM_SERIALIZATION, COOPERATIVE))
    return Launch(words[:3], words[3:6], words[6], values.get(CLUSTER_DIMENSION), *flags)


class SimulatedDriver:
    """A parameter annotated `int` has 32 bits, and any other 64."""

    def __init__(self):
        self.device = Simulator(multiprocessors=4)
        self.handles, self.shared_limits, self.launches, self.errors = [None], {}, [], []
        self.hook = HOOK(self._call)

    @classmethod
    def source(cls):
        lines = ["#include <stdint.h>", "int (*hook)(const char *, const uint64_t *);"]
        for name in (name for name in vars(cls) if name.startswith("cu")):
            _, *parameters = inspect.signature(getattr(cls, name)).parameters.values()
            declared = ", ".join(f"uint{32 if p.annotation is int else 64}_t {p.name}" for p in parameters)
            passed = ", ".join(p.name for p in parameters)
            lines.append(f'int {name}({declared}) {{ return hook("{name}", (uint64_t[]){{{passed}}}); }}')
        return "\n".join(lines) + "\n"

    def serve(self, library):
        ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(self.hook, ctypes.c_void_p).value

    def _call(self, name, arguments):
        """A failure is kept for the test to find, since the C program would end the process over it."""
        method = getattr(self, name.decode())
        try:
            method(*arguments[: len(inspect.signature(method).parameters)])
        except Exception as error:
            self.errors.append(error)
        return 0

    def _give(self, out, thing):
        memory(out, "u8")[0] = len(self.handles)
        self.handles.append(thing)

    def cuInit(self, flags: int):
        pass

    def cuDeviceGet(self, out, ordinal: int):
        memory(out, "i4")[0] = ordinal

    def cuCtxGetDevice(self, out):
        memory(out, "i4")[0] = 0

    def cuDevicePrimaryCtxRetain(self, out, device: int):
        self._give(out, "context")

    def cuCtxSetCurrent(self, context):
        assert self.handles[context] == "context"

    def cuDeviceGetAttribute(self, out, attribute: int, device: int):
        memory(out, "i4")[0] = {MULTIPROCESSOR_COUNT: self.device.multiprocessors, CAPABILITY_MAJOR: 9}[
            attribute
        ]

    def cuMemAlloc_v2(self, out, nbytes):
        memory(out, "u8")[0] = self.device.allocate(nbytes)

    def cuMemcpyHtoD_v2(self, address, host, nbytes):
        self.device.upload(address, memory(host, "u1", nbytes))

    def cuMemcpyDtoH_v2(self, host, address, nbytes):
        self.device.download(address, memory(host, "u1", nbytes))

    def cuModuleLoadData(self, out, image):
        ptx = ctypes.string_at(image).decode()
        self._give(out, (self.device.load(ptx), parse_entries(ptx)))

    def cuModuleUnload(self, module):
        self.handles[module] = None

    def cuModuleGetFunction(self, out, module, name):
        entry = ctypes.string_at(name).decode()
        self._give(out, [table[entry] for table in self.handles[module]])

    def cuFuncSetAttribute(self, function, attribute: int, value: int):
        if attribute == MAX_DYNAMIC_SHARED:
            self.shared_limits[function] = value

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        memory(out, "i4")[0] = self.device.resident_clusters(self.handles[function][0], read_config(config))

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads: int, shared_bytes):
        launch = Launch((1, 1, 1), (threads, 1, 1), shared_bytes)
        blocks = self.device.resident_clusters(self.handles[function][0], launch)
        memory(out, "i4")[0] = blocks // self.device.multiprocessors

    def cuTensorMapEncodeTiled(
        self, out, type: int, rank: int, address, dims, strides, box, steps,
        interleave: int, swizzle: int, promotion: int, fill: int,
    ):  # fmt: skip
        assert out % 64 == 0 and numbers(steps, "u4", rank) == (1,) * rank and interleave == fill == 0
        shape = numbers(dims, "u8", rank), numbers(strides, "u8", rank)[:-1], numbers(box, "u4", rank)
        tensor_map = TensorMap(address, parse_dtype(MAP_TYPES[type]), *shape, swizzle and 16 << swizzle)
        ctypes.memmove(out, self.device.encode(tensor_map), 128)

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        launch, (entry, parameters), block = read_config(config), self.handles[function], b""
        assert launch.shared_bytes <= self.shared_limits.get(function, 48 * 1024)
        for parameter, address in zip(parameters, numbers(arguments, "u8", len(parameters)), strict=True):
            block = block.ljust(parameter.offset, b"\0") + ctypes.string_at(address, parameter.size)
        self.launches.append(launch)
        self.device.launch(entry, launch, block)
