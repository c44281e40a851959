"""Logic, shifts, bit fields and byte permutes.

numpy shifts everything out when the count reaches the type's width, just as PTX does.
"""

import operator
from collections import defaultdict
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu.form import (
    BITS,
    INTEGERS,
    UNTYPED,
    Form,
    FormDecoder,
    Function,
    Operation,
    integer,
    join,
    raw,
    single,
)

_WORDS = ("b32", "b64")
_FIELDS = ("u32", "u64", "s32", "s64")
_ONES = np.uint32(0xFFFFFFFF)
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)

_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
"""For each mode of `prmt`, the equivalent generic selector, indexed by the two low bits of operand c."""


def _logic(function: Function, arity: int, form: Form) -> Operation:
    type = form.type(("pred", *UNTYPED))
    return single(type, (type,) * arity, function)


def _cnot(form: Form) -> Operation:
    type = form.type(UNTYPED)
    return single(type, (type,), lambda a: (a == 0).astype(a.dtype))


def _truth_table(table: int, inputs: tuple[Array, ...]) -> Any:
    """Evaluate a truth table by Shannon expansion on the first input, skipping constant or equal halves."""
    if not inputs:
        return _ONES if table else np.uint32(0)
    first, rest = inputs[0], inputs[1:]
    half = 1 << len(rest)
    full = (1 << half) - 1
    when_set, when_clear = table >> half, table & full
    if when_set == when_clear:
        return _truth_table(when_clear, rest)
    if when_clear == 0:
        return first if when_set == full else first & _truth_table(when_set, rest)
    if when_set == full:
        return first | _truth_table(when_clear, rest)
    return _truth_table(when_clear, rest) ^ _truth_table((when_set ^ when_clear) << half, inputs)


def _lop3(form: Form) -> Operation:
    type = form.type(("b32",))

    def apply(a: Array, b: Array, c: Array, table: Array) -> Any:
        # The table is an immediate. Expanding on c first makes the usual (a & mask) | magic two operations.
        return _truth_table(_last_input_first(int(table.flat[0]) & 0xFF), (c, a, b)).copy()

    return single(type, (type,) * 4, apply)


@lru_cache(maxsize=256)
def _last_input_first(table: int) -> int:
    return sum((table >> row & 1) << (row >> 1 | (row & 1) << 2) for row in range(8))


def _shift(function: Function, types: tuple[str, ...], form: Form) -> Operation:
    type = form.type(types)
    value, bits, width = integer(type), raw(type), BITS[type]
    if value == bits and width >= 32:
        return single(type, (type, "u32"), function)
    return single(
        type,
        (type, "u32"),
        lambda a, n: function(a.view(value), np.minimum(n, width).astype(value)).view(bits),
    )


def _count_limit(form: Form) -> Function:
    if form.choice(("clamp", "wrap")) == "clamp":
        return lambda count: np.minimum(count, 32)
    return lambda count: count & 31


def _funnel_shift(form: Form) -> Operation:
    left, limit, type = form.choice(("l", "r")) == "l", _count_limit(form), form.type(("b32",))

    def shift(low: Array, high: Array, count: Array) -> Any:
        return (join(low, high) >> (32 - limit(count) if left else limit(count))).astype(np.uint32)

    return single(type, (type, type, "u32"), shift)


def _extend(values: Array, length: Array) -> Any:
    """Keeps the low `length` bits, and fills the rest as the values' type would."""
    width = 8 * values.itemsize
    spare = (width - np.minimum(length, width)).astype(values.dtype)
    return values << spare >> spare


def _bfe(form: Form) -> Operation:
    type = form.type(_FIELDS)
    value, bits = integer(type), raw(type)

    def extract(a: Array, start: Array, length: Array) -> Any:
        return _extend(a.view(value) >> (start & 0xFF).astype(value), length & 0xFF).view(bits)

    return single(type, (type, "u32", "u32"), extract)


def _bfi(form: Form) -> Operation:
    type = form.type(_WORDS)
    ones = ~raw(type).type(0)

    def insert(field: Array, base: Array, start: Array, length: Array) -> Any:
        mask = ~(ones << (length & 0xFF)) << (start & 0xFF)
        return base & ~mask | field << (start & 0xFF) & mask

    return single(type, (type, type, "u32", "u32"), insert)


def _szext(form: Form) -> Operation:
    limit, type = _count_limit(form), form.type(("u32", "s32"))
    value = integer(type)
    return single(type, (type, "u32"), lambda a, n: _extend(a.view(value), limit(n)).view(np.uint32))


