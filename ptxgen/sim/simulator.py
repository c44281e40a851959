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
from ptxgen.sim.heap import PARAMETER_WINDOW, Buffer, Heap, fresh_bytes, window_middle
from ptxgen.sim.layout import round_up
from ptxgen.sim.machine import Machine
from ptxgen.sim.parser import parse
from ptxgen.sim.pdl import GridChain
from ptxgen.sim.profile import Profile
from ptxgen.sim.program import DecodedEntry, LoadedModule
from ptxgen.sim.scheduler import Scheduler
from ptxgen.sim.source import Source
from ptxgen.sim.threads import WARP, Batch
from ptxgen.targets import MAX_BLOCK_THREADS

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_CLUSTER_BLOCKS = 16
_MAX_RESIDENT_BLOCKS = 32

# A batch is as large as these allow: large enough to pay for numpy's overhead, small enough for the cache.
_BATCH_THREADS = 1 << 14
_BATCH_REGISTER_BYTES = 1 << 27
_BATCH_SHARED_BYTES = 1 << 20


class Simulator(Device):
    """Runs PTX text in numpy and raises a `Finding` at the first fault. A launch is over when it returns.

    `step_limit` bounds the instructions that one batch of blocks may run. With `profile`,
    the attribute of that name adds up what all launches did. `ignore` names kinds of finding to pass over,
    from "race", "uninitialized", "async", "proxy-fence" and "grid-dependency".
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
        source = Source(ptx.split("\n"), dict(origins or {}))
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
        most = min(target.resident_threads // round_up(math.prod(launch.block), WARP), _MAX_RESIDENT_BLOCKS)
        blocks = max(count for count in range(1, most + 1) if shared_bytes <= target.shared_bytes_each(count))
        return max(1, blocks * self.multiprocessors // math.prod(launch.grid))

    def launch(self, function: DecodedEntry, launch: Launch, parameters: bytes, stream: int = 0) -> None:
        launch = _checked(function, launch)
        block = _parameter_block(function, parameters)
        clusters = math.prod(launch.grid) // math.prod(launch.cluster or (1,))
        resident = self.resident_clusters(function, launch)
        if launch.cooperative and clusters > resident:
            raise SimulatorError(
                f"a cooperative launch of {function.name} fits {resident} at once, not {clusters}."
            )
        # Blocks can wait on each other only by polling, and then all that a GPU would hold must run together.
        each = max(_batch_clusters(function, launch), resident if function.polls else 1)
        if self.profile:
            self.profile.start(function.resources.source)
        if not launch.dependent:
            self._chain.drain()
        barrier = self._grid_barrier() if launch.cooperative else 0
        environment = Environment(
            self._heap, block, barrier, self._chain, self.multiprocessors, self._ignored, self.profile
        )
        try:
            with np.errstate(all="ignore"):
                for first in range(0, clusters, each):
                    batch = Batch(launch, range(first, min(first + each, clusters)))
                    machine = Machine(environment, function.resources, batch)
                    Scheduler(machine, function.steps, self.step_limit).run()
                    self._chain.waited |= machine.ordering.holds_next_grid_back()
                    machine.close()
        finally:
            self._chain.finish(function.name)
            if barrier:
                self._heap.free(barrier)

    def _grid_barrier(self) -> int:
        """Cooperative groups expect two words: the workspace's size, and the barrier's count."""
        buffer = self._heap.allocate(8, "the grid barrier")
        buffer.data.view(np.uint32)[:2] = buffer.nbytes, 0
        return buffer.address


def _attribute(program: DecodedEntry, name: str) -> Dim3 | None:
    x, y, z, *_ = *program.attributes.get(name, ()), 1, 1, 1
    return (x, y, z) if name in program.attributes else None


def _cluster_of(program: DecodedEntry, launch: Launch) -> Dim3 | None:
    return launch.cluster or _attribute(program, "reqnctapercluster")


def _checked(program: DecodedEntry, launch: Launch) -> Launch:
    """The launch with the cluster shape that the entry asks for, if a driver would take it."""
    cluster = _cluster_of(program, launch)
    shape, threads = cluster or (1, 1, 1), math.prod(launch.block)
    most_threads = min(math.prod(_attribute(program, "maxntid") or _MAX_BLOCK), MAX_BLOCK_THREADS)
    shared_bytes, target = program.layout.static_bytes + launch.shared_bytes, program.target
    rules = {
        f"the grid {launch.grid} must be from (1, 1, 1) to {_MAX_GRID}": all(
            0 < size <= most for size, most in zip(launch.grid, _MAX_GRID, strict=True)
        ),
        f"the block {launch.block} must have 1 to {most_threads} threads, within {_MAX_BLOCK}": (
            threads <= most_threads
            and all(0 < size <= most for size, most in zip(launch.block, _MAX_BLOCK, strict=True))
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
        f"the cluster {cluster} must divide the grid and have at most {_MAX_CLUSTER_BLOCKS} blocks": (
            math.prod(shape) <= _MAX_CLUSTER_BLOCKS
            and all(each > 0 and size % each == 0 for size, each in zip(launch.grid, shape, strict=True))
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulatorError(f"cannot launch {program.name}: {rule}.")
    return dataclasses.replace(launch, cluster=cluster)


def _parameter_block(program: DecodedEntry, parameters: bytes) -> Buffer:
    needed = program.layout.parameter_bytes
    if not needed <= len(parameters) <= round_up(needed, 128):
        raise SimulatorError(f"{program.name} takes {needed} bytes of parameters, not {len(parameters)}.")
    data = fresh_bytes(needed)
    data[:needed] = np.frombuffer(parameters, np.uint8)[:needed]
    return Buffer(
        window_middle(PARAMETER_WINDOW), needed, data, "the parameters", constant=True, writable=False
    )


def _batch_clusters(program: DecodedEntry, launch: Launch) -> int:
    layout, blocks = program.layout, math.prod(launch.cluster or (1,))
    threads = round_up(math.prod(launch.block), WARP)
    fitting = min(
        _BATCH_THREADS // threads,
        _BATCH_REGISTER_BYTES
        // (threads * (program.resources.registers.thread_bytes + layout.local_bytes + 1)),
        _BATCH_SHARED_BYTES // (layout.dynamic_start + launch.shared_bytes),
    )
    return max(1, fitting // blocks)
