"""What is known of an integer's low bits while emitting.

It lets the builder refuse an access that is certainly misaligned, and lets building blocks pick the
widest access that is certainly aligned.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

_MAX_MODULUS = 1 << 16


def _low_bit(number: int) -> int:
    return min(number & -number, _MAX_MODULUS) if number else _MAX_MODULUS


@dataclass(frozen=True)
class Residue:
    """The integer is `remainder` plus some multiple of `modulus`, a power of two."""

    modulus: int = 1
    remainder: int = 0

    @staticmethod
    def of(constant: int) -> Residue:
        return _reduced(_MAX_MODULUS, constant)

    @staticmethod
    def multiple_of(factor: int) -> Residue:
        return Residue(_low_bit(factor))

    @cached_property
    def alignment(self) -> int:
        """The largest power of two that certainly divides the integer."""
        return min(self.modulus, _low_bit(self.remainder))

    def modulo(self, divisor: int) -> int | None:
        """The remainder by a power of two, if it is known."""
        return self.remainder % divisor if divisor <= self.modulus else None

    def __add__(self, other: Residue) -> Residue:
        return _reduced(min(self.modulus, other.modulus), self.remainder + other.remainder)

    def __sub__(self, other: Residue) -> Residue:
        return _reduced(min(self.modulus, other.modulus), self.remainder - other.remainder)

    def __mul__(self, other: Residue) -> Residue:
        modulus = min(self.modulus * other.alignment, other.modulus * self.alignment, _MAX_MODULUS)
        return _reduced(modulus, self.remainder * other.remainder)

    def __and__(self, other: Residue) -> Residue:
        modulus = max(min(self.modulus, other.modulus), self.alignment, other.alignment)
        return _reduced(modulus, self.remainder & other.remainder)

    def either(self, other: Residue) -> Residue:
        """What holds for an integer that is one of the two."""
        return _reduced((self - other).alignment, self.remainder)


@lru_cache(maxsize=4096, typed=True)  # Kernels use the same few over and over.
def _reduced(modulus: int, remainder: int) -> Residue:
    return Residue(modulus, remainder % modulus)
