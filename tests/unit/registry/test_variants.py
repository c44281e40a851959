"""Every variant gives its reference's numbers: in the simulator, and on the GPU if there is one."""

import pickle

import numpy as np
import pytest

import ptxgen
from ptxgen.testing import assert_correct
from tests.cases import CASES, built, every_case, every_target, expected_outputs


@every_case
@every_target(usual=["sm_90a"])
def test_with_fewer_rows_shifted_buffers_and_few_sms(case, target, device):
    # On a GPU the simulator would be the one to vary the SMs, and it has its own turn.
    checks = ["fewer_rows", "no_rows", "shifted", *["sm_counts"] * (device == "sim")]
    assert_correct(built(case, target, device), device, seed=int(device != "sim"), checks=checks)


@every_case
@pytest.mark.parametrize(
    ("target", "device"),
    [("sm_80", "sim"), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("sm_75", "sm_80"))],
)
def test_on_older_targets(case, target, device):
    assert_correct(built(case, target, device), device, seed=int(device != "sim"), checks=())


@pytest.mark.slow
@every_case
@every_target()
def test_with_one_buffer_shifted_at_a_time(case, target, device):
    assert_correct(built(case, target, device), device, checks=["shifted_singly"])


@every_case
def test_a_pickle_asks_for_the_same_kernel(case, monkeypatch):
    """The golden tests show that the same request gives the same text, so it is not emitted again here."""
    kernel, requests = built(case, "sm_90a"), []
    monkeypatch.setattr(ptxgen.Kernel, "__init__", lambda self, *request: requests.append(request))
    pickle.loads(pickle.dumps(kernel))
    ((variant, target, options),) = requests
    assert (variant, target.name) == (kernel.variant, "sm_90a")
    assert variant.read_options(options) == variant.read_options(CASES[case].options)


def test_a_pickled_kernel_is_the_same():
    kernel = ptxgen.build("Gemm", m=8, n=16, k=32, dtype="bf16", epilogue="bias_relu", target="sm_90a")
    assert pickle.loads(pickle.dumps(kernel)).ptx == kernel.ptx


@every_case
@every_target(usual=["sm_90a"])
def test_a_buffer_below_its_alignment_is_refused(case, target, device):
    kernel = built(case, target, device)
    inputs, buffers = kernel.sample_inputs(), kernel.program.declared.buffers
    outputs = expected_outputs(kernel, inputs)
    arrays = {name: inputs.get(name, outputs.get(name)) for name in buffers}
    for moved in (name for name, buffer in buffers.items() if buffer.alignment > buffer.dtype.bytes):
        arguments = dict(inputs)
        for name, buffer in buffers.items():
            offset, array = int(name == moved), arrays[name]
            padded = ptxgen.empty(offset + np.size(array), buffer.dtype, device)
            arguments[name] = padded[offset:].reshape(np.shape(array))
        with pytest.raises(ptxgen.UsageError, match=f"{moved} must start at a multiple of"):
            kernel(**arguments)


@pytest.mark.slow
@every_case
def test_an_opt_in_target_has_the_portable_text_by_default(case):
    target = ("sm_100", "sm_120")[len(case) % 2]
    portable, own = built(case, target), built(case, f"{target}a")
    assert own.ptx.replace(own.target, target) == portable.ptx
