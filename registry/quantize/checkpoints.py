"""The tensors of checkpoints, as layers and their buffers.

GPTQ and AWQ hold unsigned integers in int32 words, the first in the lowest bits; `scales` is `[groups, n]`,
and `qzeros` is packed along n. GPTQ packs `qweight[k, n]` along k. AWQ packs it along n, even columns first.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.registry.quantize.grouping import Grouping, find_grouping
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import FLOATS
from ptxgen.registry.quantize.packing import numbers, pack, shaped

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)
"""The position in an AWQ word of each of eight neighbouring columns."""
_V1_OFFSETS = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
"""The words that GPTQModel subtracts to take 1 from each field. For 3 bits its three words are reversed."""


class Packed(NamedTuple):
    layer: Layer
    buffers: dict[str, Array]
    order: Array | None = None
    """If the weights' columns were sorted, the kernel must be given `x[:, order]`. -1 marks padding."""


def from_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    bias: Any = None,
    *,
    bits: int = 4,
    group_size: int = 128,
    v2: bool = False,
    v1_zeros: Literal["word", "field"] | None = None,
    sort_columns: bool = False,
    **settings: Any,
) -> Packed:
    """Pack a GPTQ layer. `bits` and `group_size` are the checkpoint's, and `settings` go to the `Layer`.

    Zero points are stored less one, unless the checkpoint's format is gptq_v2. `v1_zeros` says whether the
    writer subtracted from the whole "word", as is assumed, or from each "field". With act-order, `g_idx`
    scatters each group along k, and only `sort_columns` brings it together. One rank's share is its rows of
    `qweight` and `g_idx`, with the whole `qzeros` and `scales`.
    """
    if not isinstance(bits, int | np.integer) or bits not in _V1_OFFSETS:
        raise UsageError(f"GPTQ weights of 2, 3, 4 and 8 bits can be packed, not those of {bits!r:.20}.")
    if v1_zeros not in (None, "word", "field"):
        raise UsageError(f'v1_zeros must be "word" or "field", not {v1_zeros!r:.20}.')
    codes = unpack_words("qweight", numbers("qweight", qweight).T, bits)
    zeros = unpack_words("qzeros", qzeros, bits) if v2 else _v1_zeros(qzeros, bits, v1_zeros)
    grouping = find_grouping(codes.shape[1], group_size, g_idx, len(zeros), sort_columns)
    return _from_unsigned(codes, zeros, scales, bias, bits, grouping, settings)


def from_awq(
    qweight: Any, qzeros: Any, scales: Any, bias: Any = None, *, group_size: int = 128, **settings: Any
) -> Packed:
    """Pack a 4-bit AWQ layer whose version is "gemm". The keywords are as for `from_gptq`."""
    codes, zeros = (
        unpack_words(name, words, 4, _AWQ_FIELDS)
        for name, words in (("qweight", qweight), ("qzeros", qzeros))
    )
    return _from_unsigned(codes.T, zeros, scales, bias, 4, find_grouping(len(codes), group_size), settings)


def unpack_words(name: str, given: Any, bits: int, order: tuple[int, ...] = ()) -> Array:
    """Unpack the unsigned fields along each row of an int32 matrix. A field may straddle two words."""
    words = numbers(name, given)
    if words.ndim != 2 or words.dtype not in (np.int32, np.uint32) or not words.size:
        raise UsageError(f"{name} must be a matrix of int32, not {words.dtype} of the shape {words.shape}.")
    (rows, count), period = words.shape, math.lcm(bits, 32) // 32
    runs = np.pad(words.view(np.uint32), ((0, 0), (0, -count % period))).reshape(rows, -1, period)

    def field(index: int) -> Array:
        word, at = divmod(index * bits, 32)
        rest = runs[..., word + 1] << 32 - at if at + bits > 32 else 0
        return np.asarray(runs[..., word] >> at | rest, np.uint8) & (1 << bits) - 1

    fields = np.stack([field(index) for index in order or range(32 * period // bits)], -1)
    return fields.reshape(rows, -1)[:, : 32 * count // bits]


def signed(codes: Array, bits: int) -> Array:
    """Recover signed integers that were stored with half their range added."""
    return (codes - np.uint8(1 << bits - 1)).view(np.int8)


def scale_type(scales: Array) -> str:
    """Name the type in which a layer can hold these scales without rounding them."""
    return next((name for name, dtype in FLOATS.items() if dtype.numpy == scales.dtype), "f32")


def layer_of(read: Mapping[str, Any], settings: Mapping[str, Any]) -> Layer:
    """Make a layer from what was `read` off a checkpoint, and the caller's other `settings`."""
    if repeated := read.keys() & settings:
        raise UsageError(f"the checkpoint decides {min(repeated)}, so leave it out.")
    return Layer.parse({**read, **settings})


def _v1_zeros(qzeros: Any, bits: int, rule: str | None) -> Array:
    """Read the zero points of GPTQ v1, which are stored less one.

    Older releases of GPTQModel subtract `_V1_OFFSETS` from whole words, so a zero point of 0 borrows from the
    next field. Later releases wrap each field on its own. A file does not say which wrote it.
    """
    mask = (1 << bits) - 1
    by_field = unpack_words("qzeros", qzeros, bits) + np.uint8(1) & mask
    if rule == "field":
        return by_field
    words = numbers("qzeros", qzeros).astype(np.uint32)
    by_word = unpack_words(
        "qzeros", words + np.resize(np.array(_V1_OFFSETS[bits], np.uint32), words.shape[1]), bits
    )
    if rule is None and bits == 3:
        # Here the two readings differ throughout, and only true zero points gather in the middle.
        word_spread, field_spread = (abs(zeros - mask / 2).mean() for zeros in (by_word, by_field))
        return by_word if 2 * word_spread < field_spread else by_field
    if rule is None and (by_word != by_field).any():
        warnings.warn(
            "this GPTQ v1 layer has zero points of 0, which writers store in two ways. It is read as if one "
            'was subtracted from whole words. Pass v1_zeros="word" to confirm that, or v1_zeros="field".',
            stacklevel=3,
        )
    return by_word


def _from_unsigned(
    codes: Array,
    zeros: Array,
    scales: Any,
    bias: Any,
    bits: int,
    grouping: Grouping,
    settings: dict[str, Any],
) -> Packed:
    """Pack unsigned codes. If every zero point is mid-range, the layer is symmetric and stores none."""
    (n, k), scales, zeros = codes.shape, numbers("scales", scales), signed(zeros, bits)
    for name, table in (("scales", scales), ("qzeros, once unpacked,", zeros)):
        shaped(
            f"for {n} x {k} weights in groups of {grouping.given or k}, {name}", table, (grouping.stored, n)
        )
    values, scales, points = grouping.apply(signed(codes, bits), scales.T, zeros.T if zeros.any() else None)
    read = {
        "n": n,
        "k": values.shape[1],
        "weights": f"int{bits}",
        "group": grouping.size,
        "scales": scale_type(scales),
        "zeros": "none" if points is None else "int8",
        "bias": bias is not None,
    }
    layer = layer_of(read, settings)
    return Packed(layer, pack(layer, values, scales, points, bias=bias), grouping.order)
