"""torch tensors on the CPU behave as numpy arrays do."""

import numpy as np
import pytest

from ptxgen import ops
from ptxgen.errors import UsageError
from tests.unit.runtime import kernels

BIAS = np.arange(kernels.WIDTH, dtype=np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_in_and_out(torch, device):
    x, y = torch.nn.Parameter(torch.arange(96.0).reshape(32, 3).T), torch.zeros(3, 64)[:, ::2]
    made = kernels.affine()(x=x, bias=BIAS, device=device)
    assert kernels.affine()(x=x, bias=BIAS, y=y, device=device) is y
    assert torch.equal(made, 2 * x + torch.from_numpy(BIAS)) and torch.equal(y, made)
    assert kernels.affine()(x=x[:0], bias=BIAS, device=device).shape == (0, 32)


def test_bf16_stays_bf16(torch, device):
    y, same = kernels.widen()(x=torch.ones(32, dtype=torch.bfloat16), device=device)
    assert y.tolist() == same.tolist() == [1.0] * 32 and same.dtype == torch.bfloat16


def test_refusals(torch):
    x = torch.ones(2, 32)
    for message, arguments in {
        "x holds torch.bool": {"x": x.bool()},
        "x holds torch.complex64": {"x": torch.complex(x, x).conj()},  # the only kind with a conjugate bit
        "x cannot be read as a plain strided array": {"x": x.to_sparse()},
        "x is on torch's device meta": {"x": x.to("meta")},
        "y is written by the kernel, but repeats its elements": {"x": x, "y": torch.ones(32).expand(2, 32)},
        "scale must be a number, not Tensor": {"x": x, "scale": x[0, 0]},
    }.items():
        with pytest.raises(UsageError, match=message):
            kernels.affine()(bias=BIAS, device="sim", **arguments)


def test_the_negative_bit_is_read_and_written(torch, device):
    z = torch.complex(torch.zeros(3), torch.tensor([1.0, 2.0, 3.0]))
    assert [ops.argmax(x, device=device).item() for x in (z.imag, z.conj().imag)] == [2, 0]

    z, out = torch.complex(torch.zeros(32), torch.arange(32.0)), torch.zeros(32, dtype=torch.complex64)
    step = kernels.affine().bind(x=z.conj().imag, bias=z.imag, y=out.conj().imag, device=device)
    for scale in (1, 2):
        assert step().tolist() == list(-scale * BIAS) and out.imag.tolist() == list(scale * BIAS)
        z *= 2


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_tensors_without_memory_are_refused_even_after_a_call_with_their_shape(torch):
    from torch._subclasses import FakeTensorMode

    class Wrapper(torch.Tensor):
        """Made as a DTensor is."""

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    affine, freed = kernels.affine(), torch.ones(4, 32)
    views, fake = (freed[:2], freed[2:]), FakeTensorMode().from_tensor(torch.ones(2, 32))
    affine(x=views[0], bias=BIAS, device="sim")
    freed.untyped_storage().resize_(0)
    for x, message in [
        *((view, "storage was freed") for view in views),
        (torch._efficientzerotensor(2, 32), "never allocated"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (2, 32)), "is a Wrapper, which has no memory"),
        (fake, "is a FakeTensor"),
    ]:
        for arguments in ({"x": x}, {"x": torch.ones(2, 32), "y": x}):
            with pytest.raises(UsageError, match=message):
                affine(bias=BIAS, device="sim", **arguments)
        with pytest.raises(UsageError, match=message):
            ops.softmax(x, device="sim")
    x = torch.ones(2, 32)
    with pytest.raises(UsageError, match="torch made y with no memory"), FakeTensorMode():
        affine(x=x, bias=BIAS, device="sim")


def test_a_storage_that_is_too_short_is_refused(torch):
    x = torch.ones(2, 32)
    x.untyped_storage().resize_(128)
    with pytest.raises(UsageError, match="x reaches byte 256 of a storage that was cut to 128"):
        kernels.affine()(x=x, bias=BIAS, device="sim")


def test_a_bound_call_notices_that_a_storage_has_gone(torch, device):
    for change in (lambda x: x.untyped_storage().resize_(0), lambda x: x.set_(torch.zeros(32))):
        step = kernels.affine().bind(x=(x := torch.ones(32)), bias=BIAS, device=device)
        assert step().tolist() == list(BIAS + 2)
        change(x)
        with pytest.raises(UsageError, match="storage of x was freed or replaced"):
            step()


def test_transforms_that_would_miss_a_call_are_refused(torch):
    def call(x):
        return kernels.affine()(x=x, bias=BIAS, device="sim")

    with pytest.raises(UsageError, match="x cannot be read as a plain strided array"):
        torch.vmap(call)(torch.ones(2, 32))
    call(x := torch.ones(32))
    with pytest.raises(UsageError, match=r"traced by torch\.jit"):
        torch.jit.trace(call, x)
