"""The tensors of GPTQ and AWQ checkpoints, as layers and their buffers.

Both hold unsigned integers in int32 words, the first in the lowest bits; `scales` is `[groups, n]`, and
`qzeros` is packed along n. GPTQ packs `qweight[k, n]` along k. AWQ packs it along n, even columns first.
"""

from typing import Any, NamedTuple

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.registry.mixed.packing import numbers, pack, shaped
from ptxgen.registry.mixed.problem import FLOATS, Layer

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
    sort_columns: bool = False,
    **settings: Any,
) -> Packed:
    """`bits` and `group_size` are the checkpoint's. `settings` go to the `Layer`, as `activations` might.

    Zero points are stored less one, unless the checkpoint's format is gptq_v2. With act-order, `g_idx`
    scatters each group along k, and only `sort_columns` brings it together.
    """
    if bits not in (4, 8):
        raise UsageError(f"GPTQ weights of 4 and 8 bits can be packed, not those of {bits!r:.20}.")
    codes = _fields("qweight", numbers("qweight", qweight).T, bits)
    zeros = _fields("qzeros", qzeros, bits) + np.uint8(not v2) & (1 << bits) - 1
    k, group, order = codes.shape[1], _group(group_size, codes.shape[1]), None
    if g_idx is not None:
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
    return Packed(*_packed(codes, zeros, scales, bias, bits, group, settings), order)


def from_awq(
    qweight: Any, qzeros: Any, scales: Any, bias: Any = None, *, group_size: int = 128, **settings: Any
) -> Packed:
    """A 4-bit checkpoint whose version is "gemm". The keywords are as for `from_gptq`."""
    codes, zeros = (
        _fields(name, words, 4, _AWQ_FIELDS) for name, words in (("qweight", qweight), ("qzeros", qzeros))
    )
    return Packed(*_packed(codes.T, zeros, scales, bias, 4, _group(group_size, len(codes)), settings))


def _group(size: int, k: int) -> int:
    """A checkpoint says -1, or k, for a whole row."""
    if not isinstance(size, int | np.integer):
        raise UsageError(f"group_size must be a whole number, not {size!r:.20}.")
    return 0 if size in (-1, k) else size


def _fields(name: str, given: Any, bits: int, order: tuple[int, ...] = ()) -> Array:
    """Unpack along the rows."""
    words = numbers(name, given)
    if words.ndim != 2 or words.dtype not in (np.int32, np.uint32) or not words.size:
        raise UsageError(f"{name} must be a matrix of int32, not {words.dtype} of the shape {words.shape}.")
    fields = [(words >> bits * at).astype(np.uint8) & (1 << bits) - 1 for at in order or range(32 // bits)]
    return np.stack(fields, -1).reshape(len(words), -1)


def _packed(
    codes: Array, zeros: Array, scales: Any, bias: Any, bits: int, group: int, settings: dict[str, Any]
) -> tuple[Layer, dict[str, Array]]:
    """A symmetric checkpoint has every zero point in the middle of the range, and needs none of them."""
    (n, k), half, scales = codes.shape, 1 << bits - 1, numbers("scales", scales)
    is_symmetric = bool((zeros == half).all())
    read = {
        "n": n,
        "k": k,
        "weights": f"int{bits}",
        "group": group,
        "scales": next((name for name, dtype in FLOATS.items() if dtype.numpy == scales.dtype), "f32"),
        "zeros": "none" if is_symmetric else "int8",
        "bias": bias is not None,
    }
    if repeated := read.keys() & settings:
        raise UsageError(f"the checkpoint decides {min(repeated)}, so leave it out.")
    layer = Layer.parse(read | settings)
    for name, table in (("scales", scales), ("qzeros, once unpacked,", zeros)):
        shaped(
            f"for {n} x {k} weights in groups of {layer.group or k}, {name}",
            table,
            (layer.groups(layer.group), n),
        )
    signed, signed_zeros = ((array - np.uint8(half)).view(np.int8) for array in (codes, zeros.T))
    return layer, pack(layer, signed, scales.T, None if is_symmetric else signed_zeros, bias=bias)
