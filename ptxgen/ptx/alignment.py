"""What a wide access asks of the kernel's caller: an aligned buffer, and strides that keep it aligned."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from ptxgen.expr import Expr, Size, leaves
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.residue import Residue


@dataclass(eq=False)
class Allocation:
    """The alignment of the start of a buffer, a table or an array in shared memory."""

    name: str
    align: int
    manifest: dict[str, Any] | None = None
    """The entry of a buffer whose `align` the author left open, so that accesses may raise it."""

    def require(self, nbytes: int) -> None:
        if nbytes <= self.align:
            return
        if self.manifest is None:
            raise mistake(
                f"a {nbytes}-byte access to `{self.name}` needs `align={nbytes}` in its declaration."
            )
        self.align = self.manifest["alignment"] = nbytes


@dataclass(frozen=True)
class Route:
    """How a pointer's base register was reached from the start of an allocation."""

    allocation: Allocation
    distance: Residue = field(default_factory=lambda: Residue.of(0))
    """What is known of the offset in bytes, leaving out the steps in `strides`."""
    strides: tuple[tuple[Expr, int], ...] = ()
    """The run-time strides that were stepped along, each with a power of two that divides the bytes
    by which it was multiplied."""

    def stepped(self, index: Residue, stride: Size, element_bytes: int) -> Route:
        factor = index * Residue.of(element_bytes)
        if isinstance(stride, int):
            return Route(self.allocation, self.distance + factor * Residue.of(stride), self.strides)
        return Route(self.allocation, self.distance, (*self.strides, (stride, factor.alignment)))

    def lost(self) -> Route:
        """The same allocation at an unknown distance, for an address that the author computed."""
        return Route(self.allocation, Residue())

    def require(self, offset: int, nbytes: int, sizes: dict[str, dict[str, Any]]) -> None:
        """Make the manifest ask for what an access at `offset` needs. `sizes` holds its run-time sizes.

        Whether an index of unknown divisibility keeps the access aligned is for the simulator to find.
        """
        name, distance = self.allocation.name, self.distance + Residue.of(offset)
        self.allocation.require(nbytes)
        loose = [
            (stride, nbytes // by) for stride, by in self.strides if by * _factor(stride, sizes) % nbytes
        ]
        if not loose and distance.remainder % min(nbytes, distance.modulus):
            raise misaligned(name, nbytes, distance.alignment)
        for stride, multiple in loose if distance.alignment >= nbytes else ():
            names = [leaf.name for leaf in leaves(stride)]
            if len(names) == 1 and names[0] in sizes:
                size = sizes[names[0]]
                missing = multiple // math.gcd(multiple, _factor(stride, sizes))
                size["multiple_of"] = size.get("multiple_of", 1) * missing
            if _factor(stride, sizes) % multiple:
                raise mistake(
                    f"a {nbytes}-byte access to `{name}` needs the stride `{stride}` to be a multiple of "
                    f"{multiple}; say so with `b.size(..., multiple_of=...)`."
                )


def misaligned(name: str, nbytes: int, alignment: int) -> Exception:
    return mistake(
        f"a {nbytes}-byte access to `{name}` is misaligned: the address is a multiple of {alignment} only."
    )


def _factor(size: Size, sizes: dict[str, dict[str, Any]]) -> int:
    """A number that certainly divides `size`."""
    if isinstance(size, int):
        return size
    if size.name:
        return int(sizes.get(size.name, {}).get("multiple_of", 1))
    factors = [_factor(operand, sizes) for operand in size.operands]
    if size.op == "mul":
        return math.prod(factors)
    return 1 if size.op in ("div", "ceil_div") else math.gcd(*factors)
