"""Comparisons and selections."""

import operator
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu.floating import FLOATS, HALVES, takes_ftz
from ptxgen.sim.alu.form import (
    INTEGERS,
    UNTYPED,
    Form,
    FormDecoder,
    Function,
    Operation,
    integer,
    join,
    lane_type,
    raw,
    single,
    split,
)
from ptxgen.sim.alu.rounding import FORMATS, reader, writer

_EQUALITY: dict[str, Function] = {"eq": operator.eq, "ne": operator.ne}
_ORDER = {**_EQUALITY, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_INTEGER_TESTS: dict[str, dict[str, Function]] = {
    "b": _EQUALITY,
    "s": _ORDER,
    "u": {**_ORDER, "lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}
_FLOAT_TESTS: dict[str, Function] = {
    **_ORDER,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINE: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _is_subnormal(values: Array) -> Any:
    return (values != 0) & (np.abs(values) < np.finfo(values.dtype).smallest_normal)


_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda values: ~np.isnan(values),
    "notanumber": np.isnan,
    "normal": lambda values: np.isfinite(values) & ~_is_subnormal(values),  # The ISA counts zero as normal.
    "subnormal": _is_subnormal,
}

_SELECTABLE = (*UNTYPED, *INTEGERS, "f32", "f64")
_COMPARABLE = (*_SELECTABLE, *HALVES)


def _test(form: Form, type: str) -> Function:
    """The comparison of one lane, as a function of bits."""
    if type in FLOATS:
        test, read = _FLOAT_TESTS[form.choice(_FLOAT_TESTS)], reader(lane_type(type), takes_ftz(form, type))
        return lambda a, b: test(read(a), read(b))
    tests, value = _INTEGER_TESTS[type[0]], integer(type)
    test = tests[form.choice(tests)]
    return test if value == raw(type) else lambda a, b: test(a.view(value), b.view(value))


def _predicates(form: Form, type: str) -> Operation:
    """The outcome and its opposite or, for a packed type, the outcome of each lane."""
    test, combine = _test(form, type), _COMBINE.get(form.optional(_COMBINE) or "")

    def with_opposite(a: Array, b: Array) -> tuple[Array, ...]:
        outcome = test(a, b)
        return outcome, ~outcome

    def by_lane(a: Array, b: Array) -> tuple[Array, ...]:
        return tuple(map(test, split(a), split(b)))

    outcomes = with_opposite if type == lane_type(type) else by_lane
    if combine is None:
        return Operation(("pred", "pred"), (type, type), outcomes)
    return Operation(
        ("pred", "pred"), (type, type, "pred"), lambda a, b, c: tuple(combine(p, c) for p in outcomes(a, b))
    )


def _setp(form: Form) -> Operation:
    return _predicates(form, form.type(_COMPARABLE))


def _set(form: Form) -> Operation:
    """`set` writes 1.0 for true in a float, and all ones in an integer."""
    result = form.type(("u16", "s16", "u32", "s32", "f32", *HALVES))
    type = form.type(_COMPARABLE)
    packed = type != lane_type(type)
    if (result not in (type, "u32", "s32")) if packed else (result != lane_type(result)):
        raise form.refusal(f"a comparison of .{type} cannot give .{result}")
    predicates, lane = _predicates(form, type), lane_type(result)
    true = writer(lane)(np.float32(1)) if lane in FORMATS else ~raw("u16" if packed else result).type(0)

    def mark(*operands: Array) -> Any:
        first, second = predicates.run(*operands)
        return join(first * true, second * true) if packed else first * true

    return single(result, predicates.operands, mark)


def _selp(form: Form) -> Operation:
    type = form.type(_SELECTABLE)
    return single(type, (type, type, "pred"), lambda a, b, c: np.where(c, a, b))


def _slct(form: Form) -> Operation:
    type, key = form.type(_SELECTABLE), form.type(("s32", "f32"))
    read: Function = reader(key, form.flag("ftz")) if key == "f32" else lambda bits: bits.view(np.int32)
    return single(type, (type, type, key), lambda a, b, c: np.where(read(c) >= 0, a, b))


def _testp(form: Form) -> Operation:
    test, type = _CLASSES[form.choice(_CLASSES)], form.type(("f32", "f64"))
    read = reader(type)
    return single("pred", (type,), lambda a: test(read(a)))


DECODERS: dict[str, FormDecoder] = {"setp": _setp, "set": _set, "selp": _selp, "slct": _slct, "testp": _testp}