def _bmsk(form: Form) -> Operation:
    limit, type = _count_limit(form), form.type(("b32",))
    return single(type, ("u32", "u32"), lambda start, length: ~(_ONES << limit(length)) << limit(start))


def _population(bits: Array) -> Any:
    return np.bitwise_count(bits).astype(np.uint32)


def _bit_length(bits: Array) -> Any:
    for distance in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> distance
    return _population(bits)


def _count(function: Function, form: Form) -> Operation:
    return single("u32", (form.type(_WORDS),), function)


def _bfind(form: Form) -> Operation:
    as_shift, type = form.flag("shiftamt"), form.type(_FIELDS)

    def find(a: Array) -> Any:
        length = _bit_length(np.where(a.view(integer(type)) < 0, ~a, a))
        return np.where(length == 0, _ONES, BITS[type] - length if as_shift else length - 1)

    return single("u32", (type,), find)


def _fns(form: Form) -> Operation:
    """The position of the n-th set bit from `base`: upwards if n is positive, else downwards."""
    positions = np.arange(32, dtype=np.uint32)

    def find(*operands: Array) -> Any:
        mask, base, n = (operand[..., None] for operand in operands)
        n = n.view(np.int32)
        low, high = np.minimum(base, positions), np.maximum(base, positions)
        passed = _population(mask >> low & ~(_ONES << high - low + 1))
        on_the_way = np.where(
            n == 0, positions == base, np.where(n > 0, positions >= base, positions <= base)
        )
        found = on_the_way & (mask >> positions & 1 == 1) & (passed == np.maximum(np.abs(n), 1))
        return np.where(found, positions, _ONES).min(axis=-1)

    return single(form.type(("b32",)), ("b32", "u32", "s32"), find)


def _brev(form: Form) -> Operation:
    type = form.type(_WORDS)
    return single(
        type,
        (type,),
        lambda a: _REVERSED_BYTES.take(a[..., None].view(np.uint8)[..., ::-1]).view(a.dtype)[..., 0],
    )


def _permute(a: Array, b: Array, selector: Array) -> Any:
    pool, moved = join(a, b), []
    for position in range(4):
        nibble = selector >> 4 * position
        byte = (pool >> (nibble & 7) * 8).astype(np.uint32) & 0xFF
        if np.count_nonzero(nibble & 8):
            byte = np.where(nibble & 8, (byte >> 7) * 0xFF, byte)
        moved.append(byte << 8 * position)
    return reduce(operator.or_, moved)


@lru_cache(maxsize=1024)
def _byte_moves(selector: int) -> list[tuple[int, int, np.uint32]]:
    """(source word, left shift, mask) for each group of bytes that move by the same shift."""
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for position in range(4):
        word, byte = divmod(selector >> 4 * position & 7, 4)
        masks[word, 8 * (position - byte)] |= 0xFF << 8 * position
    return [(word, shift, np.uint32(mask)) for (word, shift), mask in masks.items()]


def _permute_quickly(a: Array, b: Array, selector: Array) -> Any:
    if selector.size != 1 or selector.item() & 0x8888:
        return _permute(a, b, selector)
    words = a, b
    moved = (
        (words[word] << shift if shift > 0 else words[word] >> -shift if shift else words[word]) & mask
        for word, shift, mask in _byte_moves(selector.item())
    )
    return reduce(operator.or_, moved)


def _prmt(form: Form) -> Operation:
    type, mode = form.type(("b32",)), form.optional(_PERMUTE_MODES)
    if mode is None:
        return single(type, (type,) * 3, _permute_quickly)
    selectors = np.array(_PERMUTE_MODES[mode], np.uint32)
    return single(type, (type,) * 3, lambda a, b, c: _permute_quickly(a, b, selectors[c & 3]))


DECODERS: dict[str, FormDecoder] = {
    "and": partial(_logic, operator.and_, 2),
    "or": partial(_logic, operator.or_, 2),
    "xor": partial(_logic, operator.xor, 2),
    "not": partial(_logic, operator.invert, 1),
    "cnot": _cnot,
    "lop3": _lop3,
    "shl": partial(_shift, operator.lshift, UNTYPED),
    "shr": partial(_shift, operator.rshift, UNTYPED + INTEGERS),
    "shf": _funnel_shift,
    "bfe": _bfe,
    "bfi": _bfi,
    "szext": _szext,
    "bmsk": _bmsk,
    "popc": partial(_count, _population),
    "clz": partial(_count, lambda a: 8 * a.itemsize - _bit_length(a)),
    "bfind": _bfind,
    "fns": _fns,
    "brev": _brev,
    "prmt": _prmt,
}
