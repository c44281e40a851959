"""Instructions that touch memory or wait: loads, atomics, barriers, copies, clusters and `wgmma`."""

import itertools

import ml_dtypes
import numpy as np

from ptxgen.runtime import TensorMapOf
from tests.differential.case import Case, seeded
from tests.unit.sim.scaffold import (
    BULK_WAIT,
    CLUSTER_SYNC,
    CTA_SYNC,
    TO_SHARED,
    dump,
    expect,
    fill,
    initialize,
    kernel,
    registers,
    run,
    store_registers,
    wait,
)

TILE_BYTES = 1 << 16
NUMPY = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "f16x2": np.float16,
    "bf16x2": ml_dtypes.bfloat16,
    "s8": np.int8,
    "u8": np.uint8,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def data(label, kind):
    """Random bits, or for a type in NUMPY small whole numbers, whose sums are exact in any order."""
    if kind not in NUMPY:
        return seeded(label, TILE_BYTES, np.uint8)
    small = seeded(label, TILE_BYTES // np.dtype(NUMPY[kind]).itemsize, np.uint8).astype(np.int32) % 7 - 3
    return small.astype(NUMPY[kind]).view(np.uint8)


def case(name, body, kind="bits", tensor=None, **options):
    """x and y start out random. `tensor` is the shape, type, box and swizzle of a map of y's second half."""
    ptx = kernel(body)

    def answers(device):
        x, y = data(name, kind), np.concatenate([data(f"{name} y", kind), data(f"{name} z", kind)])
        mapped, views = y[TILE_BYTES:].copy(), []
        if tensor:
            shape, dtype, box, swizzle = tensor
            whole = mapped.view(dtype)[: np.prod(shape)].reshape(shape)
            views.append(TensorMapOf(whole, box, swizzle))
        run(ptx, x, y, *views, device=device, shared_bytes=TILE_BYTES, **options)
        return {"y": y, "tensor": mapped} if tensor else {"y": y}

    return Case(name, ptx, answers)


def loads():
    lines = [
        f"ld.global.{kind} %r{at}, [%xquad+{2 * at}];" for at, kind in enumerate(("u8", "s8", "u16", "s16"))
    ]
    yield case(
        "narrow and vector loads",
        fill(2048)
        + "\n".join(lines)
        + """
        ld.global.nc.L1::no_allocate.L2::128B.v2.b32 {%r4, %r5}, [%xquad+8];
        ld.shared.v4.s8 {%r6, %r7, %r8, %r9}, [%word];
        createpolicy.fractional.L2::evict_first.b64 %d1, 1.0;
        ld.global.L2::cache_hint.s32 %d0, [%xword], %d1;
        mov.b64 {%r10, %r11}, %d0;
        cvt.u64.u32 %d2, %quad;
        cvta.shared.u64 %d2, %d2;
        ld.volatile.v2.u16 {%h0, %h1}, [%d2+4];
        mov.b32 %r12, {%h1, %h0};
        isspacep.shared %p0, %d2;
        isspacep.global %p1, %d2;
        selp.b32 %r13, 1, 2, %p0;
        selp.b32 %r14, 1, 2, %p1;
        prefetch.global.L2 [%xword];
        ld.acquire.gpu.global.b32 %r15, [%xword];
        """
        + store_registers(16),
    )
    yield case(
        "narrow and vector stores",
        """
        ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%xquad];
        st.global.u8 [%yquad+1], %r0;
        st.global.cs.u16 [%yquad+2], %r1;
        st.global.v4.u8 [%yquad+4], {%r3, %r2, %r1, %r0};
        st.release.gpu.global.b32 [%yquad+12], -7;
        """,
    )
    for count, mode in itertools.product((1, 2, 4), ("", ".trans")):
        form = f"sync.aligned.m8n8.x{count}{mode}.shared.b16"
        rows = "mul.lo.u32 %r9, %t, 37; and.b32 %r9, %r9, 127; mad.lo.u32 %r9, %r9, 16, %tile;\n"
        load = f"ldmatrix.{form} {registers(count)}, [%r9];\n"
        yield case(f"ldmatrix.{form}", fill(2048) + rows + load + store_registers(count))
        store = (
            f"ld.global.v4.b32 {registers(4)}, [%yquad+4096];\nstmatrix.{form} [%r9], {registers(count)};\n"
        )
        yield case(f"stmatrix.{form}", fill(2048) + rows + store + CTA_SYNC + dump(2048))


def atomics():
    forms = [
        *("add.u32", "add.u64", "min.s32", "max.u32", "min.u64", "max.s64", "inc.u32", "dec.u32", "and.b32"),
        *("or.b64", "xor.b32", "exch.b32", "exch.b64", "cas.b32", "cas.b64", "add.f32", "add.f64"),
        *("add.noftz.f16", "add.noftz.f16x2", "add.noftz.bf16", "add.noftz.bf16x2"),
    ]
    for form, space in itertools.product(forms, ("global", "shared")):
        kind = form.split(".")[-1]
        bits, name = (32, "%r") if kind.endswith(("32", "x2")) else (64, "%d") if "64" in kind else (16, "%h")
        address = "%quad" if space == "shared" else "%yquad"
        # Half of the comparisons succeed.
        expected = f"{name}1, " * form.startswith("cas")
        body = f"""
            ld.global.b{bits} {name}0, [%xquad+8192];
            ld.{space}.b{bits} {name}1, [{address}];
            setp.lt.u32 %p0, %t, 64;
            @%p0 mov.b{bits} {name}1, {name}0;
            atom.{space}.{form} {name}2, [{address}], {expected}{name}0;
            st.global.b{bits} [%yquad+4096], {name}2;
            """
        yield case(f"atom.{space}.{form}", fill(2048) + body + dump(2048) * (space == "shared"), kind)
    yield case(
        "many threads reduce into a few words",
        """
        ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%xquad];
        rem.u32 %r4, %t, 3;
        mad.wide.u32 %d0, %r4, 16, %y;
        red.global.add.v4.f32 [%d0], {%r0, %r1, %r2, %r3};
        red.global.max.s32 [%d0+64], %r0;
        red.release.gpu.global.add.u32 [%y+128], %t;
        """,
        "f32",
        grid=3,
    )


def barriers():
    yield case(
        "reducing barriers",
        """
        ld.global.b32 %r5, [%xword];
        setp.lt.s32 %p0, %r5, 0;
        bar.red.popc.u32 %r0, 0, %p0;
        shr.u32 %r6, %t, 6;
        add.u32 %r6, %r6, 1;
        barrier.red.popc.aligned.u32 %r1, %r6, 64, !%p0;
        bar.red.or.pred %p1, %r6, 64, %first;
        bar.red.and.pred %p2, 0, !%first;
        selp.b32 %r2, 1, 0, %p1;
        selp.b32 %r3, 1, 0, %p2;
        """
        + store_registers(4),
    )
    probe = "mbarrier.test_wait.parity.shared.b64 %p0, [%signal], {}; selp.b32 %r{}, 1, 0, %p0;\n".format
    steps = [
        "mbarrier.init.shared.b64 [%signal], 3;",
        "mbarrier.arrive.shared.b64 %d0, [%signal], 2;",
        "mbarrier.expect_tx.shared.b64 [%signal], 32;",
        "mbarrier.arrive_drop.shared.b64 _, [%signal];",
        "mbarrier.complete_tx.shared.b64 [%signal], 32;",
        "mbarrier.test_wait.shared.b64 %p1, [%signal], %d0; selp.b32 %r16, 1, 0, %p1;",
        "mbarrier.arrive.shared.b64 %d0, [%signal]; mbarrier.test_wait.shared.b64 %p1, [%signal], %d0;",
        "mbarrier.arrive.shared.b64 _, [%signal]; selp.b32 %r17, 1, 0, %p1;",
    ]
    body = "".join(step + probe(0, 2 * at) + probe(1, 2 * at + 1) for at, step in enumerate(steps))
    yield case(
        "mbarrier phases", body + "mbarrier.inval.shared.b64 [%signal];" + store_registers(18), block=1
    )


def copies():
    for level, size in (("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)):
        body = f"""
            rem.u32 %r0, %t, {size + 1};
            setp.lt.u32 %p0, %t, 50;
            cp.async.{level}.shared.global [%quad], [%yquad+8192], {size};
            cp.async.commit_group;
            cp.async.{level}.shared.global.L2::128B [%quad+2048], [%yquad+8192], {size}, %r0;
            cp.async.{level}.shared.global [%quad+4096], [%yquad+8192], {size}, %p0;
            cp.async.wait_all;
            """
        yield case(f"cp.async.{level} of {size}", fill(6144) + body + dump(6144))
    for suffix, count in ((".noinc", 128), ("", 1)):
        body = f"""
            cp.async.cg.shared.global [%quad], [%xquad], 16;
            cp.async.mbarrier.arrive{suffix}.shared.b64 [%signal];
            """
        last = "" if suffix else CTA_SYNC + "@%first mbarrier.arrive.shared.b64 _, [%signal];\n"
        yield case(
            f"cp.async.mbarrier.arrive{suffix}",
            initialize(count) + CTA_SYNC + body + last + wait() + dump(2048),
        )
    rows = f"""
        setp.lt.u32 %p0, %t, 5;
        mad.lo.u32 %r0, %t, 16, 16;
        mad.lo.u32 %r1, %t, 96, %tile;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%signal], %r0;
        @%p0 cp.async.bulk.{TO_SHARED} [%r1], [%xquad+4096], %r0, [%signal];
        """
    yield case("bulk loads of unequal sizes", initialize(5) + fill(512) + rows + wait() + dump(512))
    for form in ("", "add.f32", "add.noftz.bf16", "min.s32", "xor.b64"):
        opcode = (
            f"cp{'.reduce' * bool(form)}.async.bulk.global.shared::cta.bulk_group{'.' * bool(form)}{form}"
        )
        yield case(
            opcode,
            fill(512) + f"@%first {opcode} [%y+32], [%tile+16], 400;\n" + BULK_WAIT,
            form.split(".")[-1],
        )


TENSORS = [
    # the tensor's shape and type, the box, the swizzle, and the box's corner; all outermost first
    ((1001,), np.float32, (64,), 0, (960,)),
    ((50, 72), np.float16, (16, 24), 0, (3, 8)),
    ((50, 72), np.float16, (16, 16), 32, (40, 64)),
    ((50, 72), np.float16, (24, 32), 64, (-3, -8)),
    ((50, 72), np.float16, (64, 64), 128, (0, 16)),
    ((50, 72), np.float16, (16, 32), 128, (1, 8)),
    ((50, 72), np.float16, (16, 24), 64, (1, 8)),
    ((5, 9, 160), np.uint8, (2, 4, 128), 128, (4, 2, 48)),
    ((3, 4, 5, 12), np.float32, (2, 3, 2, 8), 32, (0, 2, 4, 8)),
    ((2, 3, 4, 5, 6), np.uint64, (2, 2, 2, 3, 4), 0, (1, 0, 3, 1, 2)),
]


def tensors():
    for shape, dtype, box, swizzle, corner in TENSORS:
        name = f"{np.dtype(dtype).name}{list(box)} at {list(corner)}, swizzle {swizzle}"
        address = f"[%map, {{{', '.join(map(str, corner[::-1]))}}}]"
        nbytes, tensor = np.prod(box) * np.dtype(dtype).itemsize, (shape, dtype, box, swizzle)
        # The second box starts in the middle of the swizzle's pattern.
        copy = f"@%first cp.async.bulk.tensor.{len(box)}d.{TO_SHARED} [%tile+{{}}], {{}}, [%signal];\n".format
        body = expect(2 * nbytes) + copy(0, address) + copy(8192 + 384, address) + wait()
        yield case(f"load {name}", initialize(1) + fill(17408) + body + dump(17408), tensor=tensor)
        if min(corner) >= 0:
            opcode = f"cp.async.bulk.tensor.{len(box)}d.global.shared::cta.bulk_group"
            body = f"@%first {opcode} {address}, [%tile];\n"
            yield case(f"store {name}", fill(8192) + body + BULK_WAIT, tensor=tensor)
    for operation, kind, dtype in (
        ("add", "f32", np.float32),
        ("add", "f16", np.float16),
        ("max", "", np.int32),
    ):
        opcode = f"cp.reduce.async.bulk.tensor.2d.global.shared::cta.{operation}.tile.bulk_group"
        body = fill(4096) + f"@%first {opcode} [%map, {{16, 12}}], [%tile];\n" + BULK_WAIT
        yield case(f"reduce {operation} {np.dtype(dtype).name}", body, kind, ((20, 40), dtype, (16, 32), 128))


def clusters():
    names = ["ctaid", "clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid"]
    specials = [f"%{name}.{axis}" for name in names for axis in "xy"] + [
        "%cluster_ctarank",
        "%cluster_nctarank",
    ]
    body = "".join(f"mov.u32 %r{at}, {name};\n" for at, name in enumerate(specials))
    body += "mad.lo.u32 %block, %r1, 4, %r0;\n" + store_registers(len(specials))
    yield case("a cluster's special registers", body, grid=(4, 4), cluster=(2, 2), block=2)

    peer = "mov.u32 %r8, %cluster_ctarank; add.u32 %r8, %r8, 1; rem.u32 %r8, %r8, 4;\n"
    peer += "mapa.shared::cluster.u32 %r9, %quad, %r8; mapa.shared::cluster.u32 %r10, %signal, %r8;\n"
    start = initialize(1) + fill(4096) + peer + CLUSTER_SYNC
    bodies = {
        "remote loads, stores and atomics": """
            ld.shared::cluster.v2.b32 {%r0, %r1}, [%r9];
            getctarank.shared::cluster.u32 %r2, %r9;
            st.shared::cluster.v2.b32 [%r9+8], {%r2, %r0};
            red.shared::cluster.add.u32 [%r9+2048], %block;
            """
        + CLUSTER_SYNC,
        "a remote arrival": "st.shared::cluster.b32 [%r9], %block;\nfence.acq_rel.cluster;\n"
        + CTA_SYNC
        + "@%first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r10];\n"
        + wait().replace("parity", "parity.acquire.cluster"),
        "st.async": expect(1024)
        + "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%r9], {%block, %t}, [%r10];\n"
        + wait(),
        "a bulk copy to another block": expect(1024)
        + "@%first cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
        + "[%r9], [%tile+2048], 1024, [%r10];\n"
        + wait(),
        "a multicast bulk copy": expect(512)
        + "mov.u32 %r0, %cluster_ctarank; and.b32 %r1, %r0, 1; mad.lo.u32 %r1, %r1, 256, %tile;\n"
        + "setp.lt.u32 %p0, %r0, 2; selp.b16 %h0, 9, 6, %p0;\n"
        + f"@%first cp.async.bulk.{TO_SHARED}.multicast::cluster [%r1], [%xquad], 256, [%signal], %h0;\n"
        + wait(),
        "a multicast tensor copy": expect(4096)
        + "mov.u32 %r0, %cluster_ctarank; mad.lo.u32 %r1, %r0, 1024, %tile; mul.lo.u32 %r2, %block, 8;\n"
        + f"mov.b16 %h0, 15; @%first cp.async.bulk.tensor.2d.{TO_SHARED}.multicast::cluster "
        + "[%r1], [%map, {0, %r2}], [%signal], %h0;\n"
        + wait(),
    }
    for name, body in bodies.items():
        tensor = ((60, 64), np.float16, (8, 64), 128) if "%map" in body else None
        yield case(name, start + body + dump(4096) + CLUSTER_SYNC, tensor=tensor, grid=8, cluster=4)


def descriptor(register, start, swizzle, leading, stride, first_line):
    fields = (
        leading // 16 << 16 | stride // 16 << 32 | first_line << 49 | (0, 128, 64, 32).index(swizzle) << 62
    )
    return f"""
        shr.u32 %i, %t, 7; mad.lo.u32 %i, %i, 1024, %tile; add.u32 %i, %i, {start};
        bfe.u32 %i, %i, 4, 14; cvt.u64.u32 {register}, %i; or.b64 {register}, {register}, {fields:#x};
        """


def product(
    types, n=24, swizzle=128, *, transposed=(0, 0), from_registers=False, start=0, first_line=0, signs="1, 1"
):
    """Two warpgroups each run one `wgmma` that overwrites the accumulators, and one that adds to them."""
    acc_type, a, _ = types.split(".")
    k, count = 32 // np.dtype(NUMPY[a]).itemsize, n // 4 if acc_type == "f16" else n // 2
    options = f", {signs}" * (acc_type != "s32")
    options += "".join(f", {each}" for each in transposed[from_registers:]) * (k == 16)
    left = registers(4, 150) if from_registers else "%d0"
    multiply = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types} {registers(count)}, {left}"
    body = (
        descriptor("%d0", start, swizzle, 2048, 1024, first_line)
        + descriptor("%d1", 8192 + start, swizzle, 3072, 1024, first_line)
        + f"""
        ld.global.v4.b32 {registers(4, 150)}, [%xquad+60000];
        add.u64 %d2, %d1, 256;
        wgmma.fence.sync.aligned;
        {multiply}, %d1, 0{options};
        {multiply}, %d2, 1{options};
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        """
    )
    name = (
        f"wgmma n{n}.{types}{options}, swizzle {swizzle}, start {start}+{first_line}"
        + ", A in registers" * from_registers
    )
    # Adding zero hides the sign of a zero sum, which depends on the order of the terms.
    tidy = {"f32": "add.f32 %r{0}, %r{0}, 0f00000000;\n", "f16": "add.f16x2 %r{0}, %r{0}, %i;\n", "s32": ""}[
        acc_type
    ]
    body += "mov.b32 %i, 0;\n" + "".join(map(tidy.format, range(count)))
    return case(name, fill(49152) + body + store_registers(count), a, block=256)


def products():
    for swizzle, transposed in itertools.product((0, 32, 64, 128), ((0, 0), (1, 1))):
        yield product("f32.f16.f16", 136, swizzle, transposed=transposed)
    for types in (
        "f16.f16.f16",
        "f32.bf16.bf16",
        "f32.tf32.tf32",
        "f32.e4m3.e4m3",
        "f16.e5m2.e5m2",
        "s32.s8.u8",
    ):
        yield product(types, start=32)
        yield product(types, swizzle=64, from_registers=True)
    yield product("f32.bf16.bf16", 256, transposed=(0, 1), from_registers=True, signs="-1, 1")
    yield product("f32.f16.f16", 8, transposed=(1, 0), signs="-1, -1")
    yield product("f32.f16.f16", start=384)
    yield product("f32.f16.f16", start=384, first_line=3)
    yield product("f32.f16.f16", 32, transposed=(1, 1), start=64)


CASES = [*loads(), *atomics(), *barriers(), *copies(), *tensors(), *clusters(), *products()]
