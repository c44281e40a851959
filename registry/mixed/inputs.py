"""The buffers that the main loops read."""

import math

from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.dtypes import DType, f32, s32, u8
from ptxgen.expr import Size
from ptxgen.ptx import Builder, Index, Pointer, Value
from ptxgen.registry.gemm.operands import Operand
from ptxgen.registry.mixed.problem import MixedGemm
from ptxgen.registry.quantize.numbers import SCALE_TYPES, ZERO_TYPES


class Inputs:
    def __init__(self, b: Builder, p: MixedGemm, m: Size) -> None:
        layer, rows = p.layer, (*p.batch, b.size("x_rows") if p.gathers else m)

        def by_rows(name: str, dtype: DType, nbytes: int) -> Pointer:
            return b.input(name, dtype, (*rows, nbytes // dtype.bytes), align=math.gcd(nbytes, CHUNK_BYTES))

        def table(name: str, dtype: DType | None) -> Pointer | None:
            shape = (*layer.matrices, layer.groups(layer.group), layer.padded_n)
            return (
                b.input(name, dtype, shape, align=CHUNK_BYTES, read_early=p.constant_weights)
                if dtype
                else None
            )

        x = by_rows("x", layer.x.stored, layer.x_bytes)
        x_scales = (
            by_rows("x_scales", f32, layer.groups(layer.x_group) * f32.bytes) if layer.scales_x else None
        )
        indices = b.input("indices", s32, (m,)) if p.gathers else None
        w_shape = (*layer.matrices, layer.n, layer.padded_k * layer.w.bits // 8)
        w = b.input("w", u8, w_shape, align=CHUNK_BYTES, read_early=p.constant_weights)
        self.x = Operand(x, True, True, indices)
        self.x_scales = Operand(x_scales, True, True, indices) if x_scales else None
        self.w = Operand(w, False, True)
        self.scales = table("scales", SCALE_TYPES.get(layer.scales))
        self.zeros = table("zeros", ZERO_TYPES.get(layer.zeros))
        self.tensor_scale = (
            b.input("tensor_scale", f32, layer.matrices or (1,)) if layer.tensor_scale else None
        )

    def common_scale(self, b: Builder, matrix: Index, unit: float) -> Value:
        """What all of a tile's totals lack, when a weight of 1 was decoded as `unit`."""
        return self.tensor_scale[matrix].load() * (1 / unit) if self.tensor_scale else b.value(1 / unit, f32)
