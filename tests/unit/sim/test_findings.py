"""Each finding has a faulty kernel that raises it, and a fixed twin that differs in one edit and passes."""

import re

import numpy as np
import pytest

from ptxgen.runtime import TensorMapOf, to_device
from ptxgen.sim import Finding, Simulator
from ptxgen.sim.findings import IGNORABLE
from tests.unit.sim.scaffold import (
    AFTER_SYNC,
    BEFORE_SYNC,
    BULK_WAIT,
    CLUSTER_SYNC,
    COMMIT,
    CTA_SYNC,
    LOADED,
    STORED,
    TO_SHARED,
    allocate,
    descriptor,
    expect,
    fill,
    free,
    initialize,
    kernel,
    run,
    wait,
)

WRITE = "st.shared.b32 [%word], %t;"
READ = "ld.shared.b32 %r0, [%word];"
NEXT_WARP = "xor.b32 %r1, %word, 128;"
NEXT_LANE = "xor.b32 %r1, %word, 4;"
READ_OTHER = "ld.shared.b32 %r0, [%r1];"
LOW_WARPS = "setp.lt.u32 %p0, %t, 64;"
COPY = "cp.async.ca.shared.global [%word], [%xword], 4; cp.async.commit_group;"
BULK_LOAD = f"@%first cp.async.bulk.{TO_SHARED} [%tile], [%x], 512, [%signal];"
BULK_STORE = "@%first cp.async.bulk.global.shared::cta.bulk_group [%y], [%tile], 512;"
READY = initialize(1) + CTA_SYNC
PEER = "xor.b32 %r2, %block, 1; mapa.shared::cluster.u32 %r1, %word, %r2;"
DESCRIPTOR = "bfe.u32 %r9, %tile, 4, 14; cvt.u64.u32 %d0, %r9; or.b64 %d0, %d0, 0x1000080000;"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, %d0, %d0, 0, 1, 1, 0, 0;"
WGMMA_FENCE = "wgmma.fence.sync.aligned;"
WGMMA_COMMIT = "wgmma.commit_group.sync.aligned;"
WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
PRODUCT = fill(2048) + DESCRIPTOR + WGMMA_FENCE
WRITE_QUAD = "st.shared.v4.b32 [%quad], {%t, %t, %t, %t};"
FENCE = "fence.proxy.async;"
LDMATRIX = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%quad];"
BOX_LOAD = f"@%first cp.async.bulk.tensor.1d.{TO_SHARED} [%tile], [%map, {{0}}], [%signal];"
FILLED = initialize(1) + initialize(128, "%signal+8") + fill(2048)
RELEASE_STAGE = "mbarrier.arrive.shared.b64 _, [%signal+8];" + wait(0, "%signal+8") + expect(512)

