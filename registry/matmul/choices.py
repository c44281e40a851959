"""The router's choices for a few tokens, as a kernel reads them. Nothing is sorted.

An MMA takes at least eight rows of x for the price of one. So a matrix that any token chose meets every token,
and the products that nobody asked for are dropped when the rest are weighted and added up.
"""

from collections.abc import Iterable

from ptxgen.blocks.reduce import tree_reduce, warp_reduce, warp_scan
from ptxgen.dtypes import DType, f32, u32
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer, Value, select, shuffle
from ptxgen.ptx.functions import count_ones
from ptxgen.registry.common.indices import load_index
from ptxgen.registry.common.strides import row_strides

MAX_TOKENS = 64
_WORDS = 32
"""Of the bitmap of matrices, which are at most 1024."""


def shared_bytes(listed: int) -> int:
    """The bitmap, the list and its length, and what aligning them may waste."""
    return (_WORDS + listed + 1 + 8) * u32.bytes


def declare_ids(
    b: Builder, dtype: DType, tokens: Size, top_k: int, strided: bool, read_early: bool = False
) -> Pointer:
    strides = row_strides(b, "ids", strided)
    return b.input("ids", dtype, (tokens, top_k), strides=strides, read_early=read_early)


def id_of_pair(ids: Pointer, pair: Value) -> Pointer:
    """In `ids[tokens, top_k]`, counted token by token. Rows that lie end to end need no division."""
    top_k = ids.shape[1]
    return ids + pair if isinstance(ids.strides[0], int) else ids[pair // top_k, pair % top_k]


class ChosenMatrices:
    """The distinct ids that are in range, in rising order. The whole CTA makes this list."""

    def __init__(self, b: Builder, ids: Pointer, matrices: int, most_pairs: int) -> None:
        longest = min(matrices, most_pairs)
        bitmap, self._list = b.shared("named", u32, (_WORDS,)), b.shared("chosen", u32, (longest + 1,))
        b.comment("One warp lists the matrices that the ids name")
        with b.when(b.thread.x < 32):
            count, pairs = b.value(ids.shape[0] * ids.shape[1]), range(0, most_pairs, 32)
            found = [load_index(id_of_pair(ids, b.lane + i), b.lane + i < count, -1).view(u32) for i in pairs]
            bitmap[b.lane].store(0)
            b.sync_warp()
            before = [b.var(u32, 0xFFFFFFFF) for _ in found]
            for old, each in zip(before, found, strict=True):
                b.asm("atom.shared.or.b32", old, bitmap[each // 32], _bit(each), where=each < matrices)
            b.sync_warp()
            word = bitmap[b.lane].load()
            so_far = warp_scan(own := count_ones(word), b.lane)
            for old, each in zip(before, found, strict=True):
                first, bits = (shuffle(value, each // 32 % 32) for value in (so_far - own, word))
                self._list[first + count_ones(bits & _bit(each) - 1)].store(each, (old & _bit(each)) == 0)
            self._list[longest].store(so_far, b.lane == 31)
        b.barrier()
        self.count = self._list[longest].load()

    def __getitem__(self, position: Index) -> Value:
        return self._list[position].load()


def _bit(index: Value) -> Value:
    return index.code.value(1) << index % 32


class Shares:
    """What each matrix counts for in some tokens. `lanes` neighbouring lanes have the same `tokens`."""

    def __init__(self, b: Builder, ids: Pointer, weights: Pointer, tokens: Iterable[Value], lanes: int):
        top_k, self._lanes = ids.shape[1], lanes
        assert isinstance(top_k, int)
        ranks, self._choices = [b.lane % lanes + first for first in range(0, top_k, lanes)], []
        for token in tokens:
            own = [(rank, (rank < top_k) & (token < ids.shape[0])) for rank in ranks]
            self._choices.append(
                [(load_index(ids[token, r], ok, -1).view(u32), weights[token, r].load(ok)) for r, ok in own]
            )

    def of(self, matrix: Index) -> list[Value]:
        """For each token. The whole warp must take part."""
        own = ([select(id == matrix, weight, 0.0) for id, weight in each] for each in self._choices)
        return [warp_reduce(tree_reduce(weights), lanes=self._lanes) for weights in own]


def weighted(value: Value, share: Value) -> Value:
    """A matrix that a token did not choose may have given it an infinity or a NaN."""
    return select(share == 0, 0.0, value.to(f32) * share)
