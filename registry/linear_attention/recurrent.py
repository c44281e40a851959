"""The gated delta rule token by token, in f32: for decode, and wherever the chunked kernel does not apply.

The columns of a head's state never meet, so a CTA holds some of them in registers, with all their rows. It
reads and writes them once. A token takes one reduction over the rows, because with the decayed state S

    u = beta (v - S^T k)        y = S^T q + (k . q) u        S += k u^T
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ptxgen.blocks.arrivals import is_last_to_arrive
from ptxgen.blocks.reduce import tree_reduce, warp_reduce
from ptxgen.blocks.reduction_group import WARP, ReductionGroup
from ptxgen.blocks.row_tile import sum_of_squares
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import f32, u32
from ptxgen.ptx import Builder, Pointer, Value, Var, exp2, fma, minimum, rsqrt, select, sigmoid
from ptxgen.registry.common.sizes import cdiv, next_power_of_two
from ptxgen.registry.linear_attention.buffers import DeltaBuffers
from ptxgen.registry.linear_attention.conv import convolve
from ptxgen.registry.linear_attention.parameters import QK_EPSILON, RecurrentDeltaRule
from ptxgen.registry.linear_attention.sequences import TokenRange

_TILE_V = 32
"""A row of the tile is then one cache line."""
_ROWS, _MAX_ROWS = 8, 16
"""How many rows of the state a thread should hold, and how many it may."""
_THREADS = 256
_PREFETCH_BYTES = 32
_PREFETCH_TOKENS = 4


class ConvWindow(NamedTuple):
    """What one channel of the convolution's state is to become."""

    pointer: Pointer
    values: Sequence[Value]
    exists: Value

    def store(self) -> None:
        store_floats(self.pointer, self.values, self.exists)


class FusedConv:
    """The convolution of single channels of q, k and v, for a sequence's one new token."""

    def __init__(self, b: Builder, p: RecurrentDeltaRule, buffers: DeltaBuffers) -> None:
        self.b, self.p, sequences = b, p, buffers.sequences
        self.weight = b.input("conv_weight", p.conv_weight_dtype, (p.conv_channels, p.conv_width))
        self.bias = p.conv_bias_dtype and b.input("conv_bias", p.conv_bias_dtype, (p.conv_channels,))
        layout = sequences.per_slot("conv_state", (p.conv_channels, p.conv_width - 1), p.conv_state_dtype)
        self.state = b.inout("conv_state", **layout)
        self.arrivals = b.workspace("arrivals", u32, (sequences.tokens, p.k_heads, WARP), zeroed=True)
        self.windows: dict[str, list[ConvWindow]] = {"q": [], "k": [], "v": []}

    def channel(self, name: str, element: Value) -> Value:
        """That of an element of a token's q, k or v."""
        return element + "qkv".index(name) * self.p.k_heads * self.p.k_dim

    def __call__(self, name: str, x: Value, slot: Value, element: Value, exists: Value) -> Value:
        p, channel = self.p, self.channel(name, element)
        window = [*load_floats(self.state[slot, channel], p.conv_width - 1, exists), x]
        taps = load_floats(self.weight[channel], p.conv_width, exists)
        bias = self.bias[channel].load(exists).to(f32) if self.bias else None
        self.windows[name].append(ConvWindow(self.state[slot, channel], window[1:], exists))
        return convolve(window, taps, bias, "silu")

    def store(self, token: Value, k_head: Value, readers: int) -> None:
        """Several CTAs read the windows of q and k. Of the warps that read the same, the last shifts them."""
        b, warp = self.b, self.b.warp_index()
        for window in self.windows["v"]:
            window.store()
        with b.when(warp * WARP < self.p.k_dim):
            counter = self.arrivals[token, k_head, warp]
            with b.when(is_last_to_arrive(b, counter, readers) if readers > 1 else None):
                for window in self.windows["q"] + self.windows["k"]:
                    window.store()


