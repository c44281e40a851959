"""Merging decode's partial results, in a fixed order: the warps' in shared memory, then the blocks'.

The block that starts last merges the blocks. All the others are running or done by then, so it may wait for
them. They post their results as words that are never zero, in a workspace that otherwise is, so that the
words themselves say when they have arrived. A fence and a counter would cost two more trips to L2.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ptxgen.blocks.online_softmax import NO_PEAK, Partial, merge
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f32, pred, u32
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select
from ptxgen.registry.attention.decode_warps import HeadSlots

Write: TypeAlias = Callable[[Partial, Value, Value], None]
"""Takes the merged run of a head, that head, and the run's first column."""

AT_ONCE = 16
"""How many blocks' results a thread loads together."""
_ORDER = "relaxed.gpu"
_POSTED_ZERO = 0xFFFFFFFF


def _posted(values: Sequence[Value]) -> list[Value]:
    """Only one NaN has no bit clear, and it becomes another."""
    return [maximum(~value.view(u32), 1) for value in values]


def _received(words: Sequence[Value]) -> list[Value]:
    return [(~word).view(f32) for word in words]


class Merge:
    """The blocks along y share a unit. `blocks` bounds the size of a grid that has several along y."""

    def __init__(self, b: Builder, blocks: Size, parts: int, heads: int, head_dim: int) -> None:
        self.b, self.parts, self.heads, self.head_dim = b, parts, heads, head_dim
        self._sums = b.shared("sums", f32, (parts, heads, head_dim))
        self._stats = b.shared("stats", f32, (parts, heads, 2))
        self._posted_sums = b.workspace("sums", u32, (blocks, heads, head_dim), zeroed=True)
        self._posted_stats = b.workspace("stats", u32, (blocks, heads, 2), zeroed=True)
        self._started = b.workspace("started", u32, (blocks,), zeroed=True)
        runs = [run for run in (1, 2, 4) if head_dim % run == 0]
        self._run = next((run for run in runs if heads * head_dim <= run * b.threads), runs[-1])

    def slots(self, part: Index) -> HeadSlots:
        """Where one of the block's `parts` leaves its results."""
        return HeadSlots(self._sums[part], self._stats[part])

    def enrol(self, active: Value) -> None:
        """Count this block among the `active` ones. The count wraps to zero for the next launch."""
        b = self.b
        self._active, self._earlier = active, b.var(u32, 0)
        where = (b.thread.x == 0) & (active > 1)
        b.asm(
            f"atom.{_ORDER}.global.inc.u32", self._earlier, self._started[b.block.x], active - 1, where=where
        )

    def finish(self, write: Write) -> None:
        """Every thread comes here, once its warp has filled its slots."""
        b, active = self.b, self._active
        b.comment("Merge the warps.")
        started_last = b.asm("bar.red.or.pred", 0, self._earlier == active - 1, returns=pred)
        first = b.block.x * b.grid.y
        for head, column in self._runs("warps"):
            merged = merge([self._part(self.slots(part), head, column) for part in range(self.parts)])
            with b.when(active == 1):
                write(merged, head, column)
            with b.otherwise():
                sums, stats = self._posts(first + b.block.y, head, column)
                sums[0].store(_posted(merged.sums), hint=_ORDER)
                stats[0].store(_posted([merged.peak, merged.total]), column == 0, _ORDER)
        b.exit(where=(active == 1) | ~started_last)

        b.comment("Merge the blocks, and leave the workspace zeroed.")
        for head, column in self._runs("blocks"):
            write(self._collect(first, head, column), head, column)
        b.barrier()
        for pair in b.range(b.thread.x, active * self.heads, b.threads, name="clear"):
            (self._posted_stats[first] + 2 * pair).store([0, 0], hint=_ORDER)

    def _runs(self, name: str) -> Iterator[tuple[Value, Value]]:
        """Loop over this thread's runs of the result, as (head, column)."""
        b, per_head = self.b, self.head_dim // self._run
        for index in b.range(b.thread.x, self.heads * per_head, b.threads, name=name):
            yield index // per_head, index % per_head * self._run

    def _part(self, slots: HeadSlots, head: Value, column: Value) -> Partial:
        peak, total = slots.stats[head].load_vector(2)
        return Partial(peak, total, load_floats(slots.sums[head] + column, self._run))

    def _posts(self, block: Value, head: Value, column: Value) -> tuple[Pointer, Pointer]:
        """A run's sums and stats, indexed by the block from this one on."""
        sums, stats = self._posted_sums[block, head] + column, self._posted_stats[block, head]
        return sums.cast(u32, (AT_ONCE, self.heads * self.head_dim)), stats.cast(
            u32, (AT_ONCE, self.heads * 2)
        )

    def _collect(self, first: Value, head: Value, column: Value) -> Partial:
        b, run = self.b, self._run
        state = [b.var(f32, NO_PEAK), *(b.var(f32, 0.0) for _ in range(1 + run))]
        so_far, done = Partial(state[0], state[1], state[2:]), b.var(u32, 0)
        with b.loop("collect") as leave:
            sums, stats = self._posts(first + done, head, column)
            present = [self._active - done > i for i in range(AT_ONCE)]
            posts = [
                stats[i].load_vector(2, where, _POSTED_ZERO, _ORDER)
                + sums[i].load_vector(run, where, _POSTED_ZERO, _ORDER)
                for i, where in enumerate(present)
            ]
            with b.when(tree_reduce([word for post in posts for word in post], minimum) != 0, "again"):
                parts = [so_far]
                for i, (post, where) in enumerate(zip(posts, present, strict=True)):
                    peak, total, *values = _received(post)
                    parts.append(Partial(select(where, peak, NO_PEAK), total, values))
                    sums[i].store([0] * run, where, _ORDER)
                merged = merge(parts)
                for register, value in zip(state, (merged.peak, merged.total, *merged.sums), strict=True):
                    register.set(value)
                done += AT_ONCE
            leave(done >= self._active)
        return so_far
