"""Quantising fused behind RMSNorm and behind a gated activation, whose results stay in f32 registers."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.blocks.reduction_group import WARP, State, reduce_lanes
from ptxgen.blocks.row_tile import RowLaunch, RowTile, RowVector, RowVectors, sum_of_squares
from ptxgen.dtypes import Array, DType, f32
from ptxgen.epilogue import Epilogue
from ptxgen.epilogue.arithmetic import compute
from ptxgen.epilogue.gated import GATED_INPUTS, of_two_tensors, parse_gated
from ptxgen.epilogue.lowering import lower
from ptxgen.epilogue.terms import Term, in_order
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Value, fma, maximum, rsqrt, select
from ptxgen.registry.common.row_options import ElementsPerThread, RowBuffers, RowOptions
from ptxgen.registry.quantize.activations import (
    CODE_TYPES,
    CodeBuffers,
    GroupLaunch,
    Quantize,
    amax_of,
    reference_amax,
    reference_codes,
    thread_amax,
)
from ptxgen.registry.quantize.numbers import LARGEST
from ptxgen.variant import Family

_PER_THREAD = ElementsPerThread(small_m=8, large_m=24, limit=32)
_DTYPE = options.options_of(RowOptions)["dtype"]
_MAX_NORM_GROUP = 512
"""A warp holds a group as one vector in each lane, and longer vectors would leave too few registers."""
_MIN_AMAX = np.float32(2.0**-100)
"""A smaller amax counts as this one, so that the largest code divided by it stays finite."""
_GATED_LIMITS = {"int8": 2e-2, "e4m3": 5e-2, "e5m2": 5e-2, "int4": 0.1}
"""An activation is approximate, so a rare near-tie rounds the other way. Two int4 codes count as one byte."""


@dataclass(frozen=True)
class _Fused(Quantize):
    to: str = options.choice("int8", "The type of the codes. int4 comes two a byte.", CODE_TYPES)


def _scaling(p: _Fused, amax: Value) -> tuple[Value, Value]:
    """From the bits of a group's amax, give its scale and the factor that turns its values into codes."""
    bound = maximum(amax, int(_MIN_AMAX.view(np.uint32))).view(f32)
    return select(amax == 0, 0.0, bound * (1 / LARGEST[p.to])), LARGEST[p.to] / bound