# In each body, «faulty¦fixed» marks the difference, and ⚠ the instruction that the finding must point at.
TWINS = {
    "out-of-bounds": {
        "past a buffer": "⚠ld.global.b32 %r0, [%xword+«3588¦3584»];",
        "before a buffer": "⚠st.global.b32 [%yword+«-4¦0»], %t;",
        "a null pointer": "mov.u64 %d0, «0¦%x»; ⚠ld.b32 %r0, [%d0];",
        "a shared pointer used as global": f"{WRITE} cvt.u64.u32 %d0, %word; cvta.shared.u64 %d0, %d0; "
        "⚠ld«.global¦».b32 %r0, [%d0];",
        "past dynamic shared memory": "⚠st.shared.b32 [%word+«3588¦3584»], %t;",
        "past a static shared array": "@%first st.shared.b32 [signals+28], 0; "
        "⚠@%first st.shared.b32 [signals+«32¦28»], 0;",
        "past a local array": ".local .align 4 .b8 frame[16]; ⚠st.local.b32 [frame+«16¦12»], %t;",
        "past the parameters": "⚠ld.param.b32 %r0, [y+«8¦4»];",
        "the source of cp.async": "⚠cp.async.cg.shared.global [%quad], [%xquad+2064], 16«¦, 0»;",
        "the source of a bulk copy": READY
        + expect(512)
        + f"⚠@%first cp.async.bulk.{TO_SHARED} [%tile], [%x+«3600¦3584»], 512, [%signal];"
        + wait(),
    },
    "misaligned": {
        "a global vector": "⚠ld.global.v2.b32 {%r0, %r1}, [«%xword¦%xquad»];",
        "a shared word": "⚠st.shared.b32 [%quad+«2¦4»], %t;",
        "a row of ldmatrix": fill(4096) + "⚠ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%quad+«8¦16»];",
        "a bulk copy's size": fill(512) + "⚠" + BULK_STORE.replace("512", "«504¦496»") + BULK_WAIT,
        "a box in shared memory": READY
        + expect(512)
        + f"⚠@%first cp.async.bulk.tensor.1d.{TO_SHARED} [%tile+«64¦128»], [%map, {{0}}], [%signal];"
        + wait(),
        "a box's corner": READY
        + expect(512)
        + f"⚠@%first cp.async.bulk.tensor.1d.{TO_SHARED} [%tile], [%map, {{«2¦4»}}], [%signal];"
        + wait(),
    },
    "race": {
        "read after write": f"{WRITE} «¦{CTA_SYNC}» {NEXT_WARP} ⚠{READ_OTHER}",
        "write after read": f"{WRITE} {CTA_SYNC} {NEXT_WARP} {READ_OTHER} «¦{CTA_SYNC}» ⚠{WRITE}",
        "write after write": f"{WRITE} «¦{CTA_SYNC}» {NEXT_WARP} ⚠st.shared.b32 [%r1], 0;",
        "within one store": "⚠st.shared.b32 [%tile], «%t¦%block»;",
        "between lanes": f"{WRITE} «¦bar.warp.sync -1;» {NEXT_LANE} ⚠{READ_OTHER}",
        "too narrow a barrier": f"{WRITE} «bar.warp.sync -1;¦{CTA_SYNC}» {NEXT_WARP} ⚠{READ_OTHER}",
        "a barrier of other warps": f"{WRITE} shr.u32 %r2, %t, 6; bar.sync %r2, 64; "
        f"xor.b32 %r1, %word, «256¦128»; ⚠{READ_OTHER}",
        "arriving is not waiting": f"{WRITE} bar.«arrive¦sync» 1, 128; {NEXT_WARP} ⚠{READ_OTHER}",
        "overlapping bytes": f"{WRITE} {CTA_SYNC} st.shared.b8 [%word+1], %t; {NEXT_WARP} "
        "⚠ld.shared.«b16¦b8» %r0, [%r1];",
        "a read after atomics": f"{WRITE} {CTA_SYNC} red.shared.add.u32 [%tile], 1; «¦{CTA_SYNC}» "
        "⚠ld.shared.b32 %r0, [%tile];",
        "one lane arrives for its warp": initialize(4)
        + f"{CTA_SYNC} {WRITE} «¦bar.warp.sync -1;» elect.sync _|%p0, -1; "
        + f"@%p0 mbarrier.arrive.shared.b64 _, [%signal]; {wait()} {NEXT_WARP} ⚠{READ_OTHER}",
        "the wrong parity": initialize(128)
        + f"{CTA_SYNC} {WRITE} @!%first mbarrier.arrive.shared.b64 _, [%signal]; "
        + f"«¦@%first mbarrier.arrive.shared.b64 _, [%signal];» {wait('«1¦0»')} {NEXT_WARP} ⚠{READ_OTHER}",
        "an mbarrier's init": initialize(128) + f"«¦{CTA_SYNC}» ⚠mbarrier.arrive.shared.b64 _, [%signal];",
        "a flag without an order": f"{WRITE} {CTA_SYNC} @%first st.shared.b32 [%tile+4], 7; "
        "@%first st.«relaxed¦release».cta.shared.b32 [%tile], 1; "
        "SPIN: ld.acquire.cta.shared.b32 %r0, [%tile]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN; "
        "⚠ld.shared.b32 %r0, [%tile+4];",
    },
    "uninitialized": {
        "shared memory": f"{WRITE} {CTA_SYNC} ⚠ld.shared.b32 %r0, [%word+«4¦0»];",
        "half a word": "st.shared.«b16¦b32» [%word], %t; ⚠" + READ,
        "a register": "«¦mov.b32 %r0, 1;» ⚠add.u32 %r1, %r0, 1;",
        "a register in some lanes": "«@%first¦» mov.b32 %r0, 1; ⚠st.global.b32 [%yword], %r0;",
        "a guard": "«¦setp.eq.u32 %p0, %t, 1;» ⚠@%p0 bra END; END:",
        "a register through a move": "@%first mov.b32 %r0, 1; selp.b32 %r1, %r0, 0, «!¦»%first; "
        "mov.b32 %r2, %r1; ⚠st.global.b32 [%yword], %r2;",
        "a register through a shuffle": "elect.sync _|%p0, -1; @%p0 mov.b32 %r0, 1; "
        "shfl.sync.idx.b32 %r1, %r0, «1¦0», 31, -1; ⚠st.global.b32 [%yword], %r1;",
        "an mbarrier": f"«¦{READY}» ⚠@%first mbarrier.arrive.shared.b64 _, [%signal];",
        "wgmma's accumulators": PRODUCT
        + "⚠"
        + WGMMA.replace("%d0, 0,", "%d0, «1¦0»,")
        + WGMMA_COMMIT
        + WGMMA_WAIT,
    },
    "barrier": {
        "some warps skip it": f"{LOW_WARPS} @%p0 bra END; ⚠bar.sync 1«¦, 64»; END:",
        "some lanes have left": "«@%first ret;¦» ⚠bar.sync 0;",
        "too high a count": "⚠bar.sync 1, «160¦128»;",
        "unequal counts": f"{LOW_WARPS} selp.u32 %r0, 128, «96¦128», %p0; ⚠bar.sync 1, %r0;",
        "two arrivals": f"{LOW_WARPS} @%p0 bar.arrive 1, 128; ⚠@«¦!»%p0 bar.arrive 1, 128;",
        "a lane outside its mask": "⚠bar.warp.sync «0xffff¦0xffffffff»;",
        "lanes at different barriers": "«@%first bra END;¦» ⚠bar.warp.sync -1; END: bar.sync 0;",
        "ldmatrix with a lane missing": fill(2048)
        + "⚠«@!%first¦» ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%quad];",
        "part of a warpgroup": f"{PRODUCT} {LOW_WARPS} ⚠«@%p0¦» {WGMMA} {WGMMA_COMMIT} {WGMMA_WAIT}",
        "too many arrivals": READY + "⚠@%first mbarrier.arrive.shared.b64 _, [%signal], «2¦1»;",
    },
    "deadlock": {
        "too few arrivals": initialize("«129¦128»")
        + CTA_SYNC
        + "mbarrier.arrive.shared.b64 _, [%signal];"
        + wait().replace("mbarrier", "⚠mbarrier"),
        "too few bytes": READY + expect("«528¦512»") + BULK_LOAD + wait().replace("mbarrier", "⚠mbarrier"),
        "a flag that nobody sets": "«¦st.volatile.global.b32 [%y], 1;» "
        "SPIN: ⚠ld.volatile.global.b32 %r0, [%y]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN;",
    },
    "async": {
        "cp.async without its wait": f"{COPY} «¦cp.async.wait_group 0;» ⚠{READ}",
        "a barrier is no wait": f"{COPY} «¦cp.async.wait_all;» {CTA_SYNC} {NEXT_WARP} ⚠{READ_OTHER}",
        "a wait is no barrier": f"{COPY} cp.async.wait_all; «¦bar.warp.sync -1;» {NEXT_LANE} ⚠{READ_OTHER}",
        "one group too few": f"{COPY} cp.async.commit_group; cp.async.wait_group «2¦1»; ⚠{READ}",
        "a bulk load without its wait": f"{READY} {expect(512)} {BULK_LOAD} «{CTA_SYNC}¦{wait()}» ⚠{READ}",
        "changing a bulk store's source": f"{fill(512)} {BULK_STORE} «¦{BULK_WAIT}» {CTA_SYNC} ⚠{WRITE}",
        "leaving before a bulk store ends": f"{fill(512)} {BULK_STORE} «¦{BULK_WAIT}» ⚠ret;",
        "wgmma's accumulators too early": f"{PRODUCT} {WGMMA} {WGMMA_COMMIT} «¦{WGMMA_WAIT}» "
        "⚠st.global.b32 [%yword], %r2;",
        "wgmma without a commit": f"{PRODUCT} {WGMMA} «¦{WGMMA_COMMIT}» {WGMMA_WAIT} ⚠mov.b32 %r2, 0;",
        "overwriting wgmma's B": f"{PRODUCT} {WGMMA} {WGMMA_COMMIT} «¦{WGMMA_WAIT}» {CTA_SYNC} ⚠{WRITE}",
        "overwriting wgmma's registers": f"{PRODUCT} mov.b32 %r4, 0; "
        + WGMMA.replace("%d0,", "{%r4, %r4, %r4, %r4},", 1).replace(", 0;", ";")
        + f"{WGMMA_COMMIT} «¦{WGMMA_WAIT}» ⚠mov.b32 %r4, 1;",
        "wgmma without its fence": f"{fill(2048)} {DESCRIPTOR} «¦{WGMMA_FENCE}» ⚠{WGMMA}",
    },
    "proxy-fence": {
        "before a bulk store": f"{WRITE} «¦fence.proxy.async;» {CTA_SYNC} ⚠{BULK_STORE} {BULK_WAIT}",
        "before the write": f"fence.proxy.async; {WRITE} {CTA_SYNC} «¦@%first fence.proxy.async;» "
        f"⚠{BULK_STORE} {BULK_WAIT}",
        "before wgmma": f"{WRITE_QUAD} «¦fence.proxy.async.shared::cta;» {CTA_SYNC} {DESCRIPTOR} "
        f"{WGMMA_FENCE} ⚠{WGMMA}",
        "by readers before they release": f"{FILLED} {READ} «¦{FENCE}» {RELEASE_STAGE} ⚠{BULK_LOAD} {wait()}",
        "by the producer after it acquires": f"{FILLED} {READ} {RELEASE_STAGE} «¦@%first {FENCE}» "
        f"⚠{BULK_LOAD} {wait()}",
        "by the producer alone, before it acquires": f"{FILLED} {READ} @«¦!»%first {FENCE} "
        f"@%first {FENCE} {RELEASE_STAGE} ⚠{BULK_LOAD} {wait()}",
        "before the read": f"{FILLED} {FENCE} {LDMATRIX} «¦{FENCE}» {RELEASE_STAGE} ⚠{BOX_LOAD} {wait()}",
        "of global memory alone": f"{FILLED} {READ} fence.proxy.async.«global¦shared::cta»; {RELEASE_STAGE} "
        f"⚠{BULK_LOAD} {wait()}",
        "wgmma's reads need none": f"{FILLED} {DESCRIPTOR} {WGMMA_FENCE} {WGMMA} {WGMMA_COMMIT} {WGMMA_WAIT} "
        f"«{READ}¦» {RELEASE_STAGE} ⚠{BULK_LOAD} {wait()}",
        "a bulk store's reads need none": f"{FILLED} «{READ}¦» {BULK_STORE} {BULK_WAIT} {RELEASE_STAGE} "
        f"⚠{BULK_LOAD} {wait()}",
        "a copy over a store": f"{FILLED} {WRITE} «¦{FENCE}» {RELEASE_STAGE} ⚠{BULK_LOAD} {wait()}",
    },
    "grid-dependency": {
        "a read": "«¦griddepcontrol.wait;» ⚠ld.global.b32 %r0, [%yword];",
        "a write": "ld.global.b32 %r0, [%xword]; «¦griddepcontrol.wait;» ⚠st.global.b32 [%yword], %r0;",
        "another warp's wait": f"@%first griddepcontrol.wait; «¦{CTA_SYNC}» ⚠st.global.b32 [%yword], 0;",
    },
    "invalid": {
        "too large a source size": "⚠cp.async.ca.shared.global [%word], [%xword], 4, «8¦4»;",
        "no tensor map": f"{READY} {expect(512)} mov.u64 %d0, «%x¦%map»; "
        f"⚠@%first cp.async.bulk.tensor.1d.{TO_SHARED} [%tile], [%d0, {{0}}], [%signal]; {wait()}",
    },
    "trap": {"a failed assertion": "setp.eq.u32 %p0, %t, «127¦128»; ⚠@%p0 trap;"},
    "step-limit": {
        "a counter that misses its end": "mov.u32 %r0, 0; AGAIN: add.u32 %r0, %r0, 2; "
        "setp.ne.u32 %p0, %r0, «9¦10»; ⚠@%p0 bra AGAIN;"
    },
}

