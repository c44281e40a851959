"""Matrices whose rows may lie apart, as the columns of a wider array do."""

from ptxgen.expr import Size
from ptxgen.options import flag
from ptxgen.ptx import Builder


def strided_option(what: str) -> bool:
    """A dataclass field. It adds launch arguments, so it is off unless asked for."""
    return flag(False, f"take the row stride of {what} at run time")


def row_strides(b: Builder, name: str, strided: bool, multiple_of: int = 1) -> tuple[Size, int] | None:
    """The `strides` of the matrix `name`, which declares the size `<name>_stride` if it is `strided`."""
    return (b.size(f"{name}_stride", multiple_of=multiple_of), 1) if strided else None
