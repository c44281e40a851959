"""The split-KV reduction of decode, in a fixed order: the warps' results in shared memory, then the splits'.

The split that starts last merges them all. The others are running or done by then, so it can spin on their
results without deadlock. Each word of a result is encoded so that it is never zero, and is posted to a zeroed
workspace, so the word is its own ready flag. A fence and a counter would cost two more round trips to L2.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ptxgen.blocks.online_softmax import EMPTY_MAX, Partial, merge
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f32, pred, u32
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer, Value, maximum, minimum, select
from ptxgen.registry.attention.decode_warps import SharedPartials

Write: TypeAlias = Callable[[Partial, Value, Value], None]
"""The epilogue. It takes a merged vector of accumulators, its head, and its first column."""

SPLITS_PER_LOAD = 16
"""How many splits' results a thread loads together."""
_ORDER = "relaxed.gpu"
_ENCODED_ZERO = 0xFFFFFFFF


def _encoded(values: Sequence[Value]) -> list[Value]:
    """Invert the bits. Only the NaN 0xFFFFFFFF would then be zero, so it is posted as another NaN."""
    return [maximum(~value.view(u32), 1) for value in values]


def _decoded(words: Sequence[Value]) -> list[Value]:
    return [(~word).view(f32) for word in words]


class Merge:
    """The CTAs along y are the KV splits of the same `heads` query heads.

    Each has `partials` partial results of its own. `max_ctas` bounds the size of any grid that has more than
    one split, and so sizes the workspaces.
    """

    def __init__(self, b: Builder, max_ctas: Size, partials: int, heads: int, head_dim: int) -> None:
        self.b, self.count, self.heads, self.head_dim = b, partials, heads, head_dim
        self._acc = b.shared("acc", f32, (partials, heads, head_dim))
        self._stats = b.shared("stats", f32, (partials, heads, 2))
        # The workspaces' names are arguments of released kernels, so that of the accumulators stays "sums".
        self._posted_acc = b.workspace("sums", u32, (max_ctas, heads, head_dim), zeroed=True)
        self._posted_stats = b.workspace("stats", u32, (max_ctas, heads, 2), zeroed=True)
        self._started = b.workspace("started", u32, (max_ctas,), zeroed=True)
        widths = [width for width in (1, 2, 4) if head_dim % width == 0]
        self._width = next((width for width in widths if heads * head_dim <= width * b.threads), widths[-1])
        """The elements per thread: the min with which the CTA covers the result in one pass."""

    def partials(self, index: Index) -> SharedPartials:
        """Where a warp, or the new token, leaves its partial results."""
        return SharedPartials(self._acc[index], self._stats[index])

    def count_started(self, active: Value) -> None:
        """Find how many of the `active` splits started earlier. The count wraps to 0 for the next launch."""
        b = self.b
        self._active, self._earlier = active, b.var(u32, 0)
        where = (b.thread.x == 0) & (active > 1)
        b.asm(
            f"atom.{_ORDER}.global.inc.u32", self._earlier, self._started[b.block.x], active - 1, where=where
        )

    def finish(self, write: Write) -> None:
        """Merge and write the result. Every thread must come here, once its warp has stored its own."""
        b, active = self.b, self._active
        b.comment("Merge the warps.")
        # This is the CTA's barrier too. Only thread 0 knows the count, so the `or` broadcasts its answer.
        started_last = b.asm("bar.red.or.pred", 0, self._earlier == active - 1, returns=pred)
        first = b.block.x * b.grid.y
        for head, column in self._vectors("warps"):
            merged = merge([self._load(self.partials(i), head, column) for i in range(self.count)])
            with b.when(active == 1):
                write(merged, head, column)
            with b.otherwise():
                acc, stats = self._posts(first + b.block.y, head, column)
                acc[0].store(_encoded(merged.acc), hint=_ORDER)
                stats[0].store(_encoded([merged.row_max, merged.row_sum]), column == 0, _ORDER)
        b.exit(where=(active == 1) | ~started_last)

        b.comment("Splits: merge them, and leave the workspace zeroed for the next launch.")
        for head, column in self._vectors("splits"):
            write(self._collect(first, head, column), head, column)
        b.barrier()
        for pair in b.range(b.thread.x, active * self.heads, b.threads, name="clear"):
            (self._posted_stats[first] + 2 * pair).store([0, 0], hint=_ORDER)

    def _vectors(self, name: str) -> Iterator[tuple[Value, Value]]:
        """Loop over this thread's vectors of the result, as (head, column)."""
        b, per_head = self.b, self.head_dim // self._width
        for index in b.range(b.thread.x, self.heads * per_head, b.threads, name=name):
            yield index // per_head, index % per_head * self._width

    def _load(self, partials: SharedPartials, head: Value, column: Value) -> Partial:
        row_max, row_sum = partials.stats[head].load_vector(2)
        return Partial(row_max, row_sum, load_floats(partials.acc[head] + column, self._width))

    def _posts(self, cta: Value, head: Value, column: Value) -> tuple[Pointer, Pointer]:
        """Where a vector's accumulators and stats are posted. Index i of each is that of CTA `cta + i`."""
        acc, stats = self._posted_acc[cta, head] + column, self._posted_stats[cta, head]
        return (
            acc.cast(u32, (SPLITS_PER_LOAD, self.heads * self.head_dim)),
            stats.cast(u32, (SPLITS_PER_LOAD, self.heads * 2)),
        )

    def _collect(self, first: Value, head: Value, column: Value) -> Partial:
        """Merge a vector over the splits. Each batch is loaded again until none of its words is zero."""
        b, width = self.b, self._width
        so_far, done = Partial.empty(b, width), b.var(u32, 0)
        with b.loop("collect") as leave:
            acc, stats = self._posts(first + done, head, column)
            present = [self._active - done > i for i in range(SPLITS_PER_LOAD)]
            posts = [
                stats[i].load_vector(2, where, _ENCODED_ZERO, _ORDER)
                + acc[i].load_vector(width, where, _ENCODED_ZERO, _ORDER)
                for i, where in enumerate(present)
            ]
            with b.when(tree_reduce([word for post in posts for word in post], minimum) != 0, "again"):
                partials = [so_far]
                for i, (post, where) in enumerate(zip(posts, present, strict=True)):
                    row_max, row_sum, *values = _decoded(post)
                    partials.append(Partial(select(where, row_max, EMPTY_MAX), row_sum, values))
                    acc[i].store([0] * width, where, _ORDER)
                so_far.set(merge(partials))
                done += SPLITS_PER_LOAD
            leave(done >= self._active)
        return so_far
