"""Seeded and edge operands, as raw bits. Only integer arithmetic and exact casts go into them."""

import ml_dtypes
import numpy as np

from ptxgen.sim.alu.form import BITS, lane_type, raw
from ptxgen.sim.alu.rounding import FORMATS
from tests.differential.case import seeded

THREADS = 2048

_INTEGER_EDGES = [
    *(0, 1, 2, 3, 7, 0x7F, 0x80, 0xFF, 0x100, 0x7FFF, 0x8000, 0xFFFF, 0x10000, 2**23, 2**24 + 1, 2**24 + 3),
    *(2**31 - 1, 2**31, 2**32 - 1, 2**53 + 1, 2**63 - 1, 2**63, -1, -2, -7, -128, -129, -32768, -32769),
]
_CONVERSION_EDGES = [
    *(2.5, 3.5, 127.5, 128.5, 255.5, 448, 464, 480, 32767.5, 57344, 61440, 65504, 65520, 65535.5),
    *(2.0**power for power in (-150, -149, -134, -133, -126, -25, -24, -17, -14, -10, 31, 32, 63, 64, 127)),
    *((1 - 2.0**-digits) * 2.0**power for digits in (9, 12, 24, 25, 30) for power in (-126, -14, 128)),
]


def _below(label, limit, count=THREADS):
    return seeded(label, count, np.uint64) % np.uint64(limit)


def _exactly(values, type):
    """The bits of those values that the type can hold."""
    values = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        narrow = values.astype(FORMATS[type].numpy)
    return narrow[narrow.astype(np.float64) == values].view(raw(type))


def _edges(type, arity):
    width = BITS[type]
    if type not in FORMATS:
        return np.array(list(dict.fromkeys(edge % 2**width for edge in _INTEGER_EDGES)), raw(type))
    normal, sign = 1 << FORMATS[type].fraction_bits, 1 << width - 1
    infinity = sign - normal
    one = infinity >> 1 & infinity
    signed = [
        0,
        1,
        normal - 1,
        normal,
        one - normal,
        one,
        one + normal // 2,
        infinity - 1,
        infinity,
        sign - 1,
    ]
    if arity == 1:
        signed += _exactly(_CONVERSION_EDGES, type).tolist()
    positive = [normal + 1, one - 2, one - 1, one + 1, one + normal, infinity + 1, infinity + normal // 2]
    return np.array(signed + [bits | sign for bits in signed] + positive, raw(type))


def _integers(label, type):
    """Random integers of every bit length and of both signs."""
    bits = seeded(label, THREADS, raw(type))
    short = bits >> _below(label + "length", BITS[type]).astype(bits.dtype)
    return np.choose(_below(label + "kind", 4).astype(int), [bits, bits, short, ~short])


def _floats(label, type, lowest, highest):
    """Random floats with exponents in a range. Half have short fractions, so that results fall on ties."""
    digits = ml_dtypes.finfo(FORMATS[type].numpy).nmant
    top = (1 << BITS[type] - 1 - digits) - 1
    lowest, highest = (min(max(power + top // 2, 0), top - 1) for power in (lowest, highest))
    exponent = _below(label + "exponent", highest - lowest + 1) + lowest
    fraction, cut = seeded(label, THREADS, np.uint64), _below(label + "cut", digits + 1)
    short = fraction >> cut << cut
    fraction = np.choose(_below(label + "kind", 6).astype(int), [fraction] * 3 + [short, short, short + 1])
    sign = _below(label + "sign", 2) << BITS[type] - 1
    return (sign | exponent << digits | fraction & (1 << digits) - 1).astype(raw(type))


def _mixed_floats(label, type):
    """Floats of several ranges. A thread's operands share a range, so that none is negligible in a sum."""
    tiny = FORMATS[type].min_exponent
    kinds = [
        seeded(label, THREADS, raw(type)),
        _floats(label, type, -2, 2),
        _floats(label, type, -12, 12),
        _floats(label, type, -27, 66),
        _floats(label, type, tiny - 1, tiny + 2),
        _floats(label, type, tiny // 2 - 4, tiny // 2 + 1),
    ]
    return np.choose(np.arange(THREADS) % len(kinds), kinds)


def _anything(label, type, position, arity):
    """Every pair of edge values in the first two operands, then random values."""
    if type == "pred":
        return _below(label, 2).astype(bool)
    if BITS[type] == 8 and type in FORMATS:
        return np.argsort(seeded(label, THREADS), kind="stable").astype(np.uint8)
    edges = _edges(type, arity)
    count = len(edges) ** min(arity, 2)
    which = [np.arange(count), np.arange(count) // len(edges), _below(label + "edge", len(edges), count)]
    values = (_mixed_floats if type in FORMATS else _integers)(label, type)
    values[:count] = edges[which[min(position, 2)] % len(edges)]
    return values


def _pick(label, choices):
    return choices[_below(label, len(choices))]


def _by_warp(label, type):
    """Warps in which no lane, every lane, or some lanes differ from the rest."""
    lanes = (_below(label, 4) * (2 ** BITS[type] // 4 + 1)).reshape(-1, 32)
    lanes[::2] = lanes[::2, :1]
    return (lanes & 1 if type == "pred" else lanes).astype(raw(type)).ravel()


def _members(label):
    """Member masks that split each warp into two groups, except for every fourth warp."""
    masks = seeded(label, (THREADS // 32, 1))
    masks[::4] = 0
    return np.where(masks >> np.arange(32, dtype=np.uint32) & 1, masks, ~masks).ravel()


_KINDS = {
    "bits": lambda label, type: seeded(label, THREADS, raw(type)),
    "count": lambda label, type: _pick(label, np.array([*range(68), 127, 128, 255], np.uint32)),
    "lane": lambda label, type: _below(label, 32).astype(np.uint32),
    "offset": lambda label, type: _below(label, 19).astype(np.uint32) - 9,
    "small": lambda label, type: _floats(label, type, -4, 0),
    "angle": lambda label, type: _floats(label, type, -9, 1),
    "whole": lambda label, type: _pick(label, _exactly(range(-4, 5), type)),
    "special": lambda label, type: _pick(
        label,
        np.concatenate([_exactly([*range(-4, 5)] * 9 + [np.inf, -np.inf], type), _edges(type, 2)[9:10]]),
    ),
    "subnormal": lambda label, type: _floats(label, type, -1100, -1100),
    "zero": lambda label, type: np.zeros(THREADS, raw(type)),
    "extreme": lambda label, type: _below(label, 2**15).astype(np.uint32) + (2**31 - 2**14),
    "votes": _by_warp,
    "members": lambda label, type: _members(label),
}


def operand(kind, type, position, arity, width=None):
    """One value for each thread. A register of `width` bits is filled with as many of the type as fit."""
    lane = "f32" if type == "tf32" else lane_type(type)
    width = width or BITS[type]
    if BITS[lane] < 8 and lane != "pred":
        lane = "u8"

    def make(index):
        label = f"{kind} {lane} {position} {index}"
        values = _anything(label, lane, position, arity) if kind == "_" else _KINDS[kind](label, lane)
        return np.roll(values, 37 * index)

    lanes = [make(index) for index in range(width // BITS[lane])]
    return lanes[0] if len(lanes) == 1 else np.stack(lanes, axis=1).view(f"u{width // 8}").ravel()
