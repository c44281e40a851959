"""The driver runtime on a real GPU: streams, graphs, threads, processes and failures."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxgen.device import Launch
from ptxgen.errors import DeviceError, UsageError
from ptxgen.runtime import (
    Event,
    Program,
    Stream,
    capture,
    empty,
    launch,
    lifetimes,
    resolve_device,
    to_device,
)
from ptxgen.runtime.timing import WORKING_SET_BYTES, Copies, time_program
from tests.unit.runtime import kernels

BIAS = np.arange(kernels.WIDTH, dtype=np.float32)
SPIN = """mov.u64 %d0, %globaltimer;
spin: mov.u64 %d1, %globaltimer; sub.u64 %d1, %d1, %d0; setp.lt.u64 %p0, %d1, 2000000; @%p0 bra spin;"""
SLOW_SEVEN = kernels.store("7", before=SPIN)


def counting(count):
    return to_device(np.arange(count, dtype=np.int32), "cuda")


def run_python(script):
    prelude = "import os, numpy as np\nfrom ptxgen.runtime import *\nfrom tests.unit.runtime import kernels\n"
    command = [sys.executable, "-W", "ignore", "-c", prelude + script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr


def test_events_order_streams_and_time_them():
    first, second, x = Stream(independent=True), Stream(independent=True), counting(4)
    total = kernels.total().bind(x=x)
    total(second)
    second.synchronize()
    start = Event().record(first)
    launch(SLOW_SEVEN, "store", grid=4, block=1, args=[x], stream=first)
    end = Event().record(first)
    second.wait(end)
    with second:
        assert total().numpy() == 28
    assert end.seconds_since(start) > 0.0019


def test_a_graph_replays_on_new_data_and_outlives_all_that_it_uses():
    x, bias = to_device(BIAS), to_device(BIAS)
    with capture() as graph:  # loading, allocating and freeing all happen inside
        between = kernels.affine()(x=x, bias=bias)
        y = kernels.affine()(x=between, bias=bias)
        empty(1 << 20)
        kernels.widen().bind(x=empty(32, "bf16"))
    kept = weakref.ref(between)
    del between, bias
    gc.collect()
    x.copy_from(BIAS + 1)
    graph.replay()
    assert_array_equal(y.numpy(), 7 * BIAS + 4)

    del graph
    for _ in range(200):  # the driver tells us on a thread of its own
        resolve_device("cuda").synchronize()
        lifetimes.collect()
        if kept() is None:
            break
        threading.Event().wait(0.01)
    assert kept() is None


def test_a_graph_keeps_its_workspace_when_a_larger_call_follows():
    total, few, many = kernels.total(), counting(10), counting(3000)
    with capture() as graph:
        small, larger = total(x=few), total(x=many[:100])
    assert total(x=many).numpy() == sum(range(3000))
    for _ in range(2):
        graph.replay()
        assert (small.numpy(), larger.numpy()) == (45, 4950)


def test_host_arrays_are_refused_in_a_capture_and_the_gpu_goes_on():
    affine = kernels.affine()
    with pytest.raises(UsageError, match="x is on the host"), capture() as graph:
        affine(x=BIAS, bias=BIAS)
    with pytest.raises(UsageError, match="capture has not ended"):
        graph.replay()
    assert_array_equal(affine(x=BIAS, bias=BIAS), 3 * BIAS)


def test_a_capture_records_a_stream_that_joins_it_and_refuses_any_other():
    affine, x, side = kernels.affine(), to_device(BIAS), Stream(independent=True)
    with capture() as graph:
        with pytest.raises(UsageError, match="does not record"):
            affine(x=x, bias=x, stream=side)
        side.wait(fork := Event().record())
        y = affine(x=x, bias=x, stream=side)
        graph.stream.wait(join := Event().record(side))
    del fork, join
    x.copy_from(2 * BIAS)
    graph.replay()
    assert_array_equal(y.numpy(), 6 * BIAS)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_a_program(own_streams):
    total = kernels.total()
    total(x=counting(1))

    def work(count):
        with Stream(independent=True) if own_streams else threading.Lock():
            x, y = counting(count), empty((50, 1), "s32")
            for row in range(50):
                total(x=x, y=y[row])
            return set(y.numpy().flat)

    counts = range(500, 508)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, counts)) == [{sum(range(count))} for count in counts]


def test_a_bound_call_on_a_thread_without_a_context():
    call = kernels.affine().bind(x=to_device(BIAS), bias=to_device(BIAS), stream=Stream())
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(call).result().numpy(), 3 * BIAS)


def test_two_large_ctas_share_an_sm():
    gpu = resolve_device("cuda")
    half = Launch((1, 1, 1), (32, 1, 1), gpu.shared_bytes // 2 - 2048)
    assert gpu.resident_clusters(gpu.load(kernels.store("1"))["store"], half) == 2 * gpu.multiprocessors


def test_invalid_ptx_comes_with_the_compilers_log():
    program = Program(kernels.affine_text().replace("fma.rn", "bogus"), kernels.affine_manifest())
    with pytest.raises(DeviceError, match=r"(?s)line \d+.*bogus\.f32 %f3"):
        program(x=BIAS, bias=BIAS)


def test_a_fork_works_before_a_launch_and_names_spawn_after():
    output = run_python("""
