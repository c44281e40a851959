"""Data that lives in the PTX text itself: constant tables, and the format strings of the debug print."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ptxgen.dtypes import ELEMENT_TYPES, Array, DType, f32, f64, s32, u8, u32, u64
from ptxgen.expr import Expr
from ptxgen.ptx.alignment import Allocation, Route
from ptxgen.ptx.arguments import Arguments
from ptxgen.ptx.functions import unpack
from ptxgen.ptx.operands import comment_text, identifier
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.pointers import Pointer
from ptxgen.ptx.residue import Residue
from ptxgen.ptx.values import Value
from ptxgen.targets import Target

TABLE_ALIGNMENT = 16
MAX_TABLE_BYTES = 1 << 20
_MAX_PRINTED = 32
"""CUDA's `printf` takes no more values than this."""
_CONVERSIONS = {"u32": "%u", "s32": "%d", "u64": "%llu", "s64": "%lld"}
_DIGITS = {16: 5, 32: 9, 64: 17}
"""Enough to tell any two floats of that width apart."""


class ConstantTable(NamedTuple):
    remark: str
    values: Array


class Statics(Arguments):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.tables: dict[str, ConstantTable] = {}
        self.prints = False

    def constant(self, name: str, dtype: DType, values: ArrayLike) -> Pointer:
        """A read-only table of numbers, such as a codebook, that is part of the text and not an argument.

        `values` is an array or nested lists, of at most 1 MiB. The table lies in global memory, so lanes may
        read different elements at once, which `.const` memory would serialise. Declaring the same table again
        gives the same memory.
        """
        symbol, array = f"const_{identifier(name)}", _elements(name, dtype, values)
        table = ConstantTable(f"{dtype}{list(array.shape)}", array)
        earlier = self.tables.get(symbol, table)
        if earlier.remark != table.remark or earlier.values.tobytes() != array.tobytes():
            raise mistake(f"the table name `{name}` is taken.")
        base = self._table(symbol, table)
        routes = (Route(Allocation(name, TABLE_ALIGNMENT)),)
        pointer = Pointer(name, "global", dtype, base, writable=False, extent=array.nbytes, routes=routes)
        return pointer.cast(dtype, array.shape)

    def print(self, *items: object, where: Value | None = None) -> None:
        """Print a line from each thread where `where` holds, as in `b.print("row", row, "sum", total)`.

        Registers and sizes show their run-time values, lists their elements, and anything else its `str`. The
        simulator prints at once, and a GPU when the host next waits for it. It is slow: use it to debug.
        """
        values: list[Value] = []
        with self.when(where, "print"):
            template = " ".join(self._conversion(item, values) for item in items) + "\n"
            if len(values) > _MAX_PRINTED:
                raise mistake(f"one `b.print` shows at most {_MAX_PRINTED} registers, not {len(values)}.")
            text = np.frombuffer(template.encode(errors="backslashreplace") + b"\0", u8.numpy)
            address = self._table(f"format_{len(self.tables)}", ConstantTable(comment_text(template), text))
            self._call_vprintf(self.asm("cvta.global.u64", address, returns=u64), values)
        self._last_branch = None  # A `b.otherwise` must not attach to the branch around a print.

    def _table(self, symbol: str, table: ConstantTable) -> Value:
        self.tables[symbol] = table
        register, residue = f"%my_{symbol}", Residue.multiple_of(TABLE_ALIGNMENT)
        return Value(self, u64, register, None, residue, (f"mov.u64 {register}, {symbol};",))

    def _conversion(self, item: object, values: list[Value]) -> str:
        """`item` in C's format. Its registers join `values`, promoted as for C's variable arguments."""
        if isinstance(item, Pointer):
            raise item.not_loaded()
        if isinstance(item, Value) and item.dtype.lanes > 1:
            item = unpack(item, ELEMENT_TYPES[item.dtype.name.removesuffix("x2")])
        if isinstance(item, list | tuple):
            return f"[{', '.join(self._conversion(element, values) for element in item)}]"
        if not isinstance(item, Value | Expr):
            return str(item).replace("%", "%%").replace("\0", "\\0")
        value = item if isinstance(item, Value) else self.value(item)
        dtype = value.dtype
        if dtype.is_float:
            values.append((value if dtype == f64 else value.to(f32)).to(f64))
            return f"%.{_DIGITS[dtype.bits]}g"
        values.append(value if dtype.bits >= 32 else value.to(s32 if dtype.kind == "signed" else u32))
        return _CONVERSIONS[values[-1].dtype.name]

    def _call_vprintf(self, template: Value, values: list[Value]) -> None:
        self.prints = True
        stores, end = [], 0
        for value in values:
            start = end + -end % value.dtype.bytes
            stores.append(f"st.local.b{value.dtype.bits} [print_values+{start}], {self._spell(value, '')};")
            end = start + value.dtype.bytes
        buffer = self.fresh(u64).name
        lines = (
            f".local .align 8 .b8 print_values[{max(end, 8)}];",
            ".param .b64 print_format;",
            ".param .b64 print_buffer;",
            ".param .b32 print_status;",
            *stores,
            f"mov.u64 {buffer}, print_values;",
            f"cvta.local.u64 {buffer}, {buffer};",
            f"st.param.b64 [print_format], {template.name};",
            f"st.param.b64 [print_buffer], {buffer};",
            "call (print_status), vprintf, (print_format, print_buffer);",
        )
        for line in ("{", *(f"    {line}" for line in lines), "}"):
            self.write(line)


def _elements(name: str, dtype: DType, values: ArrayLike) -> Array:
    if dtype.name not in ELEMENT_TYPES:
        raise mistake(f"a table holds one of {', '.join(ELEMENT_TYPES)}, not {dtype}.")
    # As objects, Python's integers past 2^63 stay exact, and uneven lists stay lists.
    given = values if isinstance(values, np.ndarray) else np.array(values, object)
    if not given.ndim or not 0 < given.size * dtype.bytes <= MAX_TABLE_BYTES:
        raise mistake(f"`{name}` must be an array of 1 to {MAX_TABLE_BYTES} bytes, not {dtype}{given.shape}.")
    numbers = [each.item() if isinstance(each, np.generic) else each for each in given.flat]
    for number in numbers:
        if not isinstance(number, int | float if dtype.is_float else int):
            raise mistake(f"`{name}` holds {number!r:.60}, which is no {dtype}.")
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        too_large = [number for number in numbers if not limits.min <= number <= limits.max]
        array = np.array([] if too_large else numbers, dtype.numpy)
    else:
        with np.errstate(over="ignore"):
            array = (exact := np.array(numbers, np.float64)).astype(dtype.numpy)
        too_large = exact[np.isfinite(exact) & ~np.isfinite(array)].tolist()
    if too_large:
        raise mistake(f"`{name}` holds {too_large[0]}, which does not fit in a {dtype}.")
    return array.reshape(given.shape)