CLUSTER_TWINS = {
    "race": {
        "another CTA's write": f"{WRITE} «{CTA_SYNC}¦{CLUSTER_SYNC}» {PEER} "
        f"⚠ld.shared::cluster.b32 %r0, [%r1]; {CLUSTER_SYNC}",
        "a multicast over another CTA's reads": f"{initialize(1)} {WRITE} {CLUSTER_SYNC} {READ} {FENCE} "
        f"«{CTA_SYNC}¦{CLUSTER_SYNC}» {expect(512)} setp.eq.and.u32 %p0, %block, 0, %first; "
        "mov.b16 %h0, 3; "
        f"⚠@%p0 cp.async.bulk.{TO_SHARED}.multicast::cluster [%tile], [%x], 512, [%signal], %h0; {wait()}",
    },
    "out-of-bounds": {
        "a CTA that has exited": "setp.eq.u32 %p0, %block, 0; «@%p0 ret;¦» "
        f"{PEER} ⚠st.shared::cluster.b32 [%r1], 0; {CLUSTER_SYNC}",
        "a rank outside the cluster": "mapa.shared::cluster.u32 %r1, %word, «2¦%block»; "
        "⚠st.shared::cluster.b32 [%r1], 0;",
    },
    "barrier": {"a wait without an arrival": "«¦barrier.cluster.arrive;» ⚠barrier.cluster.wait;"},
}