affine, x = kernels.affine(), np.ones(32, np.float32)
def child():
    if os.fork():
        return os.wait()
    try:
        print(affine(x=x, bias=x)[0], flush=True)
    except Exception as error:
        print(error, flush=True)
    os._exit(0)
child()
affine(x=x, bias=x)
child()
""")
    before, after = output.splitlines()
    assert before == "3.0" and '"spawn"' in after


def test_a_load_after_a_fault_blames_the_earlier_launch():
    output = run_python("""
launch(kernels.store("1"), "store", grid=1, block=1, args=[None])
gpu = resolve_device("cuda")
for step in (gpu.synchronize, lambda: gpu.load(kernels.store("2"))):
    try:
        step()
    except Exception as error:
        print(error)
""")
    assert output.count("an earlier kernel launch faulted") == 2, output


def test_timing_cycles_through_true_copies():
    x = np.random.default_rng(0).random((65536, 32), np.float32)
    copies = Copies(kernels.affine(), {"x": x, "bias": BIAS, "scale": 1.0})
    timing = copies.time(kernels.affine(), budget=0.01)
    assert len(copies) * copies.nbytes > WORKING_SET_BYTES
    assert_array_equal(copies[-1]["y"].numpy(), x + BIAS)
    assert timing.fastest <= timing.microseconds <= timing.slowest
    assert 1e9 < copies.nbytes / timing.seconds < 2e13
    assert (
        time_program(kernels.affine(), {"x": BIAS, "bias": BIAS}, budget=0.01).microseconds
        < timing.microseconds
    )


@pytest.mark.slow
def test_many_launches_and_many_programs_leak_nothing():
    """Other processes change the GPU's free memory too, so that is checked only when the tests run in one."""
    gpu, affine, x = resolve_device("cuda"), kernels.affine(), to_device(BIAS)

    def launches(count):
        y = empty(32)
        with Stream():
            for iteration in range(count):
                affine(x=x, bias=x, y=y, scale=float(iteration))

    def work(launches_each, programs):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(launches, [launches_each] * 8))
        for _ in range(programs):
            assert kernels.total()(x=np.ones(3, np.int32)) == 3
        gc.collect()
        return sys.getallocatedblocks(), gpu.call("cuMemGetInfo")[0]

    (host_before, free_before), (host_after, free_after) = work(100, 20), work(12_500, 1000)
    assert host_after - host_before < 500
    assert free_before - free_after < 2**22 or "PYTEST_XDIST_WORKER" in os.environ
