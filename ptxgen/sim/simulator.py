"""The simulator as a `Device`."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from numbers import Integral

import numpy as np

from ptxgen.device import Device, Dim3, Launch, TensorMap
from ptxgen.dtypes import Array
from ptxgen.errors import SimulatorError
from ptxgen.sim import tensor_maps
from ptxgen.sim.context import Environment
from ptxgen.sim.findings import IGNORABLE, Finding
from ptxgen.sim.heap import PARAMETER_WINDOW, Heap, HeapBuffer, fresh_bytes, window_middle
from ptxgen.sim.layout import round_up
from ptxgen.sim.machine import Machine
from ptxgen.sim.parser import parse
from ptxgen.sim.pdl import GridChain
from ptxgen.sim.profile import Profile
from ptxgen.sim.program import DecodedEntry, LoadedModule
from ptxgen.sim.scheduler import Scheduler
from ptxgen.sim.source import SourceText
from ptxgen.sim.threads import WARP, Batch
from ptxgen.targets import MAX_BLOCK, MAX_BLOCK_THREADS, MAX_CLUSTER_CTAS, MAX_GRID

_MAX_RESIDENT_CTAS = 32

# These bound a batch of CTAs: large enough to amortise numpy's overhead, small enough for the CPU's cache.
_BATCH_THREADS = 1 << 14
_BATCH_REGISTER_BYTES = 1 << 27
_BATCH_SHARED_BYTES = 1 << 20


class Simulator(Device):
    """Runs PTX text in numpy and raises a `Finding` at the first fault. A launch is over when it returns.

    `multiprocessors` is the number of SMs. `step_limit` bounds the instructions that one batch of CTAs may
    run. With `profile`, the attribute of that name adds up all launches. `ignore` turns off kinds of finding,
    out of "race", "uninitialized", "async", "proxy-fence", "thread-fence" and "grid-dependency".
    """

    def __init__(
        self,
        multiprocessors: int = 3,
        *,
        capability: tuple[int, int] = (9, 0),
        step_limit: int = 5_000_000,
        profile: bool = False,
        ignore: str | Collection[str] = (),
    ) -> None:
        for what, count in {"multiprocessor": multiprocessors, "step": step_limit}.items():
            if not isinstance(count, Integral) or count < 1:
                raise SimulatorError(
                    f"the simulator needs at least one {what}, as an integer, not {count!r}."
                )
        if not isinstance(capability, tuple) or [type(part) for part in capability] != [int, int]:
            raise SimulatorError(f"a capability is a pair of integers such as (9, 0), not {capability!r}.")
        kinds = ignore if isinstance(ignore, Collection) and not isinstance(ignore, str) else [ignore]
        for kind in kinds:
            if kind not in IGNORABLE:
                raise SimulatorError(f"the simulator can ignore {', '.join(IGNORABLE)}, but not {kind!r}.")
        self.name = "simulator"
        self.capability = capability
        self.multiprocessors = multiprocessors
        self.step_limit = step_limit
        self.profile = Profile() if profile else None
        self._ignored = frozenset(kinds)
        self._heap = Heap()
        self._chain = GridChain()

    def allocate(self, nbytes: int, label: str = "", *, constant: bool = False) -> int:
        return self._heap.allocate(nbytes, label, constant=constant).address

    def free(self, address: int) -> None:
        self._heap.free(address)

    def upload(self, address: int, data: Array, stream: int = 0) -> None:
        self._chain.drain()
        self._heap.view(address, data.nbytes)[:] = data.reshape(-1).view(np.uint8)

    def download(self, address: int, out: Array, stream: int = 0) -> None:
        self._chain.drain()
        out.reshape(-1).view(np.uint8)[:] = self._heap.view(address, out.nbytes)

    def encode(self, tensor_map: TensorMap) -> bytes:
        return tensor_maps.encode(tensor_map)

    def load(self, ptx: str, origins: Mapping[int, str] | None = None) -> Mapping[str, DecodedEntry]:
        source = SourceText(ptx.split("\n"), dict(origins or {}))
        try:
            module = parse(ptx)
        except Finding as finding:
            raise source.annotate(finding) from None
        source.origins = module.origins | source.origins
        return LoadedModule(module, source, self._heap)

    def resident_clusters(self, function: DecodedEntry, launch: Launch) -> int:
        launch = _checked(
            function, dataclasses.replace(launch, grid=_cluster_of(function, launch) or (1, 1, 1))
        )
        target, shared_bytes = function.target, function.layout.static_bytes + launch.shared_bytes
        limit = min(target.resident_threads // round_up(math.prod(launch.block), WARP), _MAX_RESIDENT_CTAS)
        ctas = max(count for count in range(1, limit + 1) if shared_bytes <= target.shared_bytes_each(count))
        return max(1, ctas * self.multiprocessors // math.prod(launch.grid))

    def launch(self, function: DecodedEntry, launch: Launch, parameters: bytes, stream: int = 0) -> None:
        launch = _checked(function, launch)
        parameter_buffer = _parameter_buffer(function, parameters)
        clusters = math.prod(launch.grid) // math.prod(launch.cluster or (1,))
        resident = self.resident_clusters(function, launch)
        if launch.cooperative and clusters > resident:
            unit = "clusters" if launch.cluster else "CTAs"
            raise SimulatorError(
                f"a cooperative launch of {function.name} fits {resident} {unit} at once, not {clusters}."
            )
        # CTAs that poll memory may wait for each other, so all that a GPU keeps resident must share a batch.
        per_batch = max(_batch_clusters(function, launch), resident if function.polls else 1)
        if self.profile:
            self.profile.start(function.resources.source)
        if not launch.dependent:
            self._chain.drain()
        barrier = self._grid_barrier() if launch.cooperative else 0
        environment = Environment(
            self._heap,
            parameter_buffer,
            barrier,
            self._chain,
            self.multiprocessors,
            self._ignored,
            self.profile,
        )
        try:
            with np.errstate(all="ignore"):
                for first in range(0, clusters, per_batch):
                    batch = Batch(launch, range(first, min(first + per_batch, clusters)))
                    machine = Machine(environment, function.resources, batch)
                    Scheduler(machine, function.steps, self.step_limit).run()
                    self._chain.waited |= machine.ordering.holds_next_grid_back()
                    machine.close()
        finally:
            self._chain.finish(function.name, list(self._heap.buffers.values()))
            if barrier:
                self._heap.free(barrier)

    def _grid_barrier(self) -> int:
        """Allocate the driver's workspace for `grid.sync()`: its own size, then the barrier's counter."""
        buffer = self._heap.allocate(8, "the grid barrier")
        buffer.data.view(np.uint32)[:2] = buffer.nbytes, 0
        return buffer.address


def _attribute(program: DecodedEntry, name: str) -> Dim3 | None:
    x, y, z, *_ = *program.attributes.get(name, ()), 1, 1, 1
    return (x, y, z) if name in program.attributes else None


def _cluster_of(program: DecodedEntry, launch: Launch) -> Dim3 | None:
    return launch.cluster or _attribute(program, "reqnctapercluster")


def _checked(program: DecodedEntry, launch: Launch) -> Launch:
    """Refuse a launch that the driver would refuse, and fill in the entry's required cluster shape."""
    cluster = _cluster_of(program, launch)
    shape, threads = cluster or (1, 1, 1), math.prod(launch.block)
    max_threads = min(math.prod(_attribute(program, "maxntid") or MAX_BLOCK), MAX_BLOCK_THREADS)
    shared_bytes, target = program.layout.static_bytes + launch.shared_bytes, program.target
    rules = {
        f"the grid {launch.grid} must be from (1, 1, 1) to {MAX_GRID}": all(
            0 < size <= limit for size, limit in zip(launch.grid, MAX_GRID, strict=True)
        ),
        f"the block {launch.block} must have 1 to {max_threads} threads, within {MAX_BLOCK}": (
            threads <= max_threads
            and all(0 < size <= limit for size, limit in zip(launch.block, MAX_BLOCK, strict=True))
        ),
        f"the block {launch.block} must be as .reqntid says": (
            _attribute(program, "reqntid") in (None, tuple(launch.block))
        ),
        f"{shared_bytes} bytes of shared memory must be within the {target.shared_bytes} of {target}": (
            launch.shared_bytes >= 0 and shared_bytes <= target.shared_bytes
        ),
        f"the cluster {cluster} must be as .reqnctapercluster says": (
            _attribute(program, "reqnctapercluster") in (None, tuple(shape))
        ),
        f"the cluster {cluster} must divide the grid and have at most {MAX_CLUSTER_CTAS} CTAs": (
            math.prod(shape) <= MAX_CLUSTER_CTAS
            and all(each > 0 and size % each == 0 for size, each in zip(launch.grid, shape, strict=True))
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulatorError(f"cannot launch {program.name}: {rule}.")
    return dataclasses.replace(launch, cluster=cluster)


def _parameter_buffer(program: DecodedEntry, parameters: bytes) -> HeapBuffer:
    needed = program.layout.parameter_bytes
    if not needed <= len(parameters) <= round_up(needed, 128):
        raise SimulatorError(f"{program.name} takes {needed} bytes of parameters, not {len(parameters)}.")
    data = fresh_bytes(needed)
    data[:needed] = np.frombuffer(parameters, np.uint8)[:needed]
    return HeapBuffer(
        window_middle(PARAMETER_WINDOW), needed, data, "the parameters", constant=True, writable=False
    )


def _batch_clusters(program: DecodedEntry, launch: Launch) -> int:
    layout, ctas = program.layout, math.prod(launch.cluster or (1,))
    threads = round_up(math.prod(launch.block), WARP)
    fitting = min(
        _BATCH_THREADS // threads,
        _BATCH_REGISTER_BYTES
        // (threads * (program.resources.registers.thread_bytes + layout.local_bytes + 1)),
        _BATCH_SHARED_BYTES // (layout.dynamic_start + launch.shared_bytes),
    )
    return max(1, fitting // ctas)
