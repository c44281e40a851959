"""Arrays that come through DLPack or the CUDA interface: copies, read-only ones, and those with no memory."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ptxgen import ops
from ptxgen.errors import UsageError
from ptxgen.runtime import Stream, capture, dlpack, launch, lifetimes, to_device
from tests.unit.runtime import kernels

BIAS = np.arange(kernels.WIDTH, dtype=np.float32)


class Shared:
    """Gives nothing away but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Flagged(Shared):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options, copy=True)


class Unflagged(Shared):
    """A producer from before DLPack 1.0, whose copy turns to NaN when it is let go."""

    def __dlpack__(self, stream=None):
        memory = self.array.copy()
        weakref.finalize(view := memory[...], memory.fill, np.nan)
        return view.__dlpack__()


class CopiedOnTheGpu:
    def __init__(self, values):
        self.values, self.streams = values, []

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return to_device(self.values, "cuda").__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return dlpack.CUDA, 0


@pytest.mark.parametrize("producer", [Flagged, Unflagged])
def test_a_copy_is_read_afresh_and_never_written(producer, device):
    affine, x = kernels.affine(), BIAS.copy()
    assert_array_equal(affine(x=producer(x), bias=producer(BIAS), device=device), 3 * BIAS)
    assert ops.argmax(producer(x), device=device) == 31
    step = affine.bind(x=producer(x), bias=BIAS, device=device)
    x += 1
    assert_array_equal(step(), 3 * BIAS + 2)

    for _ in range(2):  # the second time, a like array that does share its memory has been accepted
        with pytest.raises(UsageError, match=r"y is written by the kernel, but .* exported as a copy"):
            affine(x=BIAS, bias=BIAS, y=producer(x), device=device)
        affine(x=BIAS, bias=BIAS, y=Shared(x), device=device)
    assert_array_equal(x, 3 * BIAS)


def test_a_read_only_array_is_read_and_never_written(device):
    x = np.broadcast_to(BIAS, BIAS.shape)
    assert_array_equal(kernels.affine()(x=Shared(x), bias=BIAS, device=device), 3 * BIAS)
    with pytest.raises(UsageError, match="y is written by the kernel, but is read-only"):
        kernels.affine()(x=BIAS.copy(), bias=BIAS.copy(), y=Shared(x), device=device)


def test_a_raw_launch_takes_a_copy_for_an_input(device):
    y = np.zeros(1, np.float32)
    launch(kernels.store("7"), "store", grid=1, block=1, args=[Unflagged(y)], device=device)
    assert y == 0
    launch(kernels.store("7"), "store", grid=1, block=1, args=[Shared(y)], device=device)
    assert y.view(np.int32) == 7


def test_a_jax_array_is_read_and_never_written(device):
    jax = pytest.importorskip("jax")
    x = jax.device_put(BIAS, jax.devices("cpu")[0])
    assert_array_equal(kernels.affine()(x=x, bias=x, device=device), 3 * BIAS)
    proxy = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    for out in (x, proxy):
        with pytest.raises(UsageError, match="read-only, as JAX's arrays are"):
            ops.softmax(BIAS.copy(), out=out, device=device)
    assert x.tolist() == list(range(32))
    with pytest.raises(UsageError, match="x "):
        jax.make_jaxpr(lambda traced: ops.softmax(traced, device=device))(x)
    x.delete()
    with pytest.raises(UsageError, match="x cannot be read"):
        ops.softmax(x, device=device)


def test_a_copy_on_the_gpu_lives_until_the_kernel_ends_and_no_longer(install):
    fake, bias, x, side = install(), to_device(BIAS), CopiedOnTheGpu(BIAS), Stream()
    fake.finished = False
    y = kernels.affine()(x=x, bias=bias, stream=side)
    lifetimes.collect()
    assert int.from_bytes(fake.launches[0].parameters[8:16], "little") in fake.memory
    assert x.streams[-1] == side.handle
    fake.finished = True
    lifetimes.collect()
    assert fake.memory == {bias.address, y.address}
    assert_array_equal(y.numpy(), 3 * BIAS)


def test_a_copy_on_the_gpu_is_renewed_for_a_bound_call_and_refused_by_a_graph(install):
    _, x = install(), CopiedOnTheGpu(BIAS)
    step = kernels.affine().bind(x=x, bias=to_device(BIAS))
    for x.values in (BIAS + 1, BIAS + 2):
        assert_array_equal(step().numpy(), 2 * x.values + BIAS)
    x.values = BIAS[:8]
    with pytest.raises(UsageError, match="x has changed its type, shape or strides"):
        step()

    x.values, copies = BIAS, iter([to_device(BIAS) for _ in range(2)])
    x.__dlpack__ = lambda stream: next(copies).__dlpack__(stream=-1)
    with pytest.raises(UsageError, match="a CUDA graph would never see it change"), capture():
        step()


def test_a_graph_keeps_an_array_that_is_shared_through_dlpack(install):
    _, x = install(), to_device(BIAS)
    with capture() as graph:
        y = kernels.affine()(x=Shared(x), bias=x)
    x.copy_from(2 * BIAS)
    graph.replay()
    assert_array_equal(y.numpy(), 6 * BIAS)


def exporting(change):
    """A producer of DLPack 1.x whose structure is then changed."""

    def export(**options):
        capsule = BIAS.__dlpack__(**options)
        change(dlpack._Versioned.from_address(dlpack._pointer_in(capsule, b"dltensor_versioned")))
        return capsule

    return SimpleNamespace(__dlpack__=export, __dlpack_device__=BIAS.__dlpack_device__)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (exporting(lambda managed: setattr(managed, "major", 2)), "x exports DLPack 2"),
        (exporting(lambda managed: setattr(managed.tensor, "data", 0)), "x has no memory behind it"),
        (Shared(SimpleNamespace(__dlpack__=dict, __dlpack_device__=lambda: (1, 0))), "not an unused DLPack"),
        (
            SimpleNamespace(__cuda_array_interface__={"data": (0, False), "shape": (32,), "typestr": "<f4"}),
            "x has no memory behind it",
        ),
        (np.ma.masked_equal(BIAS, 3), "x has a mask"),
        (BIAS.astype(">f4"), "x holds >f4"),
    ],
)
def test_arrays_that_cannot_be_read(x, message):
    with pytest.raises(UsageError, match=message):
        kernels.affine()(x=x, bias=BIAS, device="sim")


def test_a_mask_is_not_lost_on_the_way_to_a_device():
    with pytest.raises(UsageError, match="a device array has no mask"):
        to_device(np.ma.masked_equal(BIAS, 3), "sim")
    assert_array_equal(to_device(np.ma.masked_equal(BIAS, -1), "sim").numpy(), BIAS)
