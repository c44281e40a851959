"""Triton's matmul with TMA and wgmma. To refresh triton_matmul.ptx, run this with Triton 3.9, on any host."""

import os
from pathlib import Path

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, k):
    row, column = tl.program_id(0) * 64, tl.program_id(1) * 64
    acc = tl.zeros((64, 64), tl.float32)
    for at in range(0, k, 64):
        acc = tl.dot(a.load([row, at]), b.load([column, at]).T, acc)
    c.store([row, column], acc.to(tl.float16))


source = ASTSource(matmul, {**dict.fromkeys("abc", "tensordesc<fp16[64,64]>"), "k": "i32"})
kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_stages": 3})
Path(__file__).with_suffix(".ptx").write_text(kernel.asm["ptx"])
