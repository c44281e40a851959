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

_EXTRAS = {"gguf": "`verify --gguf` and `generate` need it", "matplotlib": "`bench --plot` needs it"}
_TRIAL = "RmsNorm"


class Finding(NamedTuple):
    status: str
    subject: str
    detail: str


@click.command("doctor")
def command() -> None:
    """Say what this machine has, and how to get what it lacks."""
    findings = [
        Finding("ok", "python", f"{platform.python_version()} on {platform.system()}"),
        _trial("simulator", ptxgen.resolve_device("sim")),
        *_gpu(),
        _ptxas(),
        *(_package(name, why) for name, why in _EXTRAS.items()),
        *_plugins(),
    ]
    print_columns(findings)
    if any(finding.status == "FAILED" for finding in findings):
        sys.exit(FAILED)


def _gpu() -> Iterator[Finding]:
    try:
        gpu = ptxgen.resolve_device("cuda")
        target = ptxgen.native_target(gpu)
    except ptxgen.DeviceError as error:
        yield Finding("missing", "driver and GPU", str(error))
        yield Finding("ok", "target", "`emit` works for every target, and `verify` runs in the simulator")
        return
    assert isinstance(gpu, Gpu)
    yield Finding("ok", "driver", "CUDA {}.{}".format(*gpu.driver_version))
    capability = "{}.{}".format(*gpu.capability)
    yield Finding("ok", "GPU", f"{gpu.name}, capability {capability}, {gpu.multiprocessors} multiprocessors")
    yield Finding("ok", "target", target.name)
    yield _trial("launch", gpu)


def _trial(subject: str, device: Device) -> Finding:
    try:
        report = ptxgen.build(_TRIAL, target=ptxgen.native_target(device)).verify(device)
    except ptxgen.PtxgenError as error:
        return Finding("FAILED", subject, str(error))
    return (
        Finding("ok", subject, f"{_TRIAL} ran and is right")
        if report
        else Finding("FAILED", subject, str(report))
    )


def _ptxas() -> Finding:
    if path := ptxgen.find_ptxas():
        return Finding("ok", "ptxas", str(path))
    return Finding(
        "missing",
        "ptxas",
        "only for registers and spills in `verify --profile`: `pip install nvidia-cuda-nvcc`",
    )


def _plugins() -> Iterator[Finding]:
    for name, package, error in ptxgen.installed_plugins():
        yield Finding(
            "FAILED" if error else "ok", f"plugin {name}", f"{package}: {error}" if error else package
        )


def _package(name: str, why: str) -> Finding:
    try:
        return Finding("ok", name, metadata.version(name))
    except metadata.PackageNotFoundError:
        return Finding("missing", name, f"{why}: `pip install {name}`")
