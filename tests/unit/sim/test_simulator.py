"""The simulator as a device: its memory, its limits, how threads reconverge, and its profile."""

import numpy as np
import pytest

from ptxgen.device import Launch, TensorMap
from ptxgen.dtypes import f16
from ptxgen.errors import SimulatorError
from ptxgen.sim import Finding, Simulator
from tests.unit.sim.scaffold import CTA_SYNC, fill, kernel, registers, run, store_registers


def test_memory_holds_what_was_uploaded_until_it_is_freed():
    simulator, out = Simulator(), np.zeros(3, np.float32)
    address = simulator.allocate(12)
    simulator.upload(address + 4, np.float32([1, 2]))
    simulator.download(address, out)
    assert address % 256 == 0 and np.array_equal(out, [np.nan, 1, 2], equal_nan=True)
    with pytest.raises(SimulatorError, match="not within one buffer"):
        simulator.upload(address + 4, out)
    simulator.free(address)
    with pytest.raises(Finding, match="no buffer"):
        run(kernel("ld.global.b32 %r0, [%x];"), address, None, device=simulator)


@pytest.mark.parametrize(
    ("attribute", "launch", "words"),
    [
        ("", Launch((1, 65536, 1), (32, 1, 1)), "the grid"),
        ("", Launch((1, 1, 1), (33, 32, 1)), "1 to 1024 threads"),
        ("", Launch((1, 1, 1), (32, 1, 1), 65536), "within the 65536 of sm_75"),
        ("", Launch((3, 1, 1), (32, 1, 1), cluster=(2, 1, 1)), "must divide the grid"),
        ("", Launch((4, 1, 1), (1024, 1, 1), cooperative=True), "fits 3 CTAs at once, not 4"),
        (".maxntid 64", Launch((1, 1, 1), (96, 1, 1)), "1 to 64 threads"),
        (".reqntid 64, 2", Launch((1, 1, 1), (128, 1, 1)), "reqntid"),
        (".reqnctapercluster 2", Launch((4, 1, 1), (32, 1, 1), cluster=(4, 1, 1)), "reqnctapercluster"),
    ],
)
def test_a_launch_that_a_driver_would_refuse(attribute, launch, words):
    simulator = Simulator()
    function = simulator.load(kernel("", "sm_75").replace("y)\n", f"y) {attribute}\n"))["k"]
    with pytest.raises(SimulatorError, match=words):
        simulator.launch(function, launch, bytes(16))


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "cluster", "expected"),
    [(256, 0, None, 40), (32, 0, None, 160), (256, 100_000, None, 10), (256, 200_000, (2, 1, 1), 2)],
)
def test_resident_clusters(threads, shared_bytes, cluster, expected):
    simulator = Simulator(5)
    launch = Launch((1, 1, 1), (threads, 1, 1), shared_bytes, cluster)
    assert simulator.resident_clusters(simulator.load(kernel(""))["k"], launch) == expected


@pytest.mark.parametrize(
    ("address", "stride", "box", "words"),
    [
        (8, 256, 64, "an address"),
        (0, 200, 64, "strides"),
        (0, 256, 4, "box rows of"),
        (0, 256, 72, "swizzle"),
    ],
)
def test_a_tensor_map_that_a_driver_would_refuse(address, stride, box, words):
    with pytest.raises(SimulatorError, match=words):
        Simulator().encode(TensorMap(address, f16, (100, 8), (stride,), (box, 8), 128))


def test_lanes_reconverge_after_loops_of_unequal_length():
    body = """
        mov.u32 %r0, 0;
        AGAIN: add.u32 %r0, %r0, 1; setp.le.u32 %p0, %r0, %t; @%p0 bra AGAIN;
        activemask.b32 %r1;
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, %r1;
        st.global.v2.b32 [%yquad], {%r0, %r1};
        """
    y = np.zeros((40, 4), np.uint32)
    run(kernel(body), None, y, block=40)
    assert y[:, 0].tolist() == [(t ^ 1) + 1 for t in range(40)]
    assert y[:, 1].tolist() == [2**32 - 1] * 32 + [255] * 8


