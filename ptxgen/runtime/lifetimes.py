"""Keeping modules and memory alive for as long as the GPU may use them, in anybody's CUDA graph."""

import ctypes
import threading
from typing import Any

from ptxgen.runtime import driver
from ptxgen.runtime.gpu import Gpu

_NO_DESTRUCTOR_SYNC = 1

# The driver says that a graph is gone by calling a C function on a thread of its own. Python code is not
# safe there, but releasing one of the interpreter's plain locks is, and we can poll that.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE_LOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


class Capture:
    """What one captured graph needs. It is dropped after the graph and its executables are."""

    def __init__(self, graph: Any) -> None:
        self.workspaces: dict[Any, Any] = {}
        self.keeps_all_arrays = False
        """torch and CuPy look after the memory of their own captures; in ours, we must."""
        self._kept: dict[int, object] = {}
        self.lock = _new_lock()
        _try_lock(self.lock, 0)
        token = driver.call("cuUserObjectCreate", self.lock, _RELEASE_LOCK, 1, _NO_DESTRUCTOR_SYNC)
        move = int(driver.api().CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        driver.call("cuGraphRetainUserObject", graph, token, 1, move)

    def keep(self, *things: object) -> None:
        self._kept.update((id(thing), thing) for thing in things)


_captures: dict[int, Capture] = {}
_borrowed: list[tuple[Gpu, Any, object]] = []
_registering, _collecting = threading.Lock(), threading.Lock()


def capture_on(gpu: Gpu, stream: int) -> Capture | None:
    """The capture that is recording this stream, if there is one."""
    status, capturing = driver.api().cuStreamIsCapturing(stream)
    if not status and not capturing:
        return None
    with _registering, gpu.current():
        capturing, number, graph, *_ = driver.call("cuStreamGetCaptureInfo", stream)
        if capturing != driver.api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return None
        if int(number) not in _captures:
            collect()
            _captures[int(number)] = Capture(graph)
        return _captures[int(number)]


def keep_until_done(gpu: Gpu, stream: int, things: object) -> None:
    """Hold memory whose owner knows nothing of `stream`, and might reuse it, until the work so far ends."""
    event = gpu.call("cuEventCreate", int(driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
    gpu.call("cuEventRecord", event, stream)
    collect()
    _borrowed.append((gpu, event, things))


def collect() -> None:
    """Drop whatever was kept for graphs that are gone and for work that has ended."""
    if not _collecting.acquire(blocking=False):  # dropping things runs finalizers, which may come back here
        return
    try:
        for number, capture in _captures.copy().items():
            if _try_lock(capture.lock, 0):
                del _captures[number]
                _free_lock(capture.lock)
        while _borrowed:
            gpu, event, _ = _borrowed[0]
            with gpu.outside_capture():
                if driver.api().cuEventQuery(event)[0]:
                    break
                del _borrowed[0]
                driver.call("cuEventDestroy", event)
    finally:
        _collecting.release()
