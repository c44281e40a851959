"""The options of RoPE that every kernel which rotates heads takes, and the buffer of their positions."""

import re
from dataclasses import dataclass
from typing import Any

from ptxgen.blocks.rotary import Rotary
from ptxgen.dtypes import DType
from ptxgen.errors import UsageError
from ptxgen.options import count, flag, parsed, real
from ptxgen.ptx import Builder, Index, Pointer
from ptxgen.ptx.pointers import dense_strides

MAX_SECTIONS = 4


def _sections(given: object) -> tuple[int, ...]:
    parts = given if isinstance(given, tuple | list) else str(given).replace(",", " ").split()
    if len(parts) > MAX_SECTIONS or not all(re.fullmatch("[0-9]{1,9}", str(part)) for part in parts):
        raise UsageError(f"expected up to {MAX_SECTIONS} whole numbers, as in 16,24,24, not {given!r:.60}.")
    return tuple(int(part) for part in parts)


@dataclass(frozen=True)
class RopeOptions:
    theta: float = real(10000.0, "RoPE's base.", at_least=1.0)
    rotary_size: int = count(0, "How many of a head's first elements rotate; 0 means all.", at_least=0)
    magnitude: float = real(1.0, "Multiplies the rotated elements: YaRN's attention factor.", 1e-6, 1e6)
    sections: tuple[int, ...] = parsed(
        (), "M-RoPE: how many pairs follow each of a token's positions, as in 16,24,24.", _sections
    )
    interleave_sections: bool = flag(False, "The sections take pairs in turn, not in runs.")

    def rotary(self, head_dim: int, dtype: DType, neox: bool, precise: bool = False) -> Rotary:
        """Check that the options suit a head of this size, and describe its rotation."""
        size = self.rotary_size or head_dim
        if head_dim % 2 or size % 2 or size > head_dim:
            raise UsageError(
                "RoPE rotates pairs: head_dim and rotary_size must be even, and rotary_size at most "
                f"head_dim, not {head_dim} and {size}."
            )
        if self.sections and sum(self.sections) != size // 2:
            raise UsageError(
                f"sections must add up to the {size // 2} pairs that rotate, not to {sum(self.sections)}."
            )
        if self.interleave_sections and not self.sections:
            raise UsageError("interleave_sections has no effect without sections.")
        options = (self.magnitude, self.sections, self.interleave_sections)
        return Rotary(head_dim, size, self.theta, dtype, neox, precise, *options)

    @property
    def section_axis(self) -> tuple[int, ...]:
        """The axis that M-RoPE puts in front of the positions' shape."""
        return (len(self.sections),) if self.sections else ()


class Positions:
    """Declares the tokens' positions. `layout` is for one position a token; M-RoPE adds an axis."""

    def __init__(self, b: Builder, p: RopeOptions, name: str, dtype: DType, **layout: Any) -> None:
        self._sections = len(p.sections)
        if p.sections:
            inner = layout.get("strides") or dense_strides(layout["shape"])
            strides = [b.size(f"{name}_section_stride"), *inner]
            layout |= {"shape": (*p.section_axis, *layout["shape"]), "strides": strides}
        self._buffer = b.input(name, dtype, **layout)

    def of(self, *token: Index) -> list[Pointer]:
        """The addresses of a token's positions, one for each section."""
        if not self._sections:
            return [self._buffer[token]]
        return [self._buffer[section, *token] for section in range(self._sections)]