PUT = "tcgen05.st.sync.aligned.32x32b.x8.b32 [%r101], {%t, %t, %t, %t, %t, %t, %t, %t};"
GET = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r101];"
F16_128X8 = 1 << 4 | 1 << 17 | 8 << 24
READY = f"{initialize(1)} {allocate(32)} {descriptor('%d0', 0)} {fill(4096)}"
DONE, END = f"{COMMIT} {wait()} {AFTER_SYNC}", f"{LOADED} {STORED} {CTA_SYNC} {free(32)}"
ALLOC = "@%p3 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%tile],"
SCALED = "@%first tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%r100+8], %d0, %d0,"
WARP_SCALED = (
    "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0 {%r0, %r1, %r2, %r3}, "
    "{%t, %t, %t, %t}, {%t, %t}, {%t, %t, %t, %t},"
)


def mma(described=F16_128X8, adds=0, at="%r100", group=1, by="%first"):
    return f"@{by} tcgen05.mma.cta_group::{group}.kind::f16 [{at}], %d0, %d0, {described}, {adds};"


TWINS["thread-fence"] = {
    "a load after the wait for an MMA": f"{READY} {mma()} {COMMIT} {wait()} «¦{AFTER_SYNC}» ⚠{GET} {END}",
    "an MMA after other warps' stores": f"{READY} {PUT} {STORED} «¦{BEFORE_SYNC}» {CTA_SYNC} {AFTER_SYNC} "
    f"⚠{mma(adds=1)} {DONE} {END}",
    "an MMA after another thread's": f"{READY} {mma()} {BEFORE_SYNC} {CTA_SYNC} «¦{AFTER_SYNC}» "
    f"setp.eq.u32 %first, %t, 64; ⚠{mma(adds=1)} {DONE} {END}",
}
TWINS["async"] |= {
    "accumulators before their commit": f"{READY} {mma()} «{CTA_SYNC} {AFTER_SYNC}¦{DONE}» ⚠{GET} "
    f"«{DONE}¦» {END}",
    "a commit by another thread": f"{READY} {mma()} setp.eq.u32 %p0, %t, «1¦0»; "
    f"{DONE.replace('%first', '%p0')} ⚠{GET} {END}",
    "an operand of a tcgen05.mma": f"{READY} {mma()} {CTA_SYNC} «¦{DONE}» ⚠{WRITE} «{DONE}¦» {END}",
    "an MMA of another shape": f"{READY} {mma()} ⚠{mma(f'«{F16_128X8 + (1 << 17)}¦{F16_128X8}»')} "
    f"{DONE} {END}",
    "a load after a store": f"{READY} {PUT} «¦{STORED}» ⚠{GET} {END}",
    "an MMA over a load": f"{READY} {PUT} {STORED} {GET} «¦{LOADED}» {BEFORE_SYNC} {CTA_SYNC} {AFTER_SYNC} "
    f"⚠{mma()} {DONE} {END}",
    "freeing what other warps use": f"{READY} {PUT} {STORED} «¦{CTA_SYNC}» ⚠{free(32)}",
}
TWINS["uninitialized"]["accumulators"] = f"{READY} ⚠{mma(adds='«1¦0»')} {DONE} {END}"
TWINS["proxy-fence"]["a tcgen05.mma"] = f"{READY} {WRITE} «¦{FENCE}» {CTA_SYNC} ⚠{mma()} {DONE} {END}"
TWINS["misaligned"]["accumulators"] = f"{READY} ⚠{mma(at='%r100+«65536¦0»')} {DONE} {END}"
TWINS["out-of-bounds"] |= {
    "another warp's lanes": f"{READY} «mov.b32 %r101, %r100;¦» ⚠{PUT} {END}",
    "columns past the allocation": f"{READY} ⚠{mma(at='%r100+«28¦24»')} {DONE} {END}",
    "tensor memory taken to start at 0": f"{READY} ⚠{mma(at='«0¦%r100»')} {DONE} {END}",
    "freed tensor memory": f"{READY} «{END}¦» ⚠{PUT} «¦{END}»",
}
TWINS["barrier"]["an allocation with no room"] = (
    f"{allocate(512)} {CTA_SYNC} «¦{free(512)}» ⚠{ALLOC} 512; {free(512)}"
)
TWINS["invalid"] |= {
    "48 columns": f"setp.lt.u32 %p3, %t, 32; ⚠{ALLOC} «48¦32»; @%p3 ld.shared.b32 %r100, [%tile]; {free(32)}",
    "a larger allocation": f"{allocate(32)} {free(32)} ⚠{ALLOC} «64¦32»; {free(32)}",
    "an allocation with no permit": f"{allocate(32)} {free(32)} "
    f"«@%p3 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;¦» ⚠{ALLOC} 32; {free(32)}",
    "freeing half": f"{allocate(64)} ⚠{free('«32¦64»')}",
    "an exit with tensor memory": f"{allocate(32)} «¦{free(32)}» ⚠ret;",
    "lanes with different addresses": f"{READY} «add.u32 %r101, %r101, %t;¦» ⚠{PUT} {END}",
    "a descriptor of wgmma's": f"{READY} «xor.b64 %d0, %d0, {1 << 46};¦» ⚠{mma()} {DONE} {END}",
    "an M of 96": f"{READY} ⚠{mma(f'«{F16_128X8 - (2 << 24)}¦{F16_128X8}»')} {DONE} {END}",
    "a reserved bit": f"{READY} ⚠{mma(f'«{F16_128X8 | 1 << 23}¦{F16_128X8}»')} {DONE} {END}",
    "scales in some lanes only": f"{READY} «¦and.b32 %t, %t, 31;» {PUT} {STORED} {BEFORE_SYNC} {CTA_SYNC} "
    f"{AFTER_SYNC} ⚠{SCALED} {1 << 17 | 1 << 23 | 1 << 27}, [%r100], [%r100+4], 0; {DONE} {END}",
    "an odd byte of two scales": f"⚠{WARP_SCALED} %t, {{«1¦2», 0}}, %t, {{0, 0}};",
    "a third pair of a quad": f"⚠{WARP_SCALED} %t, {{0, «2¦1»}}, %t, {{0, 0}};",
}

