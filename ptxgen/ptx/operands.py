"""Spelling instructions' operands, and the type rules that every instruction obeys."""

import re
import struct
from collections.abc import Sequence
from functools import cache
from numbers import Integral

from ptxgen.dtypes import DType
from ptxgen.ptx.origin import mistake

_TYPE_SUFFIX = re.compile(r"\.(pred|[bsuf](?:8|16|32|64)|bf16|b?f16x2)$")
_ACCESS = re.compile(r"^(?:ld|ldu|st|atom|red)\.(?:.*?\.)??(?:v([248])\.)?(?:[bsuf]|bf)(\d+)(x2)?$")

# Every register operand of these has the instruction's own type, predicates apart.
_ONE_TYPE = re.compile(
    r"^(abs|add|and|copysign|cos|div|ex2|fma|lg2|lop3|mad|max|min|mul|neg|not|or|prmt|rcp|rem|rsqrt|selp"
    r"|setp|sin|sqrt|sub|tanh|xor)\.(?!wide)"
)


@cache
def instruction_type(opcode: str) -> str:
    match = _TYPE_SUFFIX.search(opcode)
    return match[1] if match else ""


@cache
def access_bytes(opcode: str) -> int:
    """How many bytes a load, store or atomic moves, and so how it must be aligned. 1 for other opcodes."""
    match = _ACCESS.match(opcode)
    return int(match[1] or 1) * int(match[2]) // 8 * (2 if match[3] else 1) if match else 1


def access_alignment(opcode: str, operands: Sequence[object], position: int) -> int:
    """The power of two that must divide the address that is operand number `position`."""
    if opcode.startswith(("cp.async.ca", "cp.async.cg")) and len(operands) > 2:
        return operands[2] if isinstance(operands[2], int) and operands[2] in (4, 8, 16) else 1
    if opcode.startswith(("ldmatrix", "stmatrix")):
        return 16
    if opcode.startswith(("cp.async.bulk", "cp.reduce.async.bulk")):
        # A bulk copy's third address is that of its mbarrier.
        return 16 if position < 2 else 8
    return 8 if opcode.startswith("mbarrier") else access_bytes(opcode)


@cache
def has_one_type(opcode: str) -> bool:
    return _ONE_TYPE.match(opcode) is not None


def check_register_type(opcode: str, dtype: DType) -> None:
    wanted = instruction_type(opcode)
    if wanted == dtype.name or not has_one_type(opcode):
        return
    if dtype.kind == "predicate" or wanted in (f"b{dtype.bits}", ""):
        return
    raise mistake(
        f"`{opcode}` was given a {dtype} register; convert it with `.to` or reinterpret it with `.view`."
    )


def check_magnitude(constant: object, dtype: DType) -> None:
    """Refuse a constant outside the type in a comparison or division: as a u32, -1 would be the maximum."""
    low = -(1 << dtype.bits - 1) if dtype.kind == "signed" else 0
    if dtype.is_integer and isinstance(constant, Integral) and not 0 <= int(constant) - low < 1 << dtype.bits:
        raise mistake(f"{constant} is outside the range of a {dtype}; convert the register with `.to` first.")


def spell_number(number: int | float, opcode: str) -> str:
    if isinstance(number, int):
        return f"0x{number:08X}" if number > 0xFFFFF else str(int(number))
    if instruction_type(opcode) == "f64":
        return "0d" + struct.pack(">d", number).hex().upper()
    try:
        return "0f" + struct.pack(">f", number).hex().upper()
    except OverflowError:
        raise mistake(f"{number} is too large for f32.") from None


def comment_text(text: str) -> str:
    """`text` as one line of printable ASCII, so that nothing in it can leave its comment."""
    return text.encode("unicode_escape").decode("ascii")


def identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,199}", name):
        raise mistake(f"{name!r} cannot be a name in PTX: use ASCII letters, digits and `_`, a letter first.")
    return name
