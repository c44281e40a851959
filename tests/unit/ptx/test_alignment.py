"""The manifest asks for the alignment that the kernel's accesses need."""

import numpy as np
import pytest

from ptxgen import Builder, EmitError, Program, UsageError
from ptxgen.blocks.vectors import load_floats
from ptxgen.dtypes import f16, f32, u32, u64
from ptxgen.ptx.module import finish


def started(target="sm_90"):
    b = Builder(target)
    b.launch(1, 32)
    return b


def argument(b, name):
    return next(each for each in finish(b, "Test", "test", {}).manifest["arguments"] if each["name"] == name)


def stage(b):
    return b.shared("stage", u32, (256,))


ACCESSES = {
    "element": (2, lambda b, x: x[b.lane].load()),
    "widest known": (2, lambda b, x: load_floats(x[8 * b.lane], 8)),
    "cast": (4, lambda b, x: x[2 * b.lane].cast(u32).load()),
    "cast, then index": (8, lambda b, x: x.cast(u64)[b.lane].load()),
    "constant index": (4, lambda b, x: x[6].cast(u32).load()),
    "unknown index": (4, lambda b, x: x[b.scalar("i", u32)].cast(u32).load()),
    "vector": (8, lambda b, x: x[4 * b.lane].load_vector(4)),
    "store": (16, lambda b, x: x.cast(u32)[4 * b.lane].store([b.lane] * 4)),
    "widest of several": (8, lambda b, x: (x.cast(u64).load(), x.cast(u32).load())),
    "escape hatch": (8, lambda b, x: b.asm("ld.global.v2.u32", x[4 * b.lane], returns=[u32, u32])),
    "atomic": (4, lambda b, x: b.asm("red.global.add.noftz.f16x2", x[2 * b.lane], b.lane)),
    "cp.async": (16, lambda b, x: b.asm("cp.async.cg.shared.global", stage(b), x[8 * b.lane], 16)),
    "bulk copy": (16, lambda b, x: b.asm("cp.async.bulk.global.shared::cta.bulk_group", x, stage(b), 64)),
    "computed address": (4, lambda b, x: x.at(x.address + 4).cast(u32).load()),
    "second choice": (4, lambda b, x: b.input("z", f16, (8,)).unless(b.lane == 0, x).cast(u32).load()),
    "rounded down": (2, lambda b, x: x.at(x.address & 2**64 - 4).cast(u32).load()),
}


@pytest.mark.parametrize("access", ACCESSES)
def test_a_wide_access_raises_the_buffers_alignment(access):
    b, (alignment, write) = started(), ACCESSES[access]
    write(b, b.inout("x", f16, (256,)))
    assert argument(b, "x")["alignment"] == alignment


@pytest.mark.parametrize(
    "cause, write",
    [
        ("needs `align=4`", lambda b: b.input("x", f16, (64,), align=2)[2 * b.lane].cast(u32).load()),
        ("needs `align=16`", lambda b: b.shared("s", f32, (128,), align=4)[4 * b.lane].load_vector(4)),
        ("misaligned", lambda b: b.input("x", f16, (65,))[2 * b.lane + 1].cast(u32).load()),
        ("misaligned", lambda b: b.input("x", f16, (4, 65))[1, 2 * b.lane].cast(u32).load()),
        (
            "misaligned",
            lambda b: b.asm("ldmatrix.sync.aligned.m8n8.x1.shared.b16", stage(b)[2], returns=[u32]),
        ),
        (
            r"stride `\(n \+ 1\)` to be a multiple of 2",
            lambda b: b.input("x", f16, (32, b.size("n") + 1))[b.lane, 0].cast(u32).load(),
        ),
    ],
)
def test_what_no_alignment_of_the_buffer_could_mend_is_refused(cause, write):
    with pytest.raises(EmitError, match=cause):
        write(started())


@pytest.mark.parametrize(
    "declared, index, multiple",
    [
        (1, lambda b: (b.block.x, 4 * b.lane), 4),
        (3, lambda b: (b.block.x, 4 * b.lane), 12),
        (8, lambda b: (b.block.x, 4 * b.lane), 8),
        (1, lambda b: (2 * b.block.x, 4 * b.lane), 2),
        (1, lambda b: (0, 4 * b.lane), 1),
        (1, lambda b: (b.block.x, b.scalar("first_aligned", u32)), 1),
    ],
)
def test_a_run_time_stride_must_keep_rows_aligned(declared, index, multiple):
    b = started()
    b.input("x", f32, (8, b.size("n", multiple_of=declared)))[index(b)].load_vector(4)
    assert argument(b, "n").get("multiple_of", 1) == multiple


def test_a_call_keeps_to_what_was_raised(device):
    b = started("sm_80")
    x, y = b.input("x", f16, (32, b.size("n"))), b.output("y", u32, (32,))
    y[b.lane].store(x[b.lane, 0].cast(u32).load())
    module = finish(b, "Pairs", "pairs", {})
    program, values = Program(module.ptx, module.manifest), np.arange(128, dtype=np.float16).reshape(32, 4)
    np.testing.assert_array_equal(program(x=values, device=device), values.view(np.uint32)[:, 0])
    with pytest.raises(UsageError, match="multiple of 2"):
        program(x=values[:, :3].copy(), device=device)
