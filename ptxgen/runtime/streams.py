"""Streams, events and CUDA graphs, for programs that use no framework."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptxgen.device import Device
from ptxgen.errors import UsageError
from ptxgen.runtime import driver, lifetimes
from ptxgen.runtime.devices import DeviceLike, device_name, require_gpu
from ptxgen.runtime.gpu import Gpu

LEGACY_STREAM = 1
"""The default stream, as the array protocols spell it. We call it 0."""
PER_THREAD_STREAM = 2


class _Entered(threading.local):
    def __init__(self) -> None:
        self.streams: list[tuple[Device, int]] = []
        self.captures: list[tuple[Device, int]] = []
        """The streams that this thread's `capture` blocks record."""


entered = _Entered()


@contextmanager
def using(device: Device, stream: int) -> Iterator[None]:
    entered.streams.append((device, stream))
    try:
        yield
    finally:
        entered.streams.pop()


def entered_stream(device: Device) -> int | None:
    """The stream of this thread's innermost `with` block for that device."""
    return next((stream for owner, stream in reversed(entered.streams) if owner is device), None)


def check_recorded(device: Device, stream: int) -> None:
    """For work that no graph would record. Inside `capture` it would run once, and never be replayed."""
    if not entered.captures or (device, stream) in entered.captures:
        return
    recorded = entered.captures[-1][0]
    if device is not recorded:
        raise UsageError(
            f"this call is on {device_name(device)}, but the CUDA graph being captured is on {recorded}. "
            "Give `capture` the call's GPU, or make the call outside it."
        )
    raise UsageError(
        "this call is on a stream that the CUDA graph being captured does not record. "
        "Leave the stream out, or make it wait for an event of the captured one."
    )


def stream_handle(stream: Any, device: Device) -> int:
    """The handle of our stream, torch's or CuPy's, or a handle itself. None means the current stream."""
    if stream is None:
        return entered_stream(device) or 0
    if isinstance(stream, Stream):
        if stream.device is not device:
            raise UsageError(f"the stream is on {stream.device}, but the work is on {device}.")
        return stream.handle
    for attribute in ("cuda_stream", "ptr"):
        stream = getattr(stream, attribute, stream)
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if type(stream) is not int or not 0 <= stream < 2**64:
        raise UsageError(f"{stream!r:.80} is not a stream. Pass ptxgen's, torch's or CuPy's, or its handle.")
    return 0 if stream == LEGACY_STREAM else stream


def order(gpu: Gpu, first: int, then: int) -> None:
    """Make the later work of stream `then` wait for the work so far of stream `first`."""
    if first != then:
        event = Event(gpu).record(first)  # its handle is good only while we hold it
        gpu.call("cuStreamWaitEvent", then, event.handle, 0)


class Stream:
    """A queue of GPU work. Inside `with stream:`, this thread's launches and copies go to it.

    It is ordered with the default stream, as CUDA's streams are, unless it is `independent`.
    """

    def __init__(self, device: DeviceLike = "auto", *, independent: bool = False) -> None:
        self.device = require_gpu(device, "a stream")
        self.handle = int(self.device.call("cuStreamCreate", int(independent)))
        driver.release_with(self, self.device.release, "cuStreamDestroy", self.handle)

    def __enter__(self) -> "Stream":
        entered.streams.append((self.device, self.handle))
        return self

    def __exit__(self, *_: object) -> None:
        entered.streams.pop()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def wait(self, event: "Event") -> None:
        """Make this stream's later work wait for the event. The host does not wait."""
        self.device.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def synchronize(self) -> None:
        self.device.call("cuStreamSynchronize", self.handle)


class Event:
    """A point in a stream's work, to wait for or to time."""

    def __init__(self, device: DeviceLike = "auto") -> None:
        self.device = require_gpu(device, "an event")
        self.handle = self.device.call("cuEventCreate", 0)
        driver.release_with(self, self.device.release, "cuEventDestroy", self.handle)

    def record(self, stream: Any = None) -> "Event":
        self.device.call("cuEventRecord", self.handle, stream_handle(stream, self.device))
        return self

    def synchronize(self) -> None:
        self.device.call("cuEventSynchronize", self.handle)

    def seconds_since(self, start: "Event") -> float:
        """The GPU time from `start` to this event. The host waits for this event."""
        self.synchronize()
        return float(self.device.call("cuEventElapsedTime", start.handle, self.handle)) / 1e3


class Graph:
    """Launches recorded by `capture`. It keeps their kernels, workspaces and arrays alive."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        """The stream that was recorded."""
        self._executable: Any = None

    def _instantiate(self, recording: Any) -> None:
        gpu = self.stream.device
        self._executable = gpu.call("cuGraphInstantiate", recording, 0)
        driver.release_with(self, _destroy, gpu, self._executable)

    def replay(self, stream: Any = None) -> None:
        """Queue the recorded work, on the current stream unless one is given. The host does not wait."""
        if self._executable is None:
            raise UsageError(
                "this graph's capture has not ended, or failed. Replay it after the `with` block."
            )
        gpu = self.stream.device
        handle = stream_handle(stream, gpu)
        if entered.captures and not (handle and lifetimes.capture_on(gpu, handle)):
            check_recorded(gpu, handle)
        gpu.call("cuGraphLaunch", self._executable, handle)


def _destroy(gpu: Gpu, executable: Any) -> None:
    gpu.release("cuGraphExecDestroy", executable)
    lifetimes.collect()


@contextmanager
def capture(device: DeviceLike = "auto", stream: Stream | None = None) -> Iterator[Graph]:
    """Record this thread's launches in a CUDA graph, in place of running them.

    A launch that it cannot record, such as one on another GPU, is refused.
    """
    stream = stream or Stream(require_gpu(device, "a CUDA graph"), independent=True)
    gpu, graph, api = stream.device, Graph(stream), driver.api()
    gpu.call("cuStreamBeginCapture", stream.handle, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    entered.captures.append((gpu, stream.handle))
    try:
        if recorder := lifetimes.capture_on(gpu, stream.handle):
            recorder.keeps_all_arrays = True
        with stream:
            yield graph
    except BaseException:
        with gpu.current():
            status, recording = api.cuStreamEndCapture(stream.handle)
            if not status:
                api.cuGraphDestroy(recording)
        raise
    finally:
        entered.captures.pop()
    recording = gpu.call("cuStreamEndCapture", stream.handle)
    try:
        graph._instantiate(recording)
    finally:
        gpu.call("cuGraphDestroy", recording)
