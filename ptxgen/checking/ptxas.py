"""NVIDIA's assembler, which ptxgen does not need but uses when it is there: to count registers and spills."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ptxgen.errors import PtxgenError
from ptxgen.targets import Target, parse_target
from ptxgen.utils.logs import quote_lines

_TIMEOUT_SECONDS = 600
_WHEEL_FOLDERS = ("cu13", "cuda_nvcc")


class AssemblyError(PtxgenError):
    """ptxas is missing, or refused the text."""


@dataclass(frozen=True)
class Resources:
    """What one entry takes: registers and bytes for each thread, static shared bytes for each CTA."""

    registers: int
    spill_bytes: int
    """The bytes of spill stores and of spill loads, together."""
    stack_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Assembly:
    cubin: bytes
    entries: dict[str, Resources]
    warnings: tuple[str, ...]
    """Notes of lost performance, such as serialised `wgmma`, count as warnings."""


def find_ptxas() -> Path | None:
    """The ptxas of NVIDIA's `nvidia-cuda-nvcc` wheel, of PATH or of CUDA_HOME, in that order."""
    found = (shutil.which("ptxas", path=folder) for folder in _search_paths())
    return next((Path(path) for path in found if path), None)


def _search_paths() -> Iterator[Path | None]:
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        yield from (Path(root, folder, "bin") for folder in _WHEEL_FOLDERS)
    yield None  # PATH
    yield from (Path(home, "bin") for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name)))


def assemble(ptx: str, target: str | Target) -> Assembly:
    architecture = parse_target(target).name
    ptxas = find_ptxas()
    if ptxas is None:
        raise AssemblyError("ptxas was not found. Run `pip install nvidia-cuda-nvcc`, or put it on PATH.")
    with tempfile.TemporaryDirectory(prefix="ptxgen-") as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx.encode())
        command = [str(ptxas.absolute()), "-v", "-arch", architecture, "kernel.ptx", "-o", "kernel.cubin"]
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise AssemblyError(f"{ptxas} did not run to its end: {error}") from error
        log = done.stderr + done.stdout
        if done.returncode:
            raise AssemblyError(f"ptxas refused the text for {architecture}:\n{quote_lines(log, ptx)}")
        cubin = Path(folder, "kernel.cubin").read_bytes()
    warnings = re.findall(r"^.*(?:\bwarning\s*:|Performance Loss|\(C\d{4}\)).*$", log, re.MULTILINE)
    return Assembly(cubin, _resources(log), tuple(warnings))


def _resources(log: str) -> dict[str, Resources]:
    def number(pattern: str, report: str) -> int:
        return int(found[1]) if (found := re.search(rf"(\d+) {pattern}", report)) else 0

    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    return {
        entry: Resources(
            registers=number("registers", report),
            spill_bytes=number("bytes spill stores", report) + number("bytes spill loads", report),
            stack_bytes=number("bytes stack frame", report),
            shared_bytes=number("bytes smem", report),
        )
        for entry, report in zip(parts[::2], parts[1::2], strict=True)
    }
