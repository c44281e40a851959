"""A libcuda for C programs that are loaded into this process. It runs their kernels in the simulator.

Each of its functions is one line of C, which hands its arguments to the method of the same name here.
The default stream runs its work at once. Any other runs it as late as CUDA may, when it is synchronized,
so a copy whose host memory is reused too soon gives wrong bytes.
"""

import ctypes
import functools
import inspect

import numpy as np

from ptxgen.device import Launch, TensorMap
from ptxgen.dtypes import parse_dtype
from ptxgen.runtime.module import parse_entries
from ptxgen.sim import Simulator

# The numbers of cuda.h.
OUT_OF_MEMORY = 2
MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76
COOPERATIVE, CLUSTER_DIMENSION, STREAM_SERIALIZATION = 2, 4, 6
MAX_DYNAMIC_SHARED = 8
MAP_TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16"]

REASON = ctypes.create_string_buffer(b"out of memory")
INFALLIBLE = ("cuGetErrorString", "Free", "Unload", "Destroy", "Release")

HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


def memory(address, dtype, count=1):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def numbers(address, dtype, count):
    return tuple(memory(address, dtype, count).tolist())


def starts_with(address, data):
    """It reads no further than the first byte that differs."""
    return all(
        a == b for a, b in zip(data, ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), strict=False)
    )


def read_config(address):
    """A CUlaunchConfig, whose attributes are 72 bytes each: an id, padding and a value."""
    words = numbers(address, "u4", 13)
    first = words[10] | words[11] << 32
    attributes = [numbers(first + 72 * i, "u4", 5) for i in range(words[12])]
    values = {attribute[0]: attribute[2:] for attribute in attributes}
    flags = (values.get(name, [0])[0] == 1 for name in (STREAM_SERIALIZATION, COOPERATIVE))
    return Launch(words[:3], words[3:6], words[6], values.get(CLUSTER_DIMENSION), *flags)


@functools.cache
def parameters_of(name):
    return list(inspect.signature(getattr(SimulatedDriver, name)).parameters.values())[1:]


entries_of = functools.lru_cache(64)(parse_entries)


