"""The short causal convolution along the tokens of each channel, which goes on from a stored window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ptxgen import options
from ptxgen.blocks.vectors import load_floats, store_floats
from ptxgen.dtypes import DType, bf16
from ptxgen.expr import ceil_div
from ptxgen.ptx import Builder, Pointer, Value, fma, select, sigmoid
from ptxgen.registry.linear_attention.sequences import PackedSequences, SequenceOptions, TokenRange

MAX_WIDTH = 8

_THREADS = 128
_TILE_TOKENS = 16
"""It exceeds any window, so only a sequence's first tile touches the state, and no two CTAs race for it."""


@dataclass(frozen=True)
class CausalConv(SequenceOptions):
    channels: int = options.count(8192, "The elements of a token.", at_most=1 << 24)
    width: int = options.count(4, "The taps of each channel.", 2, MAX_WIDTH)
    activation: str = options.choice("silu", "What is applied to the result.", ("silu", "none"))
    weight_dtype: DType = options.element_type(bf16, "The type of weight.")
    bias_dtype: DType | None = options.optional_type("The type of bias, if there is one.")
    state_dtype: DType = options.element_type(bf16, "The type of state.")
    alignment: int = options.choice(16, "The max alignment asked of addresses, in bytes.", (2, 4, 8, 16))

    @property
    def vector(self) -> int:
        """A thread's channels. Decode has few tokens, and so needs more threads for each."""
        return math.gcd(self.channels, 4 if self.offsets_dtype else 2)

    def access(self, dtype: DType, per_channel: int = 1) -> int:
        """The elements of one access to an array that has so many for each channel."""
        return math.gcd(self.vector * per_channel, max(1, self.alignment // dtype.bytes))


def convolve(window: Sequence[Value], taps: Sequence[Value], bias: Value | None, activation: str) -> Value:
    acc = window[0] * taps[0] if bias is None else fma(window[0], taps[0], bias)
    for value, tap in zip(window[1:], taps[1:], strict=True):
        acc = fma(value, tap, acc)
    return acc * sigmoid(acc) if activation == "silu" else acc


class ConvKernel:
    """A thread takes a few channels of a tile of tokens, with the sliding window in registers."""

    def __init__(self, b: Builder, p: CausalConv) -> None:
        self.b, self.p, self.kept = b, p, p.width - 1
        self.sequences = sequences = PackedSequences(b, p)
        rows = (p.channels,), p.dtype, p.access(p.dtype)
        self.x = b.input("x", **sequences.per_token("x", *rows))
        self.weight = self._per_channel("weight", p.weight_dtype, p.width)
        self.bias = p.bias_dtype and self._per_channel("bias", p.bias_dtype)
        windows = (p.channels, self.kept), p.state_dtype, p.access(p.state_dtype, self.kept)
        self.state = b.inout("state", **sequences.per_slot("state", *windows))
        self.y = b.output("y", **sequences.per_token("y", *rows), may_alias=[] if p.offsets_dtype else ["x"])

    def _per_channel(self, name: str, dtype: DType, *row: int) -> Pointer:
        align = self.p.access(dtype, *row) * dtype.bytes
        return self.b.input(name, dtype, (self.p.channels, *row), align=align)

    def emit(self) -> None:
        b, p, sequences = self.b, self.p, self.sequences
        ctas = ceil_div(p.channels, _THREADS * p.vector)
        b.launch(
            (sequences.tile_count(_TILE_TOKENS) if p.offsets_dtype else sequences.count) * ctas, _THREADS
        )
        b.release_next_kernel()
        b.wait_for_previous_kernel()
        tile, channel = b.block.x // ctas, (b.block.x % ctas * _THREADS + b.thread.x) * p.vector
        sequence, first = (
            sequences.find_tile(tile, _TILE_TOKENS) if p.offsets_dtype else (sequences[tile], tile)
        )
        b.exit((channel >= p.channels) | (first >= sequence.end))
        exist = [first + i < sequence.end for i in range(_TILE_TOKENS if p.offsets_dtype else 1)]

        b.comment("Read the taps, the tokens, and the window before them.")
        taps = load_floats(self.weight[channel], p.vector * p.width)
        bias = load_floats(self.bias[channel], p.vector) if self.bias else [None] * p.vector
        tokens = [load_floats(self.x[first + i, channel], p.vector, exists) for i, exists in enumerate(exist)]
        state, owns_state = self.state[sequence.slot, channel], sequence.has_slot & (first == sequence.first)
        stored = load_floats(state, p.vector * self.kept, owns_state)
        window = [stored[i :: self.kept] for i in range(self.kept)]
        if p.offsets_dtype:
            window = [
                self._token_or(first + i - self.kept, channel, first > sequence.first, old)
                for i, old in enumerate(window)
            ]
        history = window + tokens

        b.comment("Convolve.")
        for i, exists in enumerate(exist):
            windows = zip(*history[i : i + p.width], strict=True)
            y = [
                convolve(values, taps[c * p.width : (c + 1) * p.width], bias[c], p.activation)
                for c, values in enumerate(windows)
            ]
            store_floats(self.y[first + i, channel], [select(sequence.has_slot, v, 0.0) for v in y], exists)

        b.comment("Keep the sequence's last tokens.")
        with b.when(owns_state):
            last = self._last_tokens(sequence, channel, window) if p.offsets_dtype else history[1:]
            store_floats(state, [value for values in zip(*last, strict=True) for value in values])

    def _token_or(self, token: Value, channel: Value, exists: Value, other: Sequence[Value]) -> list[Value]:
        values = load_floats(self.x[token, channel], self.p.vector, exists)
        return [select(exists, value, otherwise) for value, otherwise in zip(values, other, strict=True)]

    def _last_tokens(
        self, sequence: TokenRange, channel: Value, window: list[list[Value]]
    ) -> list[list[Value]]:
        """A sequence that is shorter than the window only shifts it."""
        length, last = sequence.end - sequence.first, []
        for i, shifted in enumerate(window):
            for by, later in enumerate(window[i + 1 :], 1):
                shifted = [select(length == by, new, old) for new, old in zip(later, shifted, strict=True)]
            back = self.kept - i
            last.append(self._token_or(sequence.end - back, channel, length >= back, shifted))
        return last
