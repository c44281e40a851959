"""Triton's kernels for sm_100a and sm_120a. To refresh triton_blackwell.json.xz, run this with Triton 3.9.

It needs no GPU. For each name the file holds the PTX, and the threads, CTAs and shared bytes of its launch.
"""

import json
import lzma
import os
from pathlib import Path

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier


@triton.jit
def plain(a, b, c, k, m: tl.constexpr, n: tl.constexpr, depth: tl.constexpr, k_major: tl.constexpr):
    """c[m, n] = a @ b.T for a[m, k] and b[n, k], which without `k_major` are both stored transposed."""
    rows, columns, ks = tl.arange(0, m), tl.arange(0, n), tl.arange(0, depth)
    acc = tl.zeros((m, n), c.dtype.element_ty)
    for at in range(0, k, depth):
        if k_major:
            left = tl.load(a + rows[:, None] * k + (at + ks)[None, :])
            right = tl.load(b + columns[None, :] * k + (at + ks)[:, None])
        else:
            left = tl.load(a + rows[:, None] + (at + ks)[None, :] * m)
            right = tl.load(b + columns[None, :] + (at + ks)[:, None] * n)
        acc = tl.dot(left, right, acc, out_dtype=c.dtype.element_ty)
    tl.store(c + rows[:, None] * n + columns[None, :], acc)


@triton.jit
def tma(a, b, c, k, tiles, specialize: tl.constexpr):
    """A persistent CTA takes `tiles` tiles down the rows of c = a @ b.T."""
    m: tl.constexpr = a.block_shape[0]
    for tile in tl.range(0, tiles, flatten=specialize, warp_specialize=specialize):
        acc = tl.zeros(c.block_shape, tl.float32)
        for at in range(0, k, a.block_shape[1]):
            acc = tl.dot(a.load([tile * m, at]), b.load([0, at]).T, acc)
        c.store([tile * m, 0], acc.to(tl.float16))


@triton.jit
def scaled(
    a,
    b,
    a_scales,
    b_scales,
    c,
    k,
    m: tl.constexpr,
    n: tl.constexpr,
    a_type: tl.constexpr,
    b_type: tl.constexpr,
):
    """c = (a · a_scales) @ (b · b_scales).T. FP4 comes two a byte, and e4m3 scales serve 16 values."""
    group: tl.constexpr = 16 if a_scales.dtype.element_ty == tl.float8e4nv else 32
    acc = tl.zeros((m, n), tl.float32)
    for at in range(0, k, 128):
        left, right = (
            _k_tile(a, m, k, at, 1 + (a_type == "e2m1")),
            _k_tile(b, n, k, at, 1 + (b_type == "e2m1")),
        )
        left_scales, right_scales = _k_tile(a_scales, m, k, at, group), _k_tile(b_scales, n, k, at, group)
        acc = tl.dot_scaled(left, left_scales, a_type, right.T, right_scales, b_type, acc)
    tl.store(c + tl.arange(0, m)[:, None] * n + tl.arange(0, n)[None, :], acc)


