"""An operand that exists only in this file runs on every main loop and every row layout."""

from dataclasses import dataclass

import numpy as np
import pytest

from ptxgen.dtypes import f16, f16x2, f32, u32
from ptxgen.ptx import fma
from ptxgen.registry.matmul.operands.base import Factors
from ptxgen.registry.matmul.operands.packed import PackedRows, TableType, Unpacking
from ptxgen.testing import assert_correct
from tests.unit.matmul.axes import LAYOUTS, ROUTED, kernel_of


@dataclass(frozen=True)
class TwoBits(PackedRows):
    """A weight is (code - 1.5) * step, with an f16 step for each 64."""

    bits, mma_bits, mma_type, group = 2, 16, "f16", 64

    @property
    def tables(self):
        return {"steps": TableType(f16, lambda entry: entry.load().to(f32))}

    def unpack(self, entries, b, rows):
        def register(word, at, row):
            # Under the exponent of 256, a code counts in quarters.
            quarters = (word >> at & 0x00030003 | 0x5C005C00).view(f16x2)
            return fma(quarters - 256.0, 4.0, -1.5).view(u32)

        return Unpacking(register, Factors(scales=entries["steps"]))

    def value(self, code, entries):
        return (code.to(f32) - 1.5) * entries["steps"]

    def dequantize(self, buffers):
        stored = (buffers["w"][..., None] >> np.arange(0, 8, 2) & 3).reshape(self.n, -1, 8, 8)
        steps = buffers["steps"][:, : self.n].T.repeat(self.group, axis=1)
        return ((stored.swapaxes(2, 3).reshape(self.n, -1) - 1.5) * steps)[:, : self.k]

    def sample(self, rng, matrices):
        return {"w": rng.integers(0, 256, (*matrices, self.n, self.codes.depth), np.uint8)}


MAIN_LOOPS = {
    "streaming": "mma,tile=8x16x1024,stages=3,swap",
    "simt": "fma,tile=4x8x16",
    "mma": "mma,tile=16x32x128,stages=3,part=16x16",
    "wgmma": "wgmma,tile=16x64x128,stages=3,swap",
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loop", MAIN_LOOPS)
def test_it_runs_on_every_main_loop_and_row_layout(loop, layout, device):
    assert_correct(kernel_of(TwoBits(24, 384), MAIN_LOOPS[loop], LAYOUTS[layout], m=11), device, checks=())


@pytest.mark.parametrize("loop", ["streaming", "simt"])
def test_it_serves_unsorted_experts(loop, device):
    assert_correct(kernel_of(TwoBits(24, 384), MAIN_LOOPS[loop], ROUTED, m=2), device, checks=())


@pytest.mark.parametrize("loop", MAIN_LOOPS)
def test_it_takes_a_gated_epilogue_and_a_reduction(loop, device):
    epilogue = "g = swiglu(acc); dict(y=g, total=sum(g, axis=1))"
    assert_correct(kernel_of(TwoBits(48, 256), MAIN_LOOPS[loop], m=9, epilogue=epilogue), device, checks=())
