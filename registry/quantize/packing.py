"""From plain arrays to the buffers of a `MixedGemm`."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ptxgen.dtypes import Array, DType, f32
from ptxgen.errors import UsageError
from ptxgen.registry.common.sizes import cdiv
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import FLOATS, NUMBERS, SCALE_TYPES, ZERO_TYPES

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
"""The value of each e2m1 code."""
E8M0_BIAS = 127


def pack(
    layer: Layer | Mapping[str, Any] | str,
    weights: Any,
    scales: Any = None,
    zeros: Any = None,
    tensor_scale: Any = None,
    bias: Any = None,
) -> dict[str, Array]:
    """Pack a layer into the kernel's buffers, by name. With experts, each array has a leading axis.

    `weights` is `[n, k]`: values that the layer's type holds exactly, so integers are signed. `scales` and
    `zeros` are `[n / block, k / group]`, rounded up. For a float type of 8 bits or fewer, uint8 holds
    its bytes, as in checkpoints: e2m1 weights are then `[n, k / 2]`, the first in the low bits.
    """
    layer = Layer.parse(layer)
    given = {"scales": scales, "zeros": zeros, "tensor_scale": tensor_scale, "bias": bias}
    for name, array in given.items():
        setting, cure = getattr(layer, name), "give" if array is None else "omit"
        if (setting in ("none", False)) != (array is None):
            raise UsageError(f"the layer has {name}={setting}, so {cure} {name}.")
    buffers = {"w": _pack_weights(layer, numbers("weights", weights))}
    if scales is not None:
        buffers["scales"] = _pack_table(layer, "scales", numbers("scales", scales), SCALE_TYPES[layer.scales])
        if layer.x.scales == "e4m3":
            table = buffers["scales"].swapaxes(-1, -2)
            _require("scales", table >= 0, table, "the unsigned e4m3 that nvfp4 activations need")
    if zeros is not None:
        buffers["zeros"] = _pack_table(layer, "zeros", numbers("zeros", zeros), ZERO_TYPES[layer.zeros])
    if tensor_scale is not None:
        each = np.atleast_1d(numbers("tensor_scale", tensor_scale))
        buffers["tensor_scale"] = _stored(
            "tensor_scale", shaped("tensor_scale", each, layer.matrices or (1,)), f32
        )
    if bias is not None:
        buffers["bias"] = _stored(
            "bias", shaped("bias", numbers("bias", bias), (*layer.matrices, layer.n)), layer.result
        )
    return buffers


def pack_int4(values: Any) -> Array:
    """Pack activations from -8 to 7, two to a byte, with the first in the low bits."""
    codes = _integers("activations", numbers("activations", values), bits=4).view(np.uint8)
    if not codes.ndim or codes.shape[-1] % 2:
        raise UsageError(f"int4 activations need rows of even length, not the shape {codes.shape}.")
    return pack_nibbles(codes)


def pack_nibbles(codes: Array) -> Array:
    """Put the low four bits of each two uint8 codes into one byte, the first in the low bits."""
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4


def numbers(name: str, given: Any) -> Array:
    """Convert a numpy array, a torch tensor or a list to a numpy array of real numbers."""
    try:
        array = _from_torch(given) if _is_torch(given) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} must be a numpy array: {error}") from None
    if not np.can_cast(array.dtype, np.float64):
        raise UsageError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def _is_torch(given: object) -> bool:
    return isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_torch(tensor: Any) -> Array:
    """torch will not hand bf16 or FP8 to numpy, so those are passed as bits and viewed with ml_dtypes."""
    import ml_dtypes  # imported late, since that takes longer than emitting a kernel

    torch, name = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    tensor = tensor.detach().cpu().resolve_neg()
    dtype = np.uint8 if name == "float4_e2m1fn_x2" else getattr(ml_dtypes, name, None)
    if dtype is None:
        return np.asarray(tensor)
    return np.asarray(tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)).view(dtype)


def shaped(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape != shape:
        raise UsageError(f"{name} must have the shape {shape}, not {array.shape}.")
    return array


def _pack_weights(layer: Layer, weights: Array) -> Array:
    """Pack weights as `matmul/operands/packed.py` describes, in elements as wide as an activation."""
    rows, bits, width = (*layer.matrices, layer.n), layer.w.bits, layer.x.bits
    codes = np.zeros((*rows, layer.padded_k), np.uint8)
    codes[..., : layer.k] = _codes(layer, weights)
    each = 128 // width
    by_field = codes.reshape(-1, layer.w.run // each, each)
    elements = np.zeros((len(by_field), layer.w.run * bits // 128, each), "<u2" if width == 16 else np.uint8)
    for field in range(by_field.shape[1]):
        (chunk, at), code = divmod(field * bits, width), by_field[:, field].astype(elements.dtype)
        elements[:, chunk] |= code << at
        if at + bits > width:
            elements[:, chunk + 1] |= code >> width - at
    packed = elements.reshape(*rows, -1).view(np.uint8)
    return packed if width > 4 else pack_nibbles(packed)


def _codes(layer: Layer, weights: Array) -> Array:
    """Check the weights, and give each one's code in a byte of its own."""
    shape, bits = (*layer.matrices, layer.n, layer.k), layer.w.bits
    if layer.weights == "e2m1" and weights.dtype == np.uint8:
        pairs = shaped("e2m1 weights in uint8", weights, (*shape[:-1], cdiv(layer.k, 2)))
        return np.stack([pairs & 15, pairs >> 4], -1).reshape(*shape[:-1], -1)[..., : layer.k]
    shaped("weights", weights, shape)
    if layer.weights == "e2m1":
        codes = np.searchsorted(E2M1[:7], np.abs(weights.astype(np.float32))) + 8 * (weights < 0)
        _require("weights", E2M1[codes] == weights, weights, "e2m1")
        return np.asarray(codes, np.uint8)
    if layer.w.mantissa:
        return _stored("weights", weights, NUMBERS[layer.weights].stored).view(np.uint8)
    twos_complement = _integers("weights", weights, bits).view(np.uint8) & (1 << bits) - 1
    return twos_complement ^ (1 << bits - 1) * layer.stores_unsigned


