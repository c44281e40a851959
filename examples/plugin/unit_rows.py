"""L2 normalisation of rows, as a plugin of ptxgen."""

from dataclasses import dataclass

import numpy as np

import ptxgen
from ptxgen.blocks.reduce import warp_reduce
from ptxgen.dtypes import f32
from ptxgen.options import count, real
from ptxgen.ptx import fma, rsqrt


@dataclass(frozen=True)
class Parameters:
    dim: int = count(128, "the length of a row")
    epsilon: float = real(1e-6, "added to the sum of squares")


def build(b, p):
    rows = b.size("rows")
    x, y = b.input("x", f32, (rows, p.dim)), b.output("y", f32, (rows, p.dim))
    b.launch(grid=rows, block=32)
    acc = b.var(f32, 0)
    for i in b.range(b.lane, p.dim, 32):
        value = x[b.block.x, i].load()
        acc.set(fma(value, value, acc))
    scale = rsqrt(warp_reduce(acc) + p.epsilon)
    for i in b.range(b.lane, p.dim, 32):
        y[b.block.x, i].store(x[b.block.x, i].load() * scale)


def reference(p, x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + p.epsilon)


ptxgen.register(
    ptxgen.Variant(
        "UnitRows",
        ptxgen.Family(Parameters, build, reference),
        takes=["dim", "epsilon"],
        maths="y = x / sqrt(sum(x^2) + epsilon)",
        schedule="a warp for each row",
    )
)