@triton.jit
def _k_tile(matrix, rows: tl.constexpr, k, at, each: tl.constexpr):
    """128 columns, of which an element serves `each`."""
    return tl.load(
        matrix + tl.arange(0, rows)[:, None] * (k // each) + at // each + tl.arange(0, 128 // each)
    )


@triton.jit
def attention(q, k, v, out, length, m: tl.constexpr):
    """out = softmax(q @ k.T) @ v in base 2, for m queries and heads of 64."""
    rows, lanes = tl.arange(0, m)[:, None] * 64, tl.arange(0, 64)
    queries = tl.load(q + rows + lanes)
    top, total = tl.full((m,), -float("inf"), tl.float32), tl.zeros((m,), tl.float32)
    acc = tl.zeros((m, 64), tl.float32)
    for at in range(0, length, 64):
        keys = (at + lanes[:, None]) * 64 + lanes
        scores = tl.dot(queries, tl.load(k + keys).T)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        acc = tl.dot(weights.to(tl.float16), tl.load(v + keys), acc * decay[:, None])
        top, total = higher, total * decay + tl.sum(weights, 1)
    tl.store(out + rows + lanes, acc / total[:, None])


@gluon.jit
def _offsets(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    down, across = (
        gl.arange(0, rows, gl.SliceLayout(1, layout)),
        gl.arange(0, columns, gl.SliceLayout(0, layout)),
    )
    return down[:, None] * columns + across[None, :]


@gluon.jit
def _barrier(count: gl.constexpr = 1, two_ctas: gl.constexpr = False):
    barrier = mbarrier.allocate_mbarrier(two_ctas=two_ctas)
    mbarrier.init(barrier, count)
    return barrier


@gluon.jit
def reshaped(x, y, stored: gl.constexpr, loaded: gl.constexpr):
    """y = x[128, 32], into tensor memory by one shape or by `tcgen05.cp`, and out by another shape."""
    memory = blackwell.allocate_tensor_memory(
        gl.float32, [128, 32], blackwell.TensorMemoryLayout((128, 32), 1)
    )
    layout: gl.constexpr = memory.get_reg_layout(instr_variant="32x32b" if stored == "cp" else stored)
    values = gl.load(x + _offsets(128, 32, layout))
    if stored == "cp":
        done = _barrier()
        staged = gl.allocate_shared_memory(gl.float32, [128, 32], gl.NVMMASharedLayout(128, 32), values)
        blackwell.fence_async_shared()
        blackwell.tcgen05_copy(staged, memory)
        blackwell.tcgen05_commit(done)
        mbarrier.wait(done, 0)
    else:
        memory.store(values)
    other: gl.constexpr = memory.get_reg_layout(instr_variant=loaded)
    gl.store(y + _offsets(128, 32, other), memory.load(other))


@gluon.jit
def _copied(scales):
    """From [128, 4] in global memory to tensor memory, by way of the order that `tcgen05.cp` takes."""
    values = gl.load(scales + _offsets(128, 4, gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0])))
    order: gl.constexpr = gl.SharedLinearLayout(
        [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    )
    staged = gl.allocate_shared_memory(gl.uint8, [128, 4], order, values)
    memory = blackwell.allocate_tensor_memory(gl.uint8, [128, 4], blackwell.TensorMemoryScalesLayout())
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(staged, memory)
    return memory, staged


@gluon.jit
def copied_scales(a, b, a_scales, b_scales, c):
    """As `scaled`, for one tile of MXFP8 that is 128 each way."""
    offsets = _offsets(128, 128, gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
    left = gl.allocate_shared_memory(
        gl.float8e4nv, [128, 128], gl.NVMMASharedLayout(128, 8), gl.load(a + offsets)
    )
    right = gl.allocate_shared_memory(gl.float8e4nv, [128, 128], left.layout, gl.load(b + offsets))
    acc = blackwell.allocate_tensor_memory(
        gl.float32, [128, 128], blackwell.TensorMemoryLayout((128, 128), 1)
    )
    done = _barrier()
    left_scales, left_staged = _copied(a_scales)
    right_scales, right_staged = _copied(b_scales)
    blackwell.tcgen05_mma_scaled(
        left, right.permute((1, 0)), acc, left_scales, right_scales, "e4m3", "e4m3", use_acc=False
    )
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0, deps=[left, right, left_staged, right_staged])
    gl.store(c + _offsets(128, 128, acc.get_reg_layout()), acc.load())


@gluon.jit
def pair(a, b, c, k):
    """c = a @ b.T by `cta_group::2`. Each CTA loads half of a's rows and half of b's."""
    m: gl.constexpr = a.block_shape[0]
    n: gl.constexpr = b.block_shape[0]
    left = gl.allocate_shared_memory(gl.float16, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(gl.float16, b.block_shape, b.layout)
    halves: gl.constexpr = blackwell.TensorMemoryLayout((m // 2, n), 1, cga_layout=[[1, 0]], two_ctas=True)
    acc = blackwell.allocate_tensor_memory(gl.float32, [m, n], halves)
    full, empty = _barrier(two_ctas=True), _barrier()
    for at in range(k // 64):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        blackwell.tma.async_load(a, [0, at * 64], full, left)
        blackwell.tma.async_load(b, [0, at * 64], full, right)
        mbarrier.wait(full, at & 1)
        blackwell.tcgen05_mma(left, right.permute((1, 0)), acc, use_acc=at > 0, mbarriers=[empty])
        mbarrier.wait(empty, at & 1)
    gl.store(c + _offsets(m, n, acc.get_reg_layout()), acc.load())


def compiled(function, sm, types, constants=(), **options):
    """The function's first arguments have these `types`, and the rest these values."""
    names = function.arg_names
    signature = dict(zip(names, [*types, *["constexpr"] * len(constants)], strict=True))
    divisible = {
        (i,): [["tt.divisibility", 16]] for i, name in enumerate(names[: len(types)]) if name != "tiles"
    }
    kind = GluonASTSource if function.is_gluon() else ASTSource
    source = kind(function, signature, dict(zip(names[len(types) :], constants, strict=True)), divisible)
    kernel = triton.compile(source, target=GPUTarget("cuda", sm, 32), options={"num_stages": 3, **options})
    launch = kernel.metadata
    return {
        "ptx": kernel.asm["ptx"],
        "threads": 32 * launch.num_warps,
        "ctas": launch.num_ctas,
        "shared_bytes": launch.shared,
    }


def _plain(inputs, acc, *constants, **options):
    return compiled(plain, 100, [f"*{inputs}", f"*{inputs}", f"*{acc}", "i32"], constants, **options)


def _tma(specialize):
    boxes = ["tensordesc<fp16[128,64]>", "tensordesc<fp16[128,64]>", "tensordesc<fp16[128,128]>"]
    return compiled(tma, 100, [*boxes, "i32", "i32"], [specialize])


def _scaled(sm, m, n, a_type, b_type, scales="u8"):
    types = ["*u8", "*u8", f"*{scales}", f"*{scales}", "*fp32", "i32"]
    return compiled(scaled, sm, types, [m, n, a_type, b_type])


def _pair(m, n):
    layout = "NVMMASharedLayout(128, 16, cga_layout=[[1, 0]])"
    boxes = [f"tensordesc<fp16[{rows},64],{layout}>" for rows in (m, n)]
    return compiled(pair, 100, [*boxes, "*fp32", "i32"], num_ctas=2)


def _attention(m):
    return compiled(attention, 100, ["*fp16", "*fp16", "*fp16", "*fp32", "i32"], [m])


KERNELS = {
    "f16": _plain("fp16", "fp32", 128, 64, 64, True),
    "f16_into_f16": _plain("fp16", "fp16", 128, 64, 32, True),
    "bf16_transposed": _plain("bf16", "fp32", 128, 128, 32, False, num_warps=8),
    "f16_64_rows": _plain("fp16", "fp32", 64, 32, 16, True),
    "tf32": _plain("fp32", "fp32", 128, 32, 32, True),
    "e4m3": _plain("fp8e4nv", "fp32", 128, 64, 64, True),
    "e5m2_transposed": _plain("fp8e5", "fp32", 128, 64, 64, False),
    "s8": _plain("i8", "i32", 128, 32, 128, True),
    "tma": _tma(specialize=False),
    "tma_specialized": _tma(specialize=True),
    "attention": _attention(128),
    "attention_64_rows": _attention(64),
    "mxfp8_by_mxfp4_sm_100": _scaled(100, 128, 128, "e4m3", "e2m1"),
    "copied_scales": compiled(copied_scales, 100, ["*fp8e4nv", "*fp8e4nv", "*u8", "*u8", "*fp32"]),
    "pair": _pair(256, 64),
    "pair_128_rows": _pair(128, 64),
}
for shape in ("16x64b", "16x128b", "16x256b"):
    KERNELS[f"load_{shape}"] = compiled(reshaped, 100, ["*fp32"] * 2, ["32x32b", shape])
for shape in ("16x256b", "cp"):
    KERNELS[f"store_{shape}"] = compiled(reshaped, 100, ["*fp32"] * 2, [shape, "32x32b"])
for sm, m, n in ((100, 128, 128), (120, 32, 32)):
    KERNELS[f"mxfp8_sm_{sm}"] = _scaled(sm, m, n, "e4m3", "e5m2")
    KERNELS[f"mxfp4_sm_{sm}"] = _scaled(sm, m, n, "e2m1", "e2m1")
    KERNELS[f"nvfp4_sm_{sm}"] = _scaled(sm, m, n, "e2m1", "e2m1", "fp8e4nv")

Path(__file__).with_suffix(".json.xz").write_bytes(lzma.compress(json.dumps(KERNELS).encode()))