def test_halves_of_a_warp_vote_apart(device):
    body = """
        and.b32 %r0, %t, 1; setp.eq.u32 %p1, %r0, 1; setp.lt.u32 %p0, %t, 16;
        @%p0 vote.sync.ballot.b32 %r1, %p1, 0x0000ffff;
        @!%p0 vote.sync.ballot.b32 %r1, !%p1, 0xffff0000;
        st.global.b32 [%yword], %r1;
        """
    y = np.zeros(32, np.uint32)
    run(kernel(body, "sm_75"), None, y, block=32, device=device)
    assert y.tolist() == [0xAAAA] * 16 + [0x55550000] * 16


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("max.f32", [3, 2, 0]),
        ("min.f32", [-5, 1, -0.0]),
        ("max.abs.f32", [5, 2, 0]),
        ("min.NaN.f32", [-5, np.nan, -0.0]),
    ],
)
def test_max_and_min_of_three(opcode, expected):
    x = np.float32([[1, -5, 3, 0], [1, np.nan, 2, 0], [0, 0, -0.0, 0]])
    body = f"ld.global.v4.f32 {registers(4)}, [%xquad]; {opcode} %r0, %r0, %r1, %r2; st.f32 [%yword], %r0;"
    y = np.zeros(3, np.float32)
    run(kernel(body, "sm_100"), x, y, block=3)
    assert str(y.tolist()) == str(np.float32(expected).tolist())


@pytest.mark.parametrize("cooperative", [False, True])
def test_envreg_1_and_2_hold_the_address_of_a_cooperative_launchs_barrier(cooperative):
    body = "mov.u32 %r0, %envreg2; mov.u32 %r1, %envreg1; mov.u32 %r2, %envreg31;" + store_registers(3)
    y = np.full(3, 7, np.uint32)
    run(kernel(body), None, y, block=1, cooperative=cooperative)
    assert y[:2].any() == cooperative and y[2] == 0


def profile_of(body):
    simulator = Simulator(profile=True)
    x = np.zeros(8192, np.uint32)
    run(kernel(body), x, x.copy(), block=64, shared_bytes=16384, device=simulator)
    return simulator.profile


def test_the_profile_counts_instructions_by_warp():
    profile = profile_of(f"{CTA_SYNC} @%first sin.approx.f32 %r0, 0f00000000; {CTA_SYNC}")
    assert (profile.instructions["bar.sync"], profile.instructions["sin.approx.f32"]) == (4, 1)


@pytest.mark.parametrize(
    ("address", "sectors", "bytes_used"),
    [("%xword", 8, 256), ("%xword+4", 10, 256), ("%xquad", 32, 256), ("%x", 2, 8)],
)
def test_the_profile_counts_sectors(address, sectors, bytes_used):
    traffic = profile_of(f"ld.global.b32 %r0, [{address}];").total_traffic
    assert (traffic.sectors, traffic.bytes_used) == (sectors, bytes_used)


@pytest.mark.parametrize(
    ("load", "stride", "passes", "ideal"),
    [
        ("ld.shared.b32 %r0", 4, 2, 2),
        ("ld.shared.b32 %r0", 0, 2, 2),
        ("ld.shared.b32 %r0", 8, 4, 2),
        ("ld.shared.b32 %r0", 128, 64, 2),
        ("ld.shared.b32 %r0", 132, 2, 2),
        ("ld.shared.u8 %r0", 1, 2, 2),
        ("ld.shared.b64 %d0", 8, 4, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r2}", 128, 32, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r2}", 144, 4, 4),
    ],
)
def test_the_profile_counts_bank_conflicts(load, stride, passes, ideal):
    profile = profile_of(fill(16384) + f"mad.lo.u32 %r1, %t, {stride}, %tile;\n.loc 1 7 0\n{load}, [%r1];")
    row = profile.banking["1:7", load.split()[0]]
    assert (row.passes, row.ideal_passes, profile.bank_conflicts) == (passes, ideal, passes - ideal)
    assert ("1:7" in str(profile)) == (passes > ideal)


@pytest.mark.parametrize(
    "setting",
    [
        {"multiprocessors": 0},
        {"multiprocessors": 1.5},
        {"capability": 90},
        {"step_limit": "many"},
        {"ignore": "deadlock"},
        {"ignore": 3},
    ],
)
def test_a_wrong_setting_is_refused_at_once(setting):
    with pytest.raises(SimulatorError, match=f"not {next(iter(setting.values()))!r}"):
        Simulator(**setting)
