"""The matrix instructions as a table: shape and types give the opcode, registers and fragment layout.

>>> atom = find_atom("m16n8k16", "bf16")
>>> atom.opcode, atom.a_registers, atom.a_place(lane=5, register=1)
('mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32', 4, (9, 2))
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Literal, NamedTuple, TypeVar

from ptxgen.dtypes import DType, f16, f16x2, f32, s32
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Value, Var, isa
from ptxgen.ptx.origin import mistake
from ptxgen.targets import Target, parse_target

Lane = TypeVar("Lane", int, Value)

WARPGROUP = 128
"""The threads that issue one `wgmma`."""


class _Row(NamedTuple):
    operands: tuple[str, ...]
    """`a` and `b` may each be any of these."""
    bits: int
    sums: tuple[DType, ...]
    warp_shapes: tuple[tuple[int, int, int], ...]
    warpgroup_widths: Sequence[int]
    kind: str = ""
    """What `tcgen05` calls these types, if it has them."""


_ANY_WIDTH = range(8, 257, 8)
_INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))
_TABLE = (
    _Row(("f16",), 16, (f32, f16), ((16, 8, 8), (16, 8, 16)), _ANY_WIDTH, "f16"),
    _Row(("bf16",), 16, (f32,), ((16, 8, 8), (16, 8, 16)), _ANY_WIDTH, "f16"),
    _Row(("tf32",), 32, (f32,), ((16, 8, 4), (16, 8, 8)), _ANY_WIDTH, "tf32"),
    _Row(("e4m3", "e5m2"), 8, (f32, f16), ((16, 8, 16), (16, 8, 32)), _ANY_WIDTH, "f8f6f4"),
    _Row(("s8", "u8"), 8, (s32,), ((8, 8, 16), (16, 8, 16), (16, 8, 32)), _INTEGER_WIDTHS, "i8"),
    _Row(("s4", "u4"), 4, (s32,), ((8, 8, 32), (16, 8, 32), (16, 8, 64)), ()),
)
_NARROW = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
_SCALED_TABLE = (
    # Each row has the types of `a` and `b`, the bits that hold one, the kind, and the scales' type and block.
    (_NARROW, 8, "mxf8f6f4", "ue8m0", 32),
    (("e2m1",), 4, "mxf4", "ue8m0", 32),
    (("e2m1",), 4, "mxf4nvf4", "ue4m3", 16),
)


@dataclass(frozen=True)
class Atom:
    """sums[m, n] += a[m, k] · b[k, n], by one warp (`mma.sync`) or, where m is 64, by four (`wgmma`).

    Where m is 128, or 256 for a pair of CTAs, one thread issues it (`tcgen05.mma`), and it has no fragments.
    `sums` are the accumulators. The `*_place` methods give the fragment layout: the coordinates that a lane's
    register holds. They take a lane as a number or as a register. For `wgmma`, `lane` counts from 0 to 127.
    """

    m: int
    """The rows of `a` and of the accumulators."""
    n: int
    """The columns of `b` and of the accumulators."""
    k: int
    """The length of each dot product."""
    a: str
    b: str
    sums: DType
    """The type of the accumulators."""
    bits: int
    """The width of one element of `a` or `b`."""

    @property
    def shape(self) -> str:
        """As PTX spells it, such as "m16n8k16"."""
        return f"m{self.m}n{self.n}k{self.k}"

    @property
    def threads(self) -> int:
        return 1 if self.m > 64 else WARPGROUP if self.m == 64 else 32

    @property
    def opcode(self) -> str:
        """The whole instruction, with its types."""
        if self.threads == 1:
            kind = next(row.kind for row in _TABLE if self.a in row.operands)
            return f"tcgen05.mma.cta_group::{self.m // 128}.kind::{kind}"
        if self.threads == WARPGROUP:
            return f"wgmma.mma_async.sync.aligned.{self.shape}.{self.sums}.{self.a}.{self.b}"
        return f"mma.sync.aligned.{self.shape}.row.col.{self.sums}.{self.a}.{self.b}.{self.sums}"

    def exists_on(self, target: str | Target) -> bool:
        return isa.needs(self.opcode).unmet_by(parse_target(target)) is None

    @property
    def a_registers(self) -> int:
        """How many 32-bit registers a thread's fragment of `a` has."""
        return 0 if self.threads == 1 else self.m * self.k * self.bits // (32 * self.threads)

    @property
    def b_registers(self) -> int:
        """The same for `b`. It is 0 for `wgmma`, which reads `b` from shared memory."""
        return 0 if self.threads != 32 else self.n * self.k * self.bits // (32 * 32)

    @property
    def sum_registers(self) -> int:
        """How many registers a thread's accumulators take."""
        return 0 if self.threads == 1 else self.m * self.n * self.sums.bits // (32 * self.threads)

    @property
    def sum_register_type(self) -> DType:
        return f16x2 if self.sums == f16 else self.sums

    def a_place(self, lane: Lane, register: int) -> tuple[Lane, Lane]:
        """The row and the k of a register's lowest element. Its other elements follow along k."""
        each, halves = 32 // self.bits, min(self.m // 8, 2)
        return self._row(lane) + 8 * (register % halves), lane % 4 * each + 4 * each * (register // halves)

    def b_place(self, lane: Lane, register: int) -> tuple[Lane, Lane]:
        """The k and the column of a register's lowest element. Its other elements follow along k."""
        each = 32 // self.bits
        return lane % 4 * each + 4 * each * register, lane // 4

    def sum_place(self, lane: Lane, element: int) -> tuple[Lane, Lane]:
        """The row and the column of a thread's accumulator. In f16, a register holds two elements."""
        return self._row(lane) + 8 * (element // 2 % 2), lane % 4 * 2 + (element % 2 + 8 * (element // 4))

    def _row(self, lane: Lane) -> Lane:
        return lane // 32 * 16 + lane % 32 // 4 if self.threads == WARPGROUP else lane // 4

    def zeros(self, b: Builder) -> list[Var]:
        """A fragment of accumulators, set to zero."""
        return [b.var(self.sum_register_type, 0) for _ in range(self.sum_registers)]

    def multiply(
        self, a: Sequence[Value], b: Sequence[Value], addend: Sequence[Value] | Literal[0] = 0
    ) -> list[Value]:
        """a · b + addend, in fresh registers."""
        code, kind = a[0].code, self.sum_register_type
        before = [code.value(0, kind)] * self.sum_registers if isinstance(addend, int) else addend
        return code.asm(self.opcode, *self._checked(a, b, before), returns=[kind] * self.sum_registers)

    def accumulate(self, sums: Sequence[Var], a: Sequence[Value], b: Sequence[Value]) -> None:
        """Add a · b to the accumulators `sums`, in place."""
        a[0].code.asm(self.opcode, list(sums), *self._checked(a, b, sums))

    def _checked(self, *fragments: Sequence[Value]) -> list[list[Value]]:
        if self.threads != 32:
            module = self.opcode.partition(".")[0]
            raise mistake(f"{self.shape} is asynchronous; issue it with `ptxgen.blocks.{module}.multiply`.")
        given = tuple(len(fragment) for fragment in fragments)
        wanted = (self.a_registers, self.b_registers, self.sum_registers)
        if given != wanted:
            raise mistake(f"`{self.opcode}` takes {wanted} registers of a, b and acc, not {given}.")
        return [list(fragment) for fragment in fragments]


class ScaleWord(NamedTuple):
    """Scales for a `ScaledAtom`. Lane l of quad q holds those of row `8 * l + q`, the first in byte 0."""

    register: Value
    row: int = 0
    """The operand's first row among the register's 32: 0 or 16 for `a`, and a multiple of 8 for `b`."""
    byte: int = 0
    """The byte of the register that holds the first scale which this MMA takes."""


@dataclass(frozen=True)
class ScaledAtom(Atom):
    """A block-scaled `mma.sync`. Where `bits` is 8, FP6 lies in bits 0 to 5 of a byte, and FP4 in 2 to 5."""

    kind: str
    scales: str
    block: int
    """The elements along k that share a scale."""

    @property
    def opcode(self) -> str:
        scaling = f"kind::{self.kind}.block_scale.scale_vec::{self.k // self.block}X"
        return f"mma.sync.aligned.{self.shape}.row.col.{scaling}.f32.{self.a}.{self.b}.f32.{self.scales}"

    def accumulate_scaled(
        self, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value], *scales: ScaleWord
    ) -> None:
        """Add (a · its scales) · (b · its scales) to the accumulators, in place."""
        selected = (
            operand
            for word, rows in zip(scales, (self.m, self.n), strict=True)
            for operand in (word.register, [word.byte, word.row // rows])
        )
        a[0].code.asm(self.opcode, list(sums), *super()._checked(a, b, sums), *selected)

    def _checked(self, *fragments: Sequence[Value]) -> list[list[Value]]:
        raise mistake(f"`{self.opcode}` needs scales; issue it with `accumulate_scaled`.")


def _shapes(row: _Row) -> list[tuple[int, int, int]]:
    k, pair_step = 256 // row.bits, 32 if s32 in row.sums else 16
    widths = {64: row.warpgroup_widths}
    if row.kind:
        widths |= {128: row.warpgroup_widths, 256: range(pair_step, 257, pair_step)}
    return [*row.warp_shapes, *((m, n, k) for m, each in widths.items() for n in each)]


@cache
def scaled_atoms() -> tuple[ScaledAtom, ...]:
    return tuple(
        ScaledAtom(16, 8, 256 // bits, a, b, f32, bits, kind, scales, block)
        for operands, bits, kind, scales, block in _SCALED_TABLE
        for a, b in product(operands, operands)
    )


@cache
def atoms(target: str | Target | None = None) -> tuple[Atom, ...]:
    """Every atom, or those that a target has."""
    if target is not None:
        return tuple(atom for atom in atoms() if atom.exists_on(target))
    return (*(atom for row in _TABLE for atom in _atoms_of(row)), *scaled_atoms())


@cache
def _atoms_of(row: _Row) -> list[Atom]:
    types = list(product(row.operands, row.operands, row.sums))
    return [Atom(*shape, a, b, sums, row.bits) for shape in _shapes(row) for a, b, sums in types]


@cache
def find_atom(shape: str, a: str | DType, b: str | DType | None = None, sums: DType | None = None) -> Atom:
    """The instruction of a shape such as "m16n8k16", for types such as `f16`, "tf32" or "s4".

    `b` is by default like `a`, and `sums`, the accumulators' type, f32 or s32.
    """
    typed = _of_types(a, b, sums)
    for atom in typed:
        if atom.shape == shape:
            return atom
    shapes = [atom.shape for atom in typed if atom.threads == 32]
    shapes += [f"m{atom.m}nNk{atom.k} for N up to 256" for atom in typed if atom.n == 256]
    raise UsageError(f"no matrix instruction on {a} has the shape {shape}; there are {', '.join(shapes)}.")


@cache
def largest_warp_atom(
    target: str | Target, a: str | DType, b: str | DType | None = None, sums: DType | None = None
) -> Atom:
    """The largest `mma.sync` for these types on `target`; if it has none, one that emitting will refuse."""
    typed = [atom for atom in _of_types(a, b, sums) if atom.threads == 32]
    return ([atom for atom in typed if atom.exists_on(target)] or typed)[-1]


def _of_types(a: str | DType, b: str | DType | None, sums: DType | None) -> list[Atom]:
    names, wanted = (str(a), str(b or a)), (sums,) if sums else (f32, s32)
    plain = (atom for row in _TABLE if names[0] in row.operands for atom in _atoms_of(row))
    typed = [atom for atom in plain if (atom.a, atom.b) == names and atom.sums in wanted]
    if not typed:
        offered = "; ".join(f"{'/'.join(r.operands)} into {'/'.join(map(str, r.sums))}" for r in _TABLE)
        raise UsageError(
            f"no matrix instruction multiplies {names[0]} by {names[1]} into {wanted[0]}: {offered}."
        )
    return typed
