"""numpy helpers for the formats: bit fields, and rounding weights to codes."""

import numpy as np

from ptxgen.dtypes import Array


def split_bits(packed: Array, bits: int, run: int) -> Array:
    """Fields of `bits` bits from `[blocks, bytes]`, in GGUF's order.

    Each `run` of bytes gives all its lowest fields first, then all its next ones, and so on.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = packed.reshape(len(packed), packed.shape[1] // run, 1, run)
    fields: Array = runs >> shifts & np.uint8((1 << bits) - 1)
    return fields.reshape(len(packed), packed.shape[1] * 8 // bits)


def join_bits(fields: Array, bits: int, run: int) -> Array:
    """The inverse of `split_bits`. It takes the low `bits` of each field."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    low = fields.astype(np.uint8).reshape(-1, 8 // bits, run) & np.uint8((1 << bits) - 1)
    packed: Array = np.bitwise_or.reduce(low << shifts, axis=1)
    return packed


def split_fields(words: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of each word in turn, along the last axis, as uint32."""
    fields: Array = words.astype(np.uint32)[..., None] >> bits * np.arange(count, dtype=np.uint32)
    return (fields & np.uint32((1 << bits) - 1)).reshape(*words.shape[:-1], words.shape[-1] * count)


def join_fields(fields: Array, bits: int, count: int) -> Array:
    """The inverse of `split_fields`. It takes the low `bits` of each field."""
    low = fields.astype(np.uint32).reshape(*fields.shape[:-1], fields.shape[-1] // count, count)
    shifted = (low & np.uint32((1 << bits) - 1)) << bits * np.arange(count, dtype=np.uint32)
    words: Array = np.bitwise_or.reduce(shifted, axis=-1)
    return words


def scaled(codes: Array, scales: Array, zero: int = 0) -> Array:
    """scale * (code - zero) in f32, as `[blocks, groups, group]`, with one scale for each group."""
    per_group = scales.astype(np.float32).reshape(len(scales), scales[0].size if len(scales) else 1, 1)
    grouped = codes.reshape(*per_group.shape[:2], codes.shape[-1] // per_group.shape[1])
    weights: Array = (grouped.astype(np.float32) - np.float32(zero)) * per_group
    return weights


def times(factor: Array, multiples: Array) -> Array:
    """Each block's f16 factor times its integers, in f32."""
    products: Array = factor.astype(np.float32)[:, None] * multiples.astype(np.float32)
    return products


def ratio(values: Array, scale: Array) -> Array:
    """values / scale, and 0 where the scale is 0."""
    result: Array = np.divide(values, scale, out=np.zeros(values.shape, np.float32), where=scale != 0)
    return result


def rounded(values: Array, scale: Array, lowest: int, highest: int) -> Array:
    steps: Array = np.clip(np.rint(ratio(values, scale)), lowest, highest).astype(np.int16)
    return steps


def extreme(values: Array) -> Array:
    """The value of the largest magnitude along the last axis, with its sign."""
    return np.take_along_axis(values, np.abs(values).argmax(-1, keepdims=True), -1)


def two_levels(scales: Array, lowest: int, highest: int) -> tuple[Array, Array, Array]:
    """Scales `[blocks, groups, 1]` as an f16 for each block, integers, and the products of the two."""
    factor = (extreme(scales[..., 0]) / (lowest or highest)).astype(np.float16)
    multiples = rounded(scales[..., 0], factor, lowest, highest)
    return factor, multiples, times(factor[:, 0], multiples)[..., None]


def with_minima(weights: Array, top_code: int, top_multiple: int) -> tuple[Array, Array, Array, Array, Array]:
    """Weights as d * scale * code - dmin * minimum: gives d, scales, dmin, minima and codes."""
    dmin, minima, depths = two_levels(-np.minimum(weights.min(-1, keepdims=True), 0), 0, top_multiple)
    spans = np.maximum(weights.max(-1, keepdims=True) + depths, 0)
    d, scales, steps = two_levels(spans / top_code, 0, top_multiple)
    return d, scales, dmin, minima, rounded(weights + depths, steps, 0, top_code)
