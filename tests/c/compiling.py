"""Building C programs against the real driver or the simulated one."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import ptxgen
from tests.c.simulated_driver import SimulatedDriver

EXAMPLE = Path(__file__).parents[2] / "examples" / "c"
STRICT = ["-Wall", "-Wextra", "-Wconversion", "-Werror"]


def find_include():
    """NVIDIA's wheels keep cuda.h beside ptxas, as the toolkit does."""
    ptxas = ptxgen.find_ptxas()
    homes = [
        ptxas and ptxas.resolve().parents[1],
        os.environ.get("CUDA_HOME"),
        *Path("/usr/local").glob("cuda*"),
    ]
    return next(
        (Path(home, "include") for home in homes if home and Path(home, "include/cuda.h").exists()), None
    )


INCLUDE = find_include()
needs_compiler = pytest.mark.skipif(
    not (INCLUDE and shutil.which("cc")), reason="needs a C compiler and cuda.h"
)


def compile_c(folder, *arguments, compiler="cc", standard="c11"):
    command = [compiler, f"-std={standard}", *STRICT, "-isystem", INCLUDE, "-I.", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


def real_driver():
    """Where the libcuda that this process has loaded is."""
    ptxgen.resolve_device("cuda")
    return next(
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcuda.so" in line
    )


def load_library(folder, source, device, name="program.so"):
    """The source as a library in this process, and the simulated driver if it is linked with that."""
    driver = SimulatedDriver() if device == "sim" else None
    (folder / "driver.c").write_text(SimulatedDriver.source())
    linked = ["driver.c", "-Wl,-Bsymbolic"] if driver else [real_driver()]
    compile_c(folder, "-shared", "-fPIC", source, *linked, "-lm", "-o", name)
    library = ctypes.CDLL(str(folder / name))
    if driver:
        driver.serve(library)
    return library, driver