class IdleSimulator(Simulator):
    """Has memory, but runs no kernel. It makes tests of the host's side quick."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.loaded = []

    def load(self, ptx, origins=None):
        self.loaded.append(ptx)
        return entries_of(ptx)

    def resident_clusters(self, function, launch):
        return self.multiprocessors

    def launch(self, function, launch, parameters, stream=0):
        pass


class QueuedStream:
    def __init__(self):
        self.work = []
        self.captured = None
        """A list during a capture."""


class SimulatedDriver:
    """A parameter annotated `int` has 32 bits, and any other 64."""

    def __init__(self, device=None):
        self.device = device or Simulator(multiprocessors=4)
        self.handles, self.shared_limits, self.launches, self.errors = [None], {}, [], []
        self.allocations = {}
        """The size of each that is not freed, by its address."""
        self.calls = []
        """The names of the functions that were called, but for those that only release something."""
        self.failing_call = None
        """The index in `calls` of the one that is to run out of memory."""
        self.cubins = {}
        """The PTX to run in place of each cubin."""
        self.hook = HOOK(self._call)

    @property
    def held(self):
        """All that the program has not released. A function goes with its module."""
        return [*self.allocations, *(each[0] for each in self.handles if each and each[0] != "function")]

    @classmethod
    def source(cls):
        lines = ["#include <stdint.h>", "int (*hook)(const char *, const uint64_t *);"]
        for name in (name for name in vars(cls) if name.startswith("cu")):
            parameters = parameters_of(name)
            declared = ", ".join(f"uint{32 if p.annotation is int else 64}_t {p.name}" for p in parameters)
            passed = ", ".join(p.name for p in parameters)
            lines.append(f'int {name}({declared}) {{ return hook("{name}", (uint64_t[]){{{passed}}}); }}')
        return "\n".join(lines) + "\n"

    def serve(self, library):
        ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(self.hook, ctypes.c_void_p).value

    def _call(self, name, arguments):
        """A failure is kept for the test to find, since the C program would end the process over it."""
        name = name.decode()
        if not any(word in name for word in INFALLIBLE):
            self.calls.append(name)
            if len(self.calls) - 1 == self.failing_call:
                self._fail(name, arguments[0])
                return OUT_OF_MEMORY
        try:
            getattr(self, name)(*arguments[: len(parameters_of(name))])
        except Exception as error:
            self.errors.append(error)
        return 0

    def _fail(self, name, first_argument):
        """A capture ends even if it fails, and a stream that reports a failure has stopped."""
        if name == "cuStreamEndCapture":
            self._get("stream", first_argument).captured = None
        elif name == "cuStreamSynchronize":
            self._get("stream", first_argument).work.clear()

    def _give(self, out, kind, thing=None):
        memory(out, "u8")[0] = len(self.handles)
        self.handles.append((kind, thing))

    def _get(self, kind, handle):
        assert self.handles[handle] and self.handles[handle][0] == kind, f"{handle} is no {kind}"
        return self.handles[handle][1]

    def _release(self, kind, handle):
        self._get(kind, handle)
        self.handles[handle] = None

    def _check_idle(self):
        streams = [each[1] for each in self.handles if each and each[0] == "stream"]
        assert not any(stream.work or stream.captured is not None for stream in streams)

    def _enqueue(self, handle, work):
        if not handle:
            return work()
        stream = self._get("stream", handle)
        (stream.work if stream.captured is None else stream.captured).append(work)

    def cuGetErrorString(self, error: int, out):
        memory(out, "u8")[0] = ctypes.addressof(REASON)

    def cuInit(self, flags: int):
        pass

    def cuDeviceGet(self, out, ordinal: int):
        memory(out, "i4")[0] = ordinal

    def cuCtxGetDevice(self, out):
        memory(out, "i4")[0] = 0

    def cuDevicePrimaryCtxRetain(self, out, device: int):
        self._give(out, "context")

    def cuDevicePrimaryCtxRelease_v2(self, device: int):
        self._release("context", self.handles.index(("context", None)))

    def cuCtxSetCurrent(self, context):
        self._get("context", context)

    def cuDeviceGetAttribute(self, out, attribute: int, device: int):
        major, minor = self.device.capability
        values = {MULTIPROCESSOR_COUNT: self.device.multiprocessors}
        memory(out, "i4")[0] = (values | {CAPABILITY_MAJOR: major, CAPABILITY_MINOR: minor})[attribute]

    def cuMemAlloc_v2(self, out, nbytes):
        """The simulator lets a kernel read constant memory early, unless an earlier one still writes it."""
        assert nbytes
        memory(out, "u8")[0] = address = self.device.allocate(nbytes, constant=True)
        self.allocations[address] = nbytes

    def cuMemFree_v2(self, address):
        self._check_idle()
        self.device.free(address)
        del self.allocations[address]

    def cuMemcpyHtoD_v2(self, address, host, nbytes):
        self.device.upload(address, memory(host, "u1", nbytes))

    def cuMemcpyDtoH_v2(self, host, address, nbytes):
        self.device.download(address, memory(host, "u1", nbytes))

    def cuMemcpyHtoDAsync_v2(self, address, host, nbytes, stream):
        self._enqueue(stream, lambda: self.cuMemcpyHtoD_v2(address, host, nbytes))

    def cuMemcpyDtoHAsync_v2(self, host, address, nbytes, stream):
        self._enqueue(stream, lambda: self.cuMemcpyDtoH_v2(host, address, nbytes))

    def cuMemsetD8Async(self, address, value: int, nbytes, stream):
        self._enqueue(stream, lambda: self.device.upload(address, np.full(nbytes, value & 255, "u1")))

    def cuStreamCreate(self, out, flags: int):
        self._give(out, "stream", QueuedStream())

    def cuStreamSynchronize(self, handle):
        stream = self._get("stream", handle)
        assert stream.captured is None
        queued, stream.work = stream.work, []
        for work in queued:
            work()

    def cuStreamDestroy_v2(self, stream):
        self._check_idle()
        self._release("stream", stream)

    def cuStreamBeginCapture_v2(self, stream, mode: int):
        self._get("stream", stream).captured = []

    def cuStreamEndCapture(self, handle, out):
        stream = self._get("stream", handle)
        self._give(out, "graph", list(stream.captured))
        stream.captured = None

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._give(out, "executable graph", self._get("graph", graph))

    def cuGraphDestroy(self, graph):
        self._release("graph", graph)

    def cuGraphExecDestroy(self, executable):
        self._release("executable graph", executable)

    def cuGraphLaunch(self, executable, stream):
        """PDL does not reach into a graph. An empty copy tells the simulator that earlier grids are over."""
        self._enqueue(stream, lambda: self.device.upload(0, np.empty(0, "u1")))
        for work in self._get("executable graph", executable):
            self._enqueue(stream, work)

    def cuModuleLoadData(self, out, image):
        if (text := ctypes.string_at(image)).startswith(b"\x7fELF"):
            text = next(ptx for cubin, ptx in self.cubins.items() if starts_with(image, cubin))
        ptx = text.decode()
        self._give(out, "module", (self.device.load(ptx), entries_of(ptx)))

    def cuModuleUnload(self, module):
        self._check_idle()
        self._release("module", module)

    def cuModuleGetFunction(self, out, module, name):
        entry = ctypes.string_at(name).decode()
        self._give(out, "function", [table[entry] for table in self._get("module", module)])

    def cuFuncSetAttribute(self, function, attribute: int, value: int):
        if attribute == MAX_DYNAMIC_SHARED:
            self.shared_limits[function] = value

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        entry, _ = self._get("function", function)
        memory(out, "i4")[0] = self.device.resident_clusters(entry, read_config(config))

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads: int, shared_bytes):
        launch = Launch((1, 1, 1), (threads, 1, 1), shared_bytes)
        blocks = self.device.resident_clusters(self._get("function", function)[0], launch)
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
        launch, (entry, parameters), block = read_config(config), self._get("function", function), b""
        assert launch.shared_bytes <= self.shared_limits.get(function, 48 * 1024)
        for parameter, address in zip(parameters, numbers(arguments, "u8", len(parameters)), strict=True):
            block = block.ljust(parameter.offset, b"\0") + ctypes.string_at(address, parameter.size)
        self.launches.append(launch)
        stream = numbers(config, "u8", 5)[4]
        self._enqueue(stream, lambda: self.device.launch(entry, launch, block))