PAIR = f"{initialize(1)} {allocate(32, 2)} {descriptor('%d0', 0)} setp.eq.and.u32 %p0, %block, 0, %first;"
PAIR_MMA = mma(1 << 4 | 2 << 17 | 8 << 24, group=2, by="%p0")
PAIR_DONE = (
    "mov.b16 %h0, 3; @%p0 tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster"
    f".multicast::cluster.b64 [%signal], %h0; {wait()} {AFTER_SYNC}"
)
CLUSTER_TWINS["race"]["an MMA on the peer's operands"] = (
    f"{PAIR} {CLUSTER_SYNC} {fill(2048)} «¦{CLUSTER_SYNC}» ⚠{PAIR_MMA} {PAIR_DONE} "
    f"{CLUSTER_SYNC} {free(32, 2)}"
)
CLUSTER_TWINS["async"] = {
    "freeing what the peer still reads": f"{PAIR} {fill(2048)} {CLUSTER_SYNC} {PAIR_MMA} {PAIR_DONE} {GET} "
    f"{LOADED} «{CTA_SYNC}¦{CLUSTER_SYNC}» ⚠{free(32, 2)}"
}
CLUSTER_TWINS["barrier"]["a pair's deallocation by one CTA"] = (
    f"{PAIR} «setp.eq.and.u32 %p3, %block, 0, %p3;¦» ⚠{free(32, 2)} {CLUSTER_SYNC}"
)


