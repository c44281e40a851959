"""RMSNorm and LayerNorm."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ptxgen import options
from ptxgen.blocks.reduction_group import State
from ptxgen.blocks.row_tile import RowLaunch, RowTile
from ptxgen.dtypes import Array, DType
from ptxgen.errors import UsageError
from ptxgen.ptx import Builder, Value, fma, rsqrt, shuffle_xor, sigmoid, sqrt
from ptxgen.registry.common.row_options import MAX_ROW_LENGTH, ElementsPerThread, RowBuffers, RowOptions
from ptxgen.variant import Family

_PER_THREAD = ElementsPerThread(small_m=8, large_m=24, limit=32)
_DTYPE = options.options_of(RowOptions)["dtype"]


@dataclass(frozen=True)
class Norm(RowOptions):
    hidden_size: int = options.count(4096, "The elements in a row.", at_most=MAX_ROW_LENGTH)
    epsilon: float = options.real(1e-5, "Added to the mean square, under the root.")
    affine: bool = options.flag(True, "Multiply by gamma; LayerNorm also adds beta.")
    bias: bool = options.flag(True, "Add beta, if affine.")
    gamma_dtype: DType | None = options.parsed(
        None, "The type of gamma and beta, if not dtype.", _DTYPE.parse, _DTYPE.choices
    )
    out_dtype: DType | None = options.optional_type("The type of y, if not dtype.")
    add_after: bool = options.flag(False, "Add `residual` to the result, as a norm after a layer needs.")
    centred: bool = False
    """Whether the mean is subtracted first, which makes it LayerNorm."""
    residual: bool = False
    """Whether the input is x + residual, a sum that is also stored."""
    gated: bool = False
    precise: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.affine and (self.gamma_dtype or not self.bias):
            raise UsageError("gamma_dtype and bias have no effect without affine. Leave them out.")

    @property
    def weights(self) -> tuple[str, ...]:
        return ("gamma", "beta")[: self.affine * (1 + (self.centred and self.bias))]


def norm(b: Builder, p: Norm) -> None:
    buffers = RowBuffers(b, p, p.hidden_size)
    names = ("x", "residual") if p.residual else ("x",)
    inputs = [buffers.input(name) for name in names]
    # A gate multiplies the result, and a late residual is added to it.
    later = [buffers.input(name) for name in ["gate"] * p.gated + ["residual"] * p.add_after]
    weights = [buffers.per_column(name, p.gamma_dtype or p.dtype) for name in p.weights]
    aliases = [matrix.name for matrix in inputs + later] * (p.out_dtype in (None, p.dtype))
    outputs = [buffers.output(name, aliases, p.out_dtype) for name in ("y", "residual_out")[: len(names)]]
    rows = RowLaunch(b, p.schedule(b, p.hidden_size, _PER_THREAD), buffers.rows.count)
    index = buffers.rows.index(rows.index)

    b.comment("Read the row")
    factors = [rows.load(weight, in_order=p.small_m) for weight in weights]
    x, *residual = (rows.load(matrix[index], in_order=p.small_m) for matrix in inputs)
    last = [rows.load(matrix[index], in_order=p.small_m) for matrix in later]
    y = total = x.map(lambda v, r: v + r, *residual) if residual else x
    if p.centred:
        b.comment("Subtract its mean")
        mean = y.sum() / p.hidden_size
        y = y.map(lambda v: v - mean)

    b.comment("Find its root mean square")
    y = _divide_precisely(y, p) if p.precise else _divide(y, p)

    b.comment("Scale and store")
    if factors:
        y = y.map(fma if len(factors) == 2 else lambda v, gamma: v * gamma, *factors)
    if last:
        y = y.map((lambda v, z: v * (z * sigmoid(z))) if p.gated else lambda v, r: v + r, *last)
    rows.store(*((matrix[index], tile) for matrix, tile in zip(outputs, (y, total), strict=False)))


def _divide(x: RowTile, p: Norm) -> RowTile:
    scale = rsqrt(fma(x.sum_of_squares(), 1 / p.hidden_size, p.epsilon))
    return x.map(lambda v: v * scale)


def _divide_precisely(x: RowTile, p: Norm) -> RowTile:
    """Use compensated summation, in which a state is a sum and its rounding error."""

    def square(v: Value) -> State:
        rounded = v * v
        return rounded, fma(v, v, -rounded)

    total, lost = x.reduce(lambda values: _merge_sums([square(v) for v in values], 1), _merge_sums)
    root = sqrt((total + lost) / p.hidden_size + p.epsilon)
    return x.map(lambda v: v / root)


def _merge_sums(states: Sequence[State], lanes: int) -> State:
    state = reduce(_two_sum, states)
    for step in range(lanes.bit_length() - 1):
        state = _two_sum(state, [shuffle_xor(part, 1 << step) for part in state])
    return state


def _two_sum(first: State, second: State) -> State:
    """Knuth's TwoSum, whose rounding error comes out exactly, whichever operand is the larger."""
    (a, lost_a), (b, lost_b) = first, second
    total = a + b
    b_in_total = total - a
    error = (a - (total - b_in_total)) + (b - b_in_total)
    return total, error + (lost_a + lost_b)


def reference(
    p: Norm, x: Array, gamma: Any = 1.0, beta: Any = 0.0, residual: Any = 0.0, gate: Any = 0.0, **strides: int
) -> dict[str, Array]:
    total = x if p.add_after else x + residual
    centred = total - total.mean(axis=-1, keepdims=True) if p.centred else total
    y = centred / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + p.epsilon) * gamma + beta
    if p.gated:
        y = y * gate / (1 + np.exp(-gate))
    return {"y": y, "residual_out": total} if p.residual else {"y": y + residual}


NORM = Family(Norm, norm, reference, sample=lambda p, rng: p.sample_sizes)
