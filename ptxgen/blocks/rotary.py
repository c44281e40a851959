"""Rotary position embedding (RoPE), for threads that each hold a few pairs of a head.

Angles are worked out in f64 and reduced to [-pi, pi] before they are rounded to f32, so a large position
costs no accuracy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from ptxgen.blocks.vectors import VECTOR_BYTES, load_floats, store_floats
from ptxgen.dtypes import DType, f32, f64
from ptxgen.ptx import Pointer, Value, fma, reciprocal, select

_SERIES_TERMS = 11
"""How many Taylor terms the sine and the cosine take. The error at pi is then under 1e-9."""


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head's first `size` elements rotates by position * theta^(-2i / size) / factor[i]."""

    head_dim: int
    size: int
    theta: float
    dtype: DType
    neox: bool = False
    """Pairs are (i, i + size / 2), not (2i, 2i + 1)."""
    precise: bool = False
    """Sines and cosines come from f64 series, not from the hardware's approximations."""
    magnitude: float = 1.0
    """What multiplies the sines and cosines, and so the rotated elements (YaRN's attention factor)."""
    sections: tuple[int, ...] = ()
    """M-RoPE: a token has a position for each section, and this many pairs follow each position."""
    interleaved: bool = False
    """The pairs are dealt to the sections in turn. Those dealt to a section that is full go to section 0."""

    @property
    def vector_size(self) -> int:
        """How many neighbouring elements a thread moves in one access."""
        rotated, rest = (self.size, self.head_dim - self.size)
        return math.gcd(VECTOR_BYTES // self.dtype.bytes, *(n // (1 + self.neox) for n in (rotated, rest)))

    @property
    def align(self) -> int:
        """The alignment that each head needs, in bytes."""
        return self.vector_size * self.dtype.bytes

    @property
    def pairs(self) -> int:
        """How many pairs each thread rotates."""
        return self.vector_size if self.neox else self.vector_size // 2

    @property
    def threads(self) -> int:
        """How many threads share a head."""
        return self.head_dim // (2 * self.pairs)


class Rotation(NamedTuple):
    cos: Value
    sin: Value

    def apply(self, x: Value, y: Value) -> tuple[Value, Value]:
        return fma(x, self.cos, -(y * self.sin)), fma(x, self.sin, y * self.cos)


class Angles:
    """The angles of `count` neighbouring pairs from `first`. `count` is a power of two dividing `first`."""

    def __init__(self, rotary: Rotary, first: Value, count: int = 1) -> None:
        self._first, self._rotary = first, rotary

        def decay(pairs: int) -> float:
            # Thirteen digits are plenty, and do not depend on the last bit of the host's `pow`.
            return float(f"{rotary.theta ** (-2 * pairs / rotary.size):.12e}")

        # Frequencies count revolutions, not radians, so that range reduction only drops the integer part.
        # A power of theta is a product of one constant for each bit of the pair's number.
        frequency = first.code.value(1 / math.tau, f64)
        for bit in range(count.bit_length() - 1, (rotary.size // 2 - 1).bit_length()):
            frequency = select((first & 1 << bit) != 0, frequency * decay(1 << bit), frequency)
        self._frequencies = [frequency, *(frequency * decay(i) for i in range(1, count))]

    def at(
        self, positions: Sequence[Value], factors: Pointer | None = None, where: Value | None = None
    ) -> list[Rotation]:
        """The rotations of a token, which has one integer position, or one for each section.

        `factors` is f32 [size / 2], and is read where `where` holds.
        """
        frequencies = self._frequencies
        if factors is not None:
            divisors = load_floats(factors + self._first, len(frequencies), where)
            frequencies = [f * _reciprocal(d) for f, d in zip(frequencies, divisors, strict=True)]
        wide = [position.to(f64) for position in positions]
        rotations = [self._rotation(self._position(wide, i) * f) for i, f in enumerate(frequencies)]
        if (magnitude := self._rotary.magnitude) != 1:
            return [Rotation(cos * magnitude, sin * magnitude) for cos, sin in rotations]
        return rotations

    def _position(self, positions: Sequence[Value], offset: int) -> Value:
        """The position that pair `first + offset` follows."""
        sections, chosen = self._rotary.sections, positions[0]
        for section in range(1, len(sections)):
            pair, period = self._first + offset, len(sections)
            if self._rotary.interleaved:
                inside = (pair % period == section) & (pair < period * sections[section])
            else:
                inside = pair >= sum(sections[:section])
            chosen = select(inside, positions[section], chosen)
        return chosen

    def _rotation(self, revolutions: Value) -> Rotation:
        code = revolutions.code
        fraction = revolutions - code.asm("cvt.rni.f64.f64", revolutions, returns=f64)
        if self._rotary.precise:
            angle = fraction * math.tau
            square = angle * angle
            return Rotation(_series(square, 0).to(f32), (_series(square, 1) * angle).to(f32))
        angle = fraction.to(f32) * math.tau
        return Rotation(*(code.asm(f"{name}.approx.ftz.f32", angle, returns=f32) for name in ("cos", "sin")))


class HeadFragment:
    """What thread `index`, below `rotary.threads`, holds of any head. Making one touches no memory."""

    def __init__(self, rotary: Rotary, index: Value) -> None:
        self.rotary = rotary
        pair = index * rotary.pairs
        self._rotates = pair < rotary.size // 2 if rotary.size < rotary.head_dim else None
        self._starts = [pair * 2]
        if rotary.neox:
            halves = [pair, pair + rotary.size // 2]
            unrotated = [self._starts[0], self._starts[0] + rotary.vector_size]
            self._starts = self._where_rotated(halves, unrotated)
        self._angles = Angles(rotary, pair, rotary.pairs)

    def load(self, head: Pointer, where: Value | None = None) -> list[Value]:
        """This thread's elements, as f32."""
        return [
            x for start in self._starts for x in load_floats(head + start, self.rotary.vector_size, where)
        ]

    def store(self, head: Pointer, values: Sequence[Value], where: Value | None = None) -> None:
        vector_size = self.rotary.vector_size
        for i, start in enumerate(self._starts):
            store_floats(head + start, values[i * vector_size : (i + 1) * vector_size], where)

    def rotations(self, positions: Sequence[Value], factors: Pointer | None = None) -> list[Rotation]:
        """The angles of a token, which serve every head: see `Angles.at`."""
        return self._angles.at(positions, factors, self._rotates)

    def rotate(self, values: Sequence[Value], rotations: Sequence[Rotation]) -> list[Value]:
        """Rotate the values that `load` gave."""
        rotated = list(values)
        for pair, rotation in enumerate(rotations):
            i, j = (pair, pair + len(rotations)) if self.rotary.neox else (2 * pair, 2 * pair + 1)
            rotated[i], rotated[j] = rotation.apply(values[i], values[j])
        return self._where_rotated(rotated, values)

    def _where_rotated(self, inside: Sequence[Value], beyond: Sequence[Value]) -> list[Value]:
        if self._rotates is None:
            return list(inside)
        return [select(self._rotates, a, b) for a, b in zip(inside, beyond, strict=True)]


def _series(square: Value, first_power: int) -> Value:
    """The cosine for `first_power` 0; the sine over its angle for 1."""
    highest, *rest = [(-1) ** k / math.factorial(2 * k + first_power) for k in reversed(range(_SERIES_TERMS))]
    return reduce(lambda acc, term: fma(acc, square, term), rest, square.code.value(highest, f64))


def _reciprocal(x: Value) -> Value:
    """1 / x of an f32, in f64, by one Newton step from the hardware's approximation. Infinity gives 0."""
    guess = reciprocal(x).to(f64)
    finite = select(abs(x) < math.inf, x, 0.0)  # the step would otherwise multiply infinity by 0
    return fma(guess, fma((-finite).to(f64), guess, 1), guess)
