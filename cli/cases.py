"""The cases that `verify` runs, made from a kernel, a spec, an export or a GGUF file."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import ptxgen
from ptxgen import Device, Exported, Kernel, Request
from ptxgen.cli.output import remark

SIMULATED_ROWS = 16


class Skipped(Exception):
    """Raised when a case cannot be checked for a reason that is not the kernel's fault."""


@dataclass(frozen=True)
class Subject:
    """A built kernel that is ready to be verified."""

    kernel: Kernel
    given: dict[str, Any] = field(default_factory=dict)
    """Inputs to use instead of random ones."""
    exported: Exported | None = None
    """An exported PTX file to run instead of the kernel's own text."""


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable[[], Subject]
    may_be_broken: bool = False
    """Whether an exception fails only this case: a plugin's kernel must not stop a check of all kernels."""

    def __str__(self) -> str:
        return self.name


def small_cases() -> list[Request]:
    """The entries of the shipped spec `variants`, then every variant that it omits, at its defaults."""
    # The full path is given because a file called "variants" in the working folder would shadow the spec.
    rows = ptxgen.read_spec(Path(ptxgen.__file__).with_name("specs") / "variants.yaml")
    listed = {row.variant.name for row in rows}
    unlisted = [variant for variant in ptxgen.variants() if variant.name not in listed]
    return rows + [Request(variant, id=variant.slug) for variant in unlisted]


def from_request(request: Request, optional: bool = False) -> Case:
    """An `optional` kernel is skipped on a target that it does not support."""

    def prepare() -> Subject:
        try:
            return Subject(request.build())
        except ptxgen.UnsupportedError as error:
            if optional:
                raise Skipped(str(error)) from None
            raise

    return Case(str(request), prepare, optional and request.variant.name not in list(ptxgen.KernelType))


def from_export(exported: Exported) -> Case:
    def prepare() -> Subject:
        if exported.path.is_file() and exported.edited:
            remark(f"{exported.path} was changed after it was emitted.")
        return Subject(exported.rebuild(), exported=exported)

    return Case(exported.path.name, prepare)


def from_gguf(path: str, targets: list[str], device: Device, seed: int) -> list[Case]:
    """Each tensor as the weights of a GEMV. The simulator gets only some of its rows."""
    build = functools.cache(functools.partial(ptxgen.build, "QuantizedGemv"))

    def prepare(tensor: Any, target: str) -> Subject:
        name, k = tensor.tensor_type.name.lower(), int(tensor.shape[0])
        if name not in ptxgen.FORMATS or not tensor.n_elements:
            raise Skipped(f"there is no kernel for {name}." if tensor.n_elements else "it is empty.")
        rows = np.asarray(tensor.data).reshape(tensor.n_elements // k, -1)
        if not isinstance(device, ptxgen.Gpu) and len(rows) > SIMULATED_ROWS:
            between = np.random.default_rng(seed).choice(len(rows) - 2, SIMULATED_ROWS - 2, replace=False) + 1
            rows = rows[[0, *sorted(between), -1]]
        kernel = build(k=k, n=len(rows), format=name, target=target)
        return Subject(kernel, {"w": rows.view(kernel.program.declared.buffers["w"].dtype.numpy)})

    return [
        Case(
            f"{_printable(tensor.name)} {tensor.tensor_type.name}", functools.partial(prepare, tensor, target)
        )
        for tensor in _read_tensors(path)
        for target in targets
    ]


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def _read_tensors(path: str) -> list[Any]:
    try:
        import gguf
    except ImportError:
        raise ptxgen.UsageError("reading GGUF files needs the gguf package: `pip install gguf`.") from None
    try:
        reader = gguf.GGUFReader(path)
    except OSError as error:
        raise ptxgen.UsageError(f"cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # the reader trusts the file, so damage can show as any exception
        raise ptxgen.UsageError(f"{path} is not a whole GGUF file: {str(error)[:200]}") from None
    if reader.byte_order != "I":
        raise ptxgen.UsageError(
            f"{path} is big-endian, and GPUs are not. Convert it with `gguf-convert-endian`."
        )
    return list(reader.tensors)
