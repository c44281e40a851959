"""The operations that Python has no operator for."""

import math
from collections.abc import Sequence

from ptxgen.dtypes import DType, f32, pred, u32
from ptxgen.ptx.operands import check_magnitude
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.values import Operand, Value, residue_of, select_opcode

WHOLE_WARP = 0xFFFFFFFF

_LOG2_E = math.log2(math.e)
# The Taylor series of tanh(x) / x in x², highest power first, and the |x| up to which it is enough for f32.
_TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
_TANH_SERIES_REACH = 0.4


def _alike(*operands: Operand) -> tuple[Value, list[Value | int | float]]:
    """The first register among `operands`, and all of them in its type."""
    for model in operands:
        if isinstance(model, Value):
            return model, [model.code.operand(operand, model.dtype) for operand in operands]
    for operand in operands:
        if hasattr(operand, "not_loaded"):
            raise operand.not_loaded()
    raise mistake("at least one operand must be a register, to give the type.")


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once."""
    model, (x, y, z) = _alike(a, b, c)
    if model.dtype.is_float:
        return model.code.asm(f"fma.rn.{model.dtype}", x, y, z, returns=model.dtype)
    result = model.code.asm(f"mad.lo.{model.dtype}", x, y, z, returns=model.dtype)
    return result.known(residue_of(x) * residue_of(y) + residue_of(z))


def _pick(mnemonic: str, a: Operand, b: Operand) -> Value:
    model, (x, y) = _alike(a, b)
    for operand in (x, y):
        check_magnitude(operand, model.dtype)
    result = model.code.asm(f"{mnemonic}.{model.dtype}", x, y, returns=model.dtype)
    return result.known(residue_of(x).either(residue_of(y)))


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two. A NaN loses to a number."""
    return _pick("min", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two. A NaN loses to a number."""
    return _pick("max", a, b)


def select(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where `condition` holds, else `b`. Two Python numbers give a u32, or an f32 if one is a float."""
    code = condition.code
    literal = f32 if isinstance(a, float) or isinstance(b, float) else u32
    dtype = next((operand.dtype for operand in (a, b) if isinstance(operand, Value)), literal)
    x, y = code.operand(a, dtype), code.operand(b, dtype)
    result = code.asm(select_opcode(dtype), x, y, code.value(condition, pred), returns=dtype)
    return result.known(residue_of(x).either(residue_of(y)))


def _checked_f32(x: Value) -> Value:
    model, _ = _alike(x)
    if model.dtype != f32:
        raise mistake(f"this function takes an f32, but was given a {x.dtype} register; use `.to(f32)`.")
    return x


def _unary(mnemonic: str, x: Value) -> Value:
    return _checked_f32(x).code.asm(f"{mnemonic}.f32", x, returns=f32)


def sqrt(x: Value) -> Value:
    """The square root of an f32, correctly rounded."""
    return _unary("sqrt.rn", x)


def rsqrt(x: Value) -> Value:
    """1 / sqrt(x) of an f32, to about 2 ulp."""
    return _unary("rsqrt.approx", x)


def reciprocal(x: Value) -> Value:
    """1 / x of an f32, to 1 ulp; subnormals count as zero."""
    return _unary("rcp.approx.ftz", x)


def exp2(x: Value) -> Value:
    """2^x of an f32, to 2 ulp; subnormals count as zero."""
    return _unary("ex2.approx.ftz", x)


def log2(x: Value) -> Value:
    """The base-2 logarithm of an f32, to about 2^-22; subnormals count as zero."""
    return _unary("lg2.approx.ftz", x)


def exp(x: Value) -> Value:
    """e^x of an f32, as `exp2(x * log2(e))`. Its error is about 2 + 1.2 |x| ulp; subnormals count as zero."""
    return exp2(_checked_f32(x) * _LOG2_E)


def log(x: Value) -> Value:
    """The natural logarithm of an f32, as `log2(x) * ln(2)`. Near 1 its error is absolute, about 2^-22."""
    return log2(x) * math.log(2)


def sigmoid(x: Value) -> Value:
    """1 / (1 + e^-x) of an f32, about as accurate as `exp`. Large arguments give 0 and 1, never NaN."""
    return reciprocal(exp2(_checked_f32(x) * -_LOG2_E) + 1)


def tanh(x: Value) -> Value:
    """tanh of an f32, to a relative error of 2e-6. The hardware's `tanh.approx` is quicker, with 5e-4."""
    square = _checked_f32(x) * x
    series: Operand = _TANH_SERIES[0]
    for coefficient in _TANH_SERIES[1:]:
        series = fma(series, square, coefficient)
    # Near zero, 2 * sigmoid(2x) - 1 would lose its digits to cancellation.
    far = fma(reciprocal(exp2(x * (-2 * _LOG2_E)) + 1), 2, -1)
    return select(abs(x) < _TANH_SERIES_REACH, x * series, far)


def permute_bytes(low: Value, high: Operand, selector: Operand) -> Value:
    """Each hex digit of `selector`, lowest first, picks a byte: 0 to 3 from `low`, 4 to 7 from `high`."""
    code = low.code
    return code.asm("prmt.b32", low, code.operand(high, u32), code.operand(selector, u32), returns=u32)


def pack(parts: Sequence[Value], dtype: DType) -> Value:
    """Join narrow registers into one, the first lowest."""
    if sum(part.dtype.bits for part in parts) != dtype.bits:
        raise mistake(f"{[part.dtype for part in parts]} do not fill a {dtype}.")
    return parts[0].code.asm(f"mov.b{dtype.bits}", list(parts), returns=dtype)


def unpack(whole: Value, dtype: DType) -> list[Value]:
    """Split a register into narrower ones, the lowest first."""
    return whole.code.asm(
        f"mov.b{whole.dtype.bits}", whole, returns=[dtype] * (whole.dtype.bits // dtype.bits)
    )


def _shuffle(mode: str, value: Value, lane: Operand) -> Value:
    if value.dtype.bits != 32:
        raise mistake(f"a shuffle moves 32 bits, not a {value.dtype}.")
    source = value.code.operand(lane, u32)
    return value.code.asm(f"shfl.sync.{mode}.b32", value, source, 31, WHOLE_WARP, returns=value.dtype)


def shuffle(value: Value, lane: Operand) -> Value:
    """`value` as `lane` holds it. The whole warp must take part."""
    return _shuffle("idx", value, lane)


def shuffle_xor(value: Value, mask: Operand) -> Value:
    """`value` from the lane whose number differs by the bits of `mask`. The whole warp must take part."""
    return _shuffle("bfly", value, mask)
