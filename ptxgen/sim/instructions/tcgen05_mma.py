"""`tcgen05.mma`, which one thread issues for its CTA or for a pair. The accumulators are in tensor memory.

It is computed at once, but touching its operands before the wait for its `tcgen05.commit` is a fault.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu import BITS, matrix
from ptxgen.sim.decoder import StepDecoder, spread
from ptxgen.sim.findings import Finding, Kind
from ptxgen.sim.instructions.descriptors import K_BYTES
from ptxgen.sim.instructions.tcgen05 import ctas_of, read_chunks, take_group
from ptxgen.sim.machine import Machine
from ptxgen.sim.syntax import Address, Vector
from ptxgen.sim.tensor_memory import LANE_SHIFT, LANES, Queue, TensorMemory
from ptxgen.sim.threads import WARP, Threads


class _MmaKind(NamedTuple):
    inputs: Mapping[int, str]
    """The types of A and B, by their numbers in the instruction descriptor."""
    accumulators: tuple[str, ...]
    reserved: int
    """The bits of the instruction descriptor that must be 0."""
    k: int


_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_KINDS = {
    "kind::f16": _MmaKind({0: "f16", 1: "bf16"}, ("f16", "f32"), 0x2080004C, 16),
    "kind::tf32": _MmaKind({2: "tf32"}, ("f32",), 0x2080004C, 8),
    "kind::f8f6f4": _MmaKind(_NARROW, ("f16", "f32"), 0x2080004C, 32),
    "kind::i8": _MmaKind({0: "u8", 1: "s8"}, ("s32",), 0x20806044, 32),
    "kind::mxf8f6f4": _MmaKind(_NARROW, ("f32",), 0x8700004F, 32),
    "kind::mxf4": _MmaKind({1: "e2m1"}, ("f32",), 0x8701804F, 64),
    "kind::mxf4nvf4": _MmaKind({1: "e2m1"}, ("f32",), 0x8701804F, 64),
}
_ACCUMULATORS = {0: "f16", 1: "f32", 2: "s32"}


class _Factor(NamedTuple):
    """What the instruction descriptor says of the matrix A, or of B."""

    type: str
    transposed: bool
    scale_byte: int
    """The byte of each cell at which its scales start."""


@dataclass(frozen=True)
class _Described:
    """What an instruction descriptor says."""

    m: int
    n: int
    k: int
    a: _Factor
    b: _Factor
    acc_type: str
    scale_type: str
    sign: int
    saturates: bool


@functools.lru_cache(maxsize=256)
def _describe(word: int, name: str, group: int, scales: int) -> _Described:
    """`scales` is how many each row has, if the MMA is block-scaled."""
    kind = _KINDS[name]

    def require(holds: object, rule: str, finding: Kind = "invalid") -> None:
        if not holds:
            raise Finding(finding, f"with .{name} and the instruction descriptor {word:#010x}, {rule}.")

    require(not word & kind.reserved, f"the bits {word & kind.reserved:#x} must be 0")
    require(word >> 7 & 7 in kind.inputs and word >> 10 & 7 in kind.inputs, "A or B has no type")
    a = _Factor(kind.inputs[word >> 7 & 7], bool(word >> 15 & 1), word >> 29 & 3)
    b = _Factor(kind.inputs[word >> 10 & 7], bool(word >> 16 & 1), word >> 4 & 3)
    acc_type = "f32" if scales else _ACCUMULATORS.get(word >> 4 & 3, "")
    require(
        acc_type in kind.accumulators and (acc_type, a.type) != ("f16", "bf16"), "D cannot have that type"
    )
    require(name != "kind::f16" or a.type == b.type, "A and B must have one type")

    m, n, heights = (word >> 24 & 31) * 16, (word >> 17 & 63) * 8, (64 * group, 128 * group)
    require(m in heights and (m >= 128 or not scales), f"M cannot be {m} for .cta_group::{group}")
    is_coarse = (b.transposed and BITS[b.type] == 8) or (acc_type == "s32" and (n > 32 or group == 2))
    step = 8 * group * (1 + is_coarse)
    require(n in range(step, 257, step), f"N must be a multiple of {step} up to 256, not {n}")

    scale_type = "ue8m0" if word >> 23 & 1 else "ue4m3"
    if scales:
        require(scale_type in matrix.SCALINGS[name][scales], f"the scales cannot be {scale_type}")
        require(a.scale_byte % scales == 0 == b.scale_byte % scales, f"scale IDs are multiples of {scales}")
    for each in (a, b):
        require(BITS[each.type] != 6, "the simulator has no 6-bit operands", "unsupported")
        require(not each.transposed or BITS[each.type] > 4, f"{each.type} cannot be transposed")
        require(not each.transposed or each.type != "tf32", "the simulator transposes no tf32", "unsupported")
    sign = -1 if (word >> 13 ^ word >> 14) & 1 else 1
    return _Described(m, n, kind.k, a, b, acc_type, scale_type, sign, bool(word & 8))


class _Mma:
    """One thread's instruction, as it runs."""

    def __init__(self, m: Machine, thread: int, group: int, form: _Described, accumulator: int) -> None:
        self.m, self.form, self.accumulator, self.memory = m, form, accumulator, m.unit(TensorMemory)
        self.ctas, self.rows = ctas_of(m, thread, group), form.m // group
        self.issue = self.memory.issue(thread, Queue.TENSOR_CORES, (accumulator, form.m, form.n, form.k))

    def _refuse(self, kind: Kind, problem: str) -> Finding:
        return self.m.finding(kind, problem, self.issue.thread)

    def _cells(self, cta: int, address: int, columns: int) -> Array:
        """The cells of a CTA's rows of D or of A, as [rows, columns], by the ISA's data path layouts."""
        row, column = np.ogrid[: self.rows, :columns]
        lanes, allowed = row, [0]
        if self.rows < LANES and len(self.ctas) == 2:  # The right half of the columns takes the upper lanes.
            lanes, column = row + column // (columns // 2) * self.rows, column % (columns // 2)
        elif self.rows < LANES:  # Each warp's quarter holds 16 rows, in its lower or its upper lanes.
            lanes, allowed = row // 16 * WARP + row % 16, [16 * (self.accumulator >> LANE_SHIFT == 16)]
        if address >> LANE_SHIFT not in allowed:
            problem = f"with M = {self.form.m}, this matrix must start at lane {allowed[0]} of tensor memory."
            raise self._refuse("misaligned", problem)
        return self.memory.cells(self.issue.thread, cta, address, lanes, column)

    def from_shared(self, cta: int, descriptor: int, factor: _Factor, rows: int) -> Array:
        """[rows, k]. Where k is 32, sixteen 4-bit values are followed by padding that fills their chunk."""
        k, bits = self.form.k, BITS[factor.type]
        shape = (k, rows * bits // 128) if factor.transposed else (rows, K_BYTES // 16)
        data = read_chunks(self.m, self.issue, cta, descriptor, shape, factor.transposed, k * bits // 16)
        values = matrix.decode(data, factor.type)
        return values.T if factor.transposed else values

    def from_tensor_memory(self, cta: int, address: int) -> Array:
        form = self.form
        if form.a.transposed:
            raise self._refuse("invalid", "A cannot be transposed in tensor memory.")
        if form.k * BITS[form.a.type] != 8 * K_BYTES or (self.rows < LANES and len(self.ctas) == 2):
            raise self._refuse("unsupported", "the simulator takes this A only from shared memory.")
        words = self.memory.read(self.issue, cta, self._cells(cta, address, K_BYTES // 4))
        return matrix.decode(words, form.a.type)

    def scaled(self, values: Array, address: int, factor: _Factor, count: int) -> Array:
        """Row r has its scales in lane r % 32 and column r // 32, and again in each further 32 lanes."""
        (cta,), (copy, row) = self.ctas, np.ogrid[: LANES // WARP, : len(values)]
        cells = self.memory.cells(self.issue.thread, cta, address, copy * WARP + row % WARP, row // WARP)
        words = self.memory.read(self.issue, cta, cells)
        copies = words[..., None].view(np.uint8)[..., factor.scale_byte :][..., :count]
        if (copies != copies[0]).any():
            raise self._refuse("invalid", "each 32 lanes of tensor memory must hold the same scales.")
        return matrix.scaled(values, copies[0], self.form.scale_type)

    def accumulate(self, cta: int, a: Array, b: Array, d_scale: float | None) -> None:
        """D = A · Bᵀ + `d_scale` · D. A cell holds one accumulator, in its low bits."""
        form, cells = self.form, self._cells(cta, self.accumulator, self.form.n)
        before = None
        if d_scale is not None:
            words = self.memory.read(self.issue, cta, cells).astype(f"u{BITS[form.acc_type] // 8}")
            before = matrix.decode(words, form.acc_type) * d_scale
        acc = matrix.multiply_accumulate(form.sign * a, b.T, before, form.acc_type, satfinite=form.saturates)
        self.memory.write(self.issue, cta, cells, acc)


def _scales(d: StepDecoder, name: str) -> int:
    """How many scales a row of one MMA has, which is 0 unless the kind is block-scaled."""
    if name not in matrix.SCALINGS:
        return 0
    d.need_all("block_scale")
    counts = matrix.SCALINGS[name]
    spellings = {text: n for n in counts for text in (f"scale_vec::{n}X", f"block{_KINDS[name].k // n}")}
    return spellings[d.need(spellings) if len(counts) > 1 else d.take(spellings) or min(spellings)]


def _multiply(d: StepDecoder) -> None:
    if unknown := d.take(("sp", "ws", "ashift")):
        d.unsupported(f"it has no .{unknown}")
    group, name = take_group(d), d.need(_KINDS)
    scales = _scales(d, name)
    d.ignore([f"collector::a::{use}" for use in ("fill", "use", "lastuse", "discard")])
    target, a, b, instruction, *rest = d.operands(7) if scales else d.operands(5, 7)
    if scales and group == 2:
        d.unsupported("it has no block scaling for a pair of CTAs")
    tables = [d.address(rest.pop(0), "shared") for _ in range(2 * bool(scales))]
    masks = (
        [d.numbers(each) for each in d.vector(rest.pop(0), 4 * group)] if isinstance(rest[0], Vector) else []
    )
    if len(rest) not in ((1, 2) if name in ("kind::f16", "kind::tf32") else (1,)):
        d.malformed(f"{d.opcode} ends with a predicate, and for f16 and tf32 perhaps a scale of D.")
    adds, d_scale = d.source(rest[0], "pred"), 2.0 ** -sum(map(d.integer, rest[1:]))
    a_in_shared = not isinstance(a, Address)
    operands = [
        d.address(target, "shared"),
        d.source(a, "b64") if a_in_shared else d.address(a, "shared"),
        d.source(b, "b64"),
        d.source(instruction, "b32"),
        adds,
        *tables,
    ]

    def run(m: Machine, t: Threads) -> None:
        for mask in masks:
            m.require(mask(m, t) == 0, t.ids, "unsupported", "the simulator disables no output lanes.")
        columns = (spread(read(m, t), t).tolist() for read in operands)
        for thread, to, left, right, word, adding, *at in zip(t.ids.tolist(), *columns, strict=True):
            try:
                form = _describe(word, name, group, scales)
            except Finding as finding:
                raise m.finding(finding.kind, finding.problem, thread) from None
            mma = _Mma(m, thread, group, form, to)
            # Each CTA of a pair holds half of B's rows, and half of A's and D's.
            whole_b = np.concatenate(
                [mma.from_shared(cta, right, form.b, form.n // group) for cta in mma.ctas]
            )
            for cta in mma.ctas:
                if a_in_shared:
                    own_a = mma.from_shared(cta, left, form.a, mma.rows)
                else:
                    own_a = mma.from_tensor_memory(cta, left)
                if scales:
                    own_a = mma.scaled(own_a, at[0], form.a, scales)
                    whole_b = mma.scaled(whole_b, at[1], form.b, scales)
                mma.accumulate(cta, own_a, whole_b, d_scale if adding else None)

    d.emit(run)


DECODERS = {"tcgen05.mma": _multiply}
