"""Quantising a matrix to a layer's scheme by rounding to nearest (RTN), with no calibration."""

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import UsageError
from ptxgen.registry.quantize.layer import Layer
from ptxgen.registry.quantize.numbers import FLOATS, LARGEST, SCALE_TYPES, ZERO_TYPES
from ptxgen.registry.quantize.packing import E8M0_BIAS, pack


def round_to(layer: Layer, matrix: Array) -> dict[str, Array]:
    """Round an f32 `[n, k]` matrix to a layer without experts, and give its packed buffers."""
    starts = range(0, layer.n, layer.block), range(0, layer.k, layer.group or layer.k)

    def each_block(reduce: np.ufunc, values: Array) -> Array:
        """Reduce each block, with 0 counted among its values, since a zero point must represent 0."""
        found = reduce.reduceat(reduce.reduceat(values, starts[1], axis=1), starts[0], axis=0)
        return np.asarray(reduce(found, 0), np.float64)

    def spread(table: Array) -> Array:
        rows, groups = np.arange(layer.n) // layer.block, np.arange(layer.k) // starts[1].step
        return table.astype(np.float32)[rows][:, groups]

    low = each_block(np.minimum, matrix)
    high = each_block(np.maximum, matrix)
    largest = LARGEST[layer.weights]
    if layer.weights == "int1" and layer.zeros in FLOATS:
        # Of all levels ±a, those at the mean magnitude have the least squared error.
        sums, counts = (each_block(np.add, a) for a in (abs(matrix), np.ones_like(matrix)))
        low, high = -sums / counts, sums / counts
    if layer.zeros == "none":
        wanted = np.maximum(high, -low) / max(largest, 1)
    else:
        wanted = (high - low) / (2 * largest + 1)
    tensor_scale = np.float32(wanted.max() / LARGEST.get(layer.scales, 1)) if layer.tensor_scale else None
    common = float(tensor_scale or 1)
    scales = None if layer.scales == "none" else _rounded_up(wanted / common, layer.scales)
    steps = common * (np.ones_like(wanted) if scales is None else np.where(scales == 0, 1, scales))
    values, zeros = matrix / spread(steps), None
    if layer.zeros != "none":
        exact = -largest - 1 - low / steps
        zeros = (np.rint(exact) if layer.zeros == "int8" else exact).astype(ZERO_TYPES[layer.zeros].numpy)
        values += spread(zeros)
    return pack(layer, _nearest(layer, values), scales, zeros, tensor_scale)


def _rounded_up(scales: Array, kind: str) -> Array:
    """Round scales to values that the type holds. They go up, so that the largest weights stay in range."""
    if kind == "e8m0":
        return np.asarray(np.exp2(np.ceil(np.log2(np.maximum(scales, 2.0**-E8M0_BIAS)))))
    # A scale that only the rounding of the tensor's scale has raised must not take a whole step up.
    scales = scales * (1 - 2.0**-23)
    if kind == "uint8":
        return np.ceil(scales)
    with np.errstate(over="ignore"):
        nearest = scales.astype(SCALE_TYPES[kind].numpy)
    bits = nearest.view(f"u{nearest.itemsize}")
    stored = (bits + (nearest.astype(np.float64) < scales)).view(nearest.dtype).astype(np.float64)
    if not np.isfinite(stored).all():
        raise UsageError(
            f"these weights need a scale of {scales.max():.3g}, which {kind} cannot hold. "
            "Add tensor_scale to the scheme, or say scales=f32."
        )
    return np.asarray(stored)


def _nearest(layer: Layer, values: Array) -> Array:
    largest = LARGEST[layer.weights]
    if not layer.w.mantissa:
        return np.asarray(np.rint(values).clip(-largest - 1, largest), np.int8)
    if layer.weights != "e2m1":
        return np.asarray(values.clip(-largest, largest), layer.w.stored.numpy)
    sizes = np.abs(values).clip(0, largest)
    step = np.exp2(np.floor(np.log2(np.maximum(sizes, 1))) - layer.w.mantissa)
    return np.asarray(np.copysign(np.rint(sizes / step) * step, values))