class RecurrentKernel:
    """A thread holds `rows` neighbouring rows of `width` neighbouring columns."""

    def __init__(self, b: Builder, p: RecurrentDeltaRule) -> None:
        y_alignment = min(p.y_alignment, math.gcd(p.v_dim, 4) * p.dtype.bytes)
        self.b, self.p, self.buffers = b, p, DeltaBuffers(b, p, 0, y_alignment)
        self.conv = FusedConv(b, p, self.buffers) if p.conv_width else None
        if p.has_norm:
            self.gate = b.input(
                "gate", **self.buffers.sequences.per_token("gate", (p.v_heads, p.v_dim), p.dtype)
            )
        self.norm_weight = p.norm_weight_dtype and b.input("norm_weight", p.norm_weight_dtype, (p.v_dim,))

        self.width, whole = math.gcd(p.v_dim, 4), max(next_power_of_two(p.v_dim), 4)
        self.columns = whole if p.has_norm else min(whole, p.tile_v or _TILE_V)
        self.tiles, self.row_threads = cdiv(p.v_dim, self.columns), self.columns // self.width
        wanted, needed = (
            next_power_of_two(cdiv(p.k_dim, rows)) * self.row_threads for rows in (_ROWS, _MAX_ROWS)
        )
        self.threads = min(max(min(wanted, _THREADS), needed, WARP), 2 * _THREADS)
        self.rows = cdiv(p.k_dim * self.row_threads, self.threads)
        self.padded_rows = self.rows * self.threads // self.row_threads

    def emit(self) -> None:
        b, p, sequences = self.b, self.p, self.buffers.sequences
        resident = max((768 if self.rows <= _ROWS and not p.offsets_dtype else 512) // self.threads, 1)
        b.launch(sequences.count * (p.v_heads * self.tiles), self.threads, resident_blocks=resident)
        index, self.head = b.block.x // (p.v_heads * self.tiles), b.block.x // self.tiles % p.v_heads
        self.left = b.block.x % self.tiles * self.columns
        self.row, self.column = (
            b.thread.x // self.row_threads * self.rows,
            b.thread.x % self.row_threads * self.width,
        )
        self.has_columns = self.left + self.column < p.v_dim
        self.stores_y = self.has_columns & (b.thread.x < self.row_threads)
        if not p.offsets_dtype:
            b.comment(
                "Prefetch. L2 is where writes meet, so this is safe while earlier kernels still run (PDL)."
            )
            self._prefetch_token(index)
            self._prefetch_states(index)
        b.wait_for_previous_kernel()
        # Any sooner, several later launches would queue up on the SMs, where their CTAs land unevenly.
        b.release_next_kernel()

        sequence = sequences[sequences.padding_last(index)]
        with b.when(sequence.has_slot, "no_slot"):
            self._run(sequence)
        with b.otherwise():
            for token in b.range(sequence.first, sequence.end, name="zeros"):
                self._store_y(token, [b.value(0.0, f32)] * self.width)

    def _prefetch(self, start: Pointer, count: int, where: Value | None = None) -> None:
        step = _PREFETCH_BYTES // start.dtype.bytes
        for first in range(0, count, self.threads * step):
            own = self.b.thread.x * step + first
            wanted = own < count if where is None else where & (own < count)
            self.b.asm("prefetch.global.L2", start + own, where=wanted)

    def _prefetch_token(self, token: Value) -> None:
        p, buffers, k_head = self.p, self.buffers, self.p.key_head(self.head)
        for array in (buffers.q, buffers.k):
            self._prefetch(array[token, k_head], p.k_dim)
        self._prefetch(buffers.v[token, self.head], p.v_dim)
        self._prefetch(buffers.g[token, self.head], p.k_dim if p.per_channel else 1)
        if buffers.beta:
            self._prefetch(buffers.beta[token, self.head], 1)
        if p.has_norm:
            self._prefetch(self.gate[token, self.head], p.v_dim)

    def _prefetch_states(self, slot: Value) -> None:
        """`slots` may not be read yet, so with it only the convolution's taps are known."""
        b, p, exists = self.b, self.p, slot < self.buffers.sequences.pool_size
        if not p.slots_dtype:
            rows = p.k_dim // self.tiles
            self._prefetch(
                self.buffers.state[slot, self.head, b.block.x % self.tiles * rows], rows * p.v_dim, exists
            )
        if not self.conv:
            return
        for name in "qkv":
            head, size = (self.head, p.v_dim) if name == "v" else (p.key_head(self.head), p.k_dim)
            first = self.conv.channel(name, head * size)
            self._prefetch(self.conv.weight[first], size * p.conv_width)
            if not p.slots_dtype:
                self._prefetch(self.conv.state[slot, first], size * (p.conv_width - 1), exists)

    def _run(self, sequence: TokenRange) -> None:
        b, p = self.b, self.p
        b.comment("Load this thread's part of the state.")
        corner = self.buffers.state[sequence.slot, self.head, self.row, self.left + self.column]
        is_padded = self.padded_rows > p.k_dim or p.v_dim % self.columns
        rows = [
            (corner + i * p.v_dim, self.has_columns & (self.row + i < p.k_dim) if is_padded else None)
            for i in range(self.rows)
        ]
        state = [[b.var(f32, x) for x in load_floats(row, self.width, exists)] for row, exists in rows]
        self.norm_group = ReductionGroup(b, self.threads) if p.has_norm and self.row_threads > WARP else None
        if p.offsets_dtype:
            for token in b.range(sequence.first, sequence.end, name="tokens"):
                self._prefetch_token(minimum(token + _PREFETCH_TOKENS, sequence.end - 1))
                self._step(token, sequence.slot, state)
        else:
            self._step(sequence.first, sequence.slot, state)

        b.comment("Store the state.")
        for (row, exists), values in zip(rows, state, strict=True):
            store_floats(row, values, exists)

    def _step(self, token: Value, slot: Value, state: list[list[Var]]) -> None:
        b, p, buffers = self.b, self.p, self.buffers
        b.comment("Share the token's vectors.")
        head_decays = [] if p.per_channel else [exp2(*buffers.log2_decays(token, self.head))] * self.rows
        beta = buffers.step_size(token, self.head) if p.beta_dtype else None
        factors = self._norm_factors(token) if p.has_norm else []
        shared = self._share(token, slot)
        q, k = (load_floats(shared[name] + self.row, self.rows) for name in "qk")
        v = load_floats(shared["v"] + self.column, self.width)
        decays = head_decays or load_floats(shared["decay"] + self.row, self.rows)

        b.comment("Decay the state, and read it with q and k.")
        for row, decay in zip(state, decays, strict=True):
            for element in row:
                element *= decay
        columns = list(zip(*state, strict=True))
        parts = {"qk": [_dot(q, k), *([_dot(q, q), _dot(k, k)] if p.normalize_qk else [])]}
        parts["q"] = [_dot(column, q) for column in columns]
        if beta is not None:
            parts["k"] = [_dot(column, k) for column in columns]
        sums = self._sum_over_rows(parts)

        b.comment("Update it.")
        qk, *squares = sums["qk"]
        q_factor, k_factor = [rsqrt(square + QK_EPSILON) for square in squares] or [b.value(1.0, f32)] * 2
        if beta is not None:
            v = [fma(known, -k_factor, value) * beta for known, value in zip(sums["k"], v, strict=True)]
        u = [value * k_factor for value in v]
        for row, key in zip(state, k, strict=True):
            for element, update in zip(row, u, strict=True):
                element.set(fma(key, update, element))
        scale = q_factor * p.result_scale
        y = [fma(qk, update, read) * scale for update, read in zip(u, sums["q"], strict=True)]
        self._store_y(token, self._normalised(y, factors) if p.has_norm else y)

    def _share(self, token: Value, slot: Value) -> dict[str, Pointer]:
        """Each element is read, and convolved, by one thread. The padding is zeros."""
        b, p, buffers, k_head = self.b, self.p, self.buffers, self.p.key_head(self.head)
        lengths = dict.fromkeys(["q", "k", *["decay"] * p.per_channel], self.padded_rows) | {
            "v": self.columns
        }

        def element(name: str, i: Value) -> Value:
            if name == "decay":
                return exp2(*buffers.log2_decays(token, self.head, channel=minimum(i, p.k_dim - 1)))
            head, size, i = (self.head, p.v_dim, self.left + i) if name == "v" else (k_head, p.k_dim, i)
            exists = i < (minimum(self.left + self.columns, size) if name == "v" else size)
            x: Value = getattr(buffers, name)[token, head, i].load(exists).to(f32)
            return self.conv(name, x, slot, head * size + i, exists) if self.conv else x

        shared = {name: b.shared(name, f32, (length,)) for name, length in lengths.items()}
        own = [(name, b.thread.x + i) for name, n in lengths.items() for i in range(0, n, self.threads)]
        for (name, i), value in zip(own, [element(*each) for each in own], strict=True):
            shared[name][i].store(value, where=i < lengths[name])
        b.barrier()
        if self.conv:
            self.conv.store(token, k_head, p.group * self.tiles)
        return shared

    def _sum_over_rows(self, parts: dict[str, list[Value]]) -> dict[str, list[Value]]:
        """Shuffles add up a warp's rows, and shared memory the warps'. A thread gets its columns' sums."""
        b, lanes = self.b, max(WARP // self.row_threads, 1)
        together = lanes * self.row_threads
        count, own = self.threads // together, b.thread.x % self.row_threads
        partials = {name: b.shared("partials", f32, (count, self.row_threads, 4)) for name in parts}
        for name, values in parts.items():
            summed = [warp_reduce(value, lanes=lanes, stride=self.row_threads) for value in values]
            padded = summed + summed[:1] * (len(summed) == 3)
            partials[name][b.thread.x // together, own].store(padded, where=b.thread.x % together == own)
        b.barrier()
        sums = {}
        for name, values in parts.items():
            first, size = partials[name][0, own], next_power_of_two(len(values))
            each = [(first + 4 * self.row_threads * i).load_vector(size) for i in range(count)]
            sums[name] = [tree_reduce(terms) for terms in list(zip(*each, strict=True))[: len(values)]]
        return sums

    def _norm_factors(self, token: Value) -> list[Value]:
        gate = load_floats(self.gate[token, self.head, self.column], self.width, self.stores_y)
        factors = [z * sigmoid(z) if self.p.gate_activation == "silu" else sigmoid(z) for z in gate]
        if not self.norm_weight:
            return factors
        weights = load_floats(self.norm_weight[self.column], self.width, self.stores_y)
        return [factor * weight for factor, weight in zip(factors, weights, strict=True)]

    def _normalised(self, y: list[Value], factors: list[Value]) -> list[Value]:
        squares = select(self.stores_y, sum_of_squares(y), 0.0)
        total = (
            self.norm_group.sum(squares) if self.norm_group else warp_reduce(squares, lanes=self.row_threads)
        )
        scale = rsqrt(fma(total, 1 / self.p.v_dim, self.p.epsilon))
        return [value * scale * factor for value, factor in zip(y, factors, strict=True)]

    def _store_y(self, token: Value, y: Sequence[Value]) -> None:
        store_floats(self.buffers.y[token, self.head, self.left + self.column], y, self.stores_y)


def _dot(x: Sequence[Value], y: Sequence[Value]) -> Value:
    return reduce(lambda acc, pair: fma(pair[0], pair[1], acc), zip(x[1:], y[1:], strict=True), x[0] * y[0])
