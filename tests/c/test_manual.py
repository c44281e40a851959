"""The commands and the C examples of docs/guides/c.md, as they stand in that page."""

import ctypes
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from benchmarks.gguf_writer import write_gguf
from ptxgen import llm
from tests.c.compiling import INCLUDE, compile_c, load_library, needs_compiler, real_driver
from tests.c.simulated_driver import SimulatedDriver
from tests.unit.cli.conftest import run  # noqa: F401 - a fixture
from tests.unit.llm.models import random_model
from tests.unit.manual import ROOT, blocks, commands

# ruff: noqa: F811

pytestmark = [needs_compiler, pytest.mark.slow]

PAGE = ROOT / "docs" / "guides" / "c.md"


@pytest.fixture
def exported(run):
    """The working folder, after the page's `ptxgen` commands."""
    model = random_model(context=1024)
    write_gguf(Path("model.gguf"), model.metadata, model.tensors)
    shutil.copytree(ROOT / "examples", "examples")
    for program, *arguments in commands(PAGE):
        if program == "ptxgen":
            run(shlex.join(arguments))
    return Path.cwd()


def test_the_commands_build_the_examples(exported, device):
    """Only a GPU runs the programs. The other files here run their sources in the simulator."""
    if device == "sim":
        Path("driver.c").write_text(SimulatedDriver.source())
        compile_c(exported, "-shared", "-fPIC", "driver.c", "-o", "libcuda.so")
    else:
        Path("libcuda.so").symlink_to(real_driver())
    environment = os.environ | {"CPATH": str(INCLUDE), "LIBRARY_PATH": str(exported)}
    for words in commands(PAGE):
        if words[0] == "cc" or (words[0] != "ptxgen" and device != "sim"):
            done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stdout + done.stderr
        elif words[0] != "ptxgen":
            assert os.access(words[0], os.X_OK)


def load_example(folder, function):
    (source,) = (block["code"] for block in blocks(PAGE, "c") if f" {function}(" in block["code"])
    (folder / "example.c").write_text(source)
    library, driver = load_library(folder, "example.c", "sim")
    return library, driver


def test_the_gemm_example_multiplies(exported):
    library, driver = load_example(exported / "build", "multiply")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(bfloat16) for shape in [(5, 128), (128, 256)])
    c = np.zeros((5, 256), np.float32)
    addresses = [driver.device.allocate(array.nbytes) for array in (a, b, c)]
    for address, array in zip(addresses, (a, b, c), strict=True):
        driver.device.upload(address, array)
    library.cuStreamCreate(ctypes.byref(stream := ctypes.c_void_p()), 0)
    assert library.multiply(len(a), *map(ctypes.c_uint64, addresses), stream) == 0 and not driver.errors
    driver.device.download(addresses[2], c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def test_the_model_example_gives_the_decoders_tokens(exported):
    library, driver = load_example(exported / "model", "complete")
    prompt, answer = [1, 42, 7], (ctypes.c_int32 * 2)()
    count = library.complete(b"model.gguf", (ctypes.c_int32 * 3)(*prompt), ctypes.c_size_t(3), answer, 2)
    assert count == 2 and not driver.errors and not driver.held
    assert list(answer) == list(llm.Decoder(llm.load("model.gguf"), 8, "reference").generate(prompt, 2))
