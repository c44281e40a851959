"""Arrays that have a layout but no memory. An op that is given one only builds and loads its kernels."""

from dataclasses import dataclass, replace
from typing import Self

from ptxgen.runtime.frameworks import BY_TYPE, Framework, Signature
from ptxgen.runtime.layout import Layout, dense_strides


@dataclass(frozen=True)
class Placeholder:
    layout: Layout
    address: int = 0
    """Only its alignment matters."""

    @classmethod
    def dense(cls, like: Layout, shape: tuple[int, ...]) -> Self:
        return cls(replace(like, shape=shape, strides=dense_strides(shape, like.dtype.bytes)))


class _Placeholders(Framework):
    def peek(self, array: Placeholder) -> tuple[Signature, int]:
        """No real array has this signature, so no route that launches can be found by it."""
        return (self,), array.address

    def layout(self, array: Placeholder) -> Layout:
        return array.layout


BY_TYPE[Placeholder] = _Placeholders()
