"""torch, CuPy and JAX arrays, used where they lie."""

import gc
import os

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxgen import ops
from ptxgen.errors import UsageError
from ptxgen.runtime import Stream, capture, to_device
from tests.unit.runtime import kernels

BIAS = np.arange(kernels.WIDTH, dtype=np.float32)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array, **more):
        self.__cuda_array_interface__, self.owner = array.__cuda_array_interface__, array
        vars(self).update(more)


def test_torch_in_and_out(torch):
    x = torch.arange(3 * 96, dtype=torch.float32, device="cuda").reshape(3, 96)[:, 32:64].requires_grad_()
    y = kernels.affine()(x=x, bias=BIAS)
    assert isinstance(y, torch.Tensor) and y.device == x.device
    assert_array_equal(y.cpu().numpy(), 2 * x.detach().cpu().numpy() + BIAS)


def test_torch_tensors_that_are_refused(torch):
    affine, x = kernels.affine(), torch.ones(32, 32, device="cuda")
    for message, arguments in {
        "strides of x": {"x": x.T},
        "x must hold float32, not float16": {"x": x.half()},
        "y has strides": {"y": x[0].clone().expand(32, 32)},
        "x is on cuda:0, but the call asks for another device, sim": {"device": "sim"},
    }.items():
        with pytest.raises(UsageError, match=message):
            affine(**{"x": x, "bias": BIAS} | arguments)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_tensors_that_would_fault_or_be_misread_are_refused_and_the_gpu_goes_on(torch):
    from torch._subclasses import FakeTensorMode

    affine, x, freed = kernels.affine(), torch.ones(2, 32, device="cuda"), torch.ones(4, 32, device="cuda")
    views, bias = (freed[:2], freed[2:]), torch.zeros(32, device="cuda")
    bound = affine.bind(x=views[1], bias=bias)
    assert affine(x=x, bias=bias).tolist() == bound().tolist() == [[2] * 32] * 2
    freed.untyped_storage().resize_(0)
    for bad, message in [
        *((view, "storage was freed") for view in views),
        (FakeTensorMode().from_tensor(x), "is a FakeTensor"),
        (torch._neg_view(x), "negative bit"),
    ]:
        with pytest.raises(UsageError, match=message):
            affine(x=bad, bias=bias)
    with pytest.raises(UsageError, match="freed or replaced"):
        bound()
    assert affine(x=x, bias=bias).tolist() == [[2] * 32] * 2


def test_a_dlpack_copy_is_read_though_its_allocator_is_eager_to_reuse_it(torch):
    x, side = torch.arange(32.0, device="cuda"), torch.cuda.Stream()

    class Copying:
        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, **options):
            return x.clone().__dlpack__(**options)

    affine, bias = kernels.affine(), to_device(BIAS)
    affine(x=Copying(), bias=bias)
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
    y = affine(x=Copying(), bias=bias, stream=side)
    litter = [torch.full_like(x, torch.nan) for _ in range(16)]
    assert_array_equal(y.numpy(side), 3 * BIAS)
    assert all(each.isnan().all() for each in litter)
    with pytest.raises(UsageError, match="exported as a copy"):
        affine(x=x, bias=bias, y=Copying())


def test_a_launch_follows_torchs_current_stream(torch):
    affine, x, bias = kernels.affine(), torch.zeros(32, device="cuda"), torch.zeros(32, device="cuda")
    bound = affine.bind(x=x, bias=bias)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        x.fill_(5)
        assert affine(x=x, bias=bias).tolist() == bound().tolist() == [10] * 32


def test_torchs_graph_keeps_our_module_and_workspace(torch):
    x, total = torch.ones(100, dtype=torch.int32, device="cuda"), kernels.total()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # with no warm-up
        y = total(x=x + 1)
        kernels.total().bind(x=x, y=y)  # a module that is unloaded in the middle
        to_be_freed = kernels.affine().bind(
            x=torch.ones(32, device="cuda"), bias=torch.ones(32, device="cuda")
        )
        del to_be_freed
    assert total(x=torch.ones(5000, dtype=torch.int32, device="cuda")).item() == 5000
    del total
    gc.collect()
    for value in (1, 4):
        x.fill_(value)
        graph.replay()
        assert y.item() == 100 * (value + 1)


def test_graphs_of_one_torch_pool_share_their_workspaces(torch):
    x, total = torch.ones(1 << 18, dtype=torch.int32, device="cuda"), kernels.total()
    pool, graphs, sums = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(16)], []
    for graph in graphs:
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            sums.append(total(x=x))
    segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == tuple(pool)]
    assert x.nbytes <= sum(each["total_size"] for each in segments) < 8 * x.nbytes
    for value, (graph, y) in enumerate(zip(graphs, sums, strict=True)):
        x.fill_(value)
        graph.replay()
        assert y.item() == value * len(x)


def test_our_graph_captures_torch_tensors(torch):
    x, bias = torch.ones(32, device="cuda"), torch.zeros(32, device="cuda")
    with capture() as graph:
        y = kernels.affine()(x=x, bias=bias)
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [8] * 32


def test_bf16_by_every_path(torch):
    ones, widen = torch.ones(32, dtype=torch.bfloat16, device="cuda"), kernels.widen()
    y, same = widen(x=ones)
    assert y.tolist() == same.tolist() == widen(x=ones.cpu()).y.tolist() == [1.0] * 32
    for wrapped in (OnlyDlpack(ones), OnlyInterface(ones, dtype=ones.dtype)):
        assert_array_equal(widen(x=wrapped).y.numpy(), 1.0)
    with pytest.raises(UsageError, match="V2"):
        widen(x=OnlyInterface(ones))
    shared = torch.from_dlpack(to_device(np.ones(32, ml_dtypes.bfloat16)))
    assert shared.dtype == torch.bfloat16 and shared.is_cuda and shared.tolist() == [1.0] * 32


def test_owners_on_different_streams_are_refused(torch):
    x, side = torch.ones(32, device="cuda"), Stream()
    with side:
        bias = OnlyInterface(to_device(BIAS))
    with pytest.raises(UsageError, match="different streams"):
        kernels.affine()(x=x, bias=bias)
    assert kernels.affine()(x=x, bias=bias, stream=side).tolist() == list(BIAS + 2)


def test_cupy_in_and_out_on_its_stream_and_in_its_graph(cupy):
    affine, x, bias = kernels.affine(), cupy.asarray(BIAS), cupy.asarray(to_device(BIAS))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = affine(x=x, bias=bias)
        assert isinstance(y, cupy.ndarray)
        assert_array_equal(y.get(), 3 * BIAS)
        stream.begin_capture()
        affine(x=x, bias=bias, y=y, scale=4)
        graph = stream.end_capture()
        assert_array_equal(y.get(), 3 * BIAS)
        graph.launch()
        assert_array_equal(y.get(), 5 * BIAS)


def test_jax_in_and_out():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    y, same = kernels.widen()(x=jax.device_put(np.ones(32, ml_dtypes.bfloat16)))
    assert isinstance(y, jax.Array) or jax.default_backend() == "cpu"
    assert y.tolist() == same.tolist() == [1.0] * 32

    out = jax.numpy.zeros(32)
    with pytest.raises(UsageError, match="read-only, as JAX's arrays are"):
        ops.softmax(jax.numpy.ones(32), out=out)
    assert out.tolist() == [0.0] * 32
