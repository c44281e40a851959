"""Dynamic quantisation of activations: a scale for each row, or for each group of a row, and the codes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduce import tree_reduce
from ptxgen.blocks.reduction_group import merge_each
from ptxgen.blocks.row_tile import RowLaunch, RowSchedule, RowTile, RowVector
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.dtypes import Array, f32, s32, u8, u16, u32
from ptxgen.epilogue.arithmetic import extreme
from ptxgen.epilogue.elements import store
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Pointer, Value, fma, maximum, minimum, select
from ptxgen.registry.common.row_axes import RowAxes
from ptxgen.registry.common.row_options import MAX_ROW_LENGTH, ElementsPerThread, RowBuffers, RowOptions
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.quantize import block_scales
from ptxgen.registry.quantize.numbers import BLOCK_SCALED, F32_EXPONENT, LARGEST, NUMBERS, SCALE_TYPES
from ptxgen.registry.quantize.packing import pack_nibbles
from ptxgen.variant import Family

CODE_TYPES = ("e4m3", "e5m2", "int8", "int4")

_PER_THREAD = ElementsPerThread(small_m=8, large_m=32, limit=32)
_LANES_PER_GROUP = 8
"""With fewer lanes, a warp's accesses to small groups would cover only parts of their cache lines."""
_TINY = 2.0**-64
"""Below this, a scale's reciprocal could overflow, or a remainder underflow."""
_INT4_SIGNS = 0x88888888
_F16_POWER = 2.0**-14
"""A row that goes to f16 gets this times its amax's power of two as its scale, and so fills f16's range."""


@dataclass(frozen=True)
class Quantize(RowOptions):
    k: int = options.count(4096, "The elements in a row.", at_most=MAX_ROW_LENGTH)
    to: str = options.choice(
        "int8",
        "The type of the codes. Those of 4 bits come two a byte; f16 gets a power of two.",
        [*CODE_TYPES, "f16", *BLOCK_SCALED],
    )
    group: int = options.count(0, "The elements that share a scale; 0 for a whole row.", 0, MAX_ROW_LENGTH)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (block := NUMBERS[self.to].block) and self.group not in (0, block):
            raise UsageError(f"{self.to} has groups of {block}, not of {self.group}.")
        if self.per_element > 1 and (self.k % 2 or self.length % 2):
            raise UsageError(f"{self.to} codes come two a byte, so a row and a group must have even lengths.")

    @property
    def length(self) -> int:
        """The length of a group. The last of a row may be shorter."""
        return min(self.group or NUMBERS[self.to].block or self.k, self.k)

    @property
    def groups(self) -> int:
        return cdiv(self.k, self.length)

    @property
    def per_element(self) -> int:
        """How many codes one element of the buffer holds."""
        return 2 if NUMBERS[self.to].bits == 4 else 1

    def width(self, length: int) -> int:
        """The elements of one load. A load never crosses from one group into the next."""
        return super().width(math.gcd(self.k, self.length))

    @property
    def vector(self) -> int:
        """How many neighbouring elements a thread takes. Their codes must fill whole bytes."""
        return max(self.width(self.k), self.per_element)


class CodeBuffers:
    """Declares the outputs, which are dense. A thread stores the codes of one vector at once."""

    def __init__(self, b: Builder, p: Quantize, axes: RowAxes) -> None:
        stored, row_codes = NUMBERS[p.to].stored, p.k // p.per_element
        self._p, self._vector_codes = p, p.vector // p.per_element
        align = min(self._vector_codes * stored.bytes, VECTOR_BYTES)
        codes = b.output("codes", stored, (*axes.shape, row_codes), align=align)
        self.codes = codes.cast(stored, (axes.count, row_codes))
        self.scales = b.output("scales", SCALE_TYPES[NUMBERS[p.to].scales], (*axes.shape, p.groups))

    def store(self, first: Pointer, vector: RowVector, ratios: Sequence[Value]) -> None:
        """Round a vector's ratios to codes. `first` points at the code of the vector's column 0."""
        if self._p.per_element > 1:
            pairs = first + (vector.base >> 1).multiple_of(self._vector_codes) + vector.offset // 2
            store_codes(pairs, self._p.to, ratios, vector.inside)
        else:
            store(vector.of(first), ratios, vector.inside)


