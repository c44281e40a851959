"""`ptxgen doctor`"""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import click

import ptxgen
from ptxgen import Device, Gpu
from ptxgen.cli import FAILED
from ptxgen.cli.output import print_columns

_EXTRAS = {
    "gguf": "`verify --gguf` and `generate` need it",
    "tokenizers": "`generate` needs it for most models",
    "jinja2": "`generate` needs it for chat templates",
    "matplotlib": "`bench --plot` needs it",
}
_SMOKE_TEST_KERNEL = "RmsNorm"


class Diagnosis(NamedTuple):
    status: str
    subject: str
    detail: str


@click.command("doctor")
def command() -> None:
    """Say what this machine has, and how to get what it lacks."""
    diagnoses = [
        Diagnosis("ok", "python", f"{platform.python_version()} on {platform.system()}"),
        _smoke_test("simulator", ptxgen.resolve_device("sim")),
        *_gpu(),
        _ptxas(),
        *(_package(name, why) for name, why in _EXTRAS.items()),
        *_plugins(),
    ]
    print_columns(diagnoses)
    if any(diagnosis.status == "FAILED" for diagnosis in diagnoses):
        sys.exit(FAILED)


def _gpu() -> Iterator[Diagnosis]:
    try:
        gpu = ptxgen.resolve_device("cuda")
        target = ptxgen.native_target(gpu)
    except ptxgen.DeviceError as error:
        yield Diagnosis("missing", "driver and GPU", str(error))
        yield Diagnosis("ok", "target", "`emit` works for every target, and `verify` runs in the simulator")
        return
    assert isinstance(gpu, Gpu)
    yield Diagnosis("ok", "driver", "CUDA {}.{}".format(*gpu.driver_version))
    capability = "{}.{}".format(*gpu.capability)
    yield Diagnosis("ok", "GPU", f"{gpu.name}, compute capability {capability}, {gpu.multiprocessors} SMs")
    own = [name for name, each in ptxgen.TARGETS.items() if each.opt_in and each.runs_on(gpu.capability)]
    hints = [f"`ptxgen tune --target {name}` tries this GPU's own matrix instructions" for name in own]
    yield Diagnosis("ok", "target", "; ".join([target.name, *hints]))
    yield _smoke_test("launch", gpu)


def _smoke_test(subject: str, device: Device) -> Diagnosis:
    try:
        report = ptxgen.build(_SMOKE_TEST_KERNEL, target=ptxgen.native_target(device)).verify(device)
    except ptxgen.PtxgenError as error:
        return Diagnosis("FAILED", subject, str(error))
    return (
        Diagnosis("ok", subject, f"{_SMOKE_TEST_KERNEL} ran and is right")
        if report
        else Diagnosis("FAILED", subject, str(report))
    )


def _ptxas() -> Diagnosis:
    if path := ptxgen.find_ptxas():
        return Diagnosis("ok", "ptxas", str(path))
    return Diagnosis(
        "missing",
        "ptxas",
        "`emit --cubin` and register counts in `verify --profile` need it: `pip install nvidia-cuda-nvcc`",
    )


def _plugins() -> Iterator[Diagnosis]:
    for name, package, error in ptxgen.installed_plugins():
        yield Diagnosis(
            "FAILED" if error else "ok", f"plugin {name}", f"{package}: {error}" if error else package
        )


def _package(name: str, why: str) -> Diagnosis:
    try:
        return Diagnosis("ok", name, metadata.version(name))
    except metadata.PackageNotFoundError:
        return Diagnosis("missing", name, f"{why}: `pip install {name}`")
