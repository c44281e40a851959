"""`wmma`: loading, multiplying and storing a warp's matrix fragments.

The ISA does not say which lane holds which element. Here a fragment is made of the tiles that `mma.sync`
uses: 8 rows each, with 4 lanes to a row, ordered by rows first and then by columns.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu import BITS, matrix
from ptxgen.sim.context import Access
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.instructions import convergence
from ptxgen.sim.instructions.loads import gather, take_space
from ptxgen.sim.machine import Machine
from ptxgen.sim.steps import Reader, Writer
from ptxgen.sim.syntax import Operand
from ptxgen.sim.threads import WARP, Threads

_K16 = {"m16n16k16": (16, 16, 16), "m8n32k16": (8, 32, 16), "m32n8k16": (32, 8, 16)}
_SHAPES = {**_K16, "m16n16k8": (16, 16, 8), "m8n8k4": (8, 8, 4), "m8n8k32": (8, 8, 32)}
_INPUTS = {
    # Each type of A and B, with the shapes and the accumulator types that it allows.
    "f16": (_K16, ("f16", "f32")),
    "bf16": (_K16, ("f32",)),
    **dict.fromkeys(("s8", "u8"), (_K16, ("s32",))),
    "tf32": ({"m16n16k8"}, ("f32",)),
    "f64": ({"m8n8k4"}, ("f64",)),
    **dict.fromkeys(("s4", "u4"), ({"m8n8k32"}, ("s32",))),
}
_ACCUMULATORS = ("f16", "f32", "s32", "f64")


@dataclass(frozen=True)
class _Fragment:
    """A is m x k, B is held as its transpose n x k, and an accumulator is m x n.

    A *unit* is an element, or a byte of two 4-bit elements.
    """

    role: str
    shape: str
    type: str

    @property
    def unit_bytes(self) -> int:
        return max(BITS[self.type] // 8, 1)

    @property
    def register(self) -> str:
        return "b64" if self.type == "f64" else "b32"

    @property
    def extent(self) -> tuple[int, int]:
        """The matrix's number of rows, and of units in a row."""
        m, n, k = _SHAPES[self.shape]
        rows, columns = {"a": (m, k), "b": (n, k), "c": (m, n)}[self.role]
        return rows, columns * BITS[self.type] // (8 * self.unit_bytes)

    @functools.cached_property
    def positions(self) -> tuple[Array, Array]:
        """The row and the column of each unit of each lane, both shaped [32, units]."""
        rows, columns = self.extent
        run = 2 if self.role == "c" else max(4 // self.unit_bytes, 1)
        held = rows * columns // WARP
        # An f16 operand always takes 8 registers, so a smaller one is repeated.
        lane, unit = np.ogrid[:WARP, : 16 if self.type == "f16" and self.role != "c" else held]
        tile_column, tile_row = np.divmod(unit % held // run, rows // 8)
        return tile_row * 8 + lane // 4, (tile_column * 4 + lane % 4) * run + unit % run

    @property
    def registers(self) -> int:
        return int(self.positions[0].shape[1]) * self.unit_bytes * 8 // BITS[self.register]

    def reader(self, d: StepDecoder, operand: Operand) -> Reader:
        """Gives the raw units, shaped [warps, 32, units]."""
        sources = [d.source(each, self.register) for each in d.vector(operand, self.registers)]
        read = gather(sources, self.register)
        return lambda m, t: read(m, t).view(f"u{self.unit_bytes}").reshape(len(t.warps), WARP, -1)

    def writer(self, d: StepDecoder, operand: Operand) -> Writer:
        results = [d.result(each, self.register) for each in d.vector(operand, self.registers)]

        def write(m: Machine, t: Threads, units: Array) -> None:
            words = np.ascontiguousarray(units).reshape(t.count, -1).view(f"u{BITS[self.register] // 8}")
            for column, result in enumerate(results):
                result(m, t, words[:, column])

        return write

    def values(self, units: Array) -> Array:
        """The matrix of each warp."""
        bits = np.empty((len(units), *self.extent), units.dtype)
        rows, columns = self.positions
        bits[:, rows, columns] = units
        return matrix.decode(bits, self.type)


def _shape(d: StepDecoder) -> str:
    d.need_all("sync")
    d.flag("aligned")
    return d.need(_SHAPES)


def _addresses(
    d: StepDecoder, role: str, location: Operand, stride: list[Operand]
) -> tuple[_Fragment, str, Reader]:
    """For a load or a store: its fragment, its space, and addresses shaped [threads, units]."""
    shape, space = _shape(d), take_space(d)
    kinds = _ACCUMULATORS if role == "c" else [kind for kind, row in _INPUTS.items() if shape in row[0]]
    fragment = _Fragment(role, shape, d.need(kinds))
    along_rows = (d.need(("row", "col")) == "row") != (role == "b")
    if BITS[fragment.type] == 4 and not along_rows:
        d.malformed("4-bit matrices are .row for A and .col for B.")
    major, minor = fragment.positions if along_rows else fragment.positions[::-1]
    start, given = d.address(location, space), d.numbers(stride[0], "s32") if stride else None
    dense = fragment.extent[along_rows] * fragment.unit_bytes
    alignment = min(16, fragment.registers * BITS[fragment.register] // 8)

    def addresses(m: Machine, t: Threads) -> Array:
        starts = start(m, t)
        pitches = given(m, t) * BITS[fragment.type] // 8 if given else np.full(t.count, dense)
        same = (starts == starts[::WARP].repeat(WARP)) & (pitches == pitches[::WARP].repeat(WARP))
        m.require(same, t.ids, "invalid", "all lanes must give the same address and stride.")
        problem = f"the address and the stride must be multiples of {alignment} bytes."
        m.require((starts | pitches) % alignment == 0, t.ids, "misaligned", problem)
        by_warp = (
            starts[::WARP, None, None] + pitches[::WARP, None, None] * major + minor * fragment.unit_bytes
        )
        return np.asarray(by_warp.reshape(t.count, -1))

    return fragment, space, addresses


def _load(d: StepDecoder) -> None:
    role, (target, location, *stride) = d.need(("a", "b", "c")), d.operands(2, 3)
    fragment, space, addresses = _addresses(d, role, location, stride)
    access, write = Access(space, reads=True), fragment.writer(d, target)

    def run(m: Machine, t: Threads) -> None:
        units = [m.memory.load(access, t.ids, each, fragment.unit_bytes) for each in addresses(m, t).T]
        write(m, t, np.stack(units, axis=1))

    d.emit(run, gate=convergence.all_lanes)


def _store(d: StepDecoder) -> None:
    location, src, *stride = d.operands(2, 3)
    fragment, space, addresses = _addresses(d, "c", location, stride)
    access, read = Access(space, writes=True), fragment.reader(d, src)

    def run(m: Machine, t: Threads) -> None:
        for each, units in zip(addresses(m, t).T, read(m, t).reshape(t.count, -1).T, strict=True):
            m.memory.store(access, t.ids, each, np.ascontiguousarray(units))

    d.emit(run, gate=convergence.all_lanes)


def _multiply(d: StepDecoder) -> None:
    shape = _shape(d)
    d.ignore(("row", "col"))  # A fragment holds the same elements whichever layout it was loaded from.
    types = list(iter(lambda: d.take(BITS), None))
    if len(types) == 2:  # With f16 operands, the opcode names only the types of D and C.
        types[1:1] = ["f16", "f16"]
    d_type, a_type, b_type, c_type = map(str, types) if len(types) == 4 else d.unsupported("it needs 4 types")
    shapes, accumulators = _INPUTS.get(a_type, ((), ()))
    if shape not in shapes or b_type != a_type or not {d_type, c_type} <= set(accumulators):
        d.unsupported("there is no such shape with these types")
    saturates = d_type == "s32" and d.flag("satfinite")
    d.ignore(("rn",) * (d_type == "f64"))
    target, *operands = d.operands(4)
    inputs = [
        _Fragment(role, shape, kind) for role, kind in zip("abc", (a_type, b_type, c_type), strict=True)
    ]
    readers = [fragment.reader(d, operand) for fragment, operand in zip(inputs, operands, strict=True)]
    result = _Fragment("c", shape, d_type)
    write, (rows, columns) = result.writer(d, target), result.positions

    def run(m: Machine, t: Threads) -> None:
        a, b, c = (fragment.values(read(m, t)) for fragment, read in zip(inputs, readers, strict=True))
        acc = matrix.multiply_accumulate(a, b.swapaxes(1, 2), c, d_type, satfinite=saturates)
        write(m, t, acc[:, rows, columns])

    d.emit(run, gate=convergence.all_lanes)


DECODERS = {"wmma.load": _load, "wmma.store.d": _store, "wmma.mma": _multiply}
