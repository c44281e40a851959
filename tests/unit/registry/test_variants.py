"""Every variant gives its reference's numbers: in the simulator, and on the GPU if there is one."""

import pickle

import numpy as np
import pytest

import ptxgen
from tests.cases import USUAL_TARGETS, built, every_case, every_target, expected_outputs


@every_case
@every_target()
def test_verify(case, target):
    report = built(case, target).verify("sim")
    assert report, str(report)


@pytest.mark.gpu
@every_case
@every_target(usual=("sm_75", *USUAL_TARGETS))
def test_verify_on_the_gpu(case, target):
    report = built(case, target, "cuda").verify("cuda", seed=1)
    assert report, str(report)


@every_case
def test_a_pickled_kernel_is_the_same(case):
    kernel = built(case, "sm_90a")
    assert pickle.loads(pickle.dumps(kernel)).ptx == kernel.ptx


def row_counts(kernel):
    """The run-time sizes that are an axis of an output, or else the first axis of an input."""
    buffers = [argument for argument in kernel.manifest["arguments"] if argument["kind"] == "buffer"]
    for axes in (
        [extent for buffer in buffers if buffer["direction"] == "out" for extent in buffer["shape"]],
        [buffer["shape"][0] for buffer in buffers if buffer["direction"] == "in"],
    ):
        if names := {extent["arg"] for extent in axes if isinstance(extent, dict) and "arg" in extent}:
            return sorted(names)
    return []


def with_fewer(kernel, size, shrink):
    """Seeded inputs, cut along every axis that `size` counts."""
    inputs = kernel.sample_inputs()
    arguments = {argument["name"]: argument for argument in kernel.manifest["arguments"]}
    step = arguments[size].get("multiple_of", 1)
    for name, value in inputs.items():
        if name == size:
            inputs[name] = shrink(value // step) * step
        for axis, extent in enumerate(arguments[name].get("shape", ())):
            if extent == {"arg": size}:
                inputs[name] = inputs[name].take(range(shrink(value.shape[axis] // step) * step), axis)
    return inputs


@every_case
@every_target(usual=["sm_90a"])
def test_fewer_rows_than_built_for(case, target, device):
    kernel = built(case, target, device)
    for size in row_counts(kernel) or pytest.skip("all its sizes are compiled in"):
        for shrink in (lambda rows: 0, lambda rows: (rows + 1) // 2):
            report = kernel.verify(device, **with_fewer(kernel, size, shrink))
            assert report, f"with fewer {size}: {report}"


def on_device(array, device, offset, constant):
    padded = np.concatenate([np.zeros(offset, array.dtype), array.reshape(-1)])
    return ptxgen.to_device(padded, device, constant=constant)[offset:].reshape(array.shape)


def right_when_moved(kernel, device, moved):
    """Run with these buffers one element past an aligned address."""
    inputs, declared = kernel.sample_inputs(), kernel.program.declared
    expected = expected_outputs(kernel, inputs)
    arguments = dict(inputs)
    for name, buffer in declared.buffers.items():
        array = inputs[name] if name in inputs else np.full(np.shape(expected[name]), 77, buffer.dtype.numpy)
        arguments[name] = on_device(array, device, int(name in moved), buffer.read_early)
    kernel(**arguments)
    for name, limit in kernel.limits.items():
        comparison = ptxgen.compare(arguments[name].numpy(), expected[name], limit)
        assert comparison, f"with {moved} moved, {name}: {comparison}"


@every_case
@every_target(usual=["sm_90a"])
@pytest.mark.parametrize("together", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_buffer_moved_by_one_element_is_right_or_refused(case, target, together, device):
    kernel = built(case, target, device)
    buffers = kernel.program.declared.buffers
    free = [name for name, buffer in buffers.items() if buffer.alignment == buffer.dtype.bytes]
    for name in buffers.keys() - free:
        with pytest.raises(ptxgen.UsageError, match=f"{name} must start at a multiple of"):
            right_when_moved(kernel, device, [name])
    for moved in [free] * bool(free) if together else [[name] for name in free]:
        right_when_moved(kernel, device, moved)
