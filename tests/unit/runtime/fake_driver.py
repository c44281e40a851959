"""A stand-in for the CUDA driver, whose GPUs are simulators. It is strict about contexts and captures."""

import ctypes
import itertools
import threading
from types import SimpleNamespace

import numpy as np

from ptxgen.device import Launch
from ptxgen.runtime.module import parse_entries
from ptxgen.sim import Simulator

NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxGet", "cuCtxSet")
SPOIL_A_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuModuleUnload", "cuStreamSynchronize")


def host_bytes(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class Refusal(Exception):
    pass


class FakeDriver:
    def __init__(self, bindings, version=13000, bindings_version=12060, capabilities=((9, 0),)):
        self.bindings, self.version, self.CUDA_VERSION = bindings, version, bindings_version
        self.capabilities, self.simulator = capabilities, Simulator(multiprocessors=3)
        self.thread, self.handles, self.busy = threading.local(), itertools.count(100), threading.RLock()
        self.calls, self.launches, self.function_attributes = [], [], {}
        self.memory, self.modules, self.functions, self.graphs, self.capturing = set(), {}, {}, {}, {}
        self.events, self.fault, self.finished = set(), None, True

    def __getattr__(self, name):
        if not name.startswith("cu") or name.startswith("cuuint"):
            return getattr(self.bindings, name)

        def function(*arguments):
            self.calls.append(name)
            try:
                with self.busy:
                    self.admit(name)
                    result = getattr(type(self), f"do_{name[2:]}", lambda *_: None)(self, *arguments)
            except Refusal as refusal:
                status = getattr(self.bindings.CUresult, f"CUDA_ERROR_{refusal}")
                return (status,) if name in ("cuInit", "cuLaunchKernelEx") else (status, None)
            results = () if result is None else result if isinstance(result, tuple) else (result,)
            return self.bindings.CUresult.CUDA_SUCCESS, *results

        return function

    def admit(self, name):
        if not name.startswith(NEED_NO_CONTEXT):
            if not self.do_CtxGetCurrent():
                raise Refusal("INVALID_CONTEXT")
            if self.fault and name != "cuThreadExchangeStreamCaptureMode":
                raise Refusal(self.fault)
        if self.capturing and name in SPOIL_A_CAPTURE and getattr(self.thread, "mode", 0) != 2:
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")

    def do_Init(self, flags):
        if not self.capabilities:
            raise Refusal("NO_DEVICE")

    def do_DriverGetVersion(self):
        return self.version

    def do_DeviceGetCount(self):
        return len(self.capabilities)

    def do_DeviceGet(self, ordinal):
        return ordinal

    def do_DeviceGetName(self, length, device):
        return b"Fake GPU\0 "

    def do_DeviceGetAttribute(self, attribute, device):
        major, minor = self.capabilities[device]
        return {"MAJOR": major, "MINOR": minor, "COUNT": 3, "OPTIN": 101376}[attribute.name.rsplit("_")[-1]]

    def do_DevicePrimaryCtxRetain(self, device):
        return device + 1

    def do_CtxGetCurrent(self):
        return getattr(self.thread, "context", 0)

    def do_CtxSetCurrent(self, context):
        self.thread.context = context

    def do_ThreadExchangeStreamCaptureMode(self, mode):
        previous, self.thread.mode = getattr(self.thread, "mode", 0), mode
        return previous

    def do_MemAlloc(self, nbytes):
        if nbytes > 10**9:
            raise Refusal("OUT_OF_MEMORY")
        self.memory.add(address := self.simulator.allocate(nbytes, constant=False))
        return address

    def do_MemFree(self, address):
        self.memory.remove(address)
        self.simulator.free(address)

    def do_MemcpyHtoDAsync(self, to, source, nbytes, stream):
        self.simulator.upload(to, host_bytes(source, nbytes))

    def do_MemcpyDtoHAsync(self, to, source, nbytes, stream):
        self.simulator.download(source, host_bytes(to, nbytes))

    def do_MemcpyDtoDAsync(self, to, source, nbytes, stream):
        if abs(to - source) < nbytes:  # The real driver leaves the result undefined.
            raise Refusal("INVALID_VALUE")
        self.simulator.download(source, data := np.empty(nbytes, np.uint8))
        self.simulator.upload(to, data)

    def do_MemsetD8Async(self, to, value, nbytes, stream):
        self.simulator.upload(to, np.full(nbytes, value, np.uint8))

    def do_PointerGetAttribute(self, attribute, address):
        return 0

    def do_ModuleLoadData(self, image):
        text = ctypes.string_at(image).decode()
        if "bogus" in text:
            raise Refusal("INVALID_PTX")
        self.modules[handle := next(self.handles)] = (self.simulator.load(text), parse_entries(text))
        return handle

    def do_ModuleLoadDataEx(self, image, count, options, values):
        line = ctypes.string_at(image).partition(b"bogus")[0].count(b"\n") + 1
        message = b"ptxas application ptx input, line %d; error : Not a name of any known instruction" % line
        values[0][: len(message)] = message
        raise Refusal("INVALID_PTX")

    def do_ModuleUnload(self, handle):
        del self.modules[handle]

    def do_ModuleGetFunction(self, module, entry):
        self.functions[handle := next(self.handles)] = (module, entry.decode(), self.do_CtxGetCurrent())
        return handle

    def do_FuncGetAttribute(self, attribute, function):
        return 0

    def do_FuncSetAttribute(self, function, attribute, value):
        self.function_attributes[attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value

    def do_LaunchKernelEx(self, config, function, pointers, extra):
        module, entry, context = self.functions[function]
        if context != self.do_CtxGetCurrent():
            raise Refusal("INVALID_HANDLE")
        block = b""
        for index, parameter in enumerate(self.modules[module][1][entry]):
            pointer = ctypes.c_void_p.from_address(pointers + 8 * index).value
            block = block.ljust(parameter.offset, b"\0") + ctypes.string_at(pointer, parameter.size)
        grid, threads = ([getattr(config, f"{part}Dim{a}") for a in "XYZ"] for part in ("grid", "block"))
        launch, stream = Launch(tuple(grid), tuple(threads), config.sharedMemBytes), int(config.hStream)
        attributes = [attribute.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_") for attribute in config.attrs]
        self.launches.append(SimpleNamespace(stream=stream, parameters=block, attributes=attributes))

        def run():
            self.simulator.launch(self.modules[module][0][entry], launch, block)

        if stream in self.capturing:
            self.graphs[self.capturing[stream]].work.append(run)
        else:
            run()

    def do_StreamCreate(self, flags):
        return next(self.handles)

    def do_EventCreate(self, flags):
        self.events.add(event := next(self.handles))
        return event

    def do_EventDestroy(self, event):
        self.events.remove(event)

    def do_EventQuery(self, event):
        if not self.finished:
            raise Refusal("NOT_READY")

    def do_StreamWaitEvent(self, stream, event, flags):
        if event not in self.events:
            raise Refusal("INVALID_HANDLE")

    def do_StreamIsCapturing(self, stream):
        return int(stream in self.capturing)

    def do_StreamGetCaptureInfo(self, stream):
        graph = self.capturing.get(stream, 0)
        return int(stream in self.capturing), graph, graph, [], 0

    def do_StreamBeginCapture(self, stream, mode):
        self.capturing[stream] = graph = next(self.handles)
        self.graphs[graph] = SimpleNamespace(work=[], user_objects=[], holders=1)

    def do_StreamEndCapture(self, stream):
        return self.capturing.pop(stream)

    def do_UserObjectCreate(self, pointer, destroy, count, flags):
        return lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)(pointer)

    def do_GraphRetainUserObject(self, graph, user_object, count, flags):
        self.graphs[graph].user_objects.append(user_object)

    def do_GraphInstantiate(self, graph, flags):
        self.graphs[graph].holders += 1
        return graph

    def do_GraphLaunch(self, graph, stream):
        for run in self.graphs[graph].work:
            run()

    def do_GraphDestroy(self, graph):
        self.graphs[graph].holders -= 1
        if not self.graphs[graph].holders:
            for destroy in self.graphs.pop(graph).user_objects:
                destroy()

    do_GraphExecDestroy = do_GraphDestroy
