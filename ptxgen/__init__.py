"""A pure-Python PTX emitter and kernel registry for LLM inference."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptxgen.errors import DeviceError, EmitError, PtxgenError, SimulatorError, UsageError
    from ptxgen.kernel import Kernel
    from ptxgen.ptx import Builder
    from ptxgen.registry import KernelType, build, register, variants
    from ptxgen.runtime import launch
    from ptxgen.variant import Family, Variant

__all__ = [
    "Builder",
    "DeviceError",
    "EmitError",
    "Family",
    "Kernel",
    "KernelType",
    "PtxgenError",
    "SimulatorError",
    "UsageError",
    "Variant",
    "build",
    "launch",
    "register",
    "variants",
]

# Names are imported on first use, so that `import ptxgen` costs nothing.
_HOMES = {
    "errors": ("DeviceError", "EmitError", "PtxgenError", "SimulatorError", "UsageError"),
    "kernel": ("Kernel",),
    "ptx": ("Builder",),
    "registry": ("KernelType", "build", "ops", "register", "variants"),
    "runtime": ("launch",),
    "variant": ("Family", "Variant"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(__import__(f"ptxgen.{home}", fromlist=[name]), name)
            return globals()[name]
    raise AttributeError(f"module 'ptxgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
