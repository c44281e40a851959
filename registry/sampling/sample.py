"""Drawing a token from each row of logits, with temperature, min-p, top-k and top-p. Nothing is sorted.

The draw is an exponential race, which is the Gumbel-max trick: each token's time is an exponential variate
divided by its weight, and the token with the min time is an exact sample. Min-p is a floor under the logits,
and so is top-k, which a search finds. Top-p is rejection sampling: while the tokens above the winner weigh
too much, the floor moves above it and those tokens race again. That seldom happens twice.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptxgen import options
from ptxgen.blocks.argmax import argmax, from_key, merge_best, to_key
from ptxgen.blocks.philox import Philox
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import State, merge_each
from ptxgen.blocks.row_tile import RowLaunch, RowTile, RowVector
from ptxgen.dtypes import DType, bf16, f16, f32, s32, s64, u32, u64
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, exp2, fma, log, log2, maximum, minimum, select, unpack
from ptxgen.registry.common.row_options import MAX_ROW_LENGTH, ElementsPerThread, RowBuffers, RowOptions
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.sampling.logits import IN_ORDER, PENALTIES, AdjustedLogits
from ptxgen.registry.sampling.threshold import find_threshold, from_ordinal, to_ordinal
from ptxgen.utils.names import look_up

SETTINGS = ("temperature", "top_k", "top_p", "random_seed", "counter", "min_p", *PENALTIES)
INTEGER_SETTINGS = {"top_k": "top_k_dtype", "random_seed": "seed_dtype", "counter": "counter_dtype"}
"""For each integer setting, the parameter that gives its type. The other settings are f32."""

_FRACTION = {"min": 0.0, "max": 1.0}
_LARGEST = 3.4e38
_FINITE = {"min": -_LARGEST, "max": _LARGEST}
_SCALAR_LIMITS = {
    "temperature": {"min": 0.0},
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "repetition_penalty": {"min": 1e-30, "max": 1e30},
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
}
_PER_THREAD = ElementsPerThread(small_m=8, large_m=32, limit=40)
_ADJUSTED_PER_THREAD = ElementsPerThread(small_m=8, large_m=32, limit=64)
"""Adjusting a row anew in each pass is slow. With this limit, a cluster's registers hold 2^18 logits."""
_RESIDENT_THREADS = 512
_KEY_BITS = {f32: 32, f16: 19, bf16: 16}
"""The leading bits of an f32 that tell one value of each type from another."""
_DRAWS = 4
"""How many tokens share one call of the generator."""


def _setting_names(given: object) -> tuple[str, ...]:
    parts = given if isinstance(given, tuple | list) else str(given).split(",")
    named = {look_up("setting", part, {n: n for n in SETTINGS}) for part in parts if str(part).strip()}
    return tuple(name for name in SETTINGS if name in named)


