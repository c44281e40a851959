"""The forms of `tcgen05` that none of Triton's kernels has, against what the ISA says of them."""

import numpy as np
import pytest

from ptxgen.runtime import TensorMapOf
from ptxgen.sim import Finding
from tests.unit.sim import scaffold as s

SHAPE = 1 << 17 | 8 << 24
"""128 x 8, in an instruction descriptor."""


def after(instruction, tile, start=0):
    """The first 8 columns of tensor memory, which hold `start` before one thread runs the instruction."""
    body = f"""{s.initialize(1)} {s.allocate(32)} mov.b32 %r0, {start};
        tcgen05.st.sync.aligned.32x32b.x8.b32 [%r101], {{{", ".join(["%r0"] * 8)}}};
        {s.STORED} {s.BEFORE_SYNC} {s.fill(4096)} {s.AFTER_SYNC} {s.descriptor("%d0", 0)}
        @%first {instruction}; {s.COMMIT} {s.wait()} {s.AFTER_SYNC}
        tcgen05.ld.sync.aligned.32x32b.x8.b32 {s.registers(8)}, [%r101];
        {s.LOADED} {s.CTA_SYNC} {s.free(32)} {s.store_registers(8)}"""
    y = np.zeros((128, 8), np.uint32)
    s.run(s.kernel(body, "sm_100a"), tile, y)
    return y


@pytest.mark.parametrize(
    ("bits", "rest", "expected"),
    [
        (0, "0", 64),
        (1 << 13, "1", -64 + 8),
        (1 << 14, "1", -64 + 8),
        (3 << 13, "1", 64 + 8),
        (0, "{0, 0, 0, 0}, 1, 2", 64 + 8 / 4),
    ],
)
def test_negation_and_the_scale_of_d(bits, rest, expected):
    mma = f"tcgen05.mma.cta_group::1.kind::f16 [%r100], %d0, %d0, {SHAPE | 1 << 4 | bits}, {rest}"
    assert (after(mma, np.full(2048, 2, np.float16), "0f41000000").view(np.float32) == expected).all()


@pytest.mark.parametrize(("saturates", "expected"), [(False, 2**31 + 31), (True, 2**31 - 1)])
def test_integers_wrap_or_saturate(saturates, expected):
    mma = f"tcgen05.mma.cta_group::1.kind::i8 [%r100], %d0, %d0, {SHAPE | 2 << 4 | saturates << 3}, 1"
    assert (after(mma, np.ones(4096, np.uint8), 2**31 - 1) == expected).all()


def test_a_copy_of_one_chunk_a_row():
    tile = np.arange(1024, dtype=np.uint32)
    copied = after("tcgen05.cp.cta_group::1.128x128b [%r100+4], %d0", tile)
    assert (copied[:, 4:] == tile.reshape(16, 2, 8, 4)[:, 0].reshape(128, 4)).all()
    assert not copied[:, :4].any()


def test_a_multicast_to_odd_ctas_signals_their_even_peers():
    body = f"""{s.initialize(1)} {s.CLUSTER_SYNC} and.b32 %r0, %block, 1;
        setp.eq.u32 %p0, %r0, 1; @%p0 bra ODD;
        {s.expect(512)} setp.eq.and.u32 %p1, %block, 0, %first; mov.b16 %h0, 10; mov.b32 %r1, 0;
        @%p1 cp.async.bulk.tensor.1d.{s.TO_SHARED}.multicast::cluster.cta_group::2
            [%tile], [%map, {{%r1}}], [%signal], %h0;
        {s.wait()}
        ODD: {s.CLUSTER_SYNC} @%p0 ld.shared.b32 %r2, [%word]; @%p0 st.global.b32 [%yword], %r2;"""
    x, y = np.arange(1, 129, dtype=np.uint32), np.zeros((4, 128), np.uint32)
    s.run(s.kernel(body, "sm_100a"), x, y, TensorMapOf(x.copy(), (128,)), grid=4, cluster=4)
    assert (y == np.outer([0, 1, 0, 1], x)).all()


@pytest.mark.parametrize(
    ("instruction", "found"),
    [
        (f"tcgen05.mma.ws.cta_group::1.kind::f16 [%r100], %d0, %d0, {SHAPE}, 0", "unsupported.*no .ws"),
        (
            f"tcgen05.mma.cta_group::1.kind::f16 [%r100], %d0, %d0, {SHAPE}, {{1, 0, 0, 0}}, 0",
            "unsupported.*lanes",
        ),
        (
            f"tcgen05.mma.cta_group::1.kind::f8f6f4 [%r100], %d0, %d0, {SHAPE | 3 << 7}, 0",
            "unsupported.*6-bit",
        ),
        (
            f"tcgen05.mma.cta_group::2.kind::f16 [%r100], %d0, %d0, {SHAPE}, 0",
            "malformed.*the same .cta_group",
        ),
    ],
)
def test_what_is_not_modelled_is_said_so(instruction, found):
    with pytest.raises(Finding, match=f"^{found}"):
        after(instruction, np.zeros(4096, np.uint8))
