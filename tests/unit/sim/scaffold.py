"""Wraps a few lines of PTX in a whole kernel."""

from ptxgen.runtime import launch

_KERNEL = """\
.version 8.7
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 tile[];
.visible .entry k(.param .u64 x, .param .u64 y{tensor_map})
{{
.shared .align 8 .b64 signals[4];
.reg .b16 %h<8>;
.reg .b32 %r<160>, %t, %block, %tile, %signal, %word, %quad, %i, %q<4>;
.reg .b64 %d<8>, %x, %y, %xword, %yword, %xquad, %yquad, %map, %a;
.reg .pred %p<4>, %first, %more;
mov.u32 %t, %tid.x;
mov.u32 %block, %ctaid.x;
setp.eq.u32 %first, %t, 0;
mov.u32 %tile, tile;
mov.u32 %signal, signals;
mad.lo.u32 %word, %t, 4, %tile;
mad.lo.u32 %quad, %t, 16, %tile;
ld.param.u64 %x, [x];
ld.param.u64 %y, [y];
mov.u32 %i, %ntid.x;
mad.lo.u32 %i, %i, %block, %t;
mad.wide.u32 %xword, %i, 4, %x;
mad.wide.u32 %yword, %i, 4, %y;
mad.wide.u32 %xquad, %i, 16, %x;
mad.wide.u32 %yquad, %i, 16, %y;
{body}
ret;
}}
"""


def kernel(body, target="sm_90a"):
    """The entry `k(x, y)`, with a tensor map as a third parameter if the body uses %map.

    %xword, %yword and %word point at the thread's own 4 bytes of x, y and the shared tile; those with
    "quad" at its own 16. %signal points at room for four mbarriers. %first is true in thread 0.
    """
    mapped = "%map" in body
    return _KERNEL.format(
        target=target,
        tensor_map=", .param .align 64 .b8 map[128]" * mapped,
        body="mov.u64 %map, map;\ncvta.param.u64 %map, %map;\n" * mapped + body,
    )


def run(ptx, *args, device="sim", grid=1, block=128, shared_bytes=4096, **options):
    launch(ptx, "k", grid=grid, block=block, args=args, device=device, shared_bytes=shared_bytes, **options)


def registers(count, first=0):
    return "{" + ", ".join(f"%r{first + index}" for index in range(count)) + "}"


def _each_vector(nbytes, base, body):
    """A loop over the tile's 16-byte vectors, with %i at each and %a at the same offset from `base`."""
    return f"""{{
        .reg .b32 %offset;
        mul.lo.u32 %offset, %t, 16;
        NEXT: setp.lt.u32 %more, %offset, {nbytes};
        @!%more bra DONE;
        add.u32 %i, %offset, %tile;
        mad.wide.u32 %a, %block, {nbytes}, {base};
        mad.wide.u32 %a, %offset, 1, %a;
        {body}
        mov.u32 %i, %ntid.x;
        mad.lo.u32 %offset, %i, 16, %offset;
        bra NEXT;
        DONE:
    }}"""


def fill(nbytes):
    """Copies the CTA's share of x to the tile, ready for any reader."""
    move = "ld.global.v4.b32 {%q0, %q1, %q2, %q3}, [%a];\nst.shared.v4.b32 [%i], {%q0, %q1, %q2, %q3};"
    return _each_vector(nbytes, "%x", move) + "\nfence.proxy.async;\nbar.sync 0;\n"


def dump(nbytes):
    """Copies the tile to the CTA's share of y."""
    move = "ld.shared.v4.b32 {%q0, %q1, %q2, %q3}, [%i];\nst.global.v4.b32 [%a], {%q0, %q1, %q2, %q3};"
    return _each_vector(nbytes, "%y", move) + "\n"


def store_registers(count):
    """Each thread's first registers become its row of y."""
    stores = (f"st.global.b32 [%a+{4 * index}], %r{index};\n" for index in range(count))
    row = f"mov.u32 %i, %ntid.x;\nmad.lo.u32 %i, %i, %block, %t;\nmad.wide.u32 %a, %i, {4 * count}, %y;\n"
    return row + "".join(stores)


def initialize(count, barrier="%signal"):
    return f"@%first mbarrier.init.shared.b64 [{barrier}], {count};\nfence.proxy.async;\n"


def expect(nbytes):
    return f"@%first mbarrier.arrive.expect_tx.shared.b64 _, [%signal], {nbytes};\n"


def wait(parity=0, barrier="%signal"):
    return (
        f"{{ SPIN: mbarrier.try_wait.parity.shared.b64 %more, [{barrier}], {parity}; @!%more bra SPIN; }}\n"
    )


CTA_SYNC = "bar.sync 0;\n"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;\n"
BULK_WAIT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;\n"
TO_SHARED = "shared::cluster.global.mbarrier::complete_tx::bytes"


def allocate(columns, group=1):
    """Warp 0, where %p3 is true, allocates tensor memory. %r100 is its address, and %r101 the warp's own."""
    return f"""setp.lt.u32 %p3, %t, 32;
        @%p3 tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [%signal+24], {columns};
        {CTA_SYNC} ld.shared.b32 %r100, [%signal+24];
        and.b32 %r101, %t, 96; mad.lo.u32 %r101, %r101, 65536, %r100;
    """


def free(columns, group=1):
    return f"@%p3 tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 %r100, {columns};\n"


def descriptor(register, offset):
    """Of rows of 32 bytes at this offset in the tile, unswizzled: as [rows / 8, 2, 8, 16 bytes]."""
    return f"""add.u32 %i, %tile, {offset}; bfe.u32 %i, %i, 4, 14; cvt.u64.u32 {register}, %i;
        or.b64 {register}, {register}, {8 << 16 | 16 << 32 | 1 << 46};
    """


BEFORE_SYNC, AFTER_SYNC = "tcgen05.fence::before_thread_sync;\n", "tcgen05.fence::after_thread_sync;\n"
LOADED, STORED = "tcgen05.wait::ld.sync.aligned;\n", "tcgen05.wait::st.sync.aligned;\n"
COMMIT = "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%signal];\n"
