"""Finding a variant by name, and building it."""

from functools import cache
from importlib import import_module
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.kernel import Kernel
from ptxgen.names import fold, look_up
from ptxgen.targets import TARGETS, Target
from ptxgen.variant import Variant

# The subpackages, each of which lists its rows in `VARIANTS`.
_FAMILIES: tuple[str, ...] = (
    "gemv",
    "dequant",
    "norm",
    "rope",
    "elementwise",
    "sampling",
    "attention",
    "gemm",
    "qgemm",
    "mixed",
)


@cache
def _family(name: str) -> dict[str, Variant]:
    return {fold(variant.name): variant for variant in import_module(f"ptxgen.registry.{name}").VARIANTS}


@cache
def _catalog() -> dict[str, Variant]:
    return {variant.name: variant for family in _FAMILIES for variant in _family(family).values()}


def variants() -> list[Variant]:
    """The built-in variants, then those that were registered."""
    return list(_catalog().values())


def find_variant(name: str | Variant) -> Variant:
    if isinstance(name, Variant):
        return name
    for family in _FAMILIES:  # one by one, since importing them takes longer than emitting
        if variant := _family(family).get(fold(str(name))):
            return variant
    return look_up("kernel", name, _catalog())


def register(variant: Variant) -> Variant:
    """Make a kernel of your own known by name."""
    if any(fold(name) == fold(variant.name) for name in _catalog()):
        raise UsageError(f"a kernel named {variant.name} is registered already.")
    _catalog()[variant.name] = variant
    return variant


def build(kernel: str | Variant, /, *, target: str | Target = "sm_80", **parameters: Any) -> Kernel:
    """Emit a variant, named by its `KernelType` or in any spelling. Only "native" asks the driver."""
    return Kernel(find_variant(kernel), _find_target(target), parameters)


def _find_target(name: str | Target) -> Target:
    if target := look_up("target", name, {**TARGETS, "native": None}):
        return target
    from ptxgen.runtime import native_target

    return native_target("auto")