def twin(body, which):
    """The PTX of the faulty (1) or fixed (2) kernel, and the number of the marked line."""
    ptx = kernel(re.sub("«(.*?)¦(.*?)»", rf"\{which}", body, flags=re.DOTALL).replace(";", ";\n"))
    return ptx.replace("⚠", ""), ptx[: ptx.index("⚠")].count("\n") + 1


def launch_twin(ptx, ignore=(), **options):
    x, y = np.zeros(1024, np.uint32), np.zeros(1024, np.uint32)
    x.flags.writeable = False
    views = [TensorMapOf(np.zeros(1024, np.uint32), (128,))] * ("map[" in ptx)
    run(ptx, x, y, *views, device=Simulator(step_limit=2000, ignore=ignore), **options)


@pytest.mark.parametrize(
    ("kind", "body", "options"),
    [
        pytest.param(kind, body, {"dependent": kind == "grid-dependency", **options}, id=f"{kind}: {name}")
        for table, options in ((TWINS, {}), (CLUSTER_TWINS, {"grid": 2, "cluster": 2}))
        for kind, bodies in table.items()
        for name, body in bodies.items()
    ],
)
def test_the_fault_is_found_and_its_twin_passes(kind, body, options):
    faulty, line = twin(body, 1)
    with pytest.raises(Finding) as raised:
        launch_twin(faulty, **options)
    assert (raised.value.kind, raised.value.line) == (kind, line), str(raised.value)
    launch_twin(twin(body, 2)[0], **options)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        pytest.param(kind, body, id=f"{kind}: {name}")
        for kind in IGNORABLE
        for name, body in TWINS[kind].items()
        if (kind, name) != ("uninitialized", "an mbarrier")  # A kernel cannot go on without its mbarrier.
    ],
)
def test_one_kind_of_finding_can_be_turned_off(kind, body):
    faulty, dependent = twin(body, 1)[0], kind == "grid-dependency"
    launch_twin(faulty, ignore=kind, dependent=dependent)
    with pytest.raises(Finding, match=f"^{kind}"):
        launch_twin(faulty, ignore=set(IGNORABLE) - {kind}, dependent=dependent)


