"""Timing on the GPU, the same way for our kernels and for anybody's.

Many launches, each ordered after the one before, are captured in a CUDA graph. They rotate through enough
copies of their buffers that none is still in the L2 cache when it is used again. The graph is replayed
several times, and the median counts.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.runtime.arrays import DeviceArray, Memory
from ptxgen.runtime.devices import DeviceLike, require_gpu
from ptxgen.runtime.gpu import Gpu
from ptxgen.runtime.program import Program
from ptxgen.runtime.streams import Event, Graph, Stream, capture

WORKING_SET_BYTES = 300_000_000
BUDGET_SECONDS = 0.03

_MAX_COPIES = 512
_MAX_LAUNCHES = 1024
_MIN_REPLAY_SECONDS = 0.003
"""A replay is long enough that the few microseconds between replays do not count."""
_MAX_REPLAY_SECONDS = 0.01
"""A kernel that needs longer for the working set is not waiting for memory, and gets only part of it."""
_MIN_REPLAYS, _MAX_REPLAYS = 5, 1000
_COPY_ALIGNMENT = 1024


@dataclass(frozen=True)
class Timing:
    """Microseconds for one launch: the median of the replays, and their extremes."""

    microseconds: float
    fastest: float
    slowest: float
    launches: int
    """How many launches each replay holds."""
    replays: int

    @property
    def seconds(self) -> float:
        return self.microseconds / 1e6

    def __str__(self) -> str:
        return f"{self.microseconds:.2f} us ({self.fastest:.2f} to {self.slowest:.2f})"


def copies_needed(nbytes: int) -> int:
    """How many copies of buffers of this total size pass the working set. Tiny buffers stop short of it."""
    return min(_MAX_COPIES, WORKING_SET_BYTES // max(nbytes, 1) + 1)


@functools.cache
def _timing_stream(gpu: Gpu) -> Stream:
    """All measurements share one stream, since frameworks keep memory and handles for each they see."""
    return Stream(gpu, independent=True)


def time_launches(
    launch: Callable[[int, int], object],
    copies: int,
    device: DeviceLike = "cuda",
    budget: float = BUDGET_SECONDS,
) -> Timing:
    """Time `launch(i, stream)`, which queues one launch on copy `i` of its buffers, on that stream handle.

    It is called once outside any capture, to warm up. `budget` is about the GPU time to spend, in seconds.
    """
    if copies < 1:
        raise UsageError(f"timing needs at least one copy of the buffers, not {copies}.")
    gpu = require_gpu(device, "timing")
    stream = _timing_stream(gpu)
    gpu.synchronize()
    with stream:
        launch(0, stream.handle)

    def record(launches: int) -> Graph:
        with capture(stream=stream) as graph:
            for iteration in range(launches):
                launch(iteration % copies, stream.handle)
        return graph

    (about,) = _replay(record(1), 1)
    rounds = min(math.ceil(_MIN_REPLAY_SECONDS / (about * copies)), _MAX_LAUNCHES // copies)
    launches = min(max(rounds, 1) * copies, math.ceil(_MAX_REPLAY_SECONDS / about))
    replays = max(_MIN_REPLAYS, min(int(budget / (about * launches)), _MAX_REPLAYS))
    each = [seconds * 1e6 / launches for seconds in _replay(record(launches), replays)]
    return Timing(statistics.median(each), min(each), max(each), launches, replays)


def _replay(graph: Graph, replays: int) -> list[float]:
    """The seconds of each replay, after one that uploads the graph and lets the host get ahead."""
    marks = [Event(graph.stream.device) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay(graph.stream)
        mark.record(graph.stream)
    return [max(end.seconds_since(start), 1e-9) for start, end in itertools.pairwise(marks)]


class Copies:
    """Enough copies of a call's buffers on the GPU, to time every program that takes the same arguments.

    `inputs` are numpy arrays and scalars, as for a call. `copies[i]` gives the arguments of copy `i`.
    """

    def __init__(self, program: Program, inputs: Mapping[str, Any], device: DeviceLike = "cuda") -> None:
        self.gpu = require_gpu(device, "timing")
        staged = program.stage(self.gpu, inputs)
        staged.upload()
        originals = {array.memory for array in staged.on_device.values()}
        self.nbytes = sum(memory.nbytes for memory in originals)
        """The size of one copy of all the buffers."""
        count = copies_needed(self.nbytes)
        repeated = {memory: self._repeat(memory, count) for memory in originals}
        self.gpu.synchronize()

        def copy_of(array: DeviceArray, index: int) -> DeviceArray:
            memory = repeated[array.memory]
            return DeviceArray(memory, array.layout, index * (memory.nbytes // count))

        others = {name: value for name, value in inputs.items() if name not in staged.on_device}
        self._arguments = [
            others | {name: copy_of(array, index) for name, array in staged.on_device.items()}
            for index in range(count)
        ]

    def _repeat(self, original: Memory, count: int) -> Memory:
        pitch = original.nbytes + -original.nbytes % _COPY_ALIGNMENT
        memory = Memory(self.gpu, pitch * count, "copies to time")
        if pitch:
            self.gpu.call("cuMemcpyDtoDAsync", memory.address, original.address, original.nbytes, 0)
            filled = pitch
            while more := min(filled, memory.nbytes - filled):
                self.gpu.call("cuMemcpyDtoDAsync", memory.address + filled, memory.address, more, 0)
                filled += more
        return memory

    def __len__(self) -> int:
        return len(self._arguments)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._arguments[index]

    def time(self, program: Program, budget: float = BUDGET_SECONDS) -> Timing:
        calls = [program.bind(self.gpu, **arguments) for arguments in self._arguments]
        return time_launches(lambda index, stream: calls[index](stream), len(calls), self.gpu, budget)


def time_program(
    program: Program, inputs: Mapping[str, Any], device: DeviceLike = "cuda", budget: float = BUDGET_SECONDS
) -> Timing:
    return Copies(program, inputs, device).time(program, budget)
