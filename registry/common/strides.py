"""Matrices whose rows may lie apart, as the columns of a wider array do."""

from ptxgen.expr import Size
from ptxgen.options import flag
from ptxgen.ptx import Builder


def strided_option(what: str) -> bool:
    """Declare a flag for run-time row strides. It adds launch arguments, so it is off by default."""
    return flag(False, f"take the row stride of {what} at run time")


def row_strides(b: Builder, name: str, strided: bool, multiple_of: int = 1) -> tuple[Size, int] | None:
    """Give the `strides` of the matrix `name`. If it is `strided`, declare the size `<name>_stride`."""
    return (b.size(f"{name}_stride", multiple_of=multiple_of), 1) if strided else None