@dataclass(frozen=True)
class Sample(RowOptions):
    vocab_size: int = options.count(32000, "The logits in a row.", at_most=MAX_ROW_LENGTH)
    index_dtype: DType = options.element_type(s32, "The type of the result.", (s32, s64))
    scalars: tuple[str, ...] = options.parsed(
        (), "Settings that are one number for all rows, not arrays, such as 'top_k,top_p'.", _setting_names
    )
    top_k_dtype: DType = options.element_type(s32, "The type of top_k.", (s32, s64))
    seed_dtype: DType = options.element_type(s64, "The type of random_seed.", (s32, s64))
    counter_dtype: DType = options.element_type(s64, "The type of counter.", (s32, s64))
    min_p: bool = options.flag(False, "Take min_p: cut tokens less likely than this share of the likeliest.")
    bitmask: bool = options.flag(False, "Take a bitmask, in which a set bit allows its token.")
    counts_dtype: DType | None = options.choice(
        None,
        "The type of each token's counts, which come with the three penalties.",
        {"none": None, "s32": s32, "s64": s64},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if unused := [name for name in self.scalars if name not in self.setting_types]:
            raise UsageError(
                f"{unused[0]} is no setting here: min_p needs its flag, and a penalty counts_dtype."
            )

    @property
    def setting_types(self) -> dict[str, DType]:
        """The type of each setting that this kernel takes."""
        unused = [*["min_p"] * (not self.min_p), *PENALTIES * (not self.counts_dtype)]
        integers = {name: getattr(self, parameter) for name, parameter in INTEGER_SETTINGS.items()}
        return {name: f32 for name in SETTINGS if name not in unused} | integers

    @property
    def is_adjusted(self) -> bool:
        return bool(self.bitmask or self.counts_dtype)


def sample(b: Builder, p: Sample) -> None:
    buffers = RowBuffers(b, p, p.vocab_size)
    logits = buffers.input("logits")
    declared: dict[str, Any] = {
        name: b.scalar(name, dtype, **_SCALAR_LIMITS.get(name, {}))
        if name in p.scalars
        else (b.inout if name == "counter" else b.input)(name, dtype, **buffers.rows.layout(name))
        for name, dtype in p.setting_types.items()
    }
    bitmask = (
        b.input("bitmask", s32, **buffers.layout("bitmask", cdiv(p.vocab_size, 32))) if p.bitmask else None
    )
    counts = _declare_counts(buffers, p.counts_dtype) if p.counts_dtype else None
    token = b.output("token", p.index_dtype, **buffers.rows.layout("token"))
    schedule = p.schedule(
        b, p.vocab_size, _ADJUSTED_PER_THREAD if p.is_adjusted else _PER_THREAD, min_threads=64
    )
    resident = _RESIDENT_THREADS // schedule.threads if p.is_adjusted else 1
    rows = RowLaunch(b, schedule, buffers.rows.count, resident_blocks=resident)
    index = buffers.rows.index(rows.index)

    b.comment("Read the row and its settings, and find the greedy choice")
    source = AdjustedLogits(rows, logits[index], bitmask and bitmask[index], counts and counts[index])
    row = rows.load(source.logits)
    hint = IN_ORDER * p.is_adjusted
    settings = {
        name: given if name in p.scalars else given[index].load(hint=hint) for name, given in declared.items()
    }
    temperature, top_k, top_p, seed, counter, *_ = settings.values()
    row = source.adjust(row, settings)
    row_max, greedy = argmax(row)
    winner = b.var(u32, greedy)
    if bitmask:
        with b.when(row_max == -math.inf, "possible"):
            winner.set(source.first_allowed())

    with b.when((temperature > 0.0) & (abs(row_max) < math.inf), "greedy"):
        lowest = b.var(f32, -math.inf)
        if p.min_p:
            below = log(settings["min_p"]) * minimum(temperature, _LARGEST)
            lowest.set(row_max + minimum(below, 0.0), where=settings["min_p"] > 0.0)
        with b.when((top_k > 0) & (top_k < p.vocab_size), "no_top_k"):
            b.comment("Top-k: find the k-th largest logit")
            k = top_k.to(s32).view(u32)
            if p.is_adjusted or p.min_p:
                lowest.set(_kth_largest_between(row, k, lowest, row_max))
            else:
                lowest.set(_kth_largest(row, k, _KEY_BITS[p.dtype]))
        stream = rows.index if "random_seed" in p.scalars else b.value(0)
        philox, scale = Philox(seed.to(s64).view(u64)), minimum(math.log2(math.e) / temperature, _LARGEST)
        floor = b.var(f32, lowest)
        with b.loop("draw") as leave:
            b.comment("Race the tokens from the floor up")
            # This equals row_max, but depends on the loop. Otherwise ptxas hoists every weight, and spills.
            pinned_max = maximum(row_max, floor)
            race = _Race(row, pinned_max, scale, philox, [stream, *unpack(counter.to(s64), u32)])
            winner.set(race.winner(floor))
            leave(~(top_p < 1.0))
            b.comment("Top-p: keep the winner if the tokens above it weigh less than that share")
            floor.set(from_key(to_key(source.at(winner)) + 1))
            above, total = race.weights(floor, lowest)
            leave((above < top_p * total) | (floor > row_max))

    b.comment("Store the token")
    token[index].store(winner.to(p.index_dtype), where=rows.leader)
    if counts or "counter" not in p.scalars:
        rows.group.sync()
    if counts:
        source.count(winner, where=rows.leader)
    if "counter" not in p.scalars:
        declared["counter"][index].store(counter + 1, where=rows.leader)


def _declare_counts(buffers: RowBuffers, dtype: DType) -> Pointer:
    each = math.gcd(buffers.p.width(buffers.length), max(buffers.p.alignment // dtype.bytes, 1))
    layout = buffers.layout("counts", buffers.length, each)
    return buffers.b.inout("counts", dtype, **layout, align=each * dtype.bytes)


def _kth_largest_between(row: RowTile, k: Value, lowest: Value, row_max: Value) -> Value:
    """Like `_kth_largest`, for values that may use all 32 bits. The result is at least `lowest`."""
    found = find_threshold(row, (k, k), (to_ordinal(lowest), to_ordinal(row_max)), math.nan, from_ordinal)
    return from_ordinal(found.ordinal + (found.exceeding == k).to(s32))


def _kth_largest(row: RowTile, k: Value, bits: int) -> Value:
    """Find, bit by bit, a floor that only the k largest values and their ties reach."""
    b = row.rows.b
    key, bit = b.var(u32, 0), b.var(u32, 1 << 31)
    with b.loop("search") as leave:
        trial = key | bit
        floor = from_key(trial)
        (count,) = row.reduce(
            lambda values: [tree_reduce([(v >= floor).to(f32) for v in values]).to(u32)],
            merge_each(operator.add),
            padding=math.nan,
        )
        key.set(trial, where=count >= k)
        bit.set(bit >> 1)
        leave((count == k) | (bit < 1 << 32 - bits))
    return maximum(from_key(key), -math.inf)  # with fewer than k finite values, the key decodes to NaN


@dataclass(frozen=True)
class _Race:
    """The exponential race among one row's tokens, with the random numbers that `counter` selects."""

    row: RowTile
    row_max: Value
    scale: Value
    philox: Philox
    counter: Sequence[Value]

    def log_weight(self, logit: Value) -> Value:
        return (logit - self.row_max) * self.scale

    def weights(self, *floors: Value) -> State:
        """For each floor, add up the weights of the tokens that reach it."""

        def summarise(values: list[Value]) -> State:
            if len(values) > _PER_THREAD.limit:  # their weights would not fit beside them
                return merge_each(operator.add)([summarise(values[i::8]) for i in range(8)], 1)
            weights = [maximum(exp2(self.log_weight(v)), 0.0) for v in values]
            return [
                tree_reduce([select(v >= floor, w, 0.0) for v, w in zip(values, weights, strict=True)])
                for floor in floors
            ]

        return self.row.reduce(summarise, merge_each(operator.add), padding=-math.inf)

    def winner(self, floor: Value) -> Value:
        return self.row.rows.reduce(lambda vectors: self._best(vectors, floor), merge_best)[1]

    def _best(self, vectors: Sequence[RowVector], floor: Value) -> State:
        b = self.row.rows.b
        best, best_offset = b.var(f32, -math.inf), b.var(u32, 0)
        for vector in vectors:
            values = vector.padded(self.row, math.nan)
            for first in range(0, len(values), _DRAWS):
                logits, offset = values[first : first + _DRAWS], vector.offset + first
                with b.when(tree_reduce(logits, maximum) >= floor, "all_below"):
                    draws = self._draws(vector.base + offset, len(logits))
                    for i, (logit, bits) in enumerate(zip(logits, draws, strict=True)):
                        score = self.log_weight(logit) - log2(_exponential(bits))
                        better = (logit >= floor) & (score > best)
                        best.set(score, where=better)
                        best_offset.set(offset + i, where=better)
        return to_key(best), vectors[0].base + best_offset

    def _draws(self, column: Value, count: int) -> Sequence[Value]:
        """Draw random bits for `count` tokens. They depend on a token's id, and not on the schedule."""
        words = self.philox([column // _DRAWS, *self.counter])
        while len(words) > count:
            half = len(words) // 2
            upper = (column & half) != 0
            words = [select(upper, high, low) for low, high in zip(words[:half], words[half:], strict=True)]
        return words


def _exponential(bits: Value) -> Value:
    """An exponential variate, -ln(1 - u). The small ones win the race, so a series keeps them precise."""
    u = minimum(fma(bits.to(f32), 2.0**-32, 2.0**-33), 1 - 2.0**-24)
    series = u * fma(u, fma(u, fma(u, 1 / 4, 1 / 3), 1 / 2), 1.0)
    return select(u < 1 / 32, series, log2(1.0 - u) * -math.log(2))
