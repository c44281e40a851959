"""The router's choices for a few tokens, as a kernel reads them. Nothing is sorted.

An MMA takes at least eight rows of x for the price of one. So each matrix that any token chose meets all
the tokens where they lie, and the products that nobody asked for are dropped.
"""

from collections.abc import Iterable

from ptxgen.blocks.reduce import count_lanes, tree_reduce, warp_reduce
from ptxgen.dtypes import DType, f32, u32
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer, Value, select
from ptxgen.registry.common.indices import load_index
from ptxgen.registry.common.strides import row_strides

MAX_TOKENS = 32
"""The tokens that chose a matrix are the bits of one word."""


def shared_bytes(matrices: int) -> int:
    """The size of `ChosenMatrices`: a word of tokens for each matrix, the list, its length and padding."""
    return (2 * matrices + 32 + 1 + 8) * u32.bytes


def declare_ids(
    b: Builder, dtype: DType, tokens: Size, top_k: int, strided: bool, read_early: bool = False
) -> Pointer:
    strides = row_strides(b, "ids", strided)
    return b.input("ids", dtype, (tokens, top_k), strides=strides, read_early=read_early)


def id_of_pair(ids: Pointer, pair: Value) -> Pointer:
    """Point at element `pair` of the flattened `ids[tokens, top_k]`. Dense rows need no division."""
    top_k = ids.shape[1]
    return ids + pair if isinstance(ids.strides[0], int) else ids[pair // top_k, pair % top_k]


class ChosenMatrices:
    """A list in shared memory of the distinct valid ids, in ascending order. The whole CTA builds it."""

    def __init__(self, b: Builder, ids: Pointer, matrices: int, max_pairs: int, only: Value | None = None):
        """With `only`, it lists the choices of that one token."""
        longest, firsts, top_k = min(matrices, max_pairs), range(0, matrices, 32), ids.shape[1]
        self._tokens = b.shared("choosers", u32, (32 * len(firsts),))
        self._list = b.shared("chosen", u32, (longest + 1,))
        b.comment("One warp notes which tokens chose each matrix, and lists the matrices that have any")
        with b.when(b.thread.x < 32):
            start, end = (0, ids.shape[0] * top_k) if only is None else (only * top_k, (only + 1) * top_k)
            count, pairs = b.value(end), [b.lane + i + start for i in range(0, max_pairs, 32)]
            found = [load_index(id_of_pair(ids, pair), pair < count, -1).view(u32) for pair in pairs]
            for first in firsts:
                self._tokens[b.lane + first].store(0)
            b.sync_warp()
            for pair, matrix in zip(pairs, found, strict=True):
                token = b.value(1) << pair // top_k
                b.asm("red.shared.or.b32", self._tokens[matrix], token, where=matrix < matrices)
            b.sync_warp()
            listed = b.value(0)
            for matrix, tokens in [(b.lane + first, self.tokens(b.lane + first)) for first in firsts]:
                before, total = count_lanes(b, tokens != 0)
                self._list[listed + before].store(matrix, tokens != 0)
                listed = listed + total
            self._list[longest].store(listed, b.lane == 0)
        b.barrier()
        self.count = self._list[longest].load()

    def __getitem__(self, position: Index) -> Value:
        return self._list[position].load()

    def tokens(self, matrix: Index) -> Value:
        """Give a bitmask of the tokens that chose this matrix."""
        return self._tokens[matrix].load()


class RoutingWeights:
    """The router's weights for some tokens. Each `lanes` neighbouring lanes must have the same `tokens`."""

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
        """Give each token's weight for this matrix, or 0 if it is not chosen. The whole warp calls this."""
        own = ([select(id == matrix, weight, 0.0) for id, weight in each] for each in self._choices)
        return [warp_reduce(tree_reduce(weights), lanes=self._lanes) for weights in own]


def weighted(value: Value, routing_weight: Value) -> Value:
    """Multiply by a routing weight. 0 must give 0, since an unchosen matrix may give an infinity or NaN."""
    return select(routing_weight == 0, 0.0, value.to(f32) * routing_weight)
