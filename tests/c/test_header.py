"""The C header and its example, with their kernels in the simulator or on a GPU."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import ptxgen
from ptxgen.cli.kernels import for_targets
from ptxgen.expr import leaves
from ptxgen.runtime.manifest import Buffer, ScalarArgument, Workspace
from tests.c.compiling import EXAMPLE, compile_c, load_library, needs_compiler, real_driver
from tests.cases import CASES, kernel_for

INVALID_VALUE = 1

KERNELS = {
    "stream_k": "kernel: Gemm, m: 200, n: 136, k: 512, config: 'wgmma,tile=64x64x64,cluster=2x1,stream_k'",
    "two_launches": "kernel: Gemm, m: 70, n: 80, k: 64, batch: 2, "
    "epilogue: 'dict(y=alpha * acc + residual, top=amax(acc, 0))'",
    "keywords": "kernel: Elementwise, n: 24, "
    "epilogue: 'int: Scalar; kernel: Tensor; dict(float=int * kernel)'",
    "negative": "kernel: Rope, num_heads: 3, head_dim: 8",
}

pytestmark = needs_compiler


class CKernel:
    """One kernel of a header, called through its C functions."""

    def __init__(self, folder, entry, device, cubin=False):
        (folder / "spec.yaml").write_text(f"targets: [sm_90a]\nkernels: [{{id: my-kernel.1, {entry}}}]")
        (request,) = ptxgen.read_spec(folder / "spec.yaml")
        ptxgen.export([request], folder, header=True, cubins=cubin)
        self.kernel = request.build()
        self.declared, name = self.kernel.program.declared, "ptxgen_my_kernel_1_sm_90a"
        functions = [
            "load",
            "launch",
            *(f"{workspace}_bytes" for workspace in self.declared.of_kind(Workspace)),
        ]
        exports = [
            f"void (*c_{function})(void) = (void (*)(void)){name}_{function};" for function in functions
        ]
        (folder / "exports.c").write_text("\n".join(['#include "kernels.h"', f"{name} handle;", *exports]))
        self.library, self.driver = load_library(folder, "exports.c", device)
        self.device = self.driver.device if self.driver else ptxgen.resolve_device(device)
        if self.device.capability != (9, 0):
            pytest.skip("this GPU cannot run sm_90a")
        self.device.allocate(1)  # which makes a GPU's context current
        image = (folder / "my-kernel.1.sm_90a.cubin").read_bytes() if cubin else None
        assert self.call("load", ctypes.c_char_p(image)) == 0

    def call(self, function, *arguments, returns=ctypes.c_int):
        address = ctypes.c_void_p.in_dll(self.library, f"c_{function}").value
        handle = ctypes.pointer(ctypes.c_char.in_dll(self.library, "handle"))
        return ctypes.CFUNCTYPE(returns, *map(type, (handle, *arguments)))(address)(handle, *arguments)

    def upload(self, array):
        address = self.device.allocate(max(array.nbytes, 1))
        self.device.upload(address, np.ascontiguousarray(array))
        return address

    def arguments(self, arrays):
        """Addresses and numbers by name, as the manifest says to find them."""
        values = dict(arrays)
        for name, buffer in self.declared.buffers.items():
            array = arrays[name]
            actual = (*array.shape, *(stride // array.itemsize for stride in array.strides))
            sizes = zip(buffer.shape + buffer.strides, actual, strict=True)
            values |= {size.name: number for size, number in sizes if not isinstance(size, int)}
            values[name] = self.upload(array)
        for name, workspace in self.declared.of_kind(Workspace).items():
            used = {leaf.name for leaf in leaves(workspace.bytes)}
            sizes = [ctypes.c_uint32(values[size]) for size in self.declared.scalars if size in used]
            nbytes = self.call(f"{name}_bytes", *sizes, returns=ctypes.c_size_t)
            values[name] = self.upload(np.zeros(nbytes, np.uint8))
        return values

    def launch(self, values):
        typed = [
            (
                np.ctypeslib.as_ctypes_type(a.dtype.numpy)
                if isinstance(a, ScalarArgument)
                else ctypes.c_uint64
            )(values[a.name])
            for a in self.declared.arguments
            if isinstance(a, Buffer | ScalarArgument | Workspace)
        ]
        result = self.call("launch", *typed, ctypes.c_void_p())
        assert not (self.driver and self.driver.errors)
        return result


@pytest.mark.parametrize("case", KERNELS)
def test_c_gives_the_bits_that_python_does(tmp_path, device, case):
    c = CKernel(tmp_path, KERNELS[case], device, cubin=device == "cuda" and case == "two_launches")
    inputs = c.kernel.sample_inputs(**({"position": -5} if case == "negative" else {}))
    results = c.kernel(**inputs, device=c.device)
    expected = results._asdict() if isinstance(results, tuple) else {c.declared.outputs[0]: results}
    outputs = {name: np.zeros_like(array) for name, array in expected.items()}
    values = c.arguments(inputs | outputs)
    assert c.launch(values) == 0
    for name, output in outputs.items():
        c.device.download(values[name], output)
        assert output.any() and output.tobytes() == expected[name].tobytes()


def test_bad_arguments_and_empty_results_launch_nothing(tmp_path):
    c = CKernel(tmp_path, KERNELS["stream_k"], "sim")
    values = c.arguments(c.kernel.sample_inputs() | {"c": np.zeros((200, 136), np.float16)})
    for wrong in ({"m": 201}, {"a": values["a"] + 2}, {"partials": values["partials"] + 16}):
        assert c.launch(values | wrong) == INVALID_VALUE
    assert c.launch(values | {"m": 0}) == 0
    assert not c.driver.launches
    assert c.launch(values) == 0
    assert [(launch.cluster, launch.dependent) for launch in c.driver.launches] == [((2, 1, 1), True)]


def test_the_example_in_the_simulator(tmp_path, capfd):
    ptxgen.export(ptxgen.read_spec(EXAMPLE / "kernels.yaml"), tmp_path, header=True)
    library, driver = load_library(tmp_path, EXAMPLE / "main.c", "sim")
    status = library.main()
    ctypes.CDLL(None).fflush(None)
    assert not driver.errors
    assert (status, capfd.readouterr().out.count(", ok\n")) == (0, 2)


@pytest.mark.gpu
def test_the_example_on_the_gpu(tmp_path):
    if ptxgen.resolve_device("cuda").capability < (8, 0):
        pytest.skip("the example needs sm_80")
    ptxgen.export(ptxgen.read_spec(EXAMPLE / "kernels.yaml"), tmp_path, header=True)
    compile_c(tmp_path, EXAMPLE / "main.c", real_driver(), "-lm", "-o", "example")
    done = subprocess.run([tmp_path / "example"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "Q4_K GEMV" in done.stdout, done.stdout + done.stderr
    print(done.stdout)


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c11"), ("c++", "c++11")])
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_headers_compile_cleanly_side_by_side(tmp_path, compiler, standard, stride):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    for target in ("sm_80", "sm_90a"):
        chosen = [case for case in list(CASES)[::stride] if kernel_for(case, target)]
        requests = for_targets([CASES[case] for case in chosen], [target], "cuda")
        ptxgen.export(requests, tmp_path / target, header=True)
    (tmp_path / "both.c").write_text('#include "sm_80/kernels.h"\n#include "sm_90a/kernels.h"\n' * 2)
    language = ["-x", "c++"] * (compiler == "c++")
    compile_c(tmp_path, "-fsyntax-only", *language, "both.c", compiler=compiler, standard=standard)


def test_the_headers_of_single_kernels_compile_side_by_side(tmp_path):
    for name in ("Silu", "RmsNorm"):
        ptxgen.export_kernel(ptxgen.build(name), tmp_path / f"{name}.h", header=True)
    includes = '#include "Silu.h"\n#include "RmsNorm.h"\n' * 2
    (tmp_path / "both.c").write_text(includes + "ptxgen_silu_sm_80 silu;\nptxgen_rms_norm_sm_80 norm;\n")
    compile_c(tmp_path, "-fsyntax-only", "both.c")
