"""A row of logits as the sampler sees it: after the penalties and the grammar's bitmask."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ptxgen.blocks.reduction_group import merge_each
from ptxgen.blocks.row_tile import RowLaunch, RowTile, RowVector
from ptxgen.blocks.vectors import load_words
from ptxgen.dtypes import f32, s32, u32
from ptxgen.ptx import Pointer, Value, fma, maximum, minimum, reciprocal, select
from ptxgen.registry.common.indices import load_index
from ptxgen.registry.common.sizes import cdiv

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
IN_ORDER = "relaxed.cta"
"""A hint that keeps loads in program order. Without it, ptxas delays each until just before its use."""


@dataclass
class AdjustedLogits:
    """The pointers point at one row. A negative count marks a token that occurs only in the prompt."""

    rows: RowLaunch
    logits: Pointer
    bitmask: Pointer | None
    counts: Pointer | None

    def adjust(self, row: RowTile, settings: Mapping[str, Value]) -> RowTile:
        if self.counts:
            self._penalties = [settings[name] for name in PENALTIES]
            self._inverse = reciprocal(settings["repetition_penalty"])
            row = row.map(self._penalised, RowTile(self.rows, self._load_counts))
        return row.map(_masked, RowTile(self.rows, self._load_bits)) if self.bitmask else row

    def at(self, token: Value) -> Value:
        """Load and adjust one logit, so that it has exactly the bits that `adjust` gives it."""
        logit = self.logits[token].load().to(f32)
        if self.counts:
            logit = self._penalised(logit, load_index(self.counts[token]))
        if self.bitmask:
            logit = _masked(logit, self.bitmask[token // 32].cast(u32).load() >> token % 32 & 1)
        return logit

    def first_allowed(self) -> Value:
        """Find the first token that the bitmask allows, or token 0 if it allows none."""
        assert self.bitmask
        b, group, length = self.rows.b, self.rows.group, self.rows.schedule.length
        first = b.var(u32, length)
        for i in b.range(group.rank, cdiv(length, 32), group.size, name="words"):
            word = self.bitmask[i].cast(u32).load()
            lowest_bit = b.asm("popc.b32", (word - 1) & ~word, returns=u32)
            first.set(minimum(first, i * 32 + lowest_bit), where=word != 0)
        (token,) = group.reduce([first], merge_each(minimum))
        return select(token < length, token, 0)

    def count(self, token: Value, where: Value) -> None:
        """Add the drawn token to the counts. The reduction group must sync first."""
        assert self.counts
        self.counts[token].store(maximum(self.counts[token].load(where), 0) + 1, where)

    def _penalised(self, logit: Value, count: Value) -> Value:
        repetition, presence, frequency = self._penalties
        logit = select(count != 0, logit * select(logit > 0.0, self._inverse, repetition), logit)
        return select(count > 0, logit - fma(count.to(f32), frequency, presence), logit)

    def _load_counts(self, vector: RowVector) -> list[Value]:
        assert self.counts
        start, width = vector.of(self.counts), self.rows.schedule.width
        if start.dtype == s32:
            return [word.view(s32) for word in load_words(start, width, vector.inside, IN_ORDER)]
        return [load_index(start + i, vector.inside) for i in range(width)]

    def _load_bits(self, vector: RowVector) -> list[Value]:
        """Load a vector's bits. They lie in one word, and a thread's vectors are whole words apart."""
        assert self.bitmask
        word = (
            (self.bitmask[vector.base // 32] + vector.offset // 32)
            .cast(u32)
            .load(vector.inside, hint=IN_ORDER)
        )
        bits = word >> vector.base % 32
        return [bits & 1 << i for i in range(self.rows.schedule.width)]


def _masked(logit: Value, bit: Value) -> Value:
    return select(bit != 0, logit, -math.inf)