GRID_WAIT, RELEASE = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"


@pytest.mark.parametrize(
    ("between", "offset", "found"),
    [
        ([], 0, True),
        ([RELEASE + GRID_WAIT] * 3, 0, True),
        ([""], 0, True),
        ([f"@%first {GRID_WAIT} {RELEASE}"], 0, True),
        ([RELEASE + GRID_WAIT] * 3, 512, False),
        ([GRID_WAIT + RELEASE, RELEASE + GRID_WAIT], 0, False),
        ([GRID_WAIT], 0, False),
        (["not dependent"], 0, False),
        (["copy"], 0, False),
    ],
)
def test_an_early_read_of_what_any_kernel_of_the_chain_wrote(between, offset, found):
    device = Simulator()
    x = to_device(np.zeros(256, np.uint32), device, constant=True)
    run(kernel("st.global.b32 [%xword], %t;"), x, None, device=device)
    for body in between:
        if body == "copy":
            x.numpy()
        else:
            dependent = body != "not dependent"
            run(kernel(body * dependent), x, None, device=device, dependent=dependent)
    reader = kernel(f"ld.global.b32 %r0, [%xword+{offset}]; {GRID_WAIT} ld.global.b32 %r0, [%xword];")
    if found:
        with pytest.raises(Finding, match=r"grid-dependency: this reads byte 0 .* earlier launch of k wrote"):
            run(reader, x, None, device=device, dependent=True)
    else:
        run(reader, x, None, device=device, dependent=True)


