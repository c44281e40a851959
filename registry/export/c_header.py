"""Kernels as one C header, which needs only the driver. Like our own launcher, it follows the manifest alone.

What all kernels have in common is `launcher.h`, beside this file.
"""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptxgen.errors import UsageError
from ptxgen.registry.export.bound_plan import ModelPlan
from ptxgen.registry.export.c_model import model_section
from ptxgen.registry.export.c_syntax import HeaderKernel, braces, c_size, c_string, c_type, sizing_scalars
from ptxgen.runtime.gpu import map_names
from ptxgen.runtime.manifest import (
    Argument,
    Buffer,
    Manifest,
    ScalarArgument,
    Tiling,
    Workspace,
    scalar_range,
)
from ptxgen.runtime.manifest_reader import parse_manifest

_WORKSPACE_ALIGNMENT = 256


def c_header(sources: Sequence[HeaderKernel], plan: ModelPlan | None = None) -> str:
    """Write the header. With a `plan`, it also has the functions that run the plan's model."""
    kernels: dict[str, str] = {}
    for source in sources:
        if (name := source.name) in kernels:
            raise UsageError(f"two kernels would both be {name} in C. Give {source.id} another id.")
        kernels[name] = "\n".join(_section(name, source.ptx, parse_manifest(source.manifest)))
    sections, common = list(kernels.values()), ["launcher.h"]
    if plan:
        sections.append("\n".join(model_section(plan, sources)))
        common.append("model.h")
    # The guard covers the text, so that different kernels of one name clash rather than hide each other.
    digest = hashlib.sha256("".join(sections).encode()).hexdigest()
    guard = f"PTXGEN_KERNELS_{digest[:16].upper()}"
    opening = "// Kernels and their launchers, for C11 or C++11. Link with -lcuda.\n// Emitted by ptxgen.\n"
    texts = (Path(__file__).with_name(name).read_text() for name in common)
    return "\n".join([opening, *texts, f"#ifndef {guard}\n#define {guard}", *sections, "\n#endif\n"])


def _section(name: str, ptx: str, manifest: Manifest) -> Iterator[str]:
    yield f"\nstatic const char {name}_ptx[] ="
    yield "\n".join(f"    {c_string(line)}" for line in ptx.splitlines(keepends=True)) + ";"
    yield "\ntypedef struct {\n    CUmodule module;"
    yield f"    ptxgen_entry entries[{len(manifest.steps)}];\n}} {name};"
    yield from _load(name, manifest)
    for workspace in manifest.of_kind(Workspace).values():
        yield from _workspace_bytes(name, manifest, workspace)
    yield from _launch(name, manifest)


def _load(name: str, manifest: Manifest) -> Iterator[str]:
    yield "\n/* Into the current context. `image` is this kernel's cubin, or NULL for the PTX above. */"
    yield f"static inline CUresult {name}_load({name} *kernel, const void *image)\n{{"
    yield "    static const ptxgen_launch launches[] = {"
    for step in manifest.steps:
        launch = step.launch
        shape = f"{braces(launch.block)}, {braces(launch.cluster or (0, 0, 0))}, {launch.shared_bytes}"
        yield f"        {{{c_string(step.entry)}, {shape}, {launch.dependent:d}, {launch.cooperative:d}}},"
    yield f"    }};\n    if (!image) image = {name}_ptx;"
    yield f"    return ptxgen_load(&kernel->module, image, kernel->entries, launches, {len(manifest.steps)});"
    yield f"}}\n\nstatic inline CUresult {name}_unload({name} *kernel)"
    yield "{\n    return cuModuleUnload(kernel->module);\n}"


def _workspace_bytes(name: str, manifest: Manifest, workspace: Workspace) -> Iterator[str]:
    sizes = map(_declaration, sizing_scalars(manifest, workspace))
    parameters = ", ".join([f"const {name} *kernel", *sizes])
    yield f"\nstatic inline size_t {name}_{workspace.name}_bytes({parameters})\n{{\n    (void)kernel;"
    yield f"    return (size_t){c_size(workspace.bytes, manifest.persistent_step)};\n}}"


