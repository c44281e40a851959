"""A pure-Python PTX emitter and kernel registry for LLM inference."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptxgen import epilogue, mixed, ops, testing
    from ptxgen.checking import Report, compare
    from ptxgen.checking.ptxas import assemble, find_ptxas
    from ptxgen.device import Device
    from ptxgen.errors import (
        DeviceError,
        EmitError,
        PtxgenError,
        SimulatorError,
        UnsupportedError,
        UsageError,
    )
    from ptxgen.formats import FORMATS
    from ptxgen.kernel import Kernel
    from ptxgen.ptx import Builder
    from ptxgen.registry import KernelType, build, find_variant, register, variants
    from ptxgen.registry.export.folder import Exported, export, read_export
    from ptxgen.registry.export.one_kernel import export_kernel
    from ptxgen.registry.export.request import Request
    from ptxgen.registry.export.spec import read_spec
    from ptxgen.registry.matmul.config import GemmConfig
    from ptxgen.registry.quantize.gguf_file import read_gguf
    from ptxgen.registry.quantize.sharding import shard_columns, shard_range, shard_rows
    from ptxgen.registry.quantize.weight import Weight
    from ptxgen.registry.tuning.ceiling import read_ceiling
    from ptxgen.registry.tuning.tuner import Tuner
    from ptxgen.registry.tuning.winners import Tuning
    from ptxgen.runtime import (
        DeviceArray,
        Event,
        Gpu,
        Graph,
        Program,
        Stream,
        TensorMapOf,
        capture,
        empty,
        launch,
        native_target,
        resolve_device,
        to_device,
    )
    from ptxgen.sim import Simulator
    from ptxgen.targets import TARGETS
    from ptxgen.utils.plugins import installed_plugins, load_plugin
    from ptxgen.variant import Family, Variant

__version__ = "0.1.0"

__all__ = [
    "FORMATS", "TARGETS", "Builder", "Device", "DeviceArray", "DeviceError", "EmitError", "Event", "Exported",
    "Family", "GemmConfig", "Gpu", "Graph", "Kernel", "KernelType", "Program", "PtxgenError", "Report",
    "Request", "Simulator", "SimulatorError", "Stream", "TensorMapOf", "Tuner", "Tuning", "UnsupportedError",
    "UsageError", "Variant", "Weight", "assemble", "build", "capture", "compare", "empty", "epilogue",
    "export", "export_kernel", "find_ptxas", "find_variant", "installed_plugins", "launch", "load_plugin",
    "mixed", "native_target", "ops", "read_ceiling", "read_export", "read_gguf", "read_spec", "register",
    "resolve_device", "shard_columns", "shard_range", "shard_rows", "testing", "to_device", "variants",
]  # fmt: skip

# Names are imported on first use, so that `import ptxgen` costs nothing.
_NAMES_BY_MODULE = {
    "": "epilogue mixed ops testing",
    "checking": "Report compare",
    "checking.ptxas": "assemble find_ptxas",
    "device": "Device",
    "errors": "DeviceError EmitError PtxgenError SimulatorError UnsupportedError UsageError",
    "formats": "FORMATS",
    "kernel": "Kernel",
    "ptx": "Builder",
    "registry": "KernelType build find_variant register variants",
    "registry.export.folder": "Exported export read_export",
    "registry.export.one_kernel": "export_kernel",
    "registry.export.request": "Request",
    "registry.export.spec": "read_spec",
    "registry.matmul.config": "GemmConfig",
    "registry.quantize.gguf_file": "read_gguf",
    "registry.quantize.sharding": "shard_columns shard_range shard_rows",
    "registry.quantize.weight": "Weight",
    "registry.tuning.ceiling": "read_ceiling",
    "registry.tuning.tuner": "Tuner",
    "registry.tuning.winners": "Tuning",
    "runtime": "DeviceArray Event Gpu Graph Program Stream TensorMapOf capture empty launch native_target "
    "resolve_device to_device",
    "sim": "Simulator",
    "targets": "TARGETS",
    "utils.plugins": "installed_plugins load_plugin",
    "variant": "Family Variant",
}


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            module = __import__(f"ptxgen.{module_name or name}", fromlist=[name])
            globals()[name] = getattr(module, name) if module_name else module
            return globals()[name]
    from importlib import import_module, util

    # A module of the package, such as `ptxgen.checking`.
    if name.isidentifier() and util.find_spec(f"ptxgen.{name}"):
        return import_module(f"ptxgen.{name}")
    raise AttributeError(f"module 'ptxgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