def test_warpgroups_cannot_take_more_registers_than_others_give_up():
    body = """
        setp.lt.u32 %p0, %t, 256;
        @%p0 setmaxnreg.inc.sync.aligned.u32 «240¦232»;
        @!%p0 setmaxnreg.dec.sync.aligned.u32 40;⚠
        """
    with pytest.raises(Finding, match="give up enough registers"):
        launch_twin(twin(body, 1)[0], block=384)
    launch_twin(twin(body, 2)[0], block=384)


def test_a_finding_tells_where_it_is():
    ptx, line = twin("⚠st.global.b32 [%yword+3108], %t;", 1)
    with pytest.raises(Finding) as raised:
        launch_twin(ptx, grid=2, origins={line: "mine.py:12"})
    assert str(raised.value).splitlines() == [
        "out-of-bounds: this writes 4 bytes at byte 4096 of y, which has 4096.",
        f"  PTX line {line}: st.global.b32 [%yword+3108], %t;",
        "  from mine.py:12",
        "  block (1, 0, 0), thread (119, 0, 0)",
        "  buffer y",
    ]


def test_a_race_names_the_other_access():
    ptx, line = twin(f"⚠{WRITE} {NEXT_WARP} {READ_OTHER}", 1)
    with pytest.raises(
        Finding, match=rf"write at PTX line {line} \(mine.py:3\) by thread 32.*byte 128 of tile"
    ):
        launch_twin(ptx, origins={line: "mine.py:3"})


def test_a_deadlock_tells_what_the_mbarrier_awaits():
    with pytest.raises(Finding, match="signals is in phase 0, which awaits 0 of 1 arrivals and 16 bytes"):
        launch_twin(kernel(READY + expect(528) + BULK_LOAD + wait()))