def _pack_table(layer: Layer, name: str, table: Array, dtype: DType) -> Array:
    """Store scales or zero points with an entry for every row of weights, and n as the last axis."""
    shaped(name, table, (*layer.matrices, cdiv(layer.n, layer.block), layer.groups(layer.group)))
    stored = _exponents(table) if getattr(layer, name) == "e8m0" else _stored(name, table, dtype)
    packed = np.zeros((*layer.matrices, table.shape[-1], layer.padded_n), dtype.numpy)
    packed[..., : layer.n] = stored.swapaxes(-1, -2)[..., np.arange(layer.n) // layer.block]
    return packed


def _exponents(scales: Array) -> Array:
    if scales.dtype == np.uint8:
        _require("scales", scales != 255, scales, "e8m0, where it means NaN")
        return scales
    fractions, exponents = np.frexp(scales.astype(np.float64))
    _require("scales", (fractions == 0.5) & (abs(exponents - 1) <= E8M0_BIAS), scales, "e8m0")
    return np.asarray(exponents - 1 + E8M0_BIAS, np.uint8)


def _integers(name: str, values: Array, bits: int) -> Array:
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int8)
    half = 1 << bits - 1
    _require(
        name,
        (whole == values) & (whole >> bits - 1 == whole >> 7),
        values,
        f"int{bits}, from {-half} to {half - 1}",
    )
    return whole


def _stored(name: str, values: Array, dtype: DType) -> Array:
    """Convert values to `dtype`. Only f32, f16 and bf16 may round them, and never a scale to zero."""
    if values.dtype == np.uint8 and dtype.is_float and dtype.bits == 8:
        values = values.view(dtype.numpy)
    wide = values.astype(np.float64)
    with np.errstate(all="ignore"):
        stored = wide.astype(dtype.numpy)
    back = stored.astype(np.float64)
    may_round = (dtype in FLOATS.values()) & ((back != 0) | ("scale" not in name))
    _require(name, np.isfinite(back) & ((back == wide) | may_round), values, dtype.name)
    return stored


def _require(name: str, fits: Array, values: Array, kind: str) -> None:
    if not fits.all():
        index = tuple(int(i) for i in np.unravel_index(fits.argmin(), fits.shape))
        raise UsageError(f"{name}{list(index)} is {values[index]}, which is no finite value of {kind}.")
