"""The object that a kernel's builder function writes to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ptxgen.dtypes import DType, u32
from ptxgen.errors import UnsupportedError
from ptxgen.expr import Expr, Size
from ptxgen.ptx.alignment import Allocation, Route
from ptxgen.ptx.barriers import BARRIERS, NamedBarrier
from ptxgen.ptx.code import Body
from ptxgen.ptx.functions import WHOLE_WARP, shuffle
from ptxgen.ptx.operands import identifier
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.pointers import Index, Pointer
from ptxgen.ptx.residue import Residue
from ptxgen.ptx.statics import Statics
from ptxgen.ptx.values import Scope, Value
from ptxgen.targets import (
    MAX_BLOCK,
    MAX_BLOCK_THREADS,
    MAX_GRID,
    PORTABLE_CLUSTER_CTAS,
    Target,
    parse_target,
)


class Axes(NamedTuple):
    x: Value
    y: Value
    z: Value


class SharedArray(NamedTuple):
    name: str
    offset: int
    nbytes: int
    align: int


@dataclass
class Entry:
    """One launch of the kernel."""

    suffix: str
    body: Body
    grid: tuple[Size, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...] | None
    resident_blocks: int | None
    cooperative: bool
    dependent: bool = False
    shared: list[SharedArray] = field(default_factory=list)
    numbered_barriers: set[int] = field(default_factory=lambda: {0})
    """The ids that `barrier` was given. Barrier 0 always belongs to the whole CTA."""
    named_barriers: set[int] = field(default_factory=set)
    """The ids that `named_barrier` gave out."""

    @property
    def shared_bytes(self) -> int:
        return self.shared[-1].offset + self.shared[-1].nbytes if self.shared else 0


class Builder(Statics):
    """Declare the arguments, say how the kernel is launched, then write what one thread does."""

    def __init__(self, target: str | Target = "sm_80") -> None:
        super().__init__(parse_target(target))
        self.entries: list[Entry] = []
        self.thread = self._axes("tid")
        """This thread's index in its block (CTA), as `.x`, `.y` and `.z`: CUDA's `threadIdx`."""
        self.block = self._axes("ctaid")
        """This CTA's index in the grid: CUDA's `blockIdx`."""
        self.grid = self._axes("nctaid")
        """How many CTAs the grid has: CUDA's `gridDim`."""
        self.lane = self.special("laneid")
        """This thread's index in its warp, from 0 to 31."""

    def launch(
        self,
        grid: Size | Sequence[Size],
        block: int | Sequence[int],
        *,
        cluster: int | Sequence[int] | None = None,
        resident_blocks: int | None = None,
        cooperative: bool = False,
        name: str = "",
    ) -> None:
        """Start an entry. A kernel of several launches calls this for each, and names the later ones.

        `grid` counts CTAs (blocks), `block` threads and `cluster` CTAs, each along one to three axes.
        `resident_blocks` makes ptxas limit the registers so that this many CTAs fit on an SM, as the second
        argument of CUDA's `__launch_bounds__` does. A `cooperative` launch has all its CTAs resident at once.
        """
        ctas, threads = _three("grid", grid, int | Expr), _three("block", block, int)
        clustered = None if cluster is None else _three("cluster", cluster, int)
        self._check_shape(ctas, threads, clustered)
        suffix = f"_{identifier(name)}" if name else ""
        if any(entry.suffix == suffix for entry in self.entries):
            raise mistake("each launch of a kernel needs a `name` of its own.")
        if self.entries:
            self.check_closed()
            self.body, self.scopes = Body(), [Scope("launch")]
        if resident_blocks is not None:
            resident_blocks = min(resident_blocks, self.target.resident_threads // math.prod(threads))
        self.entries.append(Entry(suffix, self.body, ctas, threads, clustered, resident_blocks, cooperative))

    @property
    def entry(self) -> Entry:
        if not self.entries:
            raise mistake("call `b.launch(grid, block)` first.")
        return self.entries[-1]

    @property
    def threads(self) -> int:
        """How many threads a CTA has."""
        return math.prod(self.entry.block)

    def special(self, name: str) -> Value:
        """A 32-bit special register that does not change, such as "cluster_ctarank"."""
        if "cluster" in name:
            self.require("barrier.cluster")
        register = f"%my_{identifier(name.replace('.', '_'))}"
        return Value(self, u32, register, None, loaded_by=(f"mov.u32 {register}, %{name};",))

    def shared(self, name: str, dtype: DType, shape: Sequence[int], align: int = 16) -> Pointer:
        """An array in shared memory. If the name is taken, a number is appended to it."""
        if not isinstance(shape, Sequence) or not all(isinstance(n, int) and n > 0 for n in shape):
            raise mistake(f"the shape of `{name}` must be a tuple of positive Python integers, not {shape}.")
        entry = self.entry
        taken = {array.name for array in entry.shared}
        name = identifier(name) if name not in taken else f"{name}_{len(taken)}"
        offset, nbytes = entry.shared_bytes + -entry.shared_bytes % align, math.prod(shape) * dtype.bytes
        if offset + nbytes > self.target.shared_bytes:
            raise mistake(
                f"`{name}` brings shared memory to {offset + nbytes} bytes, "
                f"but {self.target} has {self.target.shared_bytes}.",
                UnsupportedError,
            )
        entry.shared.append(SharedArray(name, offset, nbytes, align))
        base = Value(self, u32, f"%shared_{name}", None, Residue.multiple_of(align))
        routes = (Route(Allocation(name, align)),)
        return Pointer(name, "shared", dtype, base, extent=nbytes, routes=routes).cast(dtype, shape)

    def barrier(self, number: Index = 0, threads: int | None = None, *, wait: bool = True) -> None:
        """Wait for the whole CTA, as `__syncthreads` does, or for `threads` of it at a named barrier.

        `number` is the barrier's id, from 0 to 15. With `wait=False`, a thread arrives and goes on.
        `named_barrier` allocates the ids, so that two parts of a kernel cannot pick the same one.
        """
        if isinstance(number, int) and not 0 <= number < BARRIERS:
            raise mistake(f"a CTA has barriers 0 to {BARRIERS - 1}, not {number}.")
        if threads is not None:
            self._check_whole_warps(threads)
        if isinstance(number, int) and number:
            if number in self.entry.named_barriers:
                raise mistake(
                    f"barrier {number} belongs to a `b.named_barrier`; get this one from there too."
                )
            self.entry.numbered_barriers.add(number)
        if threads is None and wait:
            self.asm("bar.sync", number)
        else:
            self.asm("bar.sync" if wait else "bar.arrive", number, threads or self.threads)

    def named_barrier(self, threads: int, count: int = 1) -> NamedBarrier:
        """Allocate a barrier for `threads` threads, or `count` of them to be picked with `[i]`.

        Its `.sync()` waits until `threads` threads have come. Its `.arrive()` counts as coming, but does not
        wait. The ids avoid those that `barrier` was given as constants, but not those given in registers.
        """
        self._check_whole_warps(threads)
        if count < 1:
            raise mistake(f"a count of barriers is 1 or more, not {count}.")
        taken = self.entry.numbered_barriers | self.entry.named_barriers
        for first in range(1, BARRIERS - count + 1):
            if taken.isdisjoint(ids := range(first, first + count)):
                self.entry.named_barriers.update(ids)
                return NamedBarrier(self, first, threads, count)
        raise mistake(
            f"a CTA has {BARRIERS - 1} named barriers, {len(taken) - 1} are taken, and {count} more in a row "
            "do not fit.",
            UnsupportedError,
        )

    def warp_index(self) -> Value:
        """This warp's index in a one-dimensional CTA, made so that ptxas knows it is warp-uniform."""
        return shuffle(self.thread.x // 32, 0)

    def sync_warp(self) -> None:
        """Wait for the whole warp, and order its memory accesses, as `__syncwarp` does."""
        self.asm("bar.warp.sync", WHOLE_WARP)

    def wait_for_previous_kernel(self) -> None:
        """Let this kernel start early, and wait here for earlier ones: programmatic dependent launch (PDL).

        Before the wait, data written by any earlier kernel in the stream may still be in flight, however many
        launches ago that was. So every global access must come after it, except reads of `read_early`
        buffers, which no kernel still running may write. Later loads must not carry the "nc" hint, which lets
        ptxas move them above the wait. Before sm_90 it emits nothing.
        """
        if self.supports("griddepcontrol.wait"):
            self.entry.dependent = True
            self.asm("griddepcontrol.wait")

    def release_next_kernel(self) -> None:
        """Let the next kernel start and run as far as its own wait (PDL). Before sm_90 it emits nothing."""
        if self.supports("griddepcontrol.launch_dependents"):
            self.asm("griddepcontrol.launch_dependents")

    def _check_whole_warps(self, threads: int) -> None:
        if threads % 32 or not 0 < threads <= self.threads:
            raise mistake(f"a barrier counts whole warps of the CTA's {self.threads} threads, not {threads}.")

    def _axes(self, name: str) -> Axes:
        return Axes(*(self.special(f"{name}.{axis}") for axis in "xyz"))

    def _check_shape(self, grid: Sequence[Size], block: Sequence[int], cluster: Sequence[int] | None) -> None:
        if min(block) < 1 or math.prod(block) > MAX_BLOCK_THREADS or block[2] > MAX_BLOCK[2]:
            raise mistake(
                f"a block has 1 to {MAX_BLOCK_THREADS} threads ({MAX_BLOCK[2]} along z), not {tuple(block)}.",
                UnsupportedError,
            )
        for axis, extent, limit in zip("xyz", grid, MAX_GRID, strict=True):
            if isinstance(extent, int) and extent > limit:
                raise mistake(
                    f"a grid has at most {limit} blocks along {axis}, not {extent}.", UnsupportedError
                )
        if cluster is not None:
            self.require("barrier.cluster")
            if math.prod(cluster) > PORTABLE_CLUSTER_CTAS:
                raise mistake(
                    f"a cluster has at most {PORTABLE_CLUSTER_CTAS} blocks, not {tuple(cluster)}.",
                    UnsupportedError,
                )


def _three(what: str, extents: Size | Sequence[Size], kind: Any) -> tuple[Any, ...]:
    axes = tuple(extents) if isinstance(extents, Sequence) else (extents,)
    if not 1 <= len(axes) <= 3 or not all(isinstance(extent, kind) for extent in axes):
        kinds = "Python integers" if kind is int else "Python integers or sizes"
        raise mistake(f"a {what} takes one to three {kinds}, not {extents}.")
    return (*axes, 1, 1)[:3]
