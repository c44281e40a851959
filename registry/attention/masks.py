"""Which keys a query sees, and the sinks. Every attention kernel takes these from here.

A query has a *position* among its sequence's keys. It sees a run of them, which the causal mask ends and the
window, the chunk and `key_start` begin. A tree mask can hide any of the sequence's new keys besides.
"""

from functools import reduce

from ptxgen.blocks.online_softmax import Partial, merge
from ptxgen.dtypes import f32, s32
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Value, maximum
from ptxgen.registry.attention.buffers import MAX_LENGTH, clamped, declare_indices
from ptxgen.registry.attention.parameters import Scoring
from ptxgen.registry.attention.scores import LOG2_E
from ptxgen.registry.common.indices import load_index


class Masks:
    def __init__(self, b: Builder, p: Scoring, batch: Size, early: bool = False) -> None:
        self.b, self.p = b, p
        self._starts = declare_indices(b, p, "key_start", (batch,), early) if p.key_start else None
        self._sinks = b.input("sinks", p.sinks, (p.n_heads,)) if p.sinks else None

    def start(self, sequence: Index, exists: Value | None = None) -> Index:
        """The sequence's first key that is not padding."""
        return clamped(load_index(self._starts[sequence], exists), MAX_LENGTH) if self._starts else 0

    def first_key(self, position: Value, start: Index) -> Value:
        """The first key that a query sees. Its s32 `position` may lie before `start`, or be negative."""
        p, begin = self.p, self.b.value(start).view(s32)
        bounds = [begin]
        if p.window:
            bounds.append(position - (min(p.window, MAX_LENGTH) - 1))
        if p.chunk:  # Chunks count from the first key that is not padding.
            bounds.append(begin + (clamped(position - begin, MAX_LENGTH) // p.chunk * p.chunk).view(s32))
        return reduce(maximum, bounds)

    def with_sink(self, result: Partial, head: Value, counts: Value | None = None) -> Partial:
        """A sink is one more logit, which has no value. Of a row's splits, only one `counts` it."""
        if self._sinks is None:
            return result
        logit, zero = self._sinks[head].load(counts, float("-inf")).to(f32), self.b.value(0.0, f32)
        return merge([result, Partial(logit * LOG2_E, zero + 1.0, [zero] * len(result.acc))])