def _launch(name: str, manifest: Manifest) -> Iterator[str]:
    passed = [argument for argument in manifest.arguments if not isinstance(argument, Tiling)]
    yield f"\nstatic inline CUresult {name}_launch(\n    const {name} *kernel,"
    yield from (f"    {_declaration(argument)}, /* {_remark(argument)} */" for argument in passed)
    yield "    CUstream stream)\n{"
    for argument in passed:
        yield from (
            f"    if (!({rule})) return CUDA_ERROR_INVALID_VALUE;" for rule in _rules(manifest, argument)
        )
    extents = [
        [e for e in manifest.buffers[output].shape if not isinstance(e, int)] for output in manifest.outputs
    ]
    if extents and all(extents):
        empty = dict.fromkeys(" || ".join(f"{c_size(extent)} == 0" for extent in shape) for shape in extents)
        condition = " && ".join(f"({each})" if len(empty) > 1 else each for each in empty)
        yield f"    if ({condition}) return CUDA_SUCCESS;"
    for tiling in manifest.of_kind(Tiling).values():
        yield from _tensor_map(tiling)
    yield f"    void *arguments[] = {braces([f'&{a.name}_' for a in manifest.arguments] or ['NULL'])};"
    for index, step in enumerate(manifest.steps):
        grid = ", ".join(c_size(extent, index) for extent in step.grid)
        yield f"    PTXGEN_TRY(ptxgen_run(&kernel->entries[{index}], {grid}, stream, arguments));"
    yield "    return CUDA_SUCCESS;\n}"


def _tensor_map(tiling: Tiling) -> Iterator[str]:
    element, swizzle = map_names(tiling.dtype, tiling.swizzle)
    dims, strides = map(c_size, tiling.dims), map(c_size, (tiling.dtype.bytes, *tiling.strides))
    yield f"    CUtensorMap {tiling.name}_;\n    {{"
    yield f"        const int64_t dims[] = {braces(dims)}, strides[] = {braces(strides)};"
    yield f"        const cuuint32_t box[] = {braces(tiling.box)};"
    yield "        PTXGEN_TRY(ptxgen_map("
    yield f"            &{tiling.name}_, {tiling.buffer}_, {element}, {swizzle},"
    yield f"            {len(tiling.dims)}, dims, strides, box));\n    }}"


def _rules(manifest: Manifest, argument: Argument) -> Iterator[str]:
    name = f"{argument.name}_"
    if isinstance(argument, ScalarArgument):
        if argument.dtype.is_float and argument.dtype.bits < 32:
            return  # C passes a 16-bit float as an integer, so it cannot compare it
        low, high = scalar_range(argument.dtype)
        yield from [f"{name} >= {argument.low}"] * (argument.low > low)
        yield from [f"{name} <= {argument.high}"] * (argument.high < high)
        multiple = argument.multiple_of
    elif isinstance(argument, Buffer):
        multiple = manifest.alignment(argument)
    else:
        multiple = _WORKSPACE_ALIGNMENT
    if multiple > 1:
        yield f"{name} % {multiple} == 0"


def _declaration(argument: Argument) -> str:
    """Declare an argument in C. A trailing `_` keeps its name apart from keywords and our variables."""
    declared = c_type(argument.dtype) if isinstance(argument, ScalarArgument) else "CUdeviceptr"
    return f"{declared} {argument.name}_"


def _remark(argument: Argument) -> str:
    match argument:
        case Buffer():
            aliases = f", may be {' or '.join(argument.may_alias)}" * bool(argument.may_alias)
            early = ", read early, while any earlier kernel may still be running" * argument.read_early
            return f"{argument.direction} {argument.dtype}{list(argument.shape)}{aliases}{early}"
        case ScalarArgument():
            return str(argument.dtype) + f", usually {argument.default}" * (argument.default is not None)
    return "workspace" + ", zeroed once by the caller" * (isinstance(argument, Workspace) and argument.zeroed)
