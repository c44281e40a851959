"""The tensors of checkpoints, as layers and their buffers.

GPTQ and AWQ hold unsigned integers in int32 words, the first in the lowest bits; `scales` is `[groups, n]`,
and `qzeros` is packed along n. GPTQ packs `qweight[k, n]` along k. AWQ packs it along n, even columns first.
"""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import FLOATS
from ptxgen.registry.quantize.packing import numbers, pack, shaped

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in a word each of eight columns is."""


class Packed(NamedTuple):
    layer: Layer
    buffers: dict[str, Array]
    order: Array | None = None
    """If the weights' columns were sorted, the kernel must be given `x[:, order]`."""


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
    """`bits` and `group_size` are the checkpoint's. `settings` go to the `Layer`, as `activations` might.

    Zero points are stored less one, unless the checkpoint's format is gptq_v2. `v1_zeros` says whether the
    writer subtracted from the whole "word", as is assumed, or from each "field". With act-order, `g_idx`
    scatters each group along k, and only `sort_columns` brings it together.
    """
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise UsageError(f"GPTQ weights of 4 and 8 bits can be packed, not those of {bits!r:.20}.")
    if v1_zeros not in (None, "word", "field"):
        raise UsageError(f'v1_zeros must be "word" or "field", not {v1_zeros!r:.20}.')
    codes = unpack_words("qweight", numbers("qweight", qweight).T, bits)
    zeros = unpack_words("qzeros", qzeros, bits) if v2 else _v1_zeros(qzeros, bits, v1_zeros)
    group = group_of(group_size, codes.shape[1])
    codes, order = in_group_order(codes, g_idx, group, sort_columns)
    return _from_unsigned(codes, zeros, scales, bias, bits, group, settings)._replace(order=order)


def from_awq(
    qweight: Any, qzeros: Any, scales: Any, bias: Any = None, *, group_size: int = 128, **settings: Any
) -> Packed:
    """A 4-bit checkpoint whose version is "gemm". The keywords are as for `from_gptq`."""
    codes, zeros = (
        unpack_words(name, words, 4, _AWQ_FIELDS)
        for name, words in (("qweight", qweight), ("qzeros", qzeros))
    )
    return _from_unsigned(codes.T, zeros, scales, bias, 4, group_of(group_size, len(codes)), settings)


def group_of(size: object, k: int) -> int:
    """The `group` of a layer. A checkpoint says -1, or k, for a whole row."""
    if not isinstance(size, int | np.integer):
        raise UsageError(f"group_size must be a whole number, not {size!r:.20}.")
    return 0 if size in (-1, k) else int(size)


def unpack_words(name: str, given: Any, bits: int, order: tuple[int, ...] = ()) -> Array:
    """The unsigned fields along each row of a matrix of int32."""
    words = numbers(name, given)
    if words.ndim != 2 or words.dtype not in (np.int32, np.uint32) or not words.size:
        raise UsageError(f"{name} must be a matrix of int32, not {words.dtype} of the shape {words.shape}.")
    fields = [(words >> bits * at).astype(np.uint8) & (1 << bits) - 1 for at in order or range(32 // bits)]
    return np.stack(fields, -1).reshape(len(words), -1)


def signed(codes: Array, bits: int) -> Array:
    """The integers that were stored with half their range added."""
    return (codes - np.uint8(1 << bits - 1)).view(np.int8)


def in_group_order(codes: Array, g_idx: Any, group: int, sort_columns: bool) -> tuple[Array, Array | None]:
    """`codes[n, k]` with each group's columns together, and their order if that took sorting."""
    if g_idx is None:
        return codes, None
    k, order = codes.shape[1], None
    groups = shaped("g_idx", numbers("g_idx", g_idx), (k,))
    if (groups[1:] < groups[:-1]).any():
        if not sort_columns:
            raise UsageError(
                "this checkpoint uses act-order. Pass sort_columns=True, and give the kernel x[:, order]."
            )
        order = np.argsort(groups, kind="stable")
        codes, groups = codes[:, order], groups[order]
    if (groups != np.arange(k) // (group or k)).any():
        raise UsageError(f"g_idx does not make groups of {group or k}; check group_size.")
    return codes, order


def scale_type(scales: Array) -> str:
    """The `scales` of a layer that holds these floats without rounding them."""
    return next((name for name, dtype in FLOATS.items() if dtype.numpy == scales.dtype), "f32")


def layer_of(read: Mapping[str, Any], settings: Mapping[str, Any]) -> Layer:
    """Make a layer from what was `read` off a checkpoint, and the caller's other `settings`."""
    if repeated := read.keys() & settings:
        raise UsageError(f"the checkpoint decides {min(repeated)}, so leave it out.")
    return Layer.parse({**read, **settings})


def _v1_zeros(qzeros: Any, bits: int, rule: str | None) -> Array:
    """GPTQModel long subtracted 0x11111111 (0x01010101 for 8 bits) from each word, so a zero point of 0
    borrows from the next field. Its later releases wrap each field alone. A file does not say which it has.
    """
    mask = (1 << bits) - 1
    by_field = unpack_words("qzeros", qzeros, bits) + np.uint8(1) & mask
    if rule == "field":
        return by_field
    words = numbers("qzeros", qzeros).astype(np.uint32) + np.uint32(0xFFFFFFFF // mask)
    by_word = unpack_words("qzeros", words, bits)
    if rule is None and (by_word != by_field).any():
        warnings.warn(
            "this GPTQ v1 layer has zero points of 0, which writers store in two ways. It is read as if one "
            'was subtracted from whole words. Pass v1_zeros="word" to confirm that, or v1_zeros="field".',
            stacklevel=3,
        )
    return by_word


def _from_unsigned(
    codes: Array, zeros: Array, scales: Any, bias: Any, bits: int, group: int, settings: dict[str, Any]
) -> Packed:
    """A symmetric checkpoint has every zero point in the middle of the range, and needs none of them."""
    (n, k), scales, zeros = codes.shape, numbers("scales", scales), signed(zeros, bits)
    read = {
        "n": n,
        "k": k,
        "weights": f"int{bits}",
        "group": group,
        "scales": scale_type(scales),
        "zeros": "int8" if zeros.any() else "none",
        "bias": bias is not None,
    }
    layer = layer_of(read, settings)
    for name, table in (("scales", scales), ("qzeros, once unpacked,", zeros)):
        shaped(
            f"for {n} x {k} weights in groups of {layer.group or k}, {name}",
            table,
            (layer.groups(layer.group), n),
        )
    return Packed(
        layer, pack(layer, signed(codes, bits), scales.T, zeros.T if zeros.any() else None, bias=bias)
    )
