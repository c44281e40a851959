"""The GPU side of the runtime, against a fake driver: old drivers, other GPUs, threads, captures, faults."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxgen import build
from ptxgen.checking import EXACT, check
from ptxgen.errors import DeviceError, UsageError
from ptxgen.runtime import (
    Program,
    Stream,
    capture,
    driver,
    empty,
    launch,
    lifetimes,
    native_target,
    resolve_device,
    to_device,
)
from tests.unit.runtime import kernels

BIAS = np.arange(kernels.WIDTH, dtype=np.float32)


def counting(count):
    return to_device(np.arange(count, dtype=np.int32), "cuda")


def test_importing_and_simulating_leave_the_driver_alone():
    script = """
import sys, numpy as np, ptxgen.checking, ptxgen.runtime.timing
from tests.unit.runtime import kernels
x = np.ones(32, np.float32)
print(kernels.affine()(x=x, bias=x, device="sim")[0], {"cuda.bindings", "torch", "cupy"} & set(sys.modules))
"""
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "3.0 set()\n"


def test_auto_falls_back_and_says_so_once_but_cuda_never_does(install, capsys):
    install(capabilities=())
    assert resolve_device("auto") is resolve_device(" AUTO") is resolve_device("sim")
    assert capsys.readouterr().err.count("using the simulator") == 1
    with pytest.raises(DeviceError, match="no usable GPU"):
        resolve_device("cuda")
    with pytest.raises(UsageError, match="a stream needs a GPU"):
        Stream("sim")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": 11080}, r"needs a driver for CUDA 12.0 \(release 525 or later\), but .* CUDA 11.8"),
        ({"version": 12040, "bindings_version": 13000}, r"release 580.*cuda-python==12\.\*"),
        ({"capabilities": [(7, 0)]}, "needs 7.5 or later"),
    ],
)
def test_machines_that_are_too_old(install, options, message):
    install(**options)
    with pytest.raises(DeviceError, match=message):
        native_target("cuda")


def test_ptx_that_is_newer_than_the_driver(install):
    gpu = install(version=12040) and resolve_device("cuda")
    assert "store" in gpu.load(kernels.store("1", version="8.4"))
    with pytest.raises(
        DeviceError, match=r"CUDA 12.8 \(release 570 or later\), but this one is for CUDA 12.4"
    ):
        gpu.load(kernels.store("1", version="8.7"))


@pytest.mark.parametrize(
    ("name", "parameters", "needed"),
    [
        ("Sample", {}, r"12.1 \(release 530"),
        ("DecodeAttention", {"cache_dtype": "e4m3"}, r"12.1 \(release 530"),
        ("Gemm", {"dtype": "e4m3"}, r"12.4 \(release 550"),
    ],
)
def test_the_kernels_that_the_manual_says_need_a_later_driver(name, parameters, needed, install):
    gpu = install(version=12000) and resolve_device("cuda")
    with pytest.raises(DeviceError, match=f"needs a driver for CUDA {needed}"):
        gpu.load(build(name, target="sm_90a", **parameters).ptx)


def test_the_oldest_driver_samples_without_a_cluster(install):
    gpu = install(version=12000) and resolve_device("cuda")
    assert "sample" in gpu.load(build("Sample", target="sm_90a", cluster=1).ptx)


def test_later_gpus_get_portable_targets(install):
    install(capabilities=[(9, 0), (10, 0), (11, 0), (12, 0), (12, 1), (13, 0)])
    targets = [native_target(f"cuda:{ordinal}").name for ordinal in range(6)]
    assert targets == ["sm_90a", "sm_100", "sm_100", "sm_120", "sm_120", "sm_120"]
    hopper_only = Program(kernels.affine_text(), kernels.affine_manifest() | {"target": "sm_90a"})
    with pytest.raises(UsageError, match=r"built for sm_90a.*compute capability 10\.0"):
        hopper_only(x=BIAS, bias=BIAS, device="cuda:1")
    with pytest.raises(DeviceError, match="there is no cuda:6"):
        resolve_device("cuda:6")


def test_a_call_from_a_thread_without_a_context(install):
    install()
    call = kernels.affine().bind(x=to_device(BIAS), bias=to_device(BIAS), stream=Stream())
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(call).result().numpy(), 3 * BIAS)


def test_two_gpus(install):
    fake, affine = install(capabilities=[(9, 0), (8, 6)]), kernels.affine()
    first, second = to_device(BIAS, "cuda:0"), to_device(BIAS, "cuda:1")
    assert_array_equal(affine(x=second, bias=second, device="cuda").numpy(), 3 * BIAS)
    assert fake.thread.context == resolve_device("cuda:0").context  # the caller's current device is kept
    with pytest.raises(UsageError, match="x is on cuda:0, but bias is on another device, cuda:1"):
        affine(x=first, bias=second)
    with pytest.raises(UsageError, match="the stream is on cuda:0"):
        affine(x=second, bias=second, stream=Stream("cuda:0"))


def test_a_forked_child_is_told_to_spawn(install, monkeypatch):
    install()
    call = kernels.affine().bind(x=to_device(BIAS), bias=to_device(BIAS))
    with monkeypatch.context() as child:
        child.setattr(driver, "forked", False)
        driver._after_fork()
        for use in (call, lambda: empty(1), lambda: resolve_device("cuda")):
            with pytest.raises(DeviceError, match="spawn"):
                use()


def test_failures_give_their_reasons(install):
    fake, gpu = install(), resolve_device("cuda")
    with pytest.raises(DeviceError, match=r"known instruction\n    bogus.f32 %f3"):
        gpu.load(kernels.affine_text().replace("fma.rn", "bogus"))
    with pytest.raises(DeviceError, match=r"allocating 4,000,000,000 bytes.*Free some"):
        empty(10**9)
    for fake.fault in ("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS"):
        with pytest.raises(DeviceError, match="an earlier kernel launch faulted"):
            gpu.load(kernels.affine_text())


def test_launch_attributes_and_shared_memory(install):
    fake, y = install(), np.zeros(2, np.int32)
    for options in ({"dependent": True, "cluster": 2}, {"cooperative": True}, {}):
        launch(kernels.store("1"), "store", grid=2, block=1, args=[y], **options)
    expected = [["CLUSTER_DIMENSION", "PROGRAMMATIC_STREAM_SERIALIZATION"], ["COOPERATIVE"], []]
    assert [each.attributes for each in fake.launches] == expected and not fake.function_attributes
    launch(kernels.store("1"), "store", grid=2, block=1, args=[y], shared_bytes=50000)
    assert fake.function_attributes["MAX_DYNAMIC_SHARED_SIZE_BYTES"] >= 50000
    assert fake.function_attributes["PREFERRED_SHARED_MEMORY_CARVEOUT"] == 100


def test_each_stream_and_each_graph_has_its_own_workspace(install):
    fake, total, x = install(), kernels.total(), counting(4)
    first, second = Stream(), Stream()
    for stream in (first, second, first):
        total(x=x, stream=stream)
    with capture(stream=first):
        total(x=x)
    one, other, again, captured = (each.parameters[24:] for each in fake.launches[::2])
    assert one == again and len({one, other, captured}) == 3


def test_kernels_on_one_stream_share_the_workspaces_that_are_not_zeroed(install):
    fake, (first, second), x = install(), (kernels.total(), kernels.total()), counting(4)
    assert [total(x=x).numpy() for total in (first, second)] == [6, 6]
    one, other = (each.parameters for each in fake.launches[::2])
    assert one[24:32] != other[24:32] and one[32:] == other[32:]
    assert second(x=counting(20)).numpy() == 190  # This replaces the memory with a larger one.
    del second
    assert first(x=x).numpy() == 6
    del first, x
    assert not fake.memory


def test_threads_that_launch_one_bound_call_on_two_streams_keep_their_workspaces_apart(install):
    fake, bound, first, second = install(), kernels.total().bind(x=counting(4)), Stream(), Stream()
    pack = bound._plan.pack

    def pack_after_another_thread(values):
        bound._plan.pack = pack
        with ThreadPoolExecutor(1) as pool:
            pool.submit(bound, second).result()
        return pack(values)

    bound._plan.pack = pack_after_another_thread
    bound(first)
    one, other = (each.parameters for each in fake.launches[::2])
    assert one[24:32] != other[24:32] and one[32:] != other[32:]


@pytest.mark.parametrize("shift", [1, 3])
def test_an_array_is_filled_from_a_part_of_itself(install, shift):
    install()
    x = counting(6)
    x[shift : shift + 3].copy_from(x[:3])
    assert x.numpy()[shift : shift + 3].tolist() == [0, 1, 2]


def test_a_graph_keeps_all_that_it_needs_and_then_lets_go(install):
    fake, total, few, more = install(), kernels.total(), counting(3), counting(6)
    with capture() as graph:
        small, larger = total(x=few), total(x=more)
        with pytest.raises(UsageError, match="host arrays cannot be copied"):
            small.numpy()
    assert total(x=counting(20)).numpy() == 190
    del total, more
    few.copy_from(np.full(3, 5, np.int32))
    for _ in range(2):
        graph.replay()
        assert (small.numpy(), larger.numpy()) == (15, 15)
    del graph, small, larger, few
    assert not fake.memory and not fake.modules


def test_a_capture_refuses_what_it_would_not_record(install):
    fake, affine = install(capabilities=[(9, 0), (9, 0)]), kernels.affine()
    first, second, side = to_device(BIAS, "cuda:0"), to_device(BIAS, "cuda:1"), Stream()
    with capture("cuda:1") as earlier:
        affine(x=second, bias=second)
    elsewhere = "is on cuda:1, but the CUDA graph being captured is on cuda:0"
    for call, message in [
        (lambda: affine(x=second, bias=second), elsewhere),
        (affine.bind(x=second, bias=second), elsewhere),
        (lambda: affine(x=BIAS, bias=BIAS, device="cuda:1"), elsewhere),
        (lambda: launch(kernels.store("1"), "store", grid=1, block=1, args=[second]), elsewhere),
        (earlier.replay, elsewhere),
        (lambda: affine(x=BIAS, bias=BIAS, device="sim"), "is on sim"),
        (affine.bind(x=first, bias=first, stream=side), "a stream that the CUDA graph .* does not record"),
        (lambda: affine(x=first, bias=first, stream=0), "does not record"),
    ]:
        with pytest.raises(UsageError, match=message), capture():
            call()
    assert len(fake.launches) == 1
    assert_array_equal(affine(x=second, bias=second).numpy(), 3 * BIAS)


def test_each_gpu_is_recorded_by_its_own_capture_and_other_threads_run(install):
    _, affine = install(capabilities=[(9, 0), (9, 0)]), kernels.affine()
    first, second = to_device(BIAS, "cuda:0"), to_device(BIAS, "cuda:1")
    with capture() as outer, capture("cuda:1") as inner, ThreadPoolExecutor(1) as pool:
        results = affine(x=first, bias=first), affine(x=second, bias=second)
        eager = pool.submit(affine, x=second, bias=second).result()
    for graph, x, y in zip((outer, inner), (first, second), results, strict=True):
        x.copy_from(2 * BIAS)
        graph.replay()
        assert_array_equal(y.numpy(), 6 * BIAS)
    assert_array_equal(eager.numpy(), 3 * BIAS)


def test_somebody_elses_capture_keeps_our_module_and_workspace(install):
    fake, x = install(), counting(4)
    fake.cuStreamBeginCapture(77, 0)
    y = kernels.total()(x=x, stream=77)
    _, graph = fake.cuStreamEndCapture(77)
    lifetimes.collect()
    fake.cuGraphLaunch(graph, 0)
    assert y.numpy() == 6
    fake.cuGraphDestroy(graph)
    lifetimes.collect()
    assert not fake.modules and len(fake.memory) == 2


def test_programs_and_calls_leak_nothing(install):
    fake = install()
    gc.disable()  # memory must go at once, not when the collector next runs
    try:
        for count in range(1, 5):
            assert kernels.total()(x=np.ones(count, np.int32)) == count
        assert not fake.memory and not fake.modules
    finally:
        gc.enable()


def test_a_bound_call_only_launches(install):
    fake = install()
    call = kernels.affine().bind(x=to_device(BIAS), bias=to_device(BIAS))
    fake.calls.clear()
    call()
    assert fake.calls == ["cuCtxGetCurrent", "cuLaunchKernelEx"]


def test_arrays_known_only_by_a_protocol(install):
    fake, side, widen = install(), Stream(), kernels.widen()
    ones = to_device(np.ones(32, ml_dtypes.bfloat16))
    with side:
        interface = {"__cuda_array_interface__": ones.__cuda_array_interface__}
    by_dlpack = SimpleNamespace(__dlpack__=ones.__dlpack__, __dlpack_device__=ones.__dlpack_device__)
    for wrapped in (by_dlpack, SimpleNamespace(**interface, dtype=ones.dtype)):
        assert_array_equal(widen(x=wrapped).y.numpy(), 1.0)
    assert [each.stream for each in fake.launches] == [0, side.handle]
    with pytest.raises(UsageError, match=r"x holds .V2"):
        widen(x=SimpleNamespace(**interface))


def test_sharing_an_array_orders_the_takers_stream(install):
    fake, array = install(), to_device(BIAS)
    array.__dlpack__(stream=Stream().handle)
    assert "cuStreamWaitEvent" in fake.calls and not fake.events


@pytest.mark.parametrize("offset", [-4, 4])
def test_guard_bytes_catch_a_write_beside_an_output(install, offset):
    install()
    stray = f"ld.param.u64 %d0, [y]; add.s64 %d0, %d0, {offset}; st.global.u32 [%d0], 0;"
    arguments = [kernels.buffer("y", 0, [1], [1], "out", dtype="s32")]
    manifest = kernels.manifest(
        "Stray", arguments, 8, {"entry": "store", "grid": [1, 1, 1], "block": [1, 1, 1]}
    )
    report = check(
        Program(kernels.store("7", before=stray), manifest), {}, {"y": np.array([7])}, {"y": EXACT}
    )
    assert report.outputs["y"].ok and report.faults == ("wrote outside y",) and not report.ok