class GroupLaunch:
    """Launches a reduction group for each quantisation group, which `RowLaunch` sees as a row."""

    def __init__(self, b: Builder, p: Quantize, names: Sequence[str]) -> None:
        """`names` are those of the input matrices."""
        axes = RowAxes(b, p.row_axes, at_most=options.LARGEST_COUNT // p.groups)
        inputs = [RowBuffers(b, p, p.k, axes).input(name) for name in names]
        self._b, self._p, self._outputs = b, p, CodeBuffers(b, p, axes)

        def length_of(group: Value) -> Value:
            return minimum(p.k - group % p.groups * p.length, p.length)

        self.rows = RowLaunch(
            b, _schedule(b, p), axes.count * p.groups, length_of if p.k % p.length else None
        )
        self._row, self._group = self.rows.index // p.groups, self.rows.index % p.groups

        b.comment("Load the group")
        index, start = axes.index(self._row), self._group * p.length
        self.inputs = [self.rows.load(matrix[index] + start, in_order=p.small_m) for matrix in inputs]

    def store(self, ratios: RowTile, scale: Value) -> None:
        self._b.comment("Round and store")
        own = self._outputs.scales + self.rows.index
        (own if own.dtype == f32 else own.cast(u8)).store(scale, self.rows.leader)
        first = self._outputs.codes[self._row] + self._group * (self._p.length // self._p.per_element)
        for vectors in self.rows.spans("store"):
            for vector in vectors:
                self._outputs.store(first, vector, vector.values(ratios))


def quantize(b: Builder, p: Quantize) -> None:
    tensor_scale = b.scalar("tensor_scale", f32) if p.to == "nvfp4" else None
    groups = GroupLaunch(b, p, ["x"])
    (values,) = groups.inputs

    b.comment("Find its amax")
    amax = amax_of(values)
    scale, ratio = (
        block_scales.scaling(p.to, amax, tensor_scale) if p.to in BLOCK_SCALED else scaling(p.to, amax)
    )
    groups.store(values.map(ratio), scale)


def scaling(to: str, amax: Value) -> tuple[Value, Callable[[Value], Value]]:
    """From the bits of a group's amax, give its scale and a function that divides a value by it."""
    if to == "f16":
        scale = maximum((amax & F32_EXPONENT).view(f32) * _F16_POWER, 2.0**-126)
        inverse = 1 / scale
        return scale, lambda value: value * inverse
    scale = amax.view(f32) / LARGEST[to]
    divide = _divider(select(scale == 0, 1.0, scale))
    if to == "int4":  # a subnormal scale is coarse enough to put a ratio out of range
        return scale, lambda value: minimum(maximum(divide(value), -8.0), 7.0)
    return scale, divide


def store_codes(pointer: Pointer, to: str, ratios: Sequence[Value], where: Value | None = None) -> None:
    """Round the ratios to neighbouring codes."""
    if NUMBERS[to].bits != 4:
        store(pointer, ratios, where)
        return
    to_word, per_word = _int4_word if to == "int4" else _e2m1_word, min(len(ratios), 8)
    words = pointer.cast({2: u8, 4: u16, 8: u32}[per_word])
    for start in range(0, len(ratios), per_word):
        word = to_word(ratios[start : start + per_word])
        (words + start // per_word).store(word, where)


def _schedule(b: Builder, p: Quantize) -> RowSchedule:
    lanes = min(_LANES_PER_GROUP, 1 << (p.length // p.vector).bit_length() - 1)
    schedule = p.schedule(b, p.length, _PER_THREAD, 1 if p.threads else lanes, p.vector)
    if p.k % p.length and schedule.span < p.length:
        raise UsageError(f"a group as long as {p.length} must divide the row's {p.k} elements.")
    return schedule


def thread_amax(values: Sequence[Value]) -> Value:
    """Give the bits of the largest magnitude. As a u32 they keep their order, and NaN is the largest."""
    code = values[0].code
    if len(values) > 1 and code.supports("max.NaN.f32"):  # it takes magnitudes for free
        return tree_reduce([abs(value) for value in values], partial(extreme, code, "max")).view(u32)
    return tree_reduce([value.view(u32) & 0x7FFFFFFF for value in values], maximum)


def amax_of(x: RowTile) -> Value:
    """The bits of a row's largest magnitude."""
    return x.reduce(lambda values: [thread_amax(values)], merge_each(maximum))[0]


def _divider(scale: Value) -> Callable[[Value], Value]:
    """Divide by one reciprocal for the whole group. Markstein's correction rounds as a division does."""
    boost = select(scale < _TINY, 1 / _TINY, 1.0)
    divisor = scale * boost
    inverse = 1 / divisor

    def divide(value: Value) -> Value:
        dividend = value * boost
        estimate = dividend * inverse
        return fma(-fma(estimate, divisor, -dividend), inverse, estimate)

    return divide


def _int4_word(values: Sequence[Value]) -> Value:
    """Pack up to eight values from -8 to 7 into a word, the first in the lowest bits.

    Each goes in by one multiply-add. With 8 added to every field none borrows from the next, and flipping
    that bit again leaves two's complement.
    """
    word = values[0].code.value(_INT4_SIGNS, u32)
    for i, value in enumerate(values):
        word = fma(value.to(s32).view(u32), 1 << 4 * i, word)
    return word ^ _INT4_SIGNS


def _e2m1_word(values: Sequence[Value]) -> Value:
    codes = [block_scales.e2m1_code(value) << 4 * i for i, value in enumerate(values)]
    return tree_reduce(codes, operator.or_)


def reference(p: Quantize, x: Array, tensor_scale: float = 1, **strides: int) -> dict[str, Array]:
    """This computes in f32, as the kernel does, so that the two agree in every bit."""
    x = x.astype(np.float32)
    amax = reference_amax(p, x)
    if p.to in BLOCK_SCALED:
        scales, inverses = block_scales.reference_scaling(p.to, amax, tensor_scale)
        return {"codes": reference_codes(p, x * inverses[..., np.arange(p.k) // p.length]), "scales": scales}
    if p.to == "f16":
        scales = np.maximum((amax.view(np.uint32) & F32_EXPONENT).view(np.float32) * _F16_POWER, 2.0**-126)
    else:
        scales = amax / np.float32(LARGEST[p.to])
    ratios = x / np.where(scales == 0, np.float32(1), scales)[..., np.arange(p.k) // p.length]
    return {"codes": reference_codes(p, ratios), "scales": scales}


def reference_amax(p: Quantize, x: Array) -> Array:
    return np.maximum.reduceat(np.abs(x), range(0, p.k, p.length), axis=-1)


def reference_codes(p: Quantize, ratios: Array) -> Array:
    if (number := NUMBERS[p.to]).operand == "e2m1":
        return block_scales.reference_e2m1(ratios)
    if number.mantissa:
        return ratios.clip(-LARGEST[number.operand], LARGEST[number.operand]).astype(number.stored.numpy)
    codes: Array = np.rint(ratios).clip(-LARGEST[p.to] - 1, LARGEST[p.to]).astype(np.int8)
    return pack_nibbles(codes.view(np.uint8)) if p.to == "int4" else codes


def _sample(p: Quantize, rng: "np.random.Generator") -> dict[str, float]:
    return {**p.sample_sizes, **({"tensor_scale": rng.uniform(0.01, 0.1)} if p.to == "nvfp4" else {})}


QUANTIZE = Family(Quantize, quantize, reference, _sample, limit=lambda p: 0.0)
