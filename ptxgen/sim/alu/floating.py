"""Floating-point arithmetic.

An approximate instruction gives the correctly rounded answer, which is within the hardware's bound of
the hardware's own. A multiply and an add without rounding modes stay unfused, though ptxas may fuse them.
"""

import operator
from functools import partial
from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu import double
from ptxgen.sim.alu.form import Form, FormDecoder, Function, Operation, lane_type, per_lane, raw, single
from ptxgen.sim.alu.rounding import FORMATS, MODES, flusher, reader, sum_for, writer

HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = (*HALVES, "f32", "f64")

_NEAREST: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "fma": lambda a, b, c: a * b + c,
}
_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3}

_APPROXIMATE: dict[str, tuple[Function, tuple[str, ...]]] = {
    "rcp": (np.reciprocal, ("f32", "f64")),
    "sqrt": (np.sqrt, ("f32",)),
    "rsqrt": (lambda a: 1 / np.sqrt(a), ("f32", "f64")),
    "ex2": (np.exp2, ("f32", *HALVES)),
    "lg2": (np.log2, ("f32",)),
    "sin": (np.sin, ("f32",)),
    "cos": (np.cos, ("f32",)),
    "tanh": (np.tanh, ("f32", *HALVES)),
}


def takes_ftz(form: Form, type: str) -> bool:
    return lane_type(type) in ("f32", "f16") and form.flag("ftz")


def _operation(type: str, arity: int, compute: Function, ftz: bool, write: Function) -> Operation:
    """Wraps a function of values with the reading and writing of their bits."""
    read = reader(lane_type(type), ftz)
    return single(type, (type,) * arity, per_lane(type, lambda *bits: write(compute(*map(read, bits)))))


def _in_f64(function: Function) -> Function:
    return lambda *values: function(*(value.astype(np.float64) for value in values))


def _product(a: Array, b: Array) -> Any:
    return a.astype(np.float64) * b


def _fma_f32(a: Array, b: Array, c: Array) -> Any:
    """Double rounding through f64 errs only if an inexact f64 sum falls midway between two f32 values."""
    product = _product(a, b)
    total = product + c
    result = total.astype(np.float32)
    tie = (total.view(np.uint64).astype(np.uint32) << 4 == 0) & (total != result)
    if np.count_nonzero(tie) and np.count_nonzero(tie & ((total - product != c) | (total - c != product))):
        return sum_for("rn", product, c)
    return result


def _compute(name: str, lane: str, mode: str, ftz: bool) -> Function:
    """A function of values whose result, once rounded in `mode`, is the correctly rounded one."""
    as_numpy = mode == "rn" and not (ftz and lane == "f32")  # Flushing must see the unrounded result.
    if as_numpy and name != "fma":
        return _NEAREST[name]  # f32 has over twice the digits of a half, so double rounding is harmless.
    if lane == "f64":
        return double.rounded(name, mode, _NEAREST[name])
    if as_numpy and lane == "f32":
        return _fma_f32
    if lane == "f16":
        return lambda a, b, c: _product(a, b) + c  # f64 has enough digits that one rounding to f16 is right.
    sums: dict[str, Function] = {
        "add": partial(sum_for, mode),
        "sub": lambda a, b: sum_for(mode, a, -b),
        "fma": lambda a, b, c: sum_for(mode, _product(a, b), c),
    }
    return sums.get(name) or _in_f64(_NEAREST[name])


def _rounded(name: str, form: Form) -> Operation:
    """The operations that IEEE 754 defines."""
    basic = name in ("add", "sub", "mul", "fma")
    type = form.type((*FLOATS, "f32x2") if basic else ("f32", "f64"))
    lane = lane_type(type)
    modes = ("rn",) if type in HALVES else MODES
    mode = (form.optional(modes) or "rn") if name in ("add", "sub", "mul") else form.choice(modes)
    ftz = takes_ftz(form, type)
    clamps = ["sat"] if basic and type in ("f32", "f16", "f16x2") else []
    if name == "fma" and type in HALVES:
        clamps.append("relu")
    write = writer(lane, "rn" if lane == "f64" else mode, ftz, form.optional(clamps))
    return _operation(type, _ARITY.get(name, 1), _compute(name, lane, mode, ftz), ftz, write)


