"""Pointers that know their space, their element type and, where there is one, their array's shape."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

from ptxgen.dtypes import DType, s32, s64, u32, u64
from ptxgen.expr import Expr, Size
from ptxgen.ptx import atomics
from ptxgen.ptx.alignment import Route, misaligned
from ptxgen.ptx.functions import fma, select
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.residue import Residue
from ptxgen.ptx.values import Operand, Value

Index: TypeAlias = Value | Expr | int
"""An integer register, a run-time size or a Python integer."""

_MAX_IMMEDIATE = 2**31 - 1


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    strides: list[Size] = []
    step: Size = 1
    for extent in reversed(shape):
        strides.insert(0, step)
        step = extent * step
    return tuple(strides)


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element or of a part of an array. Indexing it touches no memory.

    `p[i, j]` indexes the array's axes. `p + i` steps by elements, as does `p[i]` when no axis is left.
    A constant index costs nothing: it becomes the offset in `[base+offset]`. So index by the run-time
    part once, and by constants from there.
    """

    name: str
    space: Literal["global", "shared"]
    dtype: DType
    """The type of an element."""
    base: Value
    offset: int = 0
    shape: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()
    writable: bool = True
    extent: int | None = None
    """The array's size in bytes, while `base` is still its start."""
    stepped_from: Pointer | None = field(default=None, repr=False)
    """The pointer that `+` made this one from. It lets a loop detect the mistake `p += 1`."""
    routes: tuple[Route, ...] = field(default=(), repr=False)
    """A route from each allocation that this may point into, for the checks of alignment."""

    @property
    def residue(self) -> Residue:
        return self.base.residue + Residue.of(self.offset)

    @property
    def alignment(self) -> int:
        """The largest power of two that certainly divides the address."""
        return self.residue.alignment

    @property
    def address(self) -> Value:
        return self.base + self.offset

    def at(self, address: Value) -> Pointer:
        """The same kind of pointer to a computed address."""
        routes = tuple(route.lost() for route in self.routes)
        return self._with(base=address, offset=0, extent=None, routes=routes)

    def cast(self, dtype: DType, shape: Sequence[Size] = ()) -> Pointer:
        """The same address as the start of a dense array of another type or shape."""
        return self._with(dtype=dtype, shape=tuple(shape), strides=dense_strides(shape))

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """This pointer, or `other` where `condition` holds."""
        routes = [r.stepped(Residue.of(p.offset), 1, 1) for p in (self, other) for r in p.routes]
        return self.at(select(condition, other.address, self.address))._with(routes=tuple(routes))

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Pointer:
        if isinstance(indices, tuple) and len(indices) > max(len(self.shape), 1):
            raise mistake(
                f"too many indices: {len(indices)} for `{self.name}`, whose shape here is {list(self.shape)}."
            )
        pointer = self
        for index in indices if isinstance(indices, tuple) else (indices,):
            plain = int(index) if isinstance(index, Integral) else index  # numpy's are constants too
            pointer = pointer._index_first_axis(plain) if pointer.shape else pointer + plain
        return pointer

    def __add__(self, elements: Index) -> Pointer:
        return self._advance(elements, 1)._with(shape=(), strides=(), stepped_from=self)

    def __setitem__(self, indices: object, value: object) -> NoReturn:
        raise mistake(f"`{self.name}[...] = value` stores nothing; write `{self.name}[...].store(value)`.")

    def __iter__(self) -> NoReturn:
        raise mistake(f"Python cannot loop over the pointer `{self.name}`; index it in a loop over a range.")

    def not_loaded(self) -> Exception:
        return mistake(f"`{self.name}[...]` is a pointer, not the element there; read that with `.load()`.")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Value | Expr | Real):
            raise self.not_loaded()
        return self is other

    __hash__ = object.__hash__

    if not TYPE_CHECKING:  # so that type checkers go on refusing what follows

        def _used_as_number(self, *_):
            raise self.not_loaded()

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = __invert__ = _used_as_number
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _used_as_number
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _used_as_number
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _used_as_number
        __lt__ = __le__ = __gt__ = __ge__ = to = view = _used_as_number

        def __getattr__(self, name):
            if name == "code":  # Functions such as `shuffle` begin by reading a register's `code`.
                raise self.not_loaded()
            raise AttributeError(f"'Pointer' object has no attribute {name!r}", name=name, obj=self)

    def _with(self, **changes: Any) -> Pointer:
        """`dataclasses.replace`, but several times quicker: every index makes two or three pointers."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def _index_first_axis(self, index: Index) -> Pointer:
        extent = self.shape[0]
        if isinstance(index, int) and (index < 0 or (isinstance(extent, int) and index >= extent)):
            raise mistake(f"index {index} is outside an axis of `{self.name}` that has {extent} elements.")
        return self._advance(index, self.strides[0])._with(shape=self.shape[1:], strides=self.strides[1:])

    def _advance(self, index: Index, stride: Size) -> Pointer:
        code, step = self.base.code, stride * self.dtype.bytes
        if isinstance(index, int) and (index == 0 or isinstance(step, int)):
            offset = self.offset + (index * step if isinstance(step, int) else 0)
            return self._with(offset=offset) if abs(offset) <= _MAX_IMMEDIATE else self.at(self.base + offset)
        if isinstance(index, float) or (isinstance(index, Value) and not index.dtype.is_integer):
            raise mistake(
                f"the pointer `{self.name}` steps by integers only; convert an index with `.to(u32)`, "
                "or read the element with `.load()` before adding to it."
            )
        count = index if isinstance(index, Value) else code.value(index)
        if self.space == "shared":
            base = fma(count.to(u32), step, self.base)
        elif count.dtype.bits == 32 and isinstance(step, int) and step <= _MAX_IMMEDIATE:
            # ptxas makes one instruction of this pair, but three of a `mad.wide` by a power of two.
            distance = code.asm(f"mul.wide.{count.dtype}", count, step, returns=u64)
            base = self.base + distance.known(count.residue * Residue.of(step))
        else:
            base = fma(count.to(s64 if count.dtype.kind == "signed" else u64).view(u64), step, self.base)
        routes = tuple(route.stepped(count.residue, stride, self.dtype.bytes) for route in self.routes)
        return self._with(base=base, extent=None, routes=routes)

    @property
    def register_type(self) -> DType:
        """What a load gives and a store takes. Narrow integers and FP8 bits travel in 32-bit registers."""
        if self.dtype.bits >= 32 or (self.dtype.is_float and self.dtype.bits == 16):
            return self.dtype
        return s32 if self.dtype.kind == "signed" else u32

    def load(self, where: Value | None = None, otherwise: Operand = 0, hint: str = "") -> Value:
        """Read the element. Threads outside `where` read nothing and get `otherwise`.

        `hint` holds further qualifiers, such as "nc" or "volatile". Integers of 8 and 16 bits, and the bits
        of FP8, arrive in 32-bit registers.
        """
        return self.load_vector(1, where, otherwise, hint)[0]

    def load_vector(
        self, count: int, where: Value | None = None, otherwise: Operand = 0, hint: str = ""
    ) -> list[Value]:
        """Read 1, 2 or 4 neighbouring elements, of at most 16 bytes in all, in one instruction."""
        code, dtype = self.base.code, self.register_type
        values = [code.fresh(dtype) for _ in range(count)]
        if where is not None:
            for value in values:
                code.move(value, otherwise)
        code.asm(self._opcode("ld", count, hint), values if count > 1 else values[0], self, where=where)
        return values

    def store(self, values: Operand | Sequence[Operand], where: Value | None = None, hint: str = "") -> None:
        """Write one element, or a list of 2 or 4 neighbours, in the threads where `where` holds or in all."""
        code = self.base.code
        operands = values if isinstance(values, Sequence) else [values]
        registers = [code.value(operand, self.register_type) for operand in operands]
        source = registers if len(registers) > 1 else registers[0]
        code.asm(self._opcode("st", len(registers), hint), self, source, where=where)

    def atomic(
        self,
        operation: atomics.Operation,
        value: Operand,
        where: Value | None = None,
        order: atomics.Order = "relaxed",
    ) -> Value:
        """Combine `value` into the element atomically, and give its old value (0 in threads outside `where`).

        | `operation` | element types |
        |---|---|
        | "add" | 32- and 64-bit integers, f16, f16x2, f32, f64; from sm_90, bf16 and bf16x2 |
        | "min", "max" | 32- and 64-bit integers; f32, but for NaN |
        | "and", "or", "xor" | 32- and 64-bit integers |
        | "exchange" | 32- and 64-bit integers, f32, f64 |

        `order` is "relaxed", "acquire", "release" or "acq_rel", among the GPU's threads in global memory and
        the CTA's in shared. Threads arrive in any order, so a sum of floats differs from run to run.
        """
        return atomics.update(self, operation, value, where, order)

    def atomic_cas(
        self,
        expected: Operand,
        desired: Operand,
        where: Value | None = None,
        order: atomics.Order = "relaxed",
    ) -> Value:
        """Compare and swap: store `desired` if the element has the bits of `expected`.

        It gives the old value. The element is a 32- or 64-bit integer, f32 or f64. `where` and `order` are as
        for `atomic`.
        """
        return atomics.compare_and_swap(self, expected, desired, where, order)

    def _opcode(self, mnemonic: str, count: int, hint: str) -> str:
        if count not in (1, 2, 4) or count * self.dtype.bytes > 16:
            raise mistake(
                f"one access moves 1, 2 or 4 elements and at most 16 bytes, not {count} of {self.dtype}."
            )
        is_bits = self.dtype.is_float and self.dtype.lane_bits < 32
        orders = hint.startswith(("volatile", "relaxed", "acquire", "release"))
        qualifiers = (hint, self.space) if orders else (self.space, hint)
        parts = (
            mnemonic,
            *qualifiers,
            f"v{count}" * (count > 1),
            f"b{self.dtype.bits}" if is_bits else self.dtype.name,
        )
        return ".".join(part for part in parts if part)

    def check_access(self, nbytes: int, opcode: str) -> None:
        """Refuse an access that is wrong for certain."""
        space = re.match(r"(?:ld|st|atom|red)\..*?\b(global|shared)\b", opcode)
        if space and space[1] != self.space:
            raise mistake(f"`{opcode}` was given `{self.name}`, which is in {self.space} memory.")
        if not self.writable and opcode.startswith(("st.", "atom.", "red.")):
            raise mistake(
                f"`{self.name}` is an input or a constant; to write it, use `b.output` or `b.inout`."
            )
        if self.extent is not None and not 0 <= self.offset <= self.extent - nbytes:
            raise mistake(
                f"bytes {self.offset} to {self.offset + nbytes} are outside `{self.name}`, "
                f"which has {self.extent}."
            )

    def check_alignment(self, nbytes: int) -> None:
        """Refuse an access that is misaligned for certain, and record what any other asks of the caller."""
        residue = self.residue
        if residue.remainder % min(nbytes, residue.modulus):
            raise misaligned(self.name, nbytes, residue.alignment)
        if residue.modulus < nbytes:
            for route in self.routes:
                route.require(self.offset, nbytes, self.base.code.sizes)