def _reference(p: _Fused, values: Array) -> dict[str, Array]:
    """This computes in f32, as the kernels do, so that the same values get the same codes."""
    values = values.astype(np.float32)
    amax, largest = reference_amax(p, values), np.float32(LARGEST[p.to])
    bound = np.maximum(amax, _MIN_AMAX)
    ratios = values * (largest / bound)[..., np.arange(p.k) // p.length]
    return {"codes": reference_codes(p, ratios), "scales": np.where(amax == 0, 0, bound / largest)}


@dataclass(frozen=True)
class NormQuantize(_Fused):
    epsilon: float = options.real(1e-5, "Added to the mean square, under the root.")
    affine: bool = options.flag(True, "Multiply by gamma.")
    gamma_dtype: DType | None = options.parsed(
        None, "The type of gamma, if not dtype.", _DTYPE.parse, _DTYPE.choices
    )
    residual: bool = options.flag(False, "Normalise x + residual, and store that sum as residual_out.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma_dtype and not self.affine:
            raise UsageError("gamma_dtype has no effect without affine. Leave it out.")
        if self.groups > 1 and (self.group.bit_count() > 1 or self.group > _MAX_NORM_GROUP):
            raise UsageError(
                f"behind a norm, a group is a power of two up to {_MAX_NORM_GROUP}, not {self.group}. "
                "Quantise in a launch of its own."
            )
        if self.k % self.vector:
            raise UsageError(
                f"behind a norm, groups of {self.group} need rows that are a multiple of {self.vector} long, "
                f"not {self.k}. Quantise in a launch of its own."
            )

    @property
    def vector(self) -> int:
        """Vectors are long enough for one warp to hold a group."""
        return max(super().vector, self.group // WARP if self.groups > 1 else 1)


def norm_quantize(b: Builder, p: NormQuantize) -> None:
    """Dividing a row by its root mean square changes no code, so only the scales are divided by it."""
    buffers, names = RowBuffers(b, p, p.k), ("x", "residual")[: 1 + p.residual]
    inputs = [buffers.input(name) for name in names]
    weights = [buffers.per_column("gamma", p.gamma_dtype or p.dtype)] if p.affine else []
    outputs = CodeBuffers(b, p, buffers.rows)
    residual_out = buffers.output("residual_out", may_alias=names) if p.residual else None
    lanes = p.group // p.vector if p.groups > 1 else 1
    rows = RowLaunch(b, p.schedule(b, p.k, _PER_THREAD, lanes, p.vector), buffers.rows.count)
    index = buffers.rows.index(rows.index)

    b.comment("Read the row")
    gamma = [rows.load(weight, in_order=p.small_m) for weight in weights]
    x, *residual = (rows.load(matrix[index], in_order=p.small_m) for matrix in inputs)
    total = x.map(operator.add, *residual) if residual else x
    y = total.map(operator.mul, *gamma) if gamma else total

    b.comment("Find its root mean square" + ", and its amax" * (p.groups == 1))
    squares, *row_amax = _statistics(total, y) if p.groups == 1 else [total.sum_of_squares()]
    inverse_rms = rsqrt(fma(squares, 1 / p.k, p.epsilon))
    codes, scales = outputs.codes[rows.index], outputs.scales.cast(f32, (buffers.rows.count, p.groups))
    scales, sums = scales[rows.index], None if residual_out is None else residual_out[index]

    def store_scale(amax: Value, group: Value | int, where: Value) -> Value:
        scale, factor = _scaling(p, amax)
        (scales + group).store(scale * inverse_rms, where)
        return factor

    def quantize_group(vector: RowVector) -> Value:
        amax, first = warp_reduce(thread_amax(vector.values(y)), maximum, lanes), b.lane % lanes == 0
        group = vector.base // p.group + vector.offset // p.group
        return store_scale(amax, group, first if vector.inside is None else first & vector.inside)

    b.comment("Round and store")
    row_factor = store_scale(row_amax[0], 0, rows.leader) if row_amax else None
    for vectors in rows.spans("store"):
        for vector, values in [(vector, vector.values(y)) for vector in vectors]:  # all loads come first
            factor = quantize_group(vector) if row_factor is None else row_factor
            outputs.store(codes, vector, [value * factor for value in values])
            if sums is not None:
                vector.store(sums, vector.values(total))


def _statistics(x: RowTile, y: RowTile) -> State:
    """Reduce x's sum of squares and the bits of y's amax together. Both are 0 past the row's end."""

    def summarise(vectors: RowVectors) -> State:
        xs, ys = ([value for vector in vectors for value in vector.values(tile)] for tile in (x, y))
        return sum_of_squares(xs), thread_amax(ys)

    def merge(states: Sequence[State], lanes: int) -> State:
        squares, amaxes = zip(*states, strict=True)
        return reduce_lanes(squares, operator.add, lanes), reduce_lanes(amaxes, maximum, lanes)

    return x.rows.reduce(summarise, merge)


def norm_reference(
    p: NormQuantize, x: Array, gamma: Any = 1.0, residual: Any = 0.0, **strides: int
) -> dict[str, Array]:
    total = x + residual
    results = _reference(p, total.astype(np.float32) * np.asarray(gamma, np.float32))
    results["scales"] = results["scales"] / np.sqrt(np.mean(total**2, axis=-1, keepdims=True) + p.epsilon)
    return results | {"residual_out": total} if p.residual else results


@dataclass(frozen=True)
class GatedQuantize(_Fused):
    activation: Epilogue = options.parsed(
        Epilogue("swiglu"), "swiglu, geglu, or an expression of gate and up.", parse_gated
    )


def gated_quantize(b: Builder, p: GatedQuantize) -> None:
    (result,) = lower(of_two_tensors(p.activation).graph, quick=False).values()
    steps, groups = in_order([result]), GroupLaunch(b, p, GATED_INPUTS)
    tiles = dict(zip(GATED_INPUTS, groups.inputs, strict=True))

    def activate(vector: RowVector) -> list[Value]:
        def read(leaf: Term) -> Sequence[Value]:
            return vector.values(tiles[leaf.detail.name])

        return [b.value(value, f32) for value in compute(b, steps, read)[result]]

    b.comment("Activate it, and find its amax")
    y = RowTile(groups.rows, activate)
    scale, factor = _scaling(p, amax_of(y))
    groups.store(y.map(lambda value: value * factor), scale)


def gated_reference(p: GatedQuantize, gate: Array, up: Array, **strides: int) -> dict[str, Array]:
    interleaved = np.stack([gate, up], axis=-1).reshape(-1, 2 * p.k)
    (y,) = p.activation.reference(interleaved, {}).values()
    return _reference(p, y.reshape(gate.shape))


NORM_QUANTIZE = Family(
    NormQuantize, norm_quantize, norm_reference, lambda p, rng: p.sample_sizes, lambda p: {"codes": 0.0}
)
GATED_QUANTIZE = Family(
    GatedQuantize,
    gated_quantize,
    gated_reference,
    lambda p, rng: p.sample_sizes,
    lambda p: {"codes": _GATED_LIMITS[p.to]},
)
