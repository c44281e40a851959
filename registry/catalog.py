"""Finding a variant by name, and building it."""

from functools import cache
from importlib import import_module
from typing import Any

from ptxgen.errors import UsageError
from ptxgen.kernel import Kernel
from ptxgen.registry.kernel_type import KernelType
from ptxgen.targets import TARGETS, Target
from ptxgen.utils import plugins
from ptxgen.utils.dynamo import graph_break
from ptxgen.utils.names import fold, look_up
from ptxgen.variant import Variant

# Each of these modules lists its variants in `VARIANTS`.
_FAMILIES: tuple[str, ...] = (
    "matmul.variants.gemv",
    "dequant",
    "norm",
    "rope",
    "elementwise",
    "quantize",
    "sampling",
    "attention",
    "linear_attention",
    "matmul.variants.gemm",
    "matmul.variants.quantized",
    "moe",
    "matmul.variants.mixed",
)
_BUILT_IN = frozenset(map(fold, KernelType))


@cache
def _family(name: str) -> dict[str, Variant]:
    return {fold(variant.name): variant for variant in import_module(f"ptxgen.registry.{name}").VARIANTS}


def variants() -> list[Variant]:
    """List the built-in variants, followed by those of plugins and those that were registered."""
    plugins.installed_plugins()
    built_in = {key: variant for family in _FAMILIES for key, variant in _family(family).items()}
    return list((built_in | plugins.registered).values())


def find_variant(name: str | Variant) -> Variant:
    """Find a variant by its name in any spelling. Plugins are loaded only if the name is not known yet."""
    if isinstance(name, Variant):
        return name
    key = fold(str(name))
    if key not in _BUILT_IN and key not in plugins.registered:
        plugins.installed_plugins()
    if variant := plugins.registered.get(key):
        return variant
    for family in _FAMILIES:  # one by one, since importing them takes longer than emitting
        if variant := _family(family).get(key):
            return variant
    try:
        return look_up("kernel", name, {variant.name: variant for variant in variants()})
    except UsageError as error:
        raise plugins.unknown(error, "kernel") from None


def register(variant: Variant, *, replace: bool = False) -> Variant:
    """Make a kernel of your own known by name. With `replace`, it takes the place of any of that name."""
    if not isinstance(variant, Variant):
        raise UsageError(f"register takes a Variant, not {variant!r:.60}. A format registers itself.")
    variant.read_options({})  # a faulty one is refused here, and not in the middle of a list of all
    key = fold(variant.name)
    if replace:
        plugins.installed_plugins()  # or the kernel to be replaced could arrive afterwards
    if key in _BUILT_IN or key in plugins.registered:
        if not replace:
            raise UsageError(
                f"a kernel named {variant.name} is registered already. Rename it, or pass replace=True."
            )
        plugins.replacing("kernel", variant.name)
    plugins.registered[key] = variant
    return variant


@graph_break
def build(kernel: str | Variant, /, *, target: str | Target = "sm_80", **parameters: Any) -> Kernel:
    """Emit a variant, named by its `KernelType` or in any spelling. Only "native" asks the driver."""
    return Kernel(find_variant(kernel), _find_target(target), parameters)


def _find_target(name: str | Target) -> Target:
    if target := look_up("target", name, {**TARGETS, "native": None}):
        return target
    from ptxgen.runtime import native_target

    return native_target("auto")