def _approximate(form: Form) -> Operation:
    function, types = _APPROXIMATE[form.mnemonic]
    if not form.flag("approx"):
        if form.mnemonic in _NEAREST:
            return _rounded(form.mnemonic, form)
        raise form.refusal("it needs .approx")
    type = form.type(types)
    ftz = form.mnemonic != "tanh" and form.flag("ftz")
    if type == "f64" and ftz:  # These forms read and write only the upper 32 bits.
        whole = _operation(type, 1, function, ftz, writer(type, ftz=True)).run
        return single(type, (type,), lambda a: whole(a >> 32 << 32)[0] >> 32 << 32)
    return _operation(type, 1, _in_f64(function), ftz, writer(lane_type(type), ftz=ftz))


def _divide_by_reciprocal(a: Array, b: Array) -> Any:
    """The reciprocal of a divisor above 2**126 is subnormal, so the hardware flushes it to zero."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b)


def _divide(form: Form) -> Operation:
    method = form.optional(("approx", "full"))
    if method is None:
        return _rounded("div", form)
    type, ftz = form.type(("f32",)), form.flag("ftz")
    divide = _divide_by_reciprocal if method == "approx" else operator.truediv
    return _operation(type, 2, divide, ftz, writer(type, ftz=ftz))


def _sign(function: Function, form: Form) -> Operation:
    type = form.type(FLOATS)
    return _operation(type, 1, function, takes_ftz(form, type), writer(lane_type(type)))


def _copysign(form: Form) -> Operation:
    type = form.type(("f32", "f64"))
    sign = FORMATS[type].sign
    return single(type, (type, type), lambda a, b: a & sign | b & ~sign)


def _extreme(beats: Function, merge_zeros: Function, form: Form) -> Operation:
    """min and max, for which -0 is less than +0."""
    type = form.type(FLOATS)
    lane = lane_type(type)
    read, sign, nan = reader(lane), FORMATS[lane].sign, raw(lane).type(FORMATS[lane].nan)
    flush = flusher(lane) if takes_ftz(form, type) else None
    keeps_nan = type != "f64" and form.flag("NaN")
    of_three = type == "f32" and form.inputs == 3
    magnitudes = not of_three and type != "f64" and form.flag("xorsign") and bool(form.choice(("abs",)))

    def choose(a: Array, b: Array) -> Any:
        if flush:
            a, b = flush(a), flush(b)
        x, y = read(a), read(b)
        result = np.where(x == y, merge_zeros(a, b), np.where(beats(x, y), a, b))
        x_nan, y_nan = np.isnan(x), np.isnan(y)
        either = x_nan | y_nan
        if np.count_nonzero(either):
            return np.where(either if keeps_nan else x_nan & y_nan, nan, np.where(y_nan, a, result))
        return result

    def choose_magnitude(a: Array, b: Array) -> Any:
        result = choose(a & ~sign, b & ~sign)
        return np.where(result == nan, nan, result | (a ^ b) & sign)

    if of_three:
        kept = ~sign if form.flag("abs") else ~raw(type).type(0)
        return single(type, (type,) * 3, lambda a, b, c: choose(choose(a & kept, b & kept), c & kept))
    return single(type, (type, type), per_lane(type, choose_magnitude if magnitudes else choose))


DECODERS: dict[str, FormDecoder] = {
    **{name: partial(_rounded, name) for name in ("add", "sub", "mul", "fma")},
    "mad": partial(_rounded, "fma"),
    "div": _divide,
    **dict.fromkeys(_APPROXIMATE, _approximate),
    "abs": partial(_sign, np.abs),
    "neg": partial(_sign, np.negative),
    "copysign": _copysign,
    "min": partial(_extreme, operator.lt, operator.or_),
    "max": partial(_extreme, operator.gt, operator.and_),
}
